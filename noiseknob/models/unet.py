"""Readies a diffusers UNet for sampling."""

from typing import Any

import torch


def prepare_unet(unet: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Moves one tensor at a time, so that the host never holds a second copy of the weights."""
    torch.nn.Module.to(unet.eval().requires_grad_(False), device, dtype)
    if device.type == "cuda":
        tune_layout(unet)
    return unet


def tune_layout(unet: Any) -> None:
    """One matrix product for query, key and value, and the layout that tensor cores read without transposing."""
    unet.fuse_qkv_projections()
    unet.requires_grad_(False).to(memory_format=torch.channels_last)
