"""A loaded network on its device. Arrays go in and out, so that threads share no tensors but the weights."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from noiseknob.errors import NotFinite, PointError, UserError
from noiseknob.execution.compiler import Compiler
from noiseknob.execution.conditions import Arrays, to_arrays, to_batch
from noiseknob.execution.device import Device, NoMemory
from noiseknob.models.base import NOTHING, Model, Network, Size, generate_of
from noiseknob.plugins.members import Members, several
from noiseknob.sampling.loop import generators_of, item_noise, solve
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule

T = TypeVar("T")
Array = NDArray[Any]
# Compiling takes a few minutes and saves a part of the time, so it is repaid from about this much work onwards.
COMPILE_FROM_SECONDS = 600


class Engine:
    def __init__(
        self,
        model: Model,
        device: str,
        precision: str,
        threads: int,
        scoring: contextlib.AbstractContextManager[Any] | None = None,
    ) -> None:
        """`scoring` is the lock under which another thread may run an evaluator's network."""
        self._device = Device(device, threads)
        self.device, self.name, self.levels = self._device.torch, self._device.name, model.levels
        dtype = getattr(torch, precision)
        self.loaded = self._device.run(lambda: model.load(self.device, dtype), self._device.side, "the weights")
        self._device.synchronize()  # The other stream reads the weights too.
        self.compiler = Compiler([self._device.side, scoring or contextlib.nullcontext()])
        if model.is_pipeline:
            self._generate = generate_of(self.loaded)
            denoisers = _denoisers_of(self.loaded)
            for denoiser in denoisers:
                denoiser.forward = self.compiler.wrap(denoiser.forward)
            self._compilable = bool(denoisers)
        else:
            self.network = Network(self.loaded, takes_input=model.takes != (NOTHING,))
            self._denoise, self._compilable = self.compiler.wrap(self.network.denoise), True
        self.limit: int | None = None  # The largest batch that fits, once that is known.
        self._size = 0  # Of the batch that is sampling, or last did.
        self._seconds_per_item = 0.0
        self._batches = 0

    def encode(self, source: Any) -> Arrays:
        condition = self._beside(lambda: to_arrays(self.network.encode(source)), "encoding one item")
        if not all(np.isfinite(array).all() for array in condition.values()):
            raise NotFinite("the encoder gave non-finite values; check the weights, or set runtime.precision=float32")
        return condition

    def decode(self, latents: Array, size: Size, settings: Sequence[Mapping[str, float]]) -> list[Array | None]:
        """The prediction under each set of thresholds."""

        def predictions() -> list[Array | None]:
            decoded = self.network.decode(torch.tensor(latents, device=self.device), size)
            return [decoded(**thresholds) if callable(decoded) else decoded for thresholds in settings]

        return self._beside(predictions, "decoding one item")

    def _beside(self, work: Callable[[], T], what: str) -> T:
        """If the sampler leaves it no room, it waits for the batch to end, and later batches are smaller."""
        with contextlib.suppress(NoMemory):
            return self._device.run(work, self._device.side, what)
        with self._device.sampling:
            result = self._device.run_alone(work, self._device.side, what)
            if self._size:
                self.limit = min(max(self._size // 2, 1), self.limit or self._size)
        return result

    def sample(
        self,
        seeds: Sequence[int],
        conditions: Sequence[Arrays],
        schedule: Schedule,
        sampler: Sampler,
        batch_size: int,
        compile_: bool | str = False,
        remaining: int = 0,
    ) -> Iterator[tuple[Array, float]]:
        """Final latents and the seconds that they took, in order, in batches that fit in memory."""
        plan = sampler.plan(schedule, self.network.prediction, self.levels)
        with self._device.sampling:
            if self._device.cuda and self.limit is None:
                self.limit = self._device.fitting_batch(lambda: self._one_step(conditions[0]))

        def latents_of(rows: list[int]) -> Array:
            condition = to_batch([conditions[row] for row in rows], self.device)
            noise = item_noise([seeds[row] for row in rows], self.network.latent_shape, self.device)
            latents = solve(self._denoise, plan, condition, noise).cpu().numpy()
            if not np.isfinite(latents).all():
                raise NotFinite("the latents are not finite; choose a milder schedule, or runtime.precision=float32")
            return latents

        return self._in_batches(latents_of, len(seeds), batch_size, compile_, remaining)

    def _one_step(self, condition: Arrays) -> None:
        x = torch.zeros((1, *self.network.latent_shape), device=self.device)
        t = torch.zeros(1, dtype=torch.long, device=self.device)
        self.network.denoise(x, t, to_batch([condition], self.device), x)

    def generate(
        self,
        seeds: Sequence[int],
        inputs: Sequence[Any],
        schedule: Schedule,
        sampler: Sampler,
        batch_size: int,
        compile_: bool | str = False,
        remaining: int = 0,
    ) -> Iterator[tuple[Sequence[Array | None], float]]:
        """Likewise a pipeline's outputs."""
        if compile_ is True and not self._compilable:
            raise UserError("runtime.compile=true, but this pipeline has no network to compile; set it to auto")

        def outputs_of(rows: list[int]) -> Sequence[Array | None]:
            generators = generators_of([seeds[row] for row in rows])
            outputs = self._generate([inputs[row] for row in rows], generators, schedule, sampler)
            if len(outputs) != len(rows):
                raise PointError(f"the pipeline gave {len(outputs)} outputs for {len(rows)} inputs")
            return outputs

        return self._in_batches(outputs_of, len(seeds), batch_size, compile_, remaining)

    def _in_batches(
        self, run: Callable[[list[int]], Any], count: int, batch_size: int, compile_: bool | str, remaining: int
    ) -> Iterator[tuple[Any, float]]:
        start = 0
        while start < count:
            with self._device.sampling:
                self._size = min(batch_size, self.limit or batch_size)
                self.compiler.wanted = compile_ is True or (compile_ == "auto" and self._compiling_repays(remaining))
                rows, began = list(range(start, min(start + self._size, count))), time.monotonic()
                result = self._batch(run, rows)
                if result is None:
                    continue
                seconds = time.monotonic() - began
                self._batches += 1
                if self._batches > 1 and len(rows) == self._size:  # The first batch includes warming up.
                    self._seconds_per_item = seconds / len(rows)
            start += len(rows)
            yield result[: len(rows)], seconds

    def _batch(self, run: Callable[[list[int]], T], rows: list[int]) -> T | None:
        """None if memory ran out, and the limit is lower now."""
        if self.compiler.on:  # A shorter batch would compile again.
            rows = rows + rows[-1:] * (self._size - len(rows))
        with contextlib.suppress(NoMemory):
            return self._device.run(lambda: run(rows), self._device.sampling, "a batch")
        self.limit = max(len(rows) // 2, 1)
        if len(rows) == 1:
            return self._device.run_alone(lambda: run(rows), self._device.sampling, "a single item")
        return None

    def _compiling_repays(self, remaining: int) -> bool:
        long = self._seconds_per_item * remaining > COMPILE_FROM_SECONDS
        return self._device.cuda and self._compilable and (long or self.compiler.outcome is not None)


def _denoisers_of(pipeline: Any) -> Sequence[torch.nn.Module]:
    """The networks that it runs at every step."""
    modules = several(lambda value: isinstance(value, torch.nn.Module))
    return Members("model's pipeline", pipeline).value("denoisers", modules, "a list of torch modules", ())
