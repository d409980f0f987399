"""Reads photos and label PNGs as users save them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import kornia_rs
import numpy as np
from PIL import Image, ImageFile, ImageOps

from noiseknob.datasets.base import IdMap, Picture
from noiseknob.errors import UserError

MAX_PIXELS = 80_000_000
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif", ".heic", ".heif")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")


@contextmanager
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    too_large = UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels; scale it down")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise UserError(f"{path} is missing; restore it") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is cut off, or is not one of {', '.join(_FORMATS)}; replace or convert it") from None
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} is cut off or damaged ({error}); replace it") from error


def read_photo(path: Path, upright: bool = False) -> Picture:
    """8-bit RGB. `upright` follows the EXIF tag, which annotations do not."""
    with opened(path) as stored:
        image = ImageOps.exif_transpose(stored) if upright else stored
        if image.mode == "F":
            raise UserError(f"{path} holds floating-point pixels of unknown range; save it with 8 or 16 bits")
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


def read_ids(path: Path) -> IdMap:
    with opened(path) as image:
        if image.format != "PNG" or image.tile[0].args != "RGB":
            return colour_ids(image)
        # COCO's own form, on which kornia takes a third of Pillow's time. Each id is then the first 3 of 4 bytes.
        rows, cols, content = image.height, image.width, path.read_bytes()
        try:
            colours = kornia_rs.io.decode_image_png_u8(content, (rows, cols), "rgb")
        except Exception as error:  # It raises nothing narrower.
            raise ValueError(error) from error
        packed = np.append(colours, np.uint8(0))
        return np.ndarray((rows, cols), "<u4", packed, strides=(3 * cols, 3)) & np.uint32(0xFFFFFF)


def id_colours(ids: IdMap) -> Image.Image:
    """The inverse of `colour_ids`."""
    return Image.frombytes("RGB", ids.shape[::-1], ids.astype("<u4").tobytes(), "raw", "RGBX")
