"""Reads photos and label PNGs as users save them."""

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
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif", ".heic", ".heif")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")


@contextmanager
def opened(path: Path, formats: tuple[str, ...] = _FORMATS) -> Iterator[ImageFile.ImageFile]:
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


class Turn(NamedTuple):
    """A photo's width and height, without and with its EXIF tag."""

    stored: tuple[int, int]
    upright: tuple[int, int]


def turn_of(path: Path) -> Turn | None:
    """None unless the tag turns or mirrors the photo. Pillow gives a TIFF upright in any case."""
    with opened(path) as image:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # A PNG's own method decodes it all.
        if image.format == "TIFF" or orientation not in range(2, 9):
            return None
        return Turn(image.size, (image.height, image.width) if orientation in range(5, 9) else image.size)


def read_photo(path: Path, upright: bool = False) -> Picture:
    """8-bit RGB. `upright` follows the EXIF tag."""
    with opened(path) as stored:
        return rgb_pixels(ImageOps.exif_transpose(stored) if upright else stored, str(path))


def rgb_pixels(image: Image.Image, name: str) -> Picture:
    """Return an image of any mode as 8-bit RGB. `name` stands for it in error messages."""
    if image.mode == "F":
        raise UserError(f"{name} holds floating-point pixels of unknown range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGBA" if "transparency" in image.info else image.mode).convert("RGB"))


def colour_ids(image: Image.Image) -> IdMap:
    """R + 256 G + 65536 B. Grey levels are ids as they stand."""
    if image.mode in ("1", "L", "LA"):
        return np.asarray(image.getchannel(0), np.uint8)
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint32)
    if image.mode == "P":
        image = image.convert("RGBA")
    packed = image.tobytes("raw", "RGBA" if image.mode == "RGBA" else "RGBX")
    return np.frombuffer(packed, "<u4").reshape(image.height, image.width) & np.uint32(0xFFFFFF)


def _decode(path: Path, image: Image.Image, bits: int) -> NDArray[Any]:
    """A colour PNG's channels. kornia takes a third of Pillow's time, and keeps all 16 bits."""
    decode = kornia_rs.io.decode_image_png_u8 if bits == 8 else kornia_rs.io.decode_image_png_u16
    content = path.read_bytes()
    try:
        return np.asarray(decode(content, (image.height, image.width), image.mode.lower()))
    except Exception as error:  # It raises nothing narrower.
        raise ValueError(error) from error


def _packed(colours: NDArray[np.uint8]) -> IdMap:
    rows, cols, _ = colours.shape
    padded = np.append(colours, np.uint8(0))  # Each id is the first 3 of 4 bytes.
    return np.ndarray((rows, cols), "<u4", padded, strides=(3 * cols, 3)) & np.uint32(0xFFFFFF)


def _deep_ids(colours: NDArray[np.uint16]) -> IdMap | None:
    """From 16 bits a channel, if they are grey levels, or 8-bit colours that were stored wider."""
    high, low = (colours >> 8).astype(np.uint8), colours.astype(np.uint8)
    if not high.any() or (high == low).all():
        return _packed(low)
    if (colours == colours[..., :1]).all():
        return np.ascontiguousarray(colours[..., 0])
    return None if low.any() else _packed(high)


def label_ids(image: ImageFile.ImageFile, path: Path) -> IdMap:
    """The ids of the label file `path`, which is open as `image`."""
    if image.format in ("JPEG", "MPO", "AVIF"):
        raise UserError(f"{path} is really a {image.format} file, whose compression blurs ids; export it as a PNG")
    form = str(image.tile[0].args) if image.format == "PNG" else ""
    if form == "RGB":  # COCO's own.
        return _packed(_decode(path, image, 8))
    if form not in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return colour_ids(image)
    ids = None if form == "LA;16B" else _deep_ids(_decode(path, image, 16)[..., :3])
    if ids is None:
        raise UserError(f"{path} has several channels of 16 bits; save the ids as 16-bit grey, or as 8-bit RGB")
    return ids


def read_ids(path: Path) -> IdMap:
    """Return the id map of a label file."""
    # COCO's own form, 8-bit RGB, skips Pillow. Whatever is wrong with a file is reported below.
    with suppress(Exception):
        content = path.read_bytes()
        cols, rows, bits, colour_type = struct.unpack_from(">IIBB", content, 16)
        if (bits, colour_type) == (8, 2) and rows * cols <= MAX_PIXELS:
            return _packed(np.asarray(kornia_rs.io.decode_image_png_u8(content, (rows, cols), "rgb")))
    with opened(path) as image:
        return label_ids(image, path)


def id_colours(ids: IdMap) -> Image.Image:
    """The inverse of `colour_ids`."""
    return Image.frombytes("RGB", ids.shape[::-1], ids.astype("<u4").tobytes(), "raw", "RGBX")


def id_png(ids: IdMap) -> bytes:
    """Return an id map as a PNG in COCO's colours, with each row stored as its difference from the row above.

    It takes a tenth of the time of Pillow's or kornia's encoder, with which `noiseknob export` takes twice as long.
    """
    rows, cols = ids.shape
    colours = np.frombuffer(id_colours(ids).tobytes(), np.uint8).reshape(rows, 3 * cols)
    lines = np.empty((rows, 1 + 3 * cols), np.uint8)
    lines[:, 0], lines[0, 1:] = 2, colours[0]  # 2 is PNG's number for that filter.
    np.subtract(colours[1:], colours[:-1], out=lines[1:, 1:])
    file = io.BytesIO(b"\x89PNG\r\n\x1a\n")
    file.seek(0, io.SEEK_END)
    header = struct.pack(">IIBBBBB", cols, rows, 8, 2, 0, 0, 0)  # 8-bit RGB.
    for name, content in ((b"IHDR", header), (b"IDAT", isal_zlib.compress(lines, 1)), (b"IEND", b"")):
        PngImagePlugin.putchunk(file, name, content)
    return file.getvalue()
