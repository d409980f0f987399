"""Reads input images and label PNGs in the many forms in which users save them, and writes id maps."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import kornia_rs
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

from noiseknob.datasets.base import IdMap, Picture
from noiseknob.errors import UserError

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif", ".heic", ".heif")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")


@contextmanager
def open_image(path: Path, formats: tuple[str, ...] = _FORMATS) -> Iterator[ImageFile.ImageFile]:
    """Open an image with Pillow. Raise UserError if it is missing, too large, damaged or not one of `formats`.

    Errors that occur while the pixels are decoded inside the `with` block are converted too.
    """
    too_large = UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels; scale it down")
    try:
        with Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise UserError(f"{path} is missing; restore it") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is cut off, or is not one of {', '.join(formats)}; replace or convert it") from None
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} is cut off or damaged ({error}); replace it") from error


class ExifSizes(NamedTuple):
    """An image's (width, height) as it is stored, and after its EXIF orientation is applied."""

    stored: tuple[int, int]
    upright: tuple[int, int]


def exif_sizes(path: Path) -> ExifSizes | None:
    """Return an image's stored and upright sizes, or None if its EXIF tag neither rotates nor mirrors it.

    A TIFF gives None, because Pillow always returns it upright.
    """
    with open_image(path) as image:
        # The base class's method is used because the PNG subclass decodes the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if image.format == "TIFF" or orientation not in range(2, 9):
            return None
        swaps_axes = orientation in range(5, 9)
        return ExifSizes(image.size, (image.height, image.width) if swaps_axes else image.size)


def read_image(path: Path, upright: bool = False) -> Picture:
    """Return an image file as 8-bit RGB. With `upright`, its EXIF orientation is applied."""
    with open_image(path) as stored:
        return rgb_pixels(ImageOps.exif_transpose(stored) if upright else stored, str(path))


def rgb_pixels(image: Image.Image, name: str) -> Picture:
    """Return an image of any mode as 8-bit RGB. `name` stands for it in error messages."""
    if image.mode == "F":
        raise UserError(f"{name} holds floating-point pixels of unknown range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGBA" if "transparency" in image.info else image.mode).convert("RGB"))


def colour_ids(image: Image.Image) -> IdMap:
    """Return an image's colours as the ids R + 256 G + 65536 B. In a grey image, the levels are the ids."""
    if image.mode in ("1", "L", "LA"):
        return np.asarray(image.getchannel(0), np.uint8)
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint32)
    if image.mode == "P":
        image = image.convert("RGBA")
    packed = image.tobytes("raw", "RGBA" if image.mode == "RGBA" else "RGBX")
    return np.frombuffer(packed, "<u4").reshape(image.height, image.width) & np.uint32(0xFFFFFF)


def _decode_colour_png(path: Path, image: Image.Image, bits: int) -> NDArray[Any]:
    """Return the channels of the colour PNG `path`, which is open as `image` and has 8 or 16 `bits` per channel.

    kornia takes a third of Pillow's time, and keeps all 16 bits.
    """
    decode = kornia_rs.io.decode_image_png_u8 if bits == 8 else kornia_rs.io.decode_image_png_u16
    content = path.read_bytes()
    try:
        return np.asarray(decode(content, (image.height, image.width), image.mode.lower()))
    except Exception as error:  # kornia raises no more specific type.
        raise ValueError(error) from error


def _ids_from_rgb(colours: NDArray[np.uint8]) -> IdMap:
    """Return the ids R + 256 G + 65536 B of an array with the shape (rows, cols, 3)."""
    rows, cols, _ = colours.shape
    padded = np.append(colours, np.uint8(0))  # Each id is the first 3 of 4 bytes.
    return np.ndarray((rows, cols), "<u4", padded, strides=(3 * cols, 3)) & np.uint32(0xFFFFFF)


def _ids_from_rgb16(colours: NDArray[np.uint16]) -> IdMap | None:
    """Return the ids of 16-bit RGB that holds grey levels or widened 8-bit colours. Return None for anything else."""
    high, low = (colours >> 8).astype(np.uint8), colours.astype(np.uint8)
    if not high.any() or (high == low).all():
        return _ids_from_rgb(low)
    if (colours == colours[..., :1]).all():
        return np.ascontiguousarray(colours[..., 0])
    return None if low.any() else _ids_from_rgb(high)


def label_ids(image: ImageFile.ImageFile, path: Path) -> IdMap:
    """Return the id map of the label file `path`, which is open as `image`."""
    if image.format in ("JPEG", "MPO", "AVIF"):
        raise UserError(f"{path} is really a {image.format} file, whose compression blurs ids; export it as a PNG")
    raw_mode = str(image.tile[0].args) if image.format == "PNG" else ""
    if raw_mode == "RGB":  # COCO's format.
        return _ids_from_rgb(_decode_colour_png(path, image, 8))
    if raw_mode not in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return colour_ids(image)
    ids = None if raw_mode == "LA;16B" else _ids_from_rgb16(_decode_colour_png(path, image, 16)[..., :3])
    if ids is None:
        raise UserError(f"{path} has several channels of 16 bits; save the ids as 16-bit grey, or as 8-bit RGB")
    return ids


def read_ids(path: Path) -> IdMap:
    """Return the id map of a label file."""
    # COCO's format, 8-bit RGB, skips Pillow. Whatever is wrong with a file is reported below.
    with suppress(Exception):
        content = path.read_bytes()
        cols, rows, bits, colour_type = struct.unpack_from(">IIBB", content, 16)
        if (bits, colour_type) == (8, 2) and rows * cols <= MAX_PIXELS:
            return _ids_from_rgb(np.asarray(kornia_rs.io.decode_image_png_u8(content, (rows, cols), "rgb")))
    with open_image(path) as image:
        return label_ids(image, path)


def ids_to_image(ids: IdMap) -> Image.Image:
    """Return an id map as an RGB image in COCO's colours. This is the inverse of `colour_ids`."""
    return Image.frombytes("RGB", ids.shape[::-1], ids.astype("<u4").tobytes(), "raw", "RGBX")


def encode_id_png(ids: IdMap) -> bytes:
    """Return an id map as a PNG in COCO's colours, with each row stored as its difference from the row above.

    It takes a tenth of the time of Pillow's or kornia's encoder, with which `noiseknob export` takes twice as long.
    """
    rows, cols = ids.shape
    colours = np.frombuffer(ids_to_image(ids).tobytes(), np.uint8).reshape(rows, 3 * cols)
    lines = np.empty((rows, 1 + 3 * cols), np.uint8)
    lines[:, 0], lines[0, 1:] = 2, colours[0]  # 2 is PNG's number for that filter.
    np.subtract(colours[1:], colours[:-1], out=lines[1:, 1:])
    file = io.BytesIO(b"\x89PNG\r\n\x1a\n")
    file.seek(0, io.SEEK_END)
    header = struct.pack(">IIBBBBB", cols, rows, 8, 2, 0, 0, 0)  # 8-bit RGB.
    for name, content in ((b"IHDR", header), (b"IDAT", isal_zlib.compress(lines, 1)), (b"IEND", b"")):
        PngImagePlugin.putchunk(file, name, content)
    return file.getvalue()
