"""Reads a single checkpoint file, and tells which pipeline it belongs to."""

import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from diffusers.loaders.single_file_utils import fetch_diffusers_config, infer_diffusers_model_type

from noiseknob.errors import UserError, one_line
from noiseknob.hub import PICKLED


def read_weights(key: str, path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        weights = torch.load(path, map_location="cpu", weights_only=True)
        return dict(weights.get("state_dict", weights))
    except pickle.UnpicklingError as error:
        raise UserError(f"{key}={path} {PICKLED}") from error
    except Exception as error:  # Each file format has errors of its own.
        raise UserError(f"{key}={path} cannot be read ({one_line(error)[:200]}); download it again") from error


def family(checkpoint: Path) -> str:
    """The Hub repository that has its settings and tokenizers."""
    weights = read_weights("model.base", checkpoint)
    guessed = infer_diffusers_model_type(weights) == "v1"  # What diffusers answers for anything that it does not know.
    if guessed and not any(name.startswith("model.diffusion_model.input_blocks.") for name in weights):
        raise UserError(
            f"model.base={checkpoint} is no whole checkpoint of a pipeline that diffusers knows; if it is a LoRA, "
            "give it as model.lora, and otherwise name its pipeline in model.config"
        )
    return str(fetch_diffusers_config(weights)["pretrained_model_name_or_path"])
