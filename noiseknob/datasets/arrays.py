"""Reads the files that hold numbers of any type: TIFFs, as microscopes and ImageJ write them, and .npy arrays."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import MAX_PIXELS, too_many_pixels
from noiseknob.errors import UserError, one_line

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_CHANNELS = 3
_MAX_NUMBERS = 8 * MAX_PIXELS  # In a .npy file of several planes, such as probabilities.
_AXIS_NAMES = {"Z": "a stack of {} slices", "T": "a time series of {} frames"}
_UNNAMED_AXES = "QI"  # tifffile's letters for pages that the file does not describe.
# For each TIFF orientation: the steps along the rows and the columns, after any swap of the axes.
_FLIPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}


def read_npy(path: Path) -> NDArray[Any]:
    """Return the numeric array in a .npy file, memory-mapped. Axes of length 1 are dropped if there are over two."""
    try:
        with path.open("rb") as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape = np.lib.format.read_array_header_1_0(file)[0]
            else:
                shape = np.lib.format.read_array_header_2_0(file)[0]
        if math.prod(sorted(shape)[-2:]) > MAX_PIXELS or math.prod(shape) > _MAX_NUMBERS:
            raise too_many_pixels(path)
        array: NDArray[Any] = np.load(path, "r", allow_pickle=False)
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is cut off, or is not a numeric array ({one_line(error)}); save it again") from error
    return array.squeeze() if array.ndim > 2 else array


def is_tiff(path: Path) -> bool:
    """Return whether a file is a TIFF, whatever its name. A file that cannot be read is none."""
    try:
        with path.open("rb") as file:
            return file.read(4) in _TIFF_SIGNATURES
    except OSError:
        return False


class Tiff:
    """An open TIFF file that holds one image. It raises UserError for a stack, a time series or too many channels.

    Attributes:
        size: The upright image's width and height.
        dtype: The type of its numbers.
        has_alpha: Whether its last channel is the opacity.
        has_channels: Whether its channels are separate grey images, and not colours.
        is_plain: Whether it is one page of at most 8 bits, in a form that Pillow reads.
    """

    def __init__(self, path: Path, file: Any) -> None:
        self._series = file.series[0]
        page, lengths = self._series.keyframe, dict(zip(self._series.axes, self._series.shape, strict=True))
        rows, cols, samples = lengths.pop("Y"), lengths.pop("X"), lengths.pop("S", 1)
        if rows * cols > MAX_PIXELS:
            raise too_many_pixels(path)
        if (separate := sum(other.shape == self._series.shape for other in file.series)) > 1:
            raise UserError(f"{path} is a stack of {separate} images; save each as a file of its own")
        pages = {axis: length for axis, length in lengths.items() if length > 1}
        for axis, length in pages.items():
            is_channels = axis == "C" or (axis in _UNNAMED_AXES and length <= _MAX_CHANNELS)
            if not is_channels or samples > 1:
                what = _AXIS_NAMES.get(axis, "a stack of {} images").format(length)
                raise UserError(f"{path} is {what}; save each as a file of its own, or project them into one")
        is_grey = page.photometric in (0, 1)
        self.has_alpha = any(extra in (1, 2) for extra in page.extrasamples)
        self.dtype = self._series.dtype
        self.is_plain = not pages and page.bitspersample <= 8 and self.dtype.kind in "ub"
        self.is_plain &= not is_grey or samples == 1 + self.has_alpha
        self.is_plain |= page.photometric == 5  # CMYK, of any depth.
        channels = math.prod(pages.values()) * (samples - self.has_alpha)
        if channels > _MAX_CHANNELS and (is_grey or pages):
            raise UserError(f"{path} has {channels} channels; save a copy with up to {_MAX_CHANNELS} of them")
        self.has_channels = channels > 1 and (is_grey or bool(pages))
        self._orientation = int(page.tags.valueof("Orientation", 1))
        self.size = (rows, cols) if self._orientation in range(5, 9) else (cols, rows)

    def channels(self) -> NDArray[Any]:
        """Return the upright image as (rows, cols, channels)."""
        axes = self._series.axes
        array = np.moveaxis(self._series.asarray(), (axes.index("Y"), axes.index("X")), (0, 1))
        array = array.reshape(*array.shape[:2], -1)[..., : _MAX_CHANNELS + self.has_alpha]
        if self._orientation in range(5, 9):
            array = array.swapaxes(0, 1)
        row_step, col_step = _FLIPS.get(self._orientation, (1, 1))
        return array[::row_step, ::col_step]


@contextmanager
def open_tiff(path: Path) -> Iterator[Tiff]:
    """Open a TIFF file. Raise UserError if it is damaged, also while it is decoded inside the `with` block."""
    import tifffile

    tifffile.logger().disabled = True  # What it logs about a damaged file is raised too.
    try:
        with tifffile.TiffFile(path) as file:
            yield Tiff(path, file)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each codec has an error of its own.
        raise UserError(f"{path} is cut off or damaged ({one_line(error)}); replace it") from error


def read_plane(path: Path) -> NDArray[Any] | None:
    """Return the 2-D array in a .npy file, or in a TIFF that is not plain. Return None for any other file."""
    if path.suffix.lower() == ".npy":
        array = read_npy(path)
    elif is_tiff(path):
        with open_tiff(path) as tiff:
            if tiff.is_plain:
                return None
            array = tiff.channels()
        array = array[..., 0] if array.shape[2] == 1 else array
    else:
        return None
    if array.ndim != 2 or array.dtype.kind not in "fiub":
        raise UserError(f"{path} holds {array.dtype} of shape {array.shape}; save one number for each pixel")
    return array
