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

from noiseknob.datasets.arrays import is_tiff, open_tiff
from noiseknob.datasets.base import MAX_ID, MAX_PIXELS, IdMap, Picture, too_many_pixels
from noiseknob.errors import UserError

WHITE_16 = 65535
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif", ".heic", ".heif")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")


@contextmanager
def open_image(path: Path, formats: tuple[str, ...] = _FORMATS) -> Iterator[ImageFile.ImageFile]:
    """Open an image with Pillow. Raise UserError if it is missing, too large, damaged or not one of `formats`.

    Errors that occur while the pixels are decoded inside the `with` block are converted too.
    """
    try:
        with Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_many_pixels(path)
            yield image
    except Image.DecompressionBombError:
        raise too_many_pixels(path) from None
    except FileNotFoundError:
        raise UserError(f"{path} is missing; restore it") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is cut off, or is not one of {', '.join(formats)}; replace or convert it") from None
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} is cut off or damaged ({error}); replace it") from error


class ImageHeader(NamedTuple):
    """What is known of an image file without decoding it.

    Attributes:
        size: Its width and height as it is stored. A TIFF is always read upright.
        orientation: Its EXIF orientation, from 1 to 8.
        has_alpha: Whether it may have transparent pixels.
        is_deep: Whether it has more than 8 bits a channel.
        is_uint16: Whether those are unsigned 16-bit integers.
        has_channels: Whether it is a TIFF whose channels are separate grey images.
    """

    size: tuple[int, int]
    orientation: int = 1
    has_alpha: bool = False
    is_deep: bool = False
    is_uint16: bool = False
    has_channels: bool = False

    @property
    def is_rotated(self) -> bool:
        """Whether its EXIF tag rotates or mirrors it."""
        return self.orientation != 1

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.size[1], self.size[0]) if self.orientation >= 5 else self.size


def _is_deep_png(image: ImageFile.ImageFile) -> bool:
    return image.format == "PNG" and ";16" in str(image.tile[0].args)


def image_header(path: Path) -> ImageHeader:
    """Read an image file's header. Raise UserError if it is missing, too large, damaged or no single image."""
    if is_tiff(path):
        with open_tiff(path) as tiff:
            is_deep = tiff.dtype.itemsize > 1 and not tiff.is_plain
            return ImageHeader(tiff.size, 1, tiff.has_alpha, is_deep, tiff.dtype == np.uint16, tiff.has_channels)
    with open_image(path) as image:
        # The base class's method is used because the PNG subclass decodes the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        is_deep = _is_deep_png(image)
        orientation = int(orientation) if orientation in range(2, 9) else 1
        return ImageHeader(image.size, orientation, image.has_transparency_data, is_deep, is_deep)


class DeepPixels(NamedTuple):
    """The pixels of an image that Pillow cannot give in full.

    Attributes:
        colours: One to three channels, of the shape (rows, cols, channels), in the file's own type.
        alpha: The opacity as uint8 of the shape (rows, cols), if the file has one.
    """

    colours: NDArray[Any]
    alpha: NDArray[np.uint8] | None = None


def _split_alpha(channels: NDArray[Any], has_alpha: bool) -> DeepPixels:
    if not has_alpha:
        return DeepPixels(channels)
    opaque = 1 if channels.dtype.kind == "f" else np.iinfo(channels.dtype).max
    return DeepPixels(channels[..., :-1], _to_8_bits(channels[..., -1], opaque))


def _full_pixels(path: Path) -> DeepPixels | None:
    """Return the pixels of a 16-bit PNG, or of a TIFF that is not plain. Return None for any other image."""
    if is_tiff(path):
        with open_tiff(path) as tiff:
            return None if tiff.is_plain else _split_alpha(tiff.channels(), tiff.has_alpha)
    with open_image(path) as image:
        if not _is_deep_png(image):
            return None
        import imagecodecs

        channels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        return _split_alpha(channels, channels.shape[2] in (2, 4))


def deep_pixels(path: Path) -> DeepPixels | None:
    """Return the pixels of an image of more than 8 bits a channel, or None for any other."""
    return _full_pixels(path) if image_header(path).is_deep else None


def _to_8_bits(values: NDArray[Any], white: float) -> NDArray[np.uint8]:
    """Scale values from 0 to `white` to 8 bits. If `white` fills a whole number of bits, the lowest are dropped."""
    bits = int(white).bit_length()
    if values.dtype.kind != "f" and bits >= 8 and white == 2**bits - 1:
        return (values.astype(np.int64) >> (bits - 8)).clip(0, 255).astype(np.uint8)
    return np.rint(np.nan_to_num(values.astype(np.float32) * (255 / white)).clip(0, 255)).astype(np.uint8)


def _as_8_bit_image(pixels: DeepPixels, white: float | None, name: object, hint: str) -> Image.Image:
    """Return the pixels as RGB or RGBA. Two channels become red and green. `hint` ends the message for a bad range."""
    colours = pixels.colours
    if colours.itemsize > 1:
        if white is None and colours.dtype.kind == "f":
            raise UserError(f"{name} holds floating-point pixels of unknown range; {hint}")
        if white is None and not 0 <= colours.min() <= colours.max() <= WHITE_16:
            raise UserError(f"{name} has values from {colours.min():,} to {colours.max():,}; {hint}")
        colours = _to_8_bits(colours, white or WHITE_16)
    colours = colours.astype(np.uint8, copy=False)
    missing = 3 - colours.shape[2]
    rgb = colours.repeat(3, 2) if missing == 2 else np.pad(colours, ((0, 0), (0, 0), (0, missing)))
    return Image.fromarray(rgb if pixels.alpha is None else np.dstack([rgb, pixels.alpha]))


def read_image(path: Path, upright: bool = False, white: float | None = None, key: str = "dataset.white") -> Picture:
    """Return an image file as 8-bit RGB, laid on white where it is transparent.

    Args:
        path: The file.
        upright: Whether to apply its EXIF orientation.
        white: The value that is white if it has more than 8 bits. None takes 65,535.
        key: The config key of `white`, for messages.
    """
    if (pixels := _full_pixels(path)) is None:
        with open_image(path) as stored:
            return rgb_pixels(ImageOps.exif_transpose(stored) if upright else stored, str(path))
    image = _as_8_bit_image(pixels, white, path, f"set {key} to the value that is white")
    if upright:
        image.getexif()[ExifTags.Base.Orientation] = image_header(path).orientation
        image = ImageOps.exif_transpose(image)
    return rgb_pixels(image, str(path))


def rgb_pixels(image: Image.Image, name: str) -> Picture:
    """Return an image of any mode as 8-bit RGB, laid on white where it is transparent. `name` is for messages."""
    if image.mode[0] in "IF":  # Pillow's own conversion clips them to white.
        image = _as_8_bit_image(DeepPixels(np.asarray(image)[..., None]), None, name, "give it 8 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def shows_background(path: Path) -> bool:
    """Return whether laying an image on white may change any of its pixels."""
    if (pixels := _full_pixels(path)) is not None:
        return pixels.alpha is not None and bool((pixels.alpha < 255).any())
    with open_image(path) as image:
        rgba = np.asarray(image.convert("RGBA"))
    return bool((rgba[rgba[..., 3] < 255, :3] < 255).any())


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


def smallest_id_image(ids: NDArray[Any]) -> Image.Image | None:
    """Return a map of integers as grey of 8 or 16 bits, or else in COCO's colours. Return None if neither holds it."""
    if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "uib" or ids.min() < 0 or ids.max() > MAX_ID:
        return None
    narrow = ids.astype(np.min_scalar_type(int(ids.max())))
    return Image.fromarray(narrow) if narrow.itemsize <= 2 else ids_to_image(narrow)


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
