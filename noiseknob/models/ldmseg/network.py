"""LDMSeg's three networks, built from diffusers' classes, with the weights of the official checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from torch import Tensor, nn

from noiseknob.datasets.base import Picture
from noiseknob.errors import UserError, one_line
from noiseknob.files import read_json
from noiseknob.hub import load_component
from noiseknob.models.base import Size
from noiseknob.models.ldmseg.checkpoint import HINT
from noiseknob.models.masks import Masks
from noiseknob.models.pixels import square_pixels
from noiseknob.models.unet import prepare_unet

LATENT_SCALE = 0.18215  # For both the image latents and the label latents.
# The trainer's best_model.pt also holds its PQ, as a NumPy scalar. NumPy 1 and 2 pickle that under these names.
_NUMPY_SCALAR = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "numpy.dtype")


def build_unet(config: Mapping[str, Any]) -> Any:
    """Build Stable Diffusion's UNet without cross attention.

    Its 12 input channels are the noisy latents, the image's latents and the previous step's `x0`.
    """
    unet = UNet2DConditionModel.from_config({**config, "in_channels": 12})
    for block in unet.modules():
        if isinstance(block, BasicTransformerBlock):
            block.attn2 = block.norm2 = None
    return unet


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation over the channels of a (batch, channels, rows, cols) tensor."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.bias, self.eps).movedim(-1, 1)


def build_decoder(first: int = 256, second: int = 256, third: int = 256, labels: int = 128) -> nn.Sequential:
    """Build the label decoder, which maps latents to logits at 4 times their size.

    The arguments are the output channels of its four convolutions. The layers' indices match the checkpoint's
    `decoder.N` keys.
    """
    return nn.Sequential(
        nn.Conv2d(4, first, 3, padding=1),
        nn.Identity(),
        nn.ConvTranspose2d(first, second, 2, 2),
        ChannelNorm(second, eps=1e-6),
        nn.SiLU(),
        nn.ConvTranspose2d(second, third, 2, 2),
        ChannelNorm(third, eps=1e-6),
        nn.SiLU(),
        nn.GroupNorm(32, third),
        nn.SiLU(),
        nn.Conv2d(third, labels, 3, padding=1),
    )


class _IgnoredObject:
    """A placeholder for a pickled object that inference does not need, so that none of that object's code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_checkpoint(checkpoint: Path) -> dict[str, Any]:
    """Return the checkpoint's content, memory-mapped on the CPU, without running any pickled code."""
    with torch.serialization.safe_globals([(_IgnoredObject, name) for name in _NUMPY_SCALAR]):
        return torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)


def _load_networks(checkpoint: Path, unet_config: Path) -> tuple[Any, nn.Sequential]:
    """Return the UNet and the label decoder. Raise UserError if the checkpoint does not fit them.

    Their weights are memory-mapped from the file, so nothing is initialised or copied.
    """
    config = read_json(unet_config)
    try:
        state = read_checkpoint(checkpoint)
        unet_weights = {key: value for key, value in state["unet"].items() if not key.startswith("new_conv.")}
        decoder_weights = {
            name.removeprefix("decoder."): tensor
            for name, tensor in state["vae_semseg"].items()
            if name.startswith("decoder.")
        }
        with torch.device("meta"):
            unet = build_unet(config)
            decoder = build_decoder(*(len(decoder_weights[f"{layer}.bias"]) for layer in (0, 2, 5, 10)))
        unet.load_state_dict(unet_weights, assign=True)
        decoder.load_state_dict(decoder_weights, assign=True)
    except Exception as error:  # Another model's file can fail in any of these steps, in many ways.
        raise UserError(
            f"{checkpoint} is not an LDMSeg checkpoint that fits {unet_config} ({one_line(error)[:160]}); "
            f"check model.base, or {HINT}"
        ) from error
    return unet, decoder


class LDMSegNetwork:
    """LDMSeg's image encoder, UNet and label decoder on a device."""

    def __init__(self, checkpoint: Path, base: Path, side: int, device: torch.device, dtype: torch.dtype) -> None:
        unet, decoder = _load_networks(checkpoint, base / "unet/config.json")
        self.unet = prepare_unet(unet, device, dtype)
        # The decoder stays in float32: it is a thousandth of the work, and latents can be too large for float16.
        self.decoder = decoder.requires_grad_(False).to(device, torch.float32)
        self.vae = load_component(AutoencoderKL, base / "vae", torch_dtype=dtype)
        self.vae.decoder = None
        self.vae.to(device)
        self.side, self.device, self.dtype = side, device, dtype
        reduction = 2 ** (len(self.vae.config.block_out_channels) - 1)
        self.latent_shape = (4, side // reduction, side // reduction)

    def encode(self, image: Picture) -> Tensor:
        pixels = square_pixels(image, self.side, self.device).to(self.dtype)
        return self.vae.encode(pixels).latent_dist.mean[0].float() * LATENT_SCALE

    def denoise(self, x: Tensor, t: Tensor, condition: Tensor, x0_prev: Tensor) -> Tensor:
        return self.unet(torch.cat([x, condition, x0_prev], 1).to(self.dtype), t, None, return_dict=False)[0]

    def decode(self, latents: Tensor, size: Size) -> Masks:
        return Masks(self.decoder(latents[None] / LATENT_SCALE)[0], size)
