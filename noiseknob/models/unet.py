"""Prepares a diffusers UNet for sampling."""

from typing import Any

import torch


def prepare_unet(unet: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Freeze the UNet, move it to the device and dtype, and return it. On CUDA, also apply `optimize_for_cuda`.

    It is moved one tensor at a time, so that the host never holds a second copy of the weights.
    """
    torch.nn.Module.to(unet.eval().requires_grad_(False), device, dtype)
    if device.type == "cuda":
        optimize_for_cuda(unet)
    return unet


def optimize_for_cuda(unet: Any) -> None:
    """Fuse the UNet's query, key and value projections, and switch it to channels-last, in place.

    Tensor cores read that layout without transposing.
    """
    unet.fuse_qkv_projections()
    unet.requires_grad_(False).to(memory_format=torch.channels_last)
