"""Runs a pipeline on a batch. Its own code encodes and decodes; the scheduler that it is handed turns the knob."""

import inspect
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from noiseknob.errors import NotFinite, UserError, one_line, out_of_memory
from noiseknob.models.pipelines.checks import (
    check_settings,
    choose_scheduler,
    idle_knob_error,
    needs_rescaling,
    no_eta_error,
    parameters_of,
)
from noiseknob.models.pipelines.cpu import tune_for_cpu
from noiseknob.models.pipelines.loading import networks_of, quiet
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import MODEL, Schedule
from noiseknob.schedules.rescale import (
    KnobError,
    RescaledScheduler,
    rebuilt,
    replace_method,
    scheduler_traits,
    table_settings,
)

Array = NDArray[Any]
Generators = list[torch.Generator]
_DENOISERS = ("unet", "transformer", "transformer_2", "unconditional_transformer")  # For the engine to compile.
_PROMPT = re.compile(r"(negative_)?prompt(_\d)?")
_PICTURE = re.compile(r"((control|mask|reference|source)_)?images?|image_embeds")


class Steps:
    """A scheduler for one batch. It gets each item's generator, whether or not the pipeline hands that on."""

    def __init__(self, own: Any, generators: Generators, schedule: Schedule, sampler: Sampler) -> None:
        self.scheduler, self.rescaled = _scheduler(own, schedule, sampler)
        self.taken = 0
        self._step, self._generators = self.scheduler.step, generators
        self._unused = [generator.get_state() for generator in generators]
        parameters = inspect.signature(self._step).parameters
        if sampler.eta and "eta" not in parameters:
            raise no_eta_error(type(self.scheduler).__name__)
        supplied = {"generator": generators, "eta": sampler.eta}
        self._supplied = {name: value for name, value in supplied.items() if name in parameters}
        # A pipeline that was written for DDIM passes these to any scheduler.
        self._unknown = {*supplied, "use_clipped_model_output"} - set(parameters)
        if "noise_sampler_seed" in vars(self.scheduler):  # Brownian noise takes seeds, and no generator.
            self.scheduler.noise_sampler_seed = [generator.initial_seed() for generator in generators]
        replace_method(self.scheduler, "step", self.step)

    def step(self, *arguments: Any, **options: Any) -> Any:
        if not self.taken:
            self._check_start()
        options = {name: value for name, value in options.items() if name not in self._unknown}
        result = self._step(*arguments, **options | self._supplied)
        self.taken += 1
        return result

    def _check_start(self) -> None:
        if self.rescaled and (knob := self.rescaled.idle_knob()):
            raise idle_knob_error(knob)
        if any(torch.equal(g.get_state(), state) for g, state in zip(self._generators, self._unused, strict=True)):
            raise KnobError("it does not draw each item's noise from that item's generator, so no two runs would pair")


def _scheduler(own: Any, schedule: Schedule, sampler: Sampler) -> tuple[Any, RescaledScheduler | None]:
    check_settings(type(own).__name__, own.config, schedule, sampler)  # Some pipelines swap the one that was saved.
    name, changes = choose_scheduler(type(own).__name__, own.config, sampler)
    scheduler = getattr(diffusers, name).from_config(own.config, **changes) if changes else rebuilt(own)
    traits = scheduler_traits(scheduler)
    if traits is None or not needs_rescaling(schedule):
        return scheduler, None
    if schedule.name != MODEL:
        scheduler = rebuilt(scheduler, **table_settings(schedule.table()))
    return scheduler, RescaledScheduler(scheduler, traits, schedule)


class Pipeline:
    def __init__(self, pipe: Any, name: str, arguments: Mapping[str, Any], device: torch.device) -> None:
        self.pipe, self.name, self.arguments = pipe.to(device), f"{name}, a {type(pipe).__name__},", arguments
        self.own_scheduler, self.parameters = pipe.scheduler, parameters_of(type(pipe))
        pipe.set_progress_bar_config(disable=True)
        self.denoisers = [network for name in _DENOISERS if (network := getattr(pipe, name, None)) is not None]
        for network in networks_of(pipe):
            _tune(network.eval().requires_grad_(False), device)

    def call(self, inputs: Mapping[str, Any], generators: Generators, schedule: Schedule, sampler: Sampler) -> Any:
        steps = None
        try:
            with quiet():
                steps = Steps(self.own_scheduler, generators, schedule, sampler)
                self.pipe.scheduler = steps.scheduler
                settings = {"num_inference_steps": sampler.steps, "generator": generators}
                output = self.pipe(**{**self.arguments, **settings, **inputs})
        except KnobError as error:
            raise UserError(f"{self.name} cannot be sampled: {error}") from error
        except Exception as error:  # Pipelines check their arguments in all manner of ways.
            if (steps and steps.taken) or isinstance(error, UserError) or out_of_memory(error):
                raise
            raise UserError(f"{self.name} cannot start ({one_line(error)[:300]}); {self._hint(sampler)}") from error
        if not steps.taken:
            raise UserError(f"{self.name} does not step with its scheduler, so no knob reaches it; name another model")
        return output

    def _hint(self, sampler: Sampler) -> str:
        pictures = [name for name in self.parameters if _PICTURE.fullmatch(name)]
        if "prompt" in self.parameters and pictures:
            return f"if it needs `{pictures[0]}`, name a text-to-image pipeline, since noiseknob gives only a prompt"
        return f"check {'' if sampler.solver == 'auto' else 'sampler.solver, '}model.image_size and model.options"


def _tune(network: Any, device: torch.device) -> None:
    if isinstance(network, diffusers.AutoencoderKL):
        if device.type != "cpu":
            network.enable_slicing()  # Decoding a whole batch at once takes more memory than sampling it.
        if network.dtype == torch.float16:  # Pipelines cast such a one to float32 and back.
            return
        network = network.decoder
    elif not isinstance(network, diffusers.UNet2DModel | diffusers.UNet2DConditionModel):
        return
    torch.nn.Module.to(network, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        tune_for_cpu(network)


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise NotFinite("the pipeline's output is not finite; choose a milder schedule, or runtime.precision=float32")
    return values


class Pictures(Pipeline):
    def generate(
        self, inputs: Sequence[Any], generators: Generators, schedule: Schedule, sampler: Sampler
    ) -> list[Array | None]:
        given: dict[str, Any] = {"batch_size": len(inputs), "output_type": "pt"}  # Their NumPy output has no bfloat16.
        if "prompt" in self.parameters:
            texts = {name: text for name, text in self.arguments.items() if _PROMPT.fullmatch(name)}
            given = {name: [text] * len(inputs) for name, text in texts.items() if isinstance(text, str)}
            given |= {"prompt": list(inputs), "output_type": "np"}
        output = self.call(given, generators, schedule, sampler)

        images = getattr(output, "images", None)
        if isinstance(images, torch.Tensor) and images.ndim == 4:
            images = images.float().permute(0, 2, 3, 1).cpu().numpy()
        pixels = np.asarray(images, np.float32)
        if pixels.ndim != 4 or len(pixels) != len(inputs) or pixels.shape[3] not in (1, 3):
            raise UserError(f"{self.name} does not give one picture for each item; name a text-to-image pipeline")
        pictures = (_finite(pixels).clip(0, 1) * 255).round().astype(np.uint8).repeat(3 // pixels.shape[3], axis=3)
        flagged = getattr(output, "nsfw_content_detected", None) or getattr(output, "nsfw_detected", None)
        return [None if flagged and flagged[n] else picture for n, picture in enumerate(pictures)]


class Depth(Pipeline):
    def generate(
        self, inputs: Sequence[Array], generators: Generators, schedule: Schedule, sampler: Sampler
    ) -> list[Array]:
        by_size = defaultdict(list)  # One call takes photos of one size.
        for place, photo in enumerate(inputs):
            by_size[photo.shape].append(place)
        depths: dict[int, Array] = {}
        for places in by_size.values():
            # In one batch, since the pipeline would hand the first items' generators to every further one.
            given = {"image": [Image.fromarray(inputs[n]) for n in places], "batch_size": len(places)}
            output = self.call(given, [generators[n] for n in places], schedule, sampler)
            depths.update(zip(places, _finite(output.prediction[..., 0]), strict=True))
        return [depths[place] for place in range(len(inputs))]
