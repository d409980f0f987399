"""Loads a pipeline and its LoRA, or says in one line why not."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch

from noiseknob.errors import UserError, one_line
from noiseknob.hub import load_component
from noiseknob.models.pipelines.checkpoint import read_weights
from noiseknob.models.pipelines.source import PipelineSource


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The libraries warn of leftover options on each batch, and draw bars across ours. What matters is checked here."""
    libraries = [diffusers.utils.logging]
    if diffusers.utils.is_transformers_available():
        from transformers.utils import logging

        libraries.append(logging)
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for library in libraries:
            undo.callback(library.set_verbosity, library.get_verbosity())
            library.set_verbosity(library.CRITICAL)
            if library.is_progress_bar_enabled():
                undo.callback(library.enable_progress_bar)
                library.disable_progress_bar()
        yield


def pipeline_class(source: PipelineSource, name: str) -> Any:
    try:
        return getattr(diffusers, name)
    except (AttributeError, ImportError, RuntimeError) as error:
        raise UserError(
            f"{source.name} is a {name}, which diffusers {diffusers.__version__} cannot load "
            f"({one_line(error)[:200]}); upgrade diffusers"
        ) from error


def load_pipeline(source: PipelineSource, kind: Any, dtype: torch.dtype) -> Any:
    absent = {name: None for name, value in source.index.items() if value == [None, None]}  # Such as SD3's T5.
    try:
        if source.checkpoint:
            read_weights("model.base", source.checkpoint)  # diffusers' own errors do not say what is wrong.
            settings = {"config": str(source.folder), "local_files_only": True, "torch_dtype": dtype}
            return _whole(source, kind.from_single_file(str(source.checkpoint), **settings, **absent))
        return kind.from_pretrained(str(source.folder), torch_dtype=dtype, **dict(_networks(source, dtype)), **absent)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each component has errors of its own.
        hint = "name the pipeline that it belongs to in model.config" if source.checkpoint else "download it again"
        raise UserError(
            f"{source.name} cannot be loaded as a {kind.__name__} ({one_line(error)[:300]}); {hint}"
        ) from error


def _whole(source: PipelineSource, pipe: Any) -> Any:
    """What a checkpoint file lacks is left without values."""
    for network in networks_of(pipe):
        if lacking := [name for name, parameter in network.named_parameters() if parameter.is_meta]:
            raise UserError(f"{source.name} lacks {type(network).__name__}'s {lacking[0]}; name a whole checkpoint")
    return pipe


def _networks(source: PipelineSource, dtype: torch.dtype) -> Iterator[tuple[str, Any]]:
    """Loaded one by one, since a pipeline's own loader makes up the weights that a file lacks."""
    for component, (library, name) in source.components.items():
        module = __import__(library) if library in ("diffusers", "transformers") else None
        kind = getattr(module or getattr(diffusers.pipelines, library, None), name, None)
        if isinstance(kind, type) and issubclass(kind, torch.nn.Module):
            yield component, load_component(kind, source.path(component), dtype=dtype)


def load_lora(pipe: Any, lora: Path) -> None:
    misfit, hint = f"model.lora={lora} does not fit {type(pipe).__name__}", "name one that was trained on this model"
    matrices = [tensor for tensor in read_weights("model.lora", lora).values() if getattr(tensor, "ndim", 0) > 1]
    if not hasattr(pipe, "load_lora_weights"):
        raise UserError(f"{misfit}, which takes no LoRA; leave it out")
    before = _size(pipe)
    try:
        pipe.load_lora_weights(str(lora.parent), weight_name=lora.name, local_files_only=True)
    except Exception as error:  # diffusers and peft have many.
        raise UserError(f"{misfit} ({one_line(error)[:200]}); {hint}") from error
    # diffusers only warns of weights that match no layer. Converting a LoRA may copy matrices, but drops none.
    if _size(pipe) - before < max(sum(matrix.numel() for matrix in matrices), 1):
        raise UserError(f"{misfit}: it has weights for layers that the model lacks; {hint}")


def networks_of(pipe: Any) -> list[torch.nn.Module]:
    return [value for value in vars(pipe).values() if isinstance(value, torch.nn.Module)]


def _size(pipe: Any) -> int:
    return sum(parameter.numel() for network in networks_of(pipe) for parameter in network.parameters())
