"""Photos described by a COCO JSON: the official panoptic files, or a labelling tool's export."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from noiseknob.datasets.annotations import (
    PanopticLabels,
    coco_format,
    id_text,
    panoptic_annotations,
    segment_of,
    unique,
)
from noiseknob.datasets.instances import InstanceLabels
from noiseknob.datasets.photos import Labels, Listing, PhotoSet, first_existing, normal
from noiseknob.errors import UserError
from noiseknob.files import read_json


def json_photos(path: Path, images: Path, pngs: Path | None = None, cure: str = "restore it") -> PhotoSet:
    """Images with nothing but crowds, or nothing at all, are left out, as LDMSeg's loader does."""
    document = read_json(path)
    labels: Labels
    with coco_format(path):
        by_number = unique(((id_text(image["id"]), image) for image in document["images"]), path, "image id")
        by_name = unique(((normal(image["file_name"]), image) for image in by_number.values()), path, "file_name")
        names = {id_text(image["id"]): name for name, image in by_name.items()}
        entries: dict[str, list[Any]] = defaultdict(list)
        for entry in document["annotations"]:
            if id_text(entry["image_id"]) not in names:
                raise UserError(f"{path} annotates image {entry['image_id']}, which its `images` lack; add it there")
            entries[names[id_text(entry["image_id"])]].append(entry)

        if any("segments_info" in entry for entry in document["annotations"][:1]):
            found = panoptic_annotations(path, document, pngs or path.with_suffix(""))
            labels = PanopticLabels({names[number]: annotation for number, annotation in found.items()})
            segments = {names[number]: list(annotation.segments.values()) for number, annotation in found.items()}
        else:
            unique(((id_text(e["id"]), e) for e in document["annotations"] if "id" in e), path, "annotation id")
            labels = InstanceLabels(path, by_name, entries)
            segments = {name: [segment_of(entry, {}) for entry in listed] for name, listed in entries.items()}

    kept = [name for name, listed in segments.items() if not all(segment.crowd for segment in listed)]
    if not kept:
        raise UserError(f"{path} has no image with a segment that is not a crowd; name another file")
    listing = Listing(images)
    photos = PhotoSet({name: listing.find(name) for name in kept}, labels, cure)
    photos.image_ids = {name: by_name[name]["id"] for name in kept}
    if len(kept) < len(by_name):
        photos.notes.append(f"Left out, for having no segment but crowds: {len(by_name) - len(kept)} of the images.")
    return photos


def coco(root: Path, split: str = "val2017", annotations: Path | None = None, images: Path | None = None) -> PhotoSet:
    """COCO in the official, mmdet or detectron2 layout."""
    cure = "run `noiseknob download coco`, or set dataset.root to the folder that holds COCO"
    name = f"panoptic_{split}"
    path = annotations or first_existing(root, [f"annotations/{name}.json", f"{name}.json"])
    if path is None:
        raise UserError(f"{root / 'annotations' / name}.json is missing; {cure}")
    images = images or first_existing(root, [split, f"images/{split}"]) or root / split
    if not images.is_dir():
        raise UserError(f"{images} is missing; {cure}")
    pngs = first_existing(root, [str(path.with_suffix("").absolute()), f"annotations/{path.stem}", path.stem])
    if pngs is None and annotations is None:
        raise UserError(f"{path.with_suffix('')} is missing; unzip {name}.zip there, or {cure}")
    return json_photos(path, images, pngs, cure)
