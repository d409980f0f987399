"""Reads a single-file checkpoint, and finds out which pipeline it belongs to."""

import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from diffusers.loaders.single_file_utils import fetch_diffusers_config, infer_diffusers_model_type

from noiseknob.errors import UserError, one_line
from noiseknob.hub import UNSAFE_PICKLE_MESSAGE


def read_weights(key: str, path: Path) -> dict[str, Any]:
    """Return the state dict in a safetensors or PyTorch file, without running any pickled code.

    Raises UserError, which names the config key `key`, if the file cannot be read.
    """
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        weights = torch.load(path, map_location="cpu", weights_only=True)
        return dict(weights.get("state_dict", weights))
    except pickle.UnpicklingError as error:
        raise UserError(f"{key}={path} {UNSAFE_PICKLE_MESSAGE}") from error
    except Exception as error:  # Each file format raises its own exception types.
        raise UserError(f"{key}={path} cannot be read ({one_line(error)[:200]}); download it again") from error


def config_repository(checkpoint: Path) -> str:
    """Return the id of the Hub repository that has the configs and tokenizers for a single-file checkpoint."""
    weights = read_weights("model.base", checkpoint)
    may_be_unknown = infer_diffusers_model_type(weights) == "v1"  # diffusers also answers "v1" for unknown weights.
    if may_be_unknown and not any(name.startswith("model.diffusion_model.input_blocks.") for name in weights):
        raise UserError(
            f"model.base={checkpoint} is not a complete checkpoint of a pipeline that diffusers knows; if it is a "
            "LoRA, give it as model.lora, and otherwise name its pipeline in model.config"
        )
    return str(fetch_diffusers_config(weights)["pretrained_model_name_or_path"])
