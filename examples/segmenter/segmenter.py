"""Plugs the network that train.py saves into noiseknob."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate


class Segmenter:
    takes, gives = "image", "classes"
    schedule, prediction = "linear", "sample"  # What train.py trains with.
    latent_shape = (1, 128, 128)

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint

    def load(self, device: torch.device, dtype: torch.dtype) -> "Segmenter":
        from diffusers import UNet2DModel

        self.unet = UNet2DModel.from_pretrained(self.checkpoint, torch_dtype=dtype).to(device)
        return self

    def encode(self, image: Any) -> Tensor:
        pixels = torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1
        return interpolate(pixels, self.latent_shape[1:], mode="area")[0]

    def denoise(self, x: Tensor, t: Tensor, condition: Tensor, x0_prev: Tensor) -> Tensor:
        return self.unet(torch.cat([x, condition], 1).to(self.unet.dtype), t).sample.float().tanh()

    def decode(self, latents: Tensor, size: tuple[int, int]) -> Any:
        foreground = (interpolate(latents[None], size, mode="bilinear")[0].clamp(-1, 1) + 1) / 2
        return torch.cat([1 - foreground, foreground]).cpu().numpy()
