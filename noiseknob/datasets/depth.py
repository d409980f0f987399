"""Photos with true depth: NYU Depth v2 as Marigold evaluates on it, and the user's own."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.folder import photo_folder, photos_under, users_own
from noiseknob.datasets.images import MAX_PIXELS, opened
from noiseknob.datasets.listing import Listing, first_existing, label_files, label_folder
from noiseknob.datasets.photos import Exif, PhotoSet
from noiseknob.errors import UserError, one_line

DepthMap = NDArray[np.float32]  # (rows, cols), in metres; NaN where a pixel is invalid.
_TYPES = (".png", ".npy", ".tif", ".tiff", ".pfm")
_MILLIMETRES = 1000.0
_NYU_SHAPE, _EIGEN_CROP = (480, 640), np.s_[45:471, 41:601]


def _read_array(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            shape = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)[0]
        if math.prod(shape) > MAX_PIXELS:
            raise UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels; scale it down")
        array: NDArray[Any] = np.load(path, "r", allow_pickle=False)
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is cut off, or is no array of numbers ({one_line(error)}); save it again") from error
    if array.ndim > 2:
        array = array.squeeze()
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        raise UserError(f"{path} holds {array.dtype} of shape {array.shape}; save one number for each pixel")
    return array


def _read_values(path: Path) -> NDArray[Any]:
    if path.suffix.lower() == ".npy":
        return _read_array(path)
    with opened(path, ("PNG", "TIFF", "PPM")) as image:
        if image.mode[0] not in "IFL" or len(image.getbands()) > 1:
            raise UserError(f"{path} is a picture of depth, in colour; save the depths as a 16-bit PNG or a .npy")
        return np.asarray(image)


@dataclass(frozen=True)
class DepthLabels:
    paths: Mapping[str, Path]
    scale: float | None  # The file's units in a metre. None: whole numbers are millimetres, and the rest metres.
    depth_range: tuple[float, float]

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise UserError(f"dataset.scale must be a finite number above 0, not {self.scale}")

    def files(self, id_: str) -> list[Path]:
        return [self.paths[id_]]

    def record(self, id_: str) -> Any:
        return [self.scale, self.depth_range]

    def read(self, id_: str) -> DepthMap:
        values = _read_values(self.paths[id_])
        if values.itemsize == 1 and self.scale is None:
            raise UserError(
                f"{self.paths[id_]} has 8 bits, like a picture of depth; save the depths as a 16-bit PNG or a .npy, "
                "or set dataset.scale if these are depths"
            )
        whole = values.dtype.kind != "f"
        with np.errstate(over="ignore", invalid="ignore"):
            depth = (np.asarray(values, np.float64) / (self.scale or (_MILLIMETRES if whole else 1))).astype(np.float32)
        low, high = self.depth_range
        valid = (depth > low) & (depth < high)
        if whole:
            valid &= values != 65535  # What a 16-bit sensor writes when it has no reading.
        return np.where(valid, depth, np.float32(np.nan))


class NyuLabels(DepthLabels):
    def read(self, id_: str) -> DepthMap:
        depth = super().read(id_)
        if depth.shape != _NYU_SHAPE:
            raise UserError(f"{self.paths[id_]} is not 640×480, as the Eigen crop needs; choose dataset=depth_folder")
        cropped = np.full_like(depth, np.nan)
        cropped[_EIGEN_CROP] = depth[_EIGEN_CROP]
        return cropped


class DepthSet(PhotoSet):
    """The photos of one subfolder are frames of one scene, unless that folder holds them all."""

    kind = "depth"

    def __init__(self, photos: Mapping[str, Path], labels: DepthLabels, hint: str, exif: Exif) -> None:
        super().__init__(photos, labels, hint, exif)
        self.depth_range = labels.depth_range
        self.has_scenes = len({name.rpartition("/")[0] for name in photos}) > 1

    def describe(self, id_: str) -> dict[str, Any]:
        return {"group": (self.has_scenes and id_.rpartition("/")[0]) or id_}


def nyu(root: Path, scale: float = _MILLIMETRES) -> DepthSet:
    """The test split, as `test/<scene>/rgb_NNNN.png` with the raw, unfilled `depth_NNNN.png`."""
    hint = "run `noiseknob download nyu`, or set dataset.root to the unpacked nyu_labeled_extracted.tar"
    split = first_existing(root, ["test", "nyu_labeled_extracted/test"]) or root
    listing = Listing(split)
    frames = listing.photos() if split.is_dir() else {}
    photos = {name: path for name, path in frames.items() if path.name.startswith("rgb_")}
    if not photos:
        raise UserError(f"{root / 'test'} is missing, or has no <scene>/rgb_NNNN.png; {hint}")
    depths = {name: listing.find("depth_".join(name.rsplit("rgb_", 1))) for name in photos}
    result = DepthSet(photos, NyuLabels(depths, scale, (1e-3, 10.0)), hint, "ignore")
    result.has_scenes = True
    return result


def depth_folder(root: Path, labels: Path | None = None, scale: float | None = None, exif: Exif = "auto") -> DepthSet:
    """Photos under `root/images`, or else `root`. `labels` defaults to `root/depth`."""
    images = photo_folder(root)
    labels = labels or users_own(root, "depth", "depths", "labels") or root / "depth"
    if not label_folder(labels)[0].is_dir():
        raise UserError(f"{labels} is missing; put a depth file for each photo there, or set dataset.labels")
    if images == root:
        images = users_own(root, "rgb", "color") or root
    photos = photos_under(images, labels)
    paths, notes = label_files(photos, labels, _TYPES)
    result = DepthSet(
        photos, DepthLabels(paths, scale, (1e-5, math.inf)), "every photo needs a depth file of its own name", exif
    )
    result.notes += notes
    with suppress(UserError):
        if scale is None and _read_values(paths[min(paths)]).dtype.kind != "f":
            result.notes.append("Depths in whole numbers were read as millimetres (dataset.scale=1000).")
    if result.has_scenes:
        result.notes.append("The photos of a subfolder count as one scene, and are resampled together.")
    return result
