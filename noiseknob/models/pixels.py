"""Converts an input image to a tensor."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor


def square_pixels(image: NDArray[np.uint8], side: int, device: torch.device) -> Tensor:
    """Return the image as a float tensor (1, 3, side, side) with values in [-1, 1].

    It is resized with Pillow's bicubic filter, without cropping or padding.
    """
    resized = np.array(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
    return torch.from_numpy(resized).to(device).permute(2, 0, 1)[None] / 255 * 2 - 1
