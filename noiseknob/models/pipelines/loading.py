"""Loads a pipeline, and reports any failure as a UserError."""

from collections.abc import Iterator
from typing import Any

import diffusers
import torch

from noiseknob.errors import UserError, one_line
from noiseknob.hub import load_component
from noiseknob.models.pipelines.checkpoint import read_weights
from noiseknob.models.pipelines.source import PipelineSource


def import_pipeline_class(source: PipelineSource, name: str) -> Any:
    """Return the diffusers class of this name. Raise UserError if the installed version cannot import it."""
    try:
        return getattr(diffusers, name)
    except (AttributeError, ImportError, RuntimeError) as error:
        raise UserError(
            f"{source.name} is a {name}, which diffusers {diffusers.__version__} cannot load "
            f"({one_line(error)[:200]}); upgrade diffusers"
        ) from error


def load_pipeline(source: PipelineSource, pipeline_class: Any, dtype: torch.dtype) -> Any:
    """Load a pipeline from its folder or its single-file checkpoint. Raise UserError if that fails."""
    absent = {name: None for name, value in source.index.items() if value == [None, None]}  # Such as SD3's T5.
    try:
        if source.checkpoint:
            read_weights("model.base", source.checkpoint)  # diffusers' own errors do not say what is wrong.
            settings = {"config": str(source.folder), "local_files_only": True, "torch_dtype": dtype}
            pipe = pipeline_class.from_single_file(str(source.checkpoint), **settings, **absent)
            _check_all_weights_loaded(source, pipe)
            return pipe
        networks = dict(_load_networks(source, dtype))
        return pipeline_class.from_pretrained(str(source.folder), torch_dtype=dtype, **networks, **absent)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each component raises its own exception types.
        hint = "name the pipeline that it belongs to in model.config" if source.checkpoint else "download it again"
        raise UserError(
            f"{source.name} cannot be loaded as a {pipeline_class.__name__} ({one_line(error)[:300]}); {hint}"
        ) from error


def _check_all_weights_loaded(source: PipelineSource, pipe: Any) -> None:
    """Raise UserError if the checkpoint file lacked a parameter. diffusers leaves those on the meta device."""
    for network in networks_of(pipe):
        if missing := [name for name, parameter in network.named_parameters() if parameter.is_meta]:
            raise UserError(f"{source.name} lacks {type(network).__name__}'s {missing[0]}; name a complete checkpoint")


def _load_networks(source: PipelineSource, dtype: torch.dtype) -> Iterator[tuple[str, Any]]:
    """Yield the name and the loaded module of each component that is a torch module.

    They are loaded one by one, because a pipeline's own loader initialises missing weights at random.
    """
    for component, (library, class_name) in source.components.items():
        module = __import__(library) if library in ("diffusers", "transformers") else None
        cls = getattr(module or getattr(diffusers.pipelines, library, None), class_name, None)
        if isinstance(cls, type) and issubclass(cls, torch.nn.Module):
            yield component, load_component(cls, source.path(component), dtype=dtype)


def networks_of(pipe: Any) -> list[torch.nn.Module]:
    """Return the pipeline's components that are torch modules."""
    return [value for value in vars(pipe).values() if isinstance(value, torch.nn.Module)]
