"""Images with ground-truth depth: NYU Depth v2 as Marigold evaluates on it, and the user's own."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.arrays import read_plane
from noiseknob.datasets.finding import find_images, first_user_path, image_folder
from noiseknob.datasets.images import open_image
from noiseknob.datasets.label_files import read_class_map
from noiseknob.datasets.listing import Listing, evenly_spaced, first_existing
from noiseknob.datasets.pairing import pair_labels
from noiseknob.datasets.photos import Exif, ImageDataset
from noiseknob.errors import UserError

DepthMap = NDArray[np.float32]  # (rows, cols), in metres; NaN where a pixel is invalid.
DEPTH_SUFFIXES = (".png", ".npy", ".tif", ".tiff", ".pfm")
_VALID_SUFFIXES = ("valid", "validity", "valid_mask", "depth_mask", "depth_valid")
_MASK_SUFFIXES = ("mask", *_VALID_SUFFIXES)  # After a depth file's name.
_FIRST_LOOK = 16  # So many files are checked before any work. The others are checked when they are read.
_MILLIMETRES, _MIN_DEPTH = 1000.0, 1e-5
_FAR_METRES, _FAR_STORED = 1000, 60_000  # A sky lies beyond one of these. The largest float16 is 65,504.
_NYU_SHAPE, _EIGEN_CROP = (480, 640), np.s_[45:471, 41:601]


def read_raw_depth(path: Path) -> NDArray[Any]:
    """Return the values of a depth file as they are stored, before any scaling."""
    if (values := read_plane(path)) is not None:
        return values
    with open_image(path, ("PNG", "TIFF", "PPM")) as image:
        if image.mode[0] not in "IFL" or len(image.getbands()) > 1:
            raise UserError(f"{path} is a colour image, not a depth map; save the depths as a 16-bit PNG or a .npy")
        return np.asarray(image)


def _read_mask(path: Path) -> NDArray[np.bool_]:
    """Return which pixels a file marks as valid, by any value above 0."""
    values = read_plane(path)
    return (read_class_map(path) if values is None else values) > 0


def _check_no_sky(path: Path, depths: NDArray[np.float32], highest_stored: float) -> None:
    """Raise UserError if some of a file's valid depths lie far beyond the rest, as a renderer's sky does."""
    farthest = float(depths.max())
    if farthest < _FAR_METRES and highest_stored < _FAR_STORED:
        return
    rest = depths[depths <= math.sqrt(farthest * float(np.percentile(depths, 1)))]  # The nearer half of the log range.
    is_constant = np.count_nonzero(depths == farthest) > max(1, depths.size / 1000)
    usual = float(np.percentile(rest, 90)) if rest.size else farthest
    if farthest > usual * (10 if is_constant else 100):
        raise UserError(
            f"{path} has depths of {farthest:.6g} m, far beyond most others (up to {usual:.3g} m), as a sky has; set "
            "dataset.max_depth to the metres from which depths are invalid, or to inf to score them all"
        )


@dataclass(frozen=True)
class DepthLabels:
    """One depth file for each item.

    Attributes:
        paths: The files, by item id.
        scale: The file's units per metre. With None, integers are millimetres and floats are metres.
        depth_range: In metres. Depths that are not strictly inside it are invalid.
        masks: The files that mark the valid pixels, by item id, if there are any.
        disparity: Whether the files hold inverse depth.
        checks_sky: Whether to refuse a file with depths far beyond the rest.
    """

    paths: Mapping[str, Path]
    scale: float | None
    depth_range: tuple[float, float]
    masks: Mapping[str, Path] | None = None
    disparity: bool = False
    checks_sky: bool = False

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise UserError(f"dataset.scale must be a finite number above 0, not {self.scale}")

    def files(self, id_: str) -> list[Path]:
        return [self.paths[id_], self.masks[id_]] if self.masks else [self.paths[id_]]

    def record(self, id_: str) -> Any:
        return [self.scale, self.depth_range, *(["disparity"] if self.disparity else [])]

    def read(self, id_: str) -> DepthMap:
        path = self.paths[id_]
        values = read_raw_depth(path)
        if values.itemsize == 1 and self.scale is None:
            raise UserError(
                f"{path} has 8 bits, like a preview of a depth map; save the depths as a 16-bit PNG or a .npy, or set "
                "dataset.scale if these are depths"
            )
        is_integer = values.dtype.kind != "f"
        default_scale = _MILLIMETRES if is_integer else 1
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            scaled = np.asarray(values, np.float64) / (self.scale or default_scale)
            depth = (1 / scaled if self.disparity else scaled).astype(np.float32)
        low, high = self.depth_range
        valid = (depth > low) & (depth < high)
        if is_integer:
            valid &= values != 65535  # What a 16-bit sensor writes when it has no reading.
        if self.masks:
            if (mask := _read_mask(self.masks[id_])).shape != valid.shape:
                raise UserError(f"{self.masks[id_]} differs in size from {path}; save both at one size")
            valid &= mask
        if self.checks_sky and valid.any():
            _check_no_sky(path, depth[valid], 0 if self.disparity else float(values[valid].max()))
        return np.where(valid, depth, np.float32(np.nan))


class NyuLabels(DepthLabels):
    """NYU's depth maps, in which every pixel outside the Eigen crop is invalid."""

    def read(self, id_: str) -> DepthMap:
        depth = super().read(id_)
        if depth.shape != _NYU_SHAPE:
            raise UserError(f"{self.paths[id_]} is not 640×480, as the Eigen crop needs; choose dataset=depth_folder")
        cropped = np.full_like(depth, np.nan)
        cropped[_EIGEN_CROP] = depth[_EIGEN_CROP]
        return cropped


class DepthSet(ImageDataset):
    """Images with depth labels. The images of a subfolder are frames of one scene, unless it holds all the images."""

    kind = "depth"

    def __init__(self, files: Mapping[str, Path], labels: DepthLabels, hint: str, exif: Exif) -> None:
        super().__init__(files, labels, hint, exif)
        self.depth_range = labels.depth_range
        self.groups_subfolders = len({name.rpartition("/")[0] for name in files}) > 1

    def check(self, ids: Sequence[str]) -> None:
        super().check(ids)
        for id_ in evenly_spaced(ids, _FIRST_LOOK):
            self.truth(id_)


def nyu(root: Path, scale: float = _MILLIMETRES) -> DepthSet:
    """Return NYU Depth v2's test split: `test/<scene>/rgb_NNNN.png`, with the raw, unfilled `depth_NNNN.png`."""
    hint = "run `noiseknob download nyu`, or set dataset.root to the unpacked nyu_labeled_extracted.tar"
    split = first_existing(root, ["test", "nyu_labeled_extracted/test"]) or root
    listing = Listing(split)
    frames = listing.photos() if split.is_dir() else {}
    image_files = {name: path for name, path in frames.items() if path.name.startswith("rgb_")}
    if not image_files:
        raise UserError(f"{root / 'test'} is missing, or has no <scene>/rgb_NNNN.png; {hint}")
    depths = {name: listing.find("depth_".join(name.rsplit("rgb_", 1))) for name in image_files}
    dataset = DepthSet(image_files, NyuLabels(depths, scale, (1e-3, 10.0)), hint, "ignore")
    dataset.groups_subfolders = True
    return dataset


def _check_no_masks(paths: Mapping[str, Path], root: Path) -> None:
    """Raise UserError if files that mark the valid pixels lie beside the depths, or in a folder of such a name."""
    for name in evenly_spaced(sorted(paths), _FIRST_LOOK):
        depth = paths[name]
        image_stem = PurePosixPath(name).stem
        for base, suffixes in ((depth.stem, _MASK_SUFFIXES), (image_stem, _VALID_SUFFIXES)):
            names = ("".join(parts) for parts in product([base], "_.", suffixes, DEPTH_SUFFIXES))
            if mask := first_existing(depth.parent, names):
                ending = mask.name.removeprefix(image_stem if mask.name.startswith(image_stem) else base)
                raise _masks_error(mask, depth.parents[name.count("/")] / f"*{ending}")
    if masks := first_user_path(root, *_VALID_SUFFIXES, *(f"{name}s" for name in _VALID_SUFFIXES)):
        raise _masks_error(masks, masks)


def _masks_error(found: Path, setting: Path) -> UserError:
    return UserError(
        f"{found} lies beside the depths, and may mark the valid pixels; set 'dataset.masks={setting}' if it does, or "
        "else dataset.masks=none"
    )


def depth_folder(
    root: Path,
    labels: Path | None = None,
    scale: float | None = None,
    exif: Exif = "auto",
    images: Path | None = None,
    masks: Literal["none"] | Path | None = None,
    max_depth: float | None = None,
    disparity: bool = False,
    white: float | None = None,
) -> DepthSet:
    """Return the images under `images`, `root/images` or `root`, with a depth file for each.

    `labels` is the folder or pattern of the depth files, and defaults to `root/depth`. See docs/data.md for the other
    arguments.
    """
    if max_depth is not None and not max_depth > _MIN_DEPTH:
        raise UserError(f"dataset.max_depth must be above 0, or null, not {max_depth}")
    if (default_images := image_folder(root)) == root:
        default_images = first_user_path(root, "rgb", "color") or root
    images, labels = images or default_images, labels or first_user_path(root, "depth", "depths", "labels")
    if labels is None:
        raise UserError(
            f"{root / 'depth'} is missing, like depths/ and labels/, and {Listing(root).contents()}; name the depth "
            "files with dataset.labels"
        )
    mask_files = masks if isinstance(masks, Path) else None
    files, notes = find_images(images, "dataset.images", [labels, mask_files])
    pairs = pair_labels(files, labels, [DEPTH_SUFFIXES], "dataset.labels", images)
    if masks is None:
        _check_no_masks(pairs.found, root)
    valid = pair_labels(files, mask_files, [DEPTH_SUFFIXES], "dataset.masks", images).paths if mask_files else None
    depths = DepthLabels(pairs.paths, scale, (_MIN_DEPTH, max_depth or math.inf), valid, disparity, max_depth is None)
    dataset = DepthSet(files, depths, "every image needs a depth file, and a mask if any has one", exif)
    dataset.notes += notes + pairs.notes
    with suppress(UserError):
        if scale is None and not disparity and read_raw_depth(min(pairs.found.values())).dtype.kind != "f":
            dataset.notes.append("Depths in whole numbers were read as millimetres (dataset.scale=1000).")
    if dataset.groups_subfolders:
        dataset.notes.append("The images of a subfolder count as one scene, and are resampled together.")
    return dataset.with_white(white)
