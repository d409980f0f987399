"""`dataset=folder`: the user's own images, without labels, with label PNGs, or with a COCO JSON."""

from pathlib import Path
from typing import Literal

from noiseknob.datasets.annotations import Crowds
from noiseknob.datasets.coco import dataset_from_json
from noiseknob.datasets.listing import Listing, first_existing, pair_labels, split_label_pattern
from noiseknob.datasets.photos import Exif, ImageDataset
from noiseknob.datasets.png_labels import png_labels
from noiseknob.errors import UserError
from noiseknob.outputs import holds_outputs

_VOC_LABELS = ("SegmentationObjectPNG", "SegmentationObject", "SegmentationClassPNG", "SegmentationClass")
_MAPILLARY_LABELS = (
    "v2.0/panoptic/panoptic_2020.json",
    "v1.2/panoptic/panoptic_2018.json",
    "panoptic/panoptic_2018.json",
)
# Published layouts: the folder of the images, and where its labels may be.
_LAYOUTS = {
    "leftImg8bit/val": ["gtFine/val"],
    "JPEGImages": list(_VOC_LABELS),
    "validation/images": [f"validation/{name}" for name in _MAPILLARY_LABELS],
}


def first_user_path(root: Path, *names: str) -> Path | None:
    """Return the first of these paths under `root` that exists and is not just the `paths.out` of an earlier run."""
    paths = (root / name for name in names if (root / name).exists())
    return next((path for path in paths if not holds_outputs(path) or Listing(path).photos()), None)


def image_folder(root: Path) -> Path:
    """Return `root/images` if the user has such a folder, or else `root`."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; set dataset.root to the folder that holds the images")
    images = first_user_path(root, "images")
    return images if images and images.is_dir() else root


def list_images(images: Path, labels: Path | None = None) -> dict[str, Path]:
    """Return the image files under the folder `images` by relative name, without any label files among them."""
    files = Listing(images).photos()
    if labels and labels.is_relative_to(images):
        folder, ending = split_label_pattern(labels)
        if folder == images and not ending:
            raise UserError(
                f"{labels} is also the folder of the images; name the labels' ending, as in "
                f"'dataset.labels={labels}/*_mask.png'"
            )
        prefix = "".join(f"{part}/" for part in folder.relative_to(images).parts)
        ending = ending.lower()
        files = {
            name: path
            for name, path in files.items()
            if not (name.startswith(prefix) and name.lower().endswith(ending))
        }
    if not files:
        raise UserError(f"{images} is empty: it holds no JPEG, PNG or other image; set dataset.root to one that does")
    return files


def _find_layout(root: Path, labels: Path | None) -> tuple[Path, Path | None]:
    """Return the folder of the images and the path of the labels, also for Cityscapes, PASCAL VOC and Mapillary."""
    images = image_folder(root)
    labels = labels or first_user_path(root, "labels", "annotations.json")
    if labels and not split_label_pattern(labels)[0].exists():
        raise UserError(f"{labels} is missing; set dataset.labels to a folder of PNGs or a COCO JSON")
    if images != root or (labels and labels.is_file()):
        return images, labels
    if labels and (label_folder := split_label_pattern(labels)[0]).is_relative_to(root / "gtFine"):
        return first_existing(root, [f"leftImg8bit/{label_folder.relative_to(root / 'gtFine')}"]) or root, labels
    for images_name, label_names in _LAYOUTS.items():
        if (root / images_name).is_dir() and (found := first_existing(root, label_names)):
            return root / images_name, labels or found
    return root, labels


def folder(
    root: Path,
    labels: Path | None = None,
    ignore: int | str = "auto",
    exif: Exif = "auto",
    crowds: Crowds = "auto",
    groups: Literal["none", "subfolders"] = "none",
) -> ImageDataset:
    """Return the images under `root/images`, or else `root`, with their labels if there are any.

    `labels` defaults to `root/labels` or `root/annotations.json`. See docs/data.md for the other arguments.
    """
    dataset = _read_folder(root, labels, ignore, exif, crowds)
    dataset.groups_subfolders = groups == "subfolders"
    if dataset.groups_subfolders and not any("/" in id_ for id_ in dataset.files):
        raise UserError(f"dataset.groups=subfolders, but no image under {root} lies in a subfolder; remove it")
    return dataset


def _read_folder(root: Path, labels: Path | None, ignore: int | str, exif: Exif, crowds: Crowds) -> ImageDataset:
    """Find the images and their labels, in whichever form those are."""
    if ignore not in ("auto", "none") and not (isinstance(ignore, int) and ignore >= 0):
        raise UserError(f"dataset.ignore={ignore} is not known; give the label value that is void, none or auto")
    images, labels = _find_layout(root, labels)
    in_json = labels is not None and labels.is_file()
    if isinstance(ignore, int) and (in_json or labels is None):
        raise UserError("dataset.ignore applies to label PNGs without a JSON, and there are none; remove it")
    if crowds != "auto" and not in_json:
        raise UserError("dataset.crowds applies to a COCO JSON, and there is none; remove it")
    if labels and in_json:
        return dataset_from_json(labels, images, exif=exif, crowds=crowds)
    image_files = list_images(images, labels)
    if labels is None:
        return ImageDataset(image_files, None, exif=exif)

    paths, notes = pair_labels(image_files, labels, (".png",))
    if images.name == "JPEGImages":  # PASCAL VOC has segmentation labels for only some of its images.
        labelled = {name: path for name, path in paths.items() if path.is_file()}
        if 0 < len(labelled) < len(image_files):
            notes.append(f"Left out, for having no label PNG: {len(image_files) - len(labelled)} of the images.")
            image_files, paths = {name: image_files[name] for name in labelled}, labelled
    pngs, assumptions = png_labels(paths, ignore)
    dataset = ImageDataset(image_files, pngs, "every image needs a label PNG with the same name", exif)
    dataset.notes += notes + assumptions
    return dataset
