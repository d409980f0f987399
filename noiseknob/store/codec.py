"""Converts results to and from the bytes that the store holds."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from safetensors.numpy import load, save

from noiseknob.stats.metrics import SetScore


def pack(output: NDArray[Any] | None) -> bytes:
    """Return an array as PNG if it is 8-bit grey or RGB, and otherwise as .npy. None, a blanked image, gives `b""`."""
    if output is None:
        return b""
    file = io.BytesIO()
    if output.dtype == np.uint8 and output.ndim >= 2 and output.shape[2:] in ((), (3,)):
        Image.fromarray(output).save(file, "PNG", compress_level=3)
    else:
        np.save(file, output, allow_pickle=False)
    return file.getvalue()


def suffix(content: bytes) -> str:
    """Return the file extension for a packed array: `.png` or `.npy`."""
    return ".png" if content.startswith(b"\x89PNG") else ".npy"


def unpack(content: bytes) -> NDArray[Any]:
    """Return the array that `pack` encoded. `content` must not be empty."""
    if suffix(content) == ".png":
        return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))
    return np.load(io.BytesIO(content), allow_pickle=False)


def pack_merged(output: NDArray[Any] | None, confidence: Mapping[int, float] | None) -> bytes:
    """Pack an ensemble's prediction: a line of JSON with the confidences, and then the packed array."""
    return to_json(confidence or {}) + b"\n" + pack(output)


def split_merged(content: bytes) -> tuple[bytes, bytes]:
    """Return the packed array and the JSON of the confidences."""
    confidence, _, output = content.partition(b"\n")
    return output, confidence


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
