"""`model=diffusers`, `model=cifar` and `model=marigold`: a diffusers pipeline, with the knob in its scheduler."""

import contextlib
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from noiseknob.errors import UserError, require
from noiseknob.files import digest_path, read_json
from noiseknob.models.base import NOTHING, check_image_size
from noiseknob.models.pipelines.checks import REQUIRED, Parameters, check_settings, parameters_in_source, parameters_of
from noiseknob.models.pipelines.source import PipelineSource, locate, locate_lora
from noiseknob.models.prompts import TokenLimits
from noiseknob.plugins.build import unknown_key
from noiseknob.processes import cores
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule

if TYPE_CHECKING:
    import torch

CIFAR = "google/ddpm-cifar10-32"
MARIGOLD = "prs-eth/marigold-depth-v1-1"
_SMALL_SIDE = 64
# Arguments of the call that are not the user's to set, and what to set in their place.
_OURS = {
    "prompt": "the data set gives it",
    "prompt_embeds": "the data set gives the prompt",
    "num_inference_steps": "set sampler.steps",
    "eta": "set sampler.eta",
    "generator": "set sampler.seed",
    "latents": "set sampler.seed",
    "batch_size": "set runtime.batch_size",
    "num_images_per_prompt": "set dataset.images_per_prompt",
    "ensemble_size": "set sampler.ensemble",
    "guidance_scale": "set model.guidance",
    "processing_resolution": "set model.image_size",
    "match_input_resolution": "leave it out",
    "output_type": "leave it out",
    "return_dict": "leave it out",
}


@dataclass
class PipelineModel:
    """What all pipelines share. Nothing here imports torch but `load`."""

    base: str
    image_size: int | None = None
    options: dict[str, Any] = field(default_factory=dict)

    is_pipeline: ClassVar = True

    def check(self, fetch: bool) -> None:
        source = self._source(fetch)
        if parameters := parameters_in_source(self._class_name(source)):
            self._check_call(source, parameters)

    def accepts(self, takes: str, schedule: Schedule, sampler: Sampler) -> None:
        check_settings(*self._source().scheduler(), schedule, sampler)

    def fingerprint(self) -> Any:
        return {"files": self._source().fingerprint(), "call": self._arguments()}

    def _source(self, fetch: bool = False) -> PipelineSource:
        return locate(self.base, fetch=fetch)

    def _class_name(self, source: PipelineSource) -> str:
        return str(source.index["_class_name"])

    def _arguments(self) -> dict[str, Any]:
        """Those of the pipeline's call that are the same for every batch."""
        return dict(self.options)

    def _check_call(self, source: PipelineSource, parameters: Parameters) -> None:
        for name in self.options:
            if name not in parameters:
                raise unknown_key(f"model.options.{name}", [known for known in parameters if known not in _OURS])
            if name in _OURS:
                raise UserError(f"model.options.{name} is for noiseknob to pass; {_OURS[name]}")

    def _load(self, dtype: "torch.dtype") -> Any:
        from noiseknob.models.pipelines.loading import load_pipeline, pipeline_class

        source = self._source()
        kind = pipeline_class(source, self._class_name(source))
        self._check_call(source, parameters_of(kind))
        return load_pipeline(source, kind, dtype)


@dataclass
class Diffusers(PipelineModel):
    """Any text-to-image or unconditional pipeline."""

    lora: str | None = None
    guidance: float | None = None
    config: str | None = None  # For a `base` that is one file: the pipeline that has its settings and tokenizers.

    takes: ClassVar = ("prompt", NOTHING)
    gives: ClassVar = "picture"

    def __post_init__(self) -> None:
        if self.image_size is not None:
            check_image_size(self.image_size)
            if {"height", "width"} & set(self.options):
                raise ValueError("model.image_size and model.options both set the size; leave one out")
        if self.guidance is not None and not (math.isfinite(self.guidance) and self.guidance >= 0):
            raise ValueError(f"model.guidance must be a finite number, 0 or more, or null, not {self.guidance}")

    @property
    def batch_sizes(self) -> dict[str, int]:
        return {"cpu": 16, "mps": 64, "cuda": 256} if self._is_small else {"cpu": 1, "cuda": 8}

    @property
    def cpu_workers(self) -> int:
        """Small pictures give threads too little to share."""
        return min(cores(), 8) if self._is_small else 1

    def check(self, fetch: bool) -> None:
        super().check(fetch)
        if self.lora:
            require("peft", "text", "model.lora")
            locate_lora(self.lora, fetch)

    def accepts(self, takes: str, schedule: Schedule, sampler: Sampler) -> None:
        source = self._source()
        parameters = parameters_in_source(self._class_name(source))
        prompted = "prompt" in parameters if parameters else any("tokenizer" in name for name in source.components)
        if prompted != (takes == "prompt"):
            wanted, hint = ("a prompt", "dataset=prompts") if prompted else ("no input", "dataset=seeds")
            raise UserError(f"{source.name} takes {wanted}; choose a data set such as {hint}")
        super().accepts(takes, schedule, sampler)

    def cuts_short(self, prompt: str) -> bool:
        return self._token_limits.cut(prompt)

    def fingerprint(self) -> Any:
        return super().fingerprint() | {"lora": self.lora and digest_path(locate_lora(self.lora))}

    def load(self, device: "torch.device", dtype: "torch.dtype") -> object:
        from noiseknob.models.pipelines.loading import load_lora, quiet
        from noiseknob.models.pipelines.run import Pictures

        with quiet():
            pipe = self._load(dtype)
            if self.lora:
                load_lora(pipe, locate_lora(self.lora))
            return Pictures(pipe, self._source().name, self._arguments(), device)

    @cached_property
    def _is_small(self) -> bool:
        """Whether it is one network on the pixels of small pictures. This is asked before any download."""
        with contextlib.suppress(UserError):
            if Path(self.base).expanduser().is_file():
                return False
            source = self._source()
            side = read_json(source.path("unet") / "config.json").get("sample_size")
            return set(source.components) == {"unet", "scheduler"} and isinstance(side, int) and side <= _SMALL_SIDE
        return self.base == CIFAR

    @cached_property
    def _token_limits(self) -> TokenLimits:
        source = self._source()
        arguments = {**(parameters_in_source(self._class_name(source)) or {}), **self.options}
        folders = [source.path(name) for name, (_, kind) in source.components.items() if "Tokenizer" in kind]
        return TokenLimits(folders, arguments.get("max_sequence_length"))

    def _source(self, fetch: bool = False) -> PipelineSource:
        return locate(self.base, self.config, fetch)

    def _arguments(self) -> dict[str, Any]:
        own = {"guidance_scale": self.guidance, "height": self.image_size, "width": self.image_size}
        return self.options | {name: value for name, value in own.items() if value is not None}

    def _check_call(self, source: PipelineSource, parameters: Parameters) -> None:
        model, hint = f"{source.name}, a {self._class_name(source)},", "name a text-to-image or unconditional pipeline"
        needed = [name for name in parameters if parameters[name] is REQUIRED and name not in (*_OURS, *self.options)]
        if needed or {"controlnet", "adapter"} & set(source.components):
            lacking = f"`{needed[0]}`" if needed else "a control image"
            raise UserError(f"{model} needs {lacking}, which noiseknob does not give; {hint}")
        if "num_frames" in parameters or not {"prompt", "batch_size"} & set(parameters):
            raise UserError(f"{model} does not make a batch of pictures from prompts or from nothing; {hint}")
        for name in ("generator", "num_inference_steps", "output_type"):
            if name not in parameters:
                raise UserError(f"{model} takes no `{name}`, which noiseknob must set; {hint}")
        for key, name in {"guidance": "guidance_scale", "image_size": "height"}.items():
            if getattr(self, key) is not None and name not in parameters:
                raise UserError(f"{model} takes no `{name}`; set model.{key}=null")
        super()._check_call(source, parameters)


@dataclass
class Marigold(PipelineModel):
    """Affine-invariant depth, from 0 for the nearest point to 1. `image_size` is the long side; 0 keeps the photo's."""

    takes: ClassVar = "image"
    gives: ClassVar = "depth"
    batch_sizes: ClassVar = {"cpu": 1, "cuda": 8}

    def __post_init__(self) -> None:
        if self.image_size:
            check_image_size(self.image_size)

    def load(self, device: "torch.device", dtype: "torch.dtype") -> object:
        from noiseknob.models.pipelines.loading import quiet
        from noiseknob.models.pipelines.run import Depth

        with quiet():
            return Depth(self._load(dtype), self._source().name, self._arguments(), device)

    def _class_name(self, source: PipelineSource) -> str:
        name, predicts = source.index["_class_name"], source.index.get("prediction_type") or "depth"
        if name not in ("MarigoldDepthPipeline", "MarigoldPipeline") or predicts != "depth":  # The second is v1-0's.
            found = name if predicts == "depth" else f"pipeline for {predicts}"
            raise UserError(f"{source.name} is a {found}; model=marigold takes Marigold's checkpoints for depth")
        return "MarigoldDepthPipeline"

    def _arguments(self) -> dict[str, Any]:
        return self.options | ({} if self.image_size is None else {"processing_resolution": self.image_size})
