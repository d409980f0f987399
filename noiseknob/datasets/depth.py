"""Images with ground-truth depth: NYU Depth v2 as Marigold evaluates on it, and the user's own."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.folder import first_user_path, image_folder, list_images
from noiseknob.datasets.images import MAX_PIXELS, open_image
from noiseknob.datasets.listing import Listing, first_existing, pair_labels, split_label_pattern
from noiseknob.datasets.photos import Exif, ImageDataset
from noiseknob.errors import UserError, one_line

DepthMap = NDArray[np.float32]  # (rows, cols), in metres; NaN where a pixel is invalid.
_DEPTH_SUFFIXES = (".png", ".npy", ".tif", ".tiff", ".pfm")
_MILLIMETRES = 1000.0
_NYU_SHAPE, _EIGEN_CROP = (480, 640), np.s_[45:471, 41:601]


def _read_npy(path: Path) -> NDArray[Any]:
    """Return the 2-D array in a .npy file, memory-mapped. Its size is checked from the header first."""
    try:
        with path.open("rb") as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape = np.lib.format.read_array_header_1_0(file)[0]
            else:
                shape = np.lib.format.read_array_header_2_0(file)[0]
        if math.prod(shape) > MAX_PIXELS:
            raise UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels; scale it down")
        array: NDArray[Any] = np.load(path, "r", allow_pickle=False)
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is cut off, or is not a numeric array ({one_line(error)}); save it again") from error
    if array.ndim > 2:
        array = array.squeeze()
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        raise UserError(f"{path} holds {array.dtype} of shape {array.shape}; save one number for each pixel")
    return array


def _read_raw_depth(path: Path) -> NDArray[Any]:
    """Return the values of a depth file as they are stored, before any scaling."""
    if path.suffix.lower() == ".npy":
        return _read_npy(path)
    with open_image(path, ("PNG", "TIFF", "PPM")) as image:
        if image.mode[0] not in "IFL" or len(image.getbands()) > 1:
            raise UserError(f"{path} is a colour image, not a depth map; save the depths as a 16-bit PNG or a .npy")
        return np.asarray(image)


@dataclass(frozen=True)
class DepthLabels:
    """One depth file for each item.

    Attributes:
        paths: The files, by item id.
        scale: The file's units per metre. With None, integers are millimetres and floats are metres.
        depth_range: In metres. Depths that are not strictly inside it are invalid.
    """

    paths: Mapping[str, Path]
    scale: float | None
    depth_range: tuple[float, float]

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise UserError(f"dataset.scale must be a finite number above 0, not {self.scale}")

    def files(self, id_: str) -> list[Path]:
        return [self.paths[id_]]

    def record(self, id_: str) -> Any:
        return [self.scale, self.depth_range]

    def read(self, id_: str) -> DepthMap:
        values = _read_raw_depth(self.paths[id_])
        if values.itemsize == 1 and self.scale is None:
            raise UserError(
                f"{self.paths[id_]} has 8 bits, like a preview of a depth map; save the depths as a 16-bit PNG or a "
                ".npy, or set dataset.scale if these are depths"
            )
        is_integer = values.dtype.kind != "f"
        default_scale = _MILLIMETRES if is_integer else 1
        with np.errstate(over="ignore", invalid="ignore"):
            depth = (np.asarray(values, np.float64) / (self.scale or default_scale)).astype(np.float32)
        low, high = self.depth_range
        valid = (depth > low) & (depth < high)
        if is_integer:
            valid &= values != 65535  # What a 16-bit sensor writes when it has no reading.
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


def depth_folder(root: Path, labels: Path | None = None, scale: float | None = None, exif: Exif = "auto") -> DepthSet:
    """Return the images under `root/images`, or else `root`, with a depth file for each.

    `labels` is the folder of the depth files, and defaults to `root/depth`.
    """
    images = image_folder(root)
    labels = labels or first_user_path(root, "depth", "depths", "labels") or root / "depth"
    if not split_label_pattern(labels)[0].is_dir():
        raise UserError(f"{labels} is missing; put a depth file for each image there, or set dataset.labels")
    if images == root:
        images = first_user_path(root, "rgb", "color") or root
    image_files = list_images(images, labels)
    paths, notes = pair_labels(image_files, labels, _DEPTH_SUFFIXES)
    hint = "every image needs a depth file with the same name"
    dataset = DepthSet(image_files, DepthLabels(paths, scale, (1e-5, math.inf)), hint, exif)
    dataset.notes += notes
    with suppress(UserError):
        if scale is None and _read_raw_depth(paths[min(paths)]).dtype.kind != "f":
            dataset.notes.append("Depths in whole numbers were read as millimetres (dataset.scale=1000).")
    if dataset.groups_subfolders:
        dataset.notes.append("The images of a subfolder count as one scene, and are resampled together.")
    return dataset
