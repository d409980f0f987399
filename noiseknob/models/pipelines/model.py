"""`model=diffusers`, `model=cifar` and `model=marigold`: a diffusers pipeline, with the knob in its scheduler."""

import contextlib
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from noiseknob.errors import UserError, require_package
from noiseknob.files import digest_path, read_json
from noiseknob.hub import silence_libraries
from noiseknob.models.base import NOTHING, check_image_size
from noiseknob.models.pipelines.checks import (
    REQUIRED,
    Parameters,
    call_parameters,
    call_parameters_from_source,
    check_options_act,
    check_settings,
)
from noiseknob.models.pipelines.source import PipelineSource, adapter_config, locate, locate_lora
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
# Arguments of the pipeline's call that `model.options` must not set, each with a hint on what to do instead.
_RESERVED = {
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
    """The base of the models that run a diffusers pipeline. Only loading imports torch.

    Attributes:
        base: A folder, a Hub id, or a single-file checkpoint.
        image_size: The size to work at, in pixels. None uses the pipeline's default.
        options: Further keyword arguments for the pipeline's call.
    """

    base: str
    image_size: int | None = None
    options: dict[str, Any] = field(default_factory=dict)

    is_pipeline: ClassVar = True
    must_change_outputs: ClassVar = ("guidance", "options")

    def half_precision(self) -> str:
        """Return float16 for a UNet. Transformers are trained in bfloat16, and overflow or clip in float16."""
        return "float16" if "unet" in self._source().components else "bfloat16"

    def weight_count(self) -> int:
        return self._source().weight_count()

    def check(self, fetch: bool) -> None:
        source = self._source(fetch)
        if parameters := call_parameters_from_source(self._class_name(source)):
            self._check_call(source, parameters)

    def accepts(self, takes: str, schedule: Schedule, sampler: Sampler) -> None:
        check_settings(*self._source().scheduler(), schedule, sampler)

    def fingerprint(self) -> Any:
        return {"files": self._source().fingerprint(), "call": self._arguments()}

    def _source(self, fetch: bool = False) -> PipelineSource:
        """Return the pipeline's files. With `fetch`, download them if necessary."""
        return locate(self.base, fetch=fetch)

    def _class_name(self, source: PipelineSource) -> str:
        """Return the name of the diffusers class to load the pipeline as."""
        return str(source.index["_class_name"])

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments of the pipeline's call that are the same for every batch."""
        return dict(self.options)

    def _check_call(self, source: PipelineSource, parameters: Parameters) -> None:
        """Raise UserError if `options` has a name that is not among the call's `parameters`, or is reserved."""
        for name in self.options:
            if name not in parameters:
                raise unknown_key(f"model.options.{name}", [known for known in parameters if known not in _RESERVED])
            if name in _RESERVED:
                raise UserError(f"model.options.{name} is reserved for noiseknob; {_RESERVED[name]}")
        check_options_act(self._class_name(source), self.options)

    def _load_pipeline(self, dtype: "torch.dtype") -> Any:
        from noiseknob.models.pipelines.loading import import_pipeline_class, load_pipeline

        source = self._source()
        pipeline_class = import_pipeline_class(source, self._class_name(source))
        self._check_call(source, call_parameters(pipeline_class))
        return load_pipeline(source, pipeline_class, dtype)


@dataclass
class Diffusers(PipelineModel):
    """Any text-to-image or unconditional pipeline.

    Attributes:
        lora: The file, folder or Hub id of a LoRA to add.
        guidance: The guidance scale. None uses the pipeline's default.
        config: If `base` is a single file, the folder or Hub id of the pipeline that has its configs and tokenizers.
    """

    lora: str | None = None
    guidance: float | None = None
    config: str | None = None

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
        """The number of worker processes on a CPU. On small images, processes gain more than threads."""
        return min(cores(), 8) if self._is_small else 1

    def check(self, fetch: bool) -> None:
        super().check(fetch)
        if self.lora:
            require_package("peft", "text", "model.lora")
            locate_lora(self.lora, fetch)

    def accepts(self, takes: str, schedule: Schedule, sampler: Sampler) -> None:
        source = self._source()
        parameters = call_parameters_from_source(self._class_name(source))
        has_tokenizer = any("tokenizer" in name for name in source.components)
        needs_prompt = "prompt" in parameters if parameters else has_tokenizer
        if needs_prompt != (takes == "prompt"):
            wanted, hint = ("a prompt", "dataset=prompts") if needs_prompt else ("no input", "dataset=seeds")
            raise UserError(f"{source.name} takes {wanted}; choose a data set such as {hint}")
        super().accepts(takes, schedule, sampler)

    def cuts_short(self, prompt: str) -> bool:
        return self._token_limits.truncates(prompt)

    def fingerprint(self) -> Any:
        lora, source = locate_lora(self.lora) if self.lora else None, self._source()
        parts: dict[str, Any] = {"lora": lora and digest_path(lora)}
        if lora and (settings := adapter_config(lora)):
            parts["lora settings"] = digest_path(settings)
        if "unet" in source.components and "class_labels" in (
            call_parameters_from_source(self._class_name(source)) or ()
        ):
            has_classes = read_json(source.path("unet") / "config.json").get("num_class_embeds")
            if has_classes and "class_labels" not in self.options:  # Earlier releases let it draw them at random.
                parts["class labels"] = "by item"
        return super().fingerprint() | parts

    def load(self, device: "torch.device", dtype: "torch.dtype", offload: bool | str = "auto") -> object:
        from noiseknob.models.pipelines.lora import load_lora
        from noiseknob.models.pipelines.run import ImageRunner

        with silence_libraries():
            pipe = self._load_pipeline(dtype)
            if self.lora:
                load_lora(pipe, locate_lora(self.lora))
            return ImageRunner(pipe, self._source().name, self._arguments(), device, offload)

    @cached_property
    def _is_small(self) -> bool:
        """Whether the pipeline is a single UNet that works on the pixels of small images.

        This is read before any download, so without the files only the CIFAR-10 model counts as small.
        """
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
        arguments = {**(call_parameters_from_source(self._class_name(source)) or {}), **self.options}
        folders = [
            source.path(name) for name, (_, class_name) in source.components.items() if "Tokenizer" in class_name
        ]
        return TokenLimits(folders, arguments.get("max_sequence_length"))

    def _source(self, fetch: bool = False) -> PipelineSource:
        return locate(self.base, self.config, fetch)

    def _arguments(self) -> dict[str, Any]:
        from_keys = {"guidance_scale": self.guidance, "height": self.image_size, "width": self.image_size}
        return self.options | {name: value for name, value in from_keys.items() if value is not None}

    def _check_call(self, source: PipelineSource, parameters: Parameters) -> None:
        """Raise UserError unless the pipeline generates images from prompts or from nothing, with these settings."""
        model = f"{source.name}, a {self._class_name(source)},"
        hint = "name a text-to-image or unconditional pipeline"
        supplied = (*_RESERVED, *self.options)
        needed = [name for name in parameters if parameters[name] is REQUIRED and name not in supplied]
        if needed or {"controlnet", "adapter"} & set(source.components):
            missing = f"`{needed[0]}`" if needed else "a control image"
            raise UserError(f"{model} needs {missing}, which noiseknob does not give; {hint}")
        if "num_frames" in parameters or not {"prompt", "batch_size"} & set(parameters):
            raise UserError(f"{model} does not generate a batch of images from prompts or from nothing; {hint}")
        for name in ("generator", "num_inference_steps", "output_type"):
            if name not in parameters:
                raise UserError(f"{model} takes no `{name}`, which noiseknob must set; {hint}")
        for key, name in {"guidance": "guidance_scale", "image_size": "height"}.items():
            if getattr(self, key) is not None and name not in parameters:
                raise UserError(f"{model} takes no `{name}`; set model.{key}=null")
        super()._check_call(source, parameters)


@dataclass
class Marigold(PipelineModel):
    """Marigold, which predicts affine-invariant depth, from 0 for the nearest point to 1 for the farthest.

    `image_size` is the long side to work at, and 0 keeps the size of the input image.
    """

    takes: ClassVar = "image"
    gives: ClassVar = "depth"
    batch_sizes: ClassVar = {"cpu": 1, "cuda": 8}

    def __post_init__(self) -> None:
        if self.image_size:
            check_image_size(self.image_size)

    def load(self, device: "torch.device", dtype: "torch.dtype", offload: bool | str = "auto") -> object:
        from noiseknob.models.pipelines.run import DepthRunner

        with silence_libraries():
            return DepthRunner(self._load_pipeline(dtype), self._source().name, self._arguments(), device, offload)

    def _class_name(self, source: PipelineSource) -> str:
        name, predicts = source.index["_class_name"], source.index.get("prediction_type") or "depth"
        # The v1-0 checkpoints name their class MarigoldPipeline.
        if name not in ("MarigoldDepthPipeline", "MarigoldPipeline") or predicts != "depth":
            found = name if predicts == "depth" else f"pipeline for {predicts}"
            raise UserError(f"{source.name} is a {found}; model=marigold takes Marigold's checkpoints for depth")
        return "MarigoldDepthPipeline"

    def _arguments(self) -> dict[str, Any]:
        return self.options | ({} if self.image_size is None else {"processing_resolution": self.image_size})
