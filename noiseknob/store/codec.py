"""Converts results to and from the bytes that the store holds."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin
from safetensors.numpy import load, save

from noiseknob.datasets.images import colour_ids, smallest_id_image
from noiseknob.stats.metrics import SetScore
from noiseknob.tasks.prediction import Confidence, PixelConfidence

_PNG_SIGNATURE = b"\x89PNG"


def _png(image: Image.Image, **text: str) -> bytes:
    file, chunks = io.BytesIO(), PngImagePlugin.PngInfo()
    for name, value in text.items():
        chunks.add_text(name, value)
    image.save(file, "PNG", compress_level=3 if image.mode != "I;16" else 1, pnginfo=chunks)
    return file.getvalue()


def _open_png(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content), formats=["PNG"])


def pack(output: NDArray[Any] | None, holds_ids: bool = False) -> bytes:
    """Return an array as PNG if it is 8-bit grey or RGB, and otherwise as .npy. None, a blanked image, gives `b""`.

    With `holds_ids`, a map of other integers is a PNG too: grey of 8 or 16 bits, or else in COCO's colours. The PNG
    records the array's dtype.
    """
    if output is None:
        return b""
    if output.dtype == np.uint8 and output.ndim >= 2 and output.shape[2:] in ((), (3,)):
        return _png(Image.fromarray(output))
    if holds_ids and (image := smallest_id_image(output)):
        return _png(image, dtype=output.dtype.str)
    file = io.BytesIO()
    np.save(file, output, allow_pickle=False)
    return file.getvalue()


def suffix(content: bytes) -> str:
    """Return the file extension for a packed array: `.png` or `.npy`."""
    return ".png" if content.startswith(_PNG_SIGNATURE) else ".npy"


def unpack(content: bytes) -> NDArray[Any]:
    """Return the array that `pack` encoded. `content` must not be empty."""
    if suffix(content) == ".npy":
        return np.load(io.BytesIO(content), allow_pickle=False)
    image = _open_png(content)
    return colour_ids(image).astype(image.info["dtype"]) if "dtype" in image.info else np.asarray(image)


def pack_prediction(output: bytes, confidence: Confidence) -> bytes:
    """Return a packed output with its confidence in front.

    That is a line of JSON for the confidence of each label. For that of each pixel it is a line with the length of a
    PNG, and then that PNG.
    """
    if isinstance(confidence, PixelConfidence):
        png = _png(Image.fromarray(confidence.levels), classes=json.dumps(confidence.classes))
        return b"%d\n" % len(png) + png + output
    return to_json(confidence) + b"\n" + output if confidence else output


def split_prediction(content: bytes) -> tuple[bytes, bytes]:
    """Return the packed output and the packed confidence that `pack_prediction` joined."""
    if content.startswith(b"{"):
        confidence, _, output = content.partition(b"\n")
        return output, confidence
    if content[:1].isdigit():
        length, _, rest = content.partition(b"\n")
        return rest[int(length) :], rest[: int(length)]
    return content, b"{}"


def unpack_confidence(content: bytes) -> Confidence:
    """Return the confidence that `split_prediction` split off."""
    if content.startswith(_PNG_SIGNATURE):
        image = _open_png(content)
        return PixelConfidence(np.asarray(image, np.uint16), json.loads(image.info["classes"]))
    return {int(id_): share for id_, share in json.loads(content).items()}


def to_json(value: Any) -> bytes:
    """Return the value as JSON, with arrays as lists."""
    return json.dumps(value, default=lambda array: array.tolist()).encode()


def vector_to_text(vector: Any) -> str:
    """Return a vector as float32 in base64, which is a quarter the size of JSON numbers and much faster to read."""
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()


def text_to_vector(text: str) -> NDArray[np.float32]:
    """Return the vector that `vector_to_text` encoded."""
    return np.frombuffer(base64.b64decode(text), "<f4")


def pack_set_scores(scores: Mapping[str, SetScore]) -> bytes:
    """Return the scores of metrics over sets, with their influence arrays, as a safetensors file."""
    values = to_json({name: [score.value, score.reason] for name, score in scores.items()})
    influences = {
        f"{by}/{name}": np.ascontiguousarray(array, np.float64)
        for name, score in scores.items()
        for by, array in (("item", score.by_item), ("reference", score.by_reference))
        if array is not None
    }
    return save({"values": np.frombuffer(values, np.uint8), **influences})


def unpack_set_scores(content: bytes) -> dict[str, SetScore]:
    """Return the scores that `pack_set_scores` encoded, by metric name."""
    arrays = load(content)
    return {
        name: SetScore(value, reason, arrays.get(f"item/{name}"), arrays.get(f"reference/{name}"))
        for name, (value, reason) in json.loads(arrays["values"].tobytes()).items()
    }
