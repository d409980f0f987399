"""Converts an input image to the square that a network takes."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    import torch


def resize_square(image: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Resize an image to (side, side, 3) with Pillow's bicubic filter, without cropping or padding."""
    return np.array(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))


def square_pixels(image: NDArray[np.uint8], side: int, device: "torch.device") -> "torch.Tensor":
    """Return the resized image as a float tensor (1, 3, side, side) with values in [-1, 1]."""
    import torch

    return torch.from_numpy(resize_square(image, side)).to(device).permute(2, 0, 1)[None] / 255 * 2 - 1
