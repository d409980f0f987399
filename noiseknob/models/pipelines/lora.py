"""Adds a LoRA to a loaded pipeline: in the formats that diffusers reads, and as PEFT saves it for one network."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from noiseknob.errors import UserError, one_line
from noiseknob.files import read_json
from noiseknob.models.pipelines.checkpoint import read_weights
from noiseknob.models.pipelines.loading import networks_of
from noiseknob.models.pipelines.source import adapter_config

_PEFT_KEY = re.compile(r"(?:base_model\.model\.)?(?P<layer>.+)\.lora_(?P<matrix>[AB])(?:\.\w+)?\.weight")
_SCALE_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")


def _parameter_count(pipe: Any) -> int:
    return sum(parameter.numel() for network in networks_of(pipe) for parameter in network.parameters())


def _network_for(pipe: Any, matrices: Mapping[tuple[str, str], Any]) -> Any:
    """Return the pipeline's network that has a layer of the right width for each matrix, or None."""

    def fits(layers: Mapping[str, Any], name: str, matrix: str) -> bool:
        axis, weight = int(matrix == "A"), getattr(layers.get(name), "weight", None)
        return weight is not None and weight.ndim > 1 and weight.shape[axis] == matrices[name, matrix].shape[axis]

    for network in networks_of(pipe):
        layers = dict(network.named_modules())
        if matrices and all(fits(layers, *key) for key in matrices):
            return network
    return None


def _scale_settings(lora: Path) -> dict[str, Any]:
    """Return PEFT's settings for a LoRA's strength, from its `adapter_config.json` or its file's metadata."""
    config: dict[str, Any] = {}
    if path := adapter_config(lora):
        config = read_json(path)
    elif lora.suffix == ".safetensors":
        with safe_open(lora, "pt") as file:
            config = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
    return {name: config[name] for name in _SCALE_SETTINGS if config.get(name) is not None}


def _inject(network: Any, matrices: Mapping[tuple[str, str], Any], lora: Path) -> None:
    """Add a LoRA whose keys name the layers of this network. Without settings, alpha is the rank."""
    from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict

    ranks = {name: len(tensor) for (name, matrix), tensor in matrices.items() if matrix == "A"}
    if unpaired := [name for name, _ in matrices if (name, "A") not in matrices or (name, "B") not in matrices]:
        raise ValueError(f"{unpaired[0]} lacks one of its two matrices")
    by_pattern = {f"^{re.escape(name)}": rank for name, rank in ranks.items()}
    scale = _scale_settings(lora) or {"alpha_pattern": by_pattern}
    layers = "|".join(map(re.escape, ranks))
    inject_adapter_in_model(LoraConfig(target_modules=layers, rank_pattern=by_pattern, **scale), network)
    set_peft_model_state_dict(network, {f"{name}.lora_{matrix}.weight": t for (name, matrix), t in matrices.items()})


def load_lora(pipe: Any, lora: Path) -> None:
    """Add a LoRA's weights to the pipeline. Raise UserError unless all of them match a layer."""
    weights = read_weights("model.lora", lora)
    problem, hint = f"model.lora={lora} does not fit {type(pipe).__name__}", "name one that was trained on this model"
    dora = UserError(
        f"model.lora={lora} is a DoRA, which diffusers cannot apply; merge it into the model, or name a LoRA"
    )
    if any("dora_scale" in key for key in weights):  # diffusers would drop these, and apply the rest as a LoRA.
        raise dora
    if not hasattr(pipe, "load_lora_weights"):
        raise UserError(f"{problem}, which takes no LoRA; leave it out")
    is_dora = any("lora_magnitude_vector" in key for key in weights)
    matches = [_PEFT_KEY.fullmatch(key) for key in weights]
    matrices = {(match["layer"], match["matrix"]): weights[match[0]] for match in matches if match}
    count_before = _parameter_count(pipe)
    try:
        if all(matches) and (network := _network_for(pipe, matrices)):
            _inject(network, matrices, lora)
        else:
            pipe.load_lora_weights(str(lora.parent), weight_name=lora.name, local_files_only=True)
    except Exception as error:  # diffusers and peft raise many exception types.
        raise (dora if is_dora else UserError(f"{problem} ({one_line(error)[:200]}); {hint}")) from error
    # diffusers only warns of weights that match no layer. Converting a LoRA may copy matrices, but drops none.
    expected = sum(tensor.numel() for tensor in weights.values() if getattr(tensor, "ndim", 0) > 1)
    if _parameter_count(pipe) - count_before < max(expected, 1):
        raise dora if is_dora else UserError(f"{problem}: it has weights for layers that the model lacks; {hint}")
