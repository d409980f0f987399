"""Runs a diffusers pipeline on a batch.

The pipeline's own code encodes, samples and decodes. The knobs act through the scheduler that it is given.
"""

import inspect
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from noiseknob.errors import NotFinite, UserError, is_out_of_memory, one_line
from noiseknob.hub import silence_libraries
from noiseknob.models.pipelines.checks import (
    call_parameters,
    check_settings,
    choose_scheduler,
    ineffective_knob_error,
    needs_rescaling,
    no_eta_error,
)
from noiseknob.models.pipelines.cpu import optimize_for_cpu
from noiseknob.models.pipelines.loading import networks_of
from noiseknob.models.pipelines.memory import guard_decoding, offloading_for
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import MODEL, Schedule
from noiseknob.schedules.rescale import (
    KnobError,
    RescaledScheduler,
    config_for_table,
    rebuild_scheduler,
    replace_method,
    scheduler_traits,
)

Array = NDArray[Any]
Generators = list[torch.Generator]
_DENOISERS = ("unet", "transformer", "transformer_2", "unconditional_transformer")  # For the engine to compile.
_MAX_WARNINGS = 10
_PROMPT_PARAMETER = re.compile(r"(negative_)?prompt(_\d)?")
_IMAGE_PARAMETER = re.compile(r"((control|mask|reference|source)_)?images?|image_embeds")


class BatchScheduler:
    """Builds the scheduler for one batch, and wraps its `step`.

    Each step gets the items' generators and `sampler.eta`, whether or not the pipeline passes them on.

    Attributes:
        scheduler: The diffusers scheduler to give to the pipeline.
        rescaled: What applies the knobs to it, or None if the schedule changes nothing.
        steps_taken: How often the pipeline has called `step`.
    """

    def __init__(self, original: Any, generators: Generators, schedule: Schedule, sampler: Sampler) -> None:
        self.scheduler, self.rescaled = _build_scheduler(original, schedule, sampler)
        self.steps_taken = 0
        self._step, self._generators = self.scheduler.step, generators
        self._initial_states = [generator.get_state() for generator in generators]
        parameters = inspect.signature(self._step).parameters
        if sampler.eta and "eta" not in parameters:
            raise no_eta_error(type(self.scheduler).__name__)
        supplied = {"generator": generators, "eta": sampler.eta}
        self._supplied = {name: value for name, value in supplied.items() if name in parameters}
        # A pipeline that was written for DDIM passes these to any scheduler.
        self._unsupported = {*supplied, "use_clipped_model_output"} - set(parameters)
        if "noise_sampler_seed" in vars(self.scheduler):  # Brownian noise takes seeds, and no generator.
            self.scheduler.noise_sampler_seed = [generator.initial_seed() for generator in generators]
        replace_method(self.scheduler, "step", self.step)
        if not self.scheduler.config.get("use_dynamic_shifting"):
            self._set_timesteps = self.scheduler.set_timesteps
            replace_method(self.scheduler, "set_timesteps", self._set_timesteps_without_shift)

    def _set_timesteps_without_shift(self, *arguments: Any, mu: float | None = None, **options: Any) -> None:
        """Drop the dynamic shift `mu`. FLUX.1-schnell passes it without using it, and DPM-Solver refuses that."""
        self._set_timesteps(*arguments, **options)

    def step(self, *arguments: Any, **options: Any) -> Any:
        if not self.steps_taken:
            self._check_first_step()
        options = {name: value for name, value in options.items() if name not in self._unsupported}
        result = self._step(*arguments, **options | self._supplied)
        self.steps_taken += 1
        return result

    def _check_first_step(self) -> None:
        """Raise an error if a knob has no effect, or if the initial noise did not come from the items' generators."""
        if self.rescaled and (knob := self.rescaled.ineffective_knob()):
            raise ineffective_knob_error(knob)
        for generator, initial_state in zip(self._generators, self._initial_states, strict=True):
            if torch.equal(generator.get_state(), initial_state):
                raise KnobError(
                    "it does not draw each item's noise from that item's generator, so runs cannot be compared item "
                    "by item; name another model"
                )


def _build_scheduler(original: Any, schedule: Schedule, sampler: Sampler) -> tuple[Any, RescaledScheduler | None]:
    """Return a new scheduler for these settings, and the `RescaledScheduler` that acts on it, if it needs one."""
    # Check again, because some pipelines replace their saved scheduler when they are loaded.
    check_settings(type(original).__name__, original.config, schedule, sampler)
    name, changes = choose_scheduler(type(original).__name__, original.config, sampler)
    if changes:
        scheduler = getattr(diffusers, name).from_config(original.config, **changes)
    else:
        scheduler = rebuild_scheduler(original)
    traits = scheduler_traits(scheduler)
    if traits is None or not needs_rescaling(schedule):
        return scheduler, None
    if schedule.name != MODEL:
        scheduler = rebuild_scheduler(scheduler, **config_for_table(schedule.table()))
    return scheduler, RescaledScheduler(scheduler, traits, schedule)


class PipelineRunner:
    """A loaded pipeline on a device. Subclasses add the `generate` method that the engine calls.

    Args:
        pipe: The diffusers pipeline.
        name: Its name in error messages.
        arguments: The arguments of its call that are the same for every batch.
        device: The device to move it to.
        offload: The value of `runtime.offload`.
    """

    def __init__(
        self, pipe: Any, name: str, arguments: Mapping[str, Any], device: torch.device, offload: bool | str
    ) -> None:
        self.pipe, self.name, self.arguments = pipe, f"{name}, a {type(pipe).__name__},", arguments
        self.original_scheduler, self.parameters = pipe.scheduler, call_parameters(type(pipe))
        pipe.set_progress_bar_config(disable=True)
        self._vaes: dict[Any, Any] = {vae: vae.dtype for vae in networks_of(pipe) if hasattr(vae, "decode")}
        self._has_run, self._shown_warnings = False, set[str]()
        offloading = offloading_for(pipe, device, offload)
        if offloading == "none":
            pipe.to(device)
        for network in networks_of(pipe):
            _optimize(network.eval().requires_grad_(False), device)
        for vae in self._vaes:
            guard_decoding(vae)
        self.denoisers = [denoiser for name in _DENOISERS if (denoiser := getattr(pipe, name, None)) is not None]
        if offloading != "none":
            self.denoisers = []  # They cannot be compiled, since offloading replaces their `forward` in every call.
            enable = pipe.enable_model_cpu_offload if offloading == "networks" else pipe.enable_sequential_cpu_offload
            enable(device=device)

    def call(self, inputs: Mapping[str, Any], generators: Generators, schedule: Schedule, sampler: Sampler) -> Any:
        """Call the pipeline with a new scheduler, and return its output. `inputs` are this batch's keyword arguments.

        Raises UserError if it fails before its first step, or never calls the scheduler.
        """
        batch = None
        try:
            with silence_libraries():
                batch = BatchScheduler(self.original_scheduler, generators, schedule, sampler)
                self.pipe.scheduler = batch.scheduler
                settings = {"num_inference_steps": sampler.steps, "generator": generators}
                with self._warnings_shown(), self._global_generator_checked():
                    output = self.pipe(**{**self.arguments, **settings, **inputs})
        except KnobError as error:
            raise UserError(f"{self.name} cannot be sampled: {error}") from error
        except Exception as error:  # Pipelines raise many exception types for bad arguments.
            for vae, dtype in self._vaes.items():  # SDXL decodes in float32, and casts back only after a success.
                if vae.dtype != dtype:
                    vae.to(dtype)
            if (batch and batch.steps_taken) or isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(f"{self.name} cannot start ({one_line(error)[:300]}); {self._hint(sampler)}") from error
        if not batch.steps_taken:
            raise UserError(f"{self.name} does not step with its scheduler, so no knob reaches it; name another model")
        return output

    @contextmanager
    def _global_generator_checked(self) -> Iterator[None]:
        """Raise KnobError if the pipeline's first call draws from torch's global generator."""
        state = torch.get_rng_state()
        yield
        if not self._has_run and not torch.equal(state, torch.get_rng_state()):
            raise KnobError(
                "it draws random numbers from torch's global generator, so every run would give other images; fix what "
                "it draws through model.options, or name another model"
            )
        self._has_run = True

    @contextmanager
    def _warnings_shown(self) -> Iterator[None]:
        """Print each warning that the pipeline's own code logs, once. Truncated prompts are counted instead."""

        def show(record: logging.LogRecord) -> bool:
            text = one_line(record.getMessage())[:300]
            if (
                text not in self._shown_warnings
                and "truncated" not in text
                and len(self._shown_warnings) < _MAX_WARNINGS
            ):
                self._shown_warnings.add(text)
                tqdm.write(f"warning: {type(self.pipe).__name__}: {text}", sys.stderr)
            return False

        logger = logging.getLogger(type(self.pipe).__module__)
        level = logger.level
        logger.setLevel(logging.WARNING)
        logger.addFilter(show)
        try:
            yield
        finally:
            logger.removeFilter(show)
            logger.setLevel(level)

    def _hint(self, sampler: Sampler) -> str:
        """Return what the user can try when the pipeline fails before its first step."""
        images = [name for name in self.parameters if _IMAGE_PARAMETER.fullmatch(name)]
        if "prompt" in self.parameters and images:
            return f"if it needs `{images[0]}`, name a text-to-image pipeline, since noiseknob gives only a prompt"
        if sampler.solver == "auto":
            return "check model.image_size and model.options"
        return "check sampler.solver, model.image_size and model.options"


def _optimize(network: Any, device: torch.device) -> None:
    """Make a UNet or a VAE's decoder faster on this device, in place. Other networks are left unchanged."""
    if isinstance(network, diffusers.AutoencoderKL):
        if network.dtype == torch.float16:  # Pipelines cast a float16 VAE to float32 and back.
            return
        network = network.decoder
    elif not isinstance(network, diffusers.UNet2DModel | diffusers.UNet2DConditionModel):
        return
    torch.nn.Module.to(network, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        optimize_for_cpu(network)


def _checked_finite(values: Array) -> Array:
    """Return `values`. Raise NotFinite if any of them is infinite or NaN."""
    if not np.isfinite(values).all():
        raise NotFinite("the pipeline's output is not finite; choose a milder schedule, or runtime.precision=float32")
    return values


class ImageRunner(PipelineRunner):
    """Runs a text-to-image or unconditional pipeline."""

    def _class_labels(self, generators: Generators) -> dict[str, list[int]]:
        """Return each item's class for a class-conditional UNet: that of `model.options`, or one by its seed."""
        label, unet = self.arguments.get("class_labels"), getattr(self.pipe, "unet", None)
        classes = unet and unet.config.get("num_class_embeds")
        if "class_labels" not in self.parameters or not classes or isinstance(label, list):
            return {}
        return {"class_labels": [each.initial_seed() % classes if label is None else label for each in generators]}

    def generate(
        self, inputs: Sequence[Any], generators: Generators, schedule: Schedule, sampler: Sampler
    ) -> list[Array | None]:
        """Return a uint8 image (rows, cols, 3) for each input, or None where the safety checker flagged it."""
        arguments: dict[str, Any]
        if "prompt" in self.parameters:
            texts = {name: text for name, text in self.arguments.items() if _PROMPT_PARAMETER.fullmatch(name)}
            arguments = {name: [text] * len(inputs) for name, text in texts.items() if isinstance(text, str)}
            arguments |= {"prompt": list(inputs), "output_type": "np"}
        else:  # Unconditional pipelines cannot convert bfloat16 to NumPy.
            arguments = {"batch_size": len(inputs), "output_type": "pt"} | self._class_labels(generators)
        output = self.call(arguments, generators, schedule, sampler)

        images = getattr(output, "images", None)
        if isinstance(images, torch.Tensor) and images.ndim == 4:
            images = images.float().permute(0, 2, 3, 1).cpu().numpy()
        pixels = np.asarray(images, np.float32)
        if pixels.ndim != 4 or len(pixels) != len(inputs) or pixels.shape[3] not in (1, 3):
            raise UserError(f"{self.name} does not return one image for each item; name a text-to-image pipeline")
        quantized = (_checked_finite(pixels).clip(0, 1) * 255).round().astype(np.uint8)
        rgb_images = quantized.repeat(3 // pixels.shape[3], axis=3)
        flagged = getattr(output, "nsfw_content_detected", None) or getattr(output, "nsfw_detected", None)
        return [None if flagged and flagged[n] else image for n, image in enumerate(rgb_images)]


class DepthRunner(PipelineRunner):
    """Runs Marigold's depth pipeline."""

    def generate(
        self, inputs: Sequence[Array], generators: Generators, schedule: Schedule, sampler: Sampler
    ) -> list[Array]:
        """Return a depth map (rows, cols) for each input image."""
        indices_by_size = defaultdict(list)  # One call takes images of one size.
        for index, image in enumerate(inputs):
            indices_by_size[image.shape].append(index)
        depths: dict[int, Array] = {}
        for indices in indices_by_size.values():
            # All go in one batch, because the pipeline would reuse the first batch's generators for every later one.
            arguments = {"image": [Image.fromarray(inputs[n]) for n in indices], "batch_size": len(indices)}
            output = self.call(arguments, [generators[n] for n in indices], schedule, sampler)
            depths.update(zip(indices, _checked_finite(output.prediction[..., 0]), strict=True))
        return [depths[index] for index in range(len(inputs))]
