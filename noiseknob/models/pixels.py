"""Turns an input image into a tensor."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor


def square_pixels(picture: NDArray[np.uint8], side: int, device: torch.device) -> Tensor:
    """(1, 3, side, side) in [-1, 1], by Pillow's bicubic filter, with no crop or padding."""
    resized = np.array(Image.fromarray(picture).resize((side, side), Image.Resampling.BICUBIC))
    return torch.from_numpy(resized).to(device).permute(2, 0, 1)[None] / 255 * 2 - 1
