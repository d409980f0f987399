"""Predictions as bytes: PNG where that is lossless, otherwise .npy, and nothing for a blanked image."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def pack(output: NDArray[Any] | None) -> bytes:
    if output is None:
        return b""
    file = io.BytesIO()
    if output.dtype == np.uint8 and output.ndim >= 2 and output.shape[2:] in ((), (3,)):
        Image.fromarray(output).save(file, "PNG", compress_level=3)
    else:
        np.save(file, output, allow_pickle=False)
    return file.getvalue()


def suffix(content: bytes) -> str:
    return ".png" if content.startswith(b"\x89PNG") else ".npy"


def unpack(content: bytes) -> NDArray[Any]:
    if suffix(content) == ".png":
        return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))
    return np.load(io.BytesIO(content), allow_pickle=False)
