"""Images described by a COCO JSON: the official panoptic files, or a labelling tool's export."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from noiseknob.datasets.annotations import (
    Crowds,
    InstanceLabels,
    PanopticLabels,
    classes_of,
    format_errors,
    is_crowd,
    normalise_id,
    panoptic_annotations,
    repeat_notes,
    unique_dict,
    with_outlines,
)
from noiseknob.datasets.base import Labels
from noiseknob.datasets.classes import ClassLabels, TruthKind
from noiseknob.datasets.listing import first_existing, normal
from noiseknob.datasets.pairing import resolve_file_names
from noiseknob.datasets.photos import Exif, ImageDataset
from noiseknob.errors import UserError
from noiseknob.files import read_json


def _is_from_coco(image: Any) -> bool:
    """Return whether an entry of a JSON's `images` has the URL of an image of the official COCO data set."""
    return any(host in str(image.get("coco_url")) for host in ("cocodataset.org", "mscoco.org"))


def _file_name(image: Any) -> str:
    """Return the file of an entry of a JSON's `images`. LVIS has it only in an address, as `…/val2017/1.jpg`."""
    if "file_name" not in image and "coco_url" in image:
        return "/".join(image["coco_url"].split("/")[-2:])
    return normal(image["file_name"])


def _group_by_image(path: Path, entries: list[Any], images: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the annotations grouped by image id. Raise UserError if an id is not among `images`."""
    grouped: dict[str, list[Any]] = defaultdict(list)
    for entry in entries:
        if (image_id := normalise_id(entry["image_id"])) not in images:
            raise UserError(f"{path} annotates image {entry['image_id']}, which is not in its `images`; add it there")
        grouped[image_id].append(entry)
    return grouped


def dataset_from_json(
    path: Path,
    images: Path,
    pngs: Path | None = None,
    hint: str = "restore it",
    exif: Exif = "auto",
    crowds: Crowds = "auto",
    as_classes: bool = False,
) -> ImageDataset:
    """Return the data set that a COCO JSON describes, in the panoptic or the instances format.

    Images that have only crowds, or no annotation, are left out, as in LDMSeg's loader. Class maps keep them.

    Args:
        path: The JSON file.
        images: The folder of the images.
        pngs: The folder of a panoptic JSON's PNGs, or None to look in the usual places.
        hint: What the error message suggests when a file is missing.
        exif: The value of `dataset.exif`.
        crowds: The value of `dataset.crowds`.
        as_classes: Whether to give class maps in place of segments.
    """
    document = read_json(path)
    with format_errors(path):
        by_id = ((normalise_id(image["id"]), image) for image in document["images"])
        image_entries = unique_dict(by_id, path, "image id")
        by_name = ((_file_name(image), image_id) for image_id, image in image_entries.items())
        names = unique_dict(by_name, path, "file_name")
        if exif == "auto" and any(map(_is_from_coco, document["images"][:1])):
            exif = "ignore"
        entries = document["annotations"]
        is_panoptic = any("segments_info" in entry for entry in entries[:1])
        if not is_panoptic:
            numbered = ((normalise_id(entry["id"]), entry) for entry in entries if "id" in entry)
            unique_dict(numbered, path, "annotation id")  # Called only to refuse duplicates.
            entries, notes = with_outlines(path, entries, "score" if as_classes else crowds)
        segments = _group_by_image(path, entries, image_entries)
        if is_panoptic:
            segments = {image_id: found[0]["segments_info"] for image_id, found in segments.items()}
        if crowds == "score":
            for segment in (segment for found in segments.values() for segment in found if is_crowd(segment)):
                segment["iscrowd"] = 0
        kept = {
            name: image_id for name, image_id in names.items() if not all(map(is_crowd, segments.get(image_id, ())))
        }
        classes = classes_of(document, is_panoptic) if as_classes else None
        if classes:
            kept = {name: image_id for name, image_id in names.items() if image_id in segments or not is_panoptic}
    if not kept:
        raise UserError(
            f"{path} has no image with a segment that is not a crowd (iscrowd 1); set dataset.crowds=score, or name "
            "another file"
        )

    found = resolve_file_names(kept, images, path)
    image_ids = {id_: kept[name] for name, (id_, _) in found.items()}  # From an item's id to its id in the JSON.
    image_files = dict(found.values())
    labels: Labels
    if is_panoptic:
        annotations = panoptic_annotations(path, document, pngs, taken=image_files.values())
        labels = PanopticLabels({id_: annotations[image_id] for id_, image_id in image_ids.items()})
        notes = repeat_notes(path, annotations)
    else:
        sizes = {id_: image_entries[image_id] for id_, image_id in image_ids.items()}
        labels = InstanceLabels(path, sizes, {id_: segments[image_id] for id_, image_id in image_ids.items()})
    dataset = ImageDataset(image_files, ClassLabels(labels, classes) if classes else labels, hint, exif)
    dataset.image_ids = {id_: image_entries[image_id]["id"] for id_, image_id in image_ids.items()}
    dataset.notes += notes
    if len(kept) < len(names):
        dataset.notes.append(f"Left out, for having no segment but crowds: {len(names) - len(kept)} of the images.")
    return dataset.with_classes(classes.names) if classes else dataset


def coco(
    root: Path,
    split: str = "val2017",
    annotations: Path | None = None,
    images: Path | None = None,
    exif: Exif = "auto",
    crowds: Crowds = "auto",
    white: float | None = None,
    truth_kind: TruthKind = "panoptic",
) -> ImageDataset:
    """Return a split of COCO in the official, mmdet or detectron2 layout.

    COCO's own annotations refer to the stored pixels, so EXIF tags are ignored by default unless `annotations` is set.
    """
    hint = "run `noiseknob download coco`, or set dataset.root to the folder that holds COCO"
    return _coco_split(root, split, hint, annotations, images, exif, crowds, truth_kind).with_white(white)


def coco100(root: Path, truth_kind: TruthKind = "panoptic") -> ImageDataset:
    """Return the 100 images of val2017 that `noiseknob download coco100` fetches."""
    return _coco_split(root, "val2017", "run `noiseknob download coco100`", None, None, "auto", "auto", truth_kind)


def _coco_split(
    root: Path,
    split: str,
    hint: str,
    annotations: Path | None,
    images: Path | None,
    exif: Exif,
    crowds: Crowds,
    truth_kind: TruthKind,
) -> ImageDataset:
    """Find a split's JSON, images and PNGs under `root`. `hint` ends the message if one is missing."""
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
    if exif == "auto" and not annotations:
        exif = "ignore"
    return dataset_from_json(path, images, pngs, hint, exif, crowds, truth_kind == "classes")
