"""Photos described by a COCO JSON: the official panoptic files, or a labelling tool's export."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from noiseknob.datasets.annotations import (
    Crowds,
    InstanceLabels,
    PanopticLabels,
    coco_format,
    id_text,
    is_crowd,
    outlined,
    panoptic_annotations,
    repeat_notes,
    unique,
)
from noiseknob.datasets.listing import first_existing, named_photos, normal
from noiseknob.datasets.photos import Exif, Labels, PhotoSet
from noiseknob.errors import UserError
from noiseknob.files import read_json


def _is_official(image: Any) -> bool:
    return any(host in str(image.get("coco_url")) for host in ("cocodataset.org", "mscoco.org"))


def _by_image(path: Path, entries: list[Any], images: dict[str, Any]) -> dict[str, list[Any]]:
    grouped: dict[str, list[Any]] = defaultdict(list)
    for entry in entries:
        if (number := id_text(entry["image_id"])) not in images:
            raise UserError(f"{path} annotates image {entry['image_id']}, which its `images` lack; add it there")
        grouped[number].append(entry)
    return grouped


def json_photos(
    path: Path,
    images: Path,
    pngs: Path | None = None,
    hint: str = "restore it",
    exif: Exif = "auto",
    crowds: Crowds = "auto",
) -> PhotoSet:
    """Images with nothing but crowds, or nothing at all, are left out, as LDMSeg's loader does."""
    document = read_json(path)
    with coco_format(path):
        listed = unique(((id_text(image["id"]), image) for image in document["images"]), path, "image id")
        names = unique(((normal(image["file_name"]), number) for number, image in listed.items()), path, "file_name")
        if exif == "auto" and any(map(_is_official, document["images"][:1])):
            exif = "ignore"
        entries = document["annotations"]
        panoptic = any("segments_info" in entry for entry in entries[:1])
        if not panoptic:
            unique(((id_text(entry["id"]), entry) for entry in entries if "id" in entry), path, "annotation id")
            entries, notes = outlined(path, entries, crowds)
        segments = _by_image(path, entries, listed)
        if panoptic:
            segments = {number: found[0]["segments_info"] for number, found in segments.items()}
        if crowds == "score":
            for segment in (segment for found in segments.values() for segment in found if is_crowd(segment)):
                segment["iscrowd"] = 0
        kept = {name: number for name, number in names.items() if not all(map(is_crowd, segments.get(number, ())))}
    if not kept:
        raise UserError(
            f"{path} has no image with a segment that is not a crowd (iscrowd 1); set dataset.crowds=score, or name "
            "another file"
        )

    found = named_photos(kept, images, path)
    numbers, photos = {id_: kept[name] for name, (id_, _) in found.items()}, dict(found.values())
    labels: Labels
    if panoptic:
        annotations = panoptic_annotations(path, document, pngs, taken=photos.values())
        labels = PanopticLabels({id_: annotations[number] for id_, number in numbers.items()})
        notes = repeat_notes(path, annotations)
    else:
        sizes = {id_: listed[number] for id_, number in numbers.items()}
        labels = InstanceLabels(path, sizes, {id_: segments[number] for id_, number in numbers.items()})
    result = PhotoSet(photos, labels, hint, exif)
    result.image_ids = {id_: listed[number]["id"] for id_, number in numbers.items()}
    result.notes += notes
    if len(kept) < len(names):
        result.notes.append(f"Left out, for having no segment but crowds: {len(names) - len(kept)} of the images.")
    return result


def coco(
    root: Path,
    split: str = "val2017",
    annotations: Path | None = None,
    images: Path | None = None,
    exif: Exif = "auto",
    crowds: Crowds = "auto",
) -> PhotoSet:
    """COCO in the official, mmdet or detectron2 layout. Its own annotations refer to the stored pixels."""
    hint = "run `noiseknob download coco`, or set dataset.root to the folder that holds COCO"
    name = f"panoptic_{split}"
    path = annotations or first_existing(root, [f"annotations/{name}.json", f"{name}.json"])
    if path is None:
        raise UserError(f"{root / 'annotations' / name}.json is missing; {hint}")
    images = images or first_existing(root, [split, f"images/{split}"]) or root / split
    if not images.is_dir():
        raise UserError(f"{images} is missing; {hint}")
    pngs = first_existing(root, [str(path.with_suffix("").absolute()), f"annotations/{path.stem}", path.stem])
    if pngs is None and annotations is None:
        raise UserError(f"{path.with_suffix('')} is missing; unzip {name}.zip there, or {hint}")
    return json_photos(path, images, pngs, hint, "ignore" if exif == "auto" and not annotations else exif, crowds)
