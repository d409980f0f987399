"""`dataset=folder`: the user's own images, without labels, with a label file for each, or with a COCO JSON."""

from pathlib import Path
from typing import Literal

from noiseknob.datasets.annotations import Crowds
from noiseknob.datasets.classes import ClassLabels, TruthKind
from noiseknob.datasets.coco import dataset_from_json
from noiseknob.datasets.finding import find_images, first_user_path, image_folder
from noiseknob.datasets.label_files import LABEL_FORMS, label_files
from noiseknob.datasets.listing import Listing, Pattern, first_existing
from noiseknob.datasets.pairing import Pairs, find_pairs, pair_labels
from noiseknob.datasets.photos import Exif, ImageDataset
from noiseknob.datasets.shapes import OutlineLabels, is_outline_json
from noiseknob.errors import UserError

_ROBOFLOW_JSON = "_annotations.coco.json"
_OUTLINE_FORMS = ((".txt",), (".json",))
_VOC_CLASSES = ["SegmentationClassPNG", "SegmentationClass"]
_VOC_OBJECTS = ["SegmentationObjectPNG", "SegmentationObject"]
_MAPILLARY_LABELS = (
    "v2.0/panoptic/panoptic_2020.json",
    "v1.2/panoptic/panoptic_2018.json",
    "panoptic/panoptic_2018.json",
)


def _layouts(as_classes: bool) -> dict[str, list[str]]:
    """Return the published layouts: for the folder of the images, where its labels may be."""
    return {
        "leftImg8bit/val": ["gtFine/val"],
        "JPEGImages": _VOC_CLASSES if as_classes else _VOC_OBJECTS + _VOC_CLASSES,
        "validation/images": [f"validation/{name}" for name in _MAPILLARY_LABELS],
    }


def _find_layout(root: Path, images: Path | None, labels: Path | None, kind: TruthKind) -> tuple[Path, Path | None]:
    """Return where the images and the labels are, also for Cityscapes, PASCAL VOC, Mapillary, YOLO and Roboflow."""
    default_images = image_folder(root)
    if images and not labels and images.is_relative_to(root / "images"):  # One of YOLO's splits.
        labels = first_user_path(root, f"labels/{images.relative_to(root / 'images')}")
    labels = labels or first_user_path(root, "labels", "annotations.json")
    if labels and not Pattern(labels).folder.exists():
        raise UserError(f"{labels} is missing; set dataset.labels to a folder of label files or a COCO JSON")
    if not labels and kind != "none":
        labels = first_existing(root, [_ROBOFLOW_JSON]) or first_existing(images or default_images, [_ROBOFLOW_JSON])
    if default_images != root or (labels and labels.is_file()):
        return images or default_images, labels
    if labels and (label_folder := Pattern(labels).folder).is_relative_to(root / "gtFine"):
        split = first_existing(root, [f"leftImg8bit/{label_folder.relative_to(root / 'gtFine')}"])
        return images or split or root, labels
    for images_name, label_names in _layouts(kind == "classes").items():
        fits = (root / images_name).is_dir() and images in (None, root / images_name)
        if fits and (found := first_existing(root, label_names)):
            return root / images_name, labels or found
    return images or root, labels


def folder(
    root: Path,
    labels: Path | None = None,
    ignore: int | str = "auto",
    exif: Exif = "auto",
    crowds: Crowds = "auto",
    groups: Literal["none", "subfolders"] = "none",
    images: Path | None = None,
    white: float | None = None,
    truth_kind: TruthKind = "panoptic",
) -> ImageDataset:
    """Return the images under `images`, `root/images` or `root`, with their labels if there are any.

    See docs/data.md for where labels are looked for, and for the other arguments.
    """
    if ignore not in ("auto", "none") and not (isinstance(ignore, int) and ignore >= 0):
        raise UserError(f"dataset.ignore={ignore} is not known; give the label value that is void, none or auto")
    images, labels = _find_layout(root, images, labels, truth_kind)
    if labels and labels.is_file():
        _refuse_ignore(ignore)
        if Pattern(images).stars:
            raise UserError(f"{labels} names the images, so dataset.images must be their folder; remove its `*`")
        dataset = dataset_from_json(labels, images, exif=exif, crowds=crowds, as_classes=truth_kind == "classes")
    elif crowds != "auto":
        raise UserError("dataset.crowds applies to a COCO JSON, and there is none; remove it")
    else:
        dataset = _with_label_files(root, images, labels, ignore, exif, truth_kind)
    dataset.groups_subfolders = groups == "subfolders"
    if dataset.groups_subfolders and not any("/" in id_ for id_ in dataset.files):
        raise UserError(f"dataset.groups=subfolders, but no image under {root} lies in a subfolder; remove it")
    return dataset.with_white(white)


def _refuse_ignore(ignore: int | str) -> None:
    if isinstance(ignore, int):
        raise UserError("dataset.ignore applies to label PNGs without a JSON, and there are none; remove it")


def _with_label_files(
    root: Path, images: Path, labels: Path | None, ignore: int | str, exif: Exif, kind: TruthKind
) -> ImageDataset:
    """Return the images with a label file for each, in whichever form those are, or without labels."""
    outlines_beside = labels == images and images.is_dir() and bool(Listing(images).ending_in((".txt", ".json")))
    files, notes = find_images(images, "dataset.images", [] if outlines_beside else [labels])
    if labels:
        forms = _OUTLINE_FORMS if outlines_beside else (*LABEL_FORMS[:-1], *_OUTLINE_FORMS, LABEL_FORMS[-1])
        pairs: Pairs | None = pair_labels(files, labels, forms, "dataset.labels", images)
    else:
        pairs = None if kind == "none" else _jsons_beside(files, Pattern(images).folder)
    if pairs and next(iter(pairs.found.values())).suffix.lower() not in (".txt", ".json"):
        dataset = _with_maps(files, pairs, images.name == "JPEGImages", ignore, exif, kind == "classes")
    elif pairs and kind != "none":
        _refuse_ignore(ignore)
        dataset = _with_outlines(root, files, pairs, exif, kind == "classes")
    else:
        _refuse_ignore(ignore)
        dataset = ImageDataset(files, None, exif=exif)
        dataset.missing_truth = (
            f"labels/, annotations.json, {_ROBOFLOW_JSON} and a JSON beside each image were looked for, and "
            f"{Listing(root).contents()}; name the labels with dataset.labels"
        )
    dataset.notes += notes
    return dataset


def _jsons_beside(files: dict[str, Path], folder: Path) -> Pairs | None:
    """Return the JSON of outlines beside each image, or None if the images have none."""
    if not (pairs := find_pairs(files, folder / "*.json", [(".json",)], "dataset.labels")):
        return None
    return pairs if is_outline_json(min(pairs.found.values())) else None


def _labelled(files: dict[str, Path], pairs: Pairs) -> tuple[dict[str, Path], list[str]]:
    """Return the images that have a label file, and a note if that leaves any out."""
    note = f"Left out, for having no label file: {len(pairs.missing)} of the images."
    return {name: files[name] for name in pairs.found}, [note] if pairs.missing else []


def _with_maps(
    files: dict[str, Path], pairs: Pairs, is_voc: bool, ignore: int | str, exif: Exif, as_classes: bool
) -> ImageDataset:
    """Return the images with a map of labels for each. PASCAL VOC has them for only some of its images."""
    files, left_out = _labelled(files, pairs) if is_voc else (files, [])
    labels, assumptions, class_names = label_files(pairs.found if is_voc else pairs.paths, ignore, as_classes)
    hint = (
        f"every image needs a label file, and {len(pairs.found):,} of the {len(files):,} have one under dataset.labels"
    )
    dataset = ImageDataset(files, labels, hint, exif)
    dataset.notes += pairs.notes + left_out + assumptions
    return dataset.with_classes(class_names) if as_classes else dataset


def _with_outlines(root: Path, files: dict[str, Path], pairs: Pairs, exif: Exif, as_classes: bool) -> ImageDataset:
    """Return the images with their outlines. For YOLO an image without a file has no objects."""
    is_yolo = next(iter(pairs.found.values())).suffix.lower() == ".txt"
    files, notes = (files, []) if is_yolo else _labelled(files, pairs)
    if is_yolo and pairs.missing:
        notes.append(f"Taken to have no objects, for having no label file: {len(pairs.missing)} of the images.")
    outlines = OutlineLabels(pairs.found, files, exif != "ignore", as_classes)
    classes = outlines.classes(root) if as_classes else None
    dataset = ImageDataset(files, ClassLabels(outlines, classes) if classes else outlines, exif=exif)
    dataset.follows_exif = True
    dataset.notes += pairs.notes + notes + outlines.notes()
    return dataset.with_classes(classes.names) if classes else dataset
