"""The user's own photos: plain, with label PNGs, or with a COCO JSON."""

from pathlib import Path

from noiseknob.datasets.annotations import Crowds
from noiseknob.datasets.coco import json_photos
from noiseknob.datasets.listing import Listing, first_existing, holds_outputs, label_files, label_folder
from noiseknob.datasets.photos import Exif, PhotoSet
from noiseknob.datasets.png_labels import png_labels
from noiseknob.errors import UserError

_VOC_LABELS = ("SegmentationObjectPNG", "SegmentationObject", "SegmentationClassPNG", "SegmentationClass")
_MAPILLARY_LABELS = (
    "v2.0/panoptic/panoptic_2020.json",
    "v1.2/panoptic/panoptic_2018.json",
    "panoptic/panoptic_2018.json",
)
# Published layouts: the folder of photos, and where its labels may be.
_LAYOUTS = {
    "leftImg8bit/val": ["gtFine/val"],
    "JPEGImages": list(_VOC_LABELS),
    "validation/images": [f"validation/{name}" for name in _MAPILLARY_LABELS],
}


def users_own(root: Path, *names: str) -> Path | None:
    """The first of these under `root` that is more than the `paths.out` of an earlier run."""
    paths = (root / name for name in names if (root / name).exists())
    return next((path for path in paths if not holds_outputs(path) or Listing(path).photos()), None)


def photo_folder(root: Path) -> Path:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; set dataset.root to the folder that holds the photos")
    images = users_own(root, "images")
    return images if images and images.is_dir() else root


def photos_under(images: Path, labels: Path | None = None) -> dict[str, Path]:
    """Without the label files, where those are among them."""
    photos = Listing(images).photos()
    if labels and labels.is_relative_to(images):
        folder, ending = label_folder(labels)
        if folder == images and not ending:
            raise UserError(
                f"{labels} is also the folder of the photos; name the labels' ending, as in "
                f"'dataset.labels={labels}/*_mask.png'"
            )
        start = "".join(f"{part}/" for part in folder.relative_to(images).parts)
        ending = ending.lower()
        photos = {
            name: path
            for name, path in photos.items()
            if not (name.startswith(start) and name.lower().endswith(ending))
        }
    if not photos:
        raise UserError(f"{images} is empty: it holds no JPEG, PNG or other photo; set dataset.root to one that does")
    return photos


def _layout(root: Path, labels: Path | None) -> tuple[Path, Path | None]:
    """The folder of the photos, and the labels."""
    images = photo_folder(root)
    labels = labels or users_own(root, "labels", "annotations.json")
    if labels and not label_folder(labels)[0].exists():
        raise UserError(f"{labels} is missing; set dataset.labels to a folder of PNGs or a COCO JSON")
    if images != root or (labels and labels.is_file()):
        return images, labels
    if labels and (place := label_folder(labels)[0]).is_relative_to(root / "gtFine"):
        return first_existing(root, [f"leftImg8bit/{place.relative_to(root / 'gtFine')}"]) or root, labels
    for photos, places in _LAYOUTS.items():
        if (root / photos).is_dir() and (found := first_existing(root, places)):
            return root / photos, labels or found
    return root, labels


def folder(
    root: Path, labels: Path | None = None, ignore: int | str = "auto", exif: Exif = "auto", crowds: Crowds = "auto"
) -> PhotoSet:
    """Photos under `root/images`, or else `root`. `labels` defaults to `root/labels` or `root/annotations.json`."""
    if ignore not in ("auto", "none") and not (isinstance(ignore, int) and ignore >= 0):
        raise UserError(f"dataset.ignore={ignore} is not known; give the label value that is void, none or auto")
    images, labels = _layout(root, labels)
    in_json = labels is not None and labels.is_file()
    if isinstance(ignore, int) and (in_json or labels is None):
        raise UserError("dataset.ignore applies to label PNGs without a JSON, and there are none; remove it")
    if crowds != "auto" and not in_json:
        raise UserError("dataset.crowds applies to a COCO JSON, and there is none; remove it")
    if labels and in_json:
        return json_photos(labels, images, exif=exif, crowds=crowds)
    photos = photos_under(images, labels)
    if labels is None:
        return PhotoSet(photos, None, exif=exif)

    paths, notes = label_files(photos, labels, (".png",))
    labelled = {name: path for name, path in paths.items() if path.is_file()} if images.name == "JPEGImages" else {}
    if 0 < len(labelled) < len(photos):  # PASCAL VOC outlines only some of its photos.
        notes.append(f"Left out, for having no label PNG: {len(photos) - len(labelled)} of the images.")
        photos, paths = {name: photos[name] for name in labelled}, labelled
    pngs, assumed = png_labels(paths, ignore)
    result = PhotoSet(photos, pngs, "every photo needs a label PNG of its own name", exif)
    result.notes += notes + assumed
    return result
