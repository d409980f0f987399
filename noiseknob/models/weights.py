"""Loads the checkpoints of the embedded models."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from noiseknob.errors import UserError


def load_weights(network: torch.nn.Module, path: Path, script: str, device: torch.device) -> None:
    """Load a checkpoint that the training script `script` wrote, and prepare the network for inference on a device."""
    try:
        network.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or was not written by {script}; check model.checkpoint") from error
    network.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
