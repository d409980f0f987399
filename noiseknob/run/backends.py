"""The three ways to get outputs from a model: noiseknob's own loop, a diffusers pipeline, and saved files.

A backend declares its stages, and what each one's results depend on. This module does not import torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from noiseknob.errors import UserError
from noiseknob.files import changed_error
from noiseknob.models.base import Fingerprint, Model, Size
from noiseknob.plugins.identity import Identity
from noiseknob.plugins.members import Members
from noiseknob.plugins.source import BuiltinCode, builtin_code
from noiseknob.run.requests import SamplingOptions
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.store.keys import Sample, StageKey, encoding_key, has_user_table, levels_key, sample_key, schedule_key

if TYPE_CHECKING:
    from noiseknob.run.engine import Engine

Results = Mapping[Sample, bytes]
Outputs = Iterable[tuple[Sample, Any]]  # As the model gives them. They may be large, so each is made when it is taken.
_MASKS = "noiseknob.models.masks"  # Models import it, but it only decodes. An edit to it keeps the samples.


class Context(Protocol):
    """What a stage may use of the batch that it works on. `worker.Batch` implements it."""

    options: SamplingOptions
    thresholds: Mapping[str, float]

    def engine(self) -> Any:
        """Return the backend's engine, which is loaded on first use."""

    def input(self, sample: Sample) -> Any:
        """Return a sample's input image, with its haze, or its prompt."""

    def pack(self, output: Any) -> bytes:
        """Check one of the model's outputs, and return it as bytes."""

    def record_time(self, samples: int, seconds: float) -> None:
        """Record how long the network took to make so many samples."""


class Stage(NamedTuple):
    """One step from inputs to predictions.

    Attributes:
        name: The name of its cache.
        counter: What `point.json` calls the number of results that it computed.
        compute: Maps the samples that the store lacks, and the previous stage's results, to this stage's results.
            It yields them in groups, as soon as they are worth storing.
        key: Maps a sample to the key of its result.
        needs: Maps a sample to those whose results it needs from the previous stage.
    """

    name: str
    counter: str
    compute: Callable[[Any, Sequence[Sample], Results], Iterable[Results]]
    key: Callable[[Sample], str] = sample_key
    needs: Callable[[Sample], Sequence[Sample]] = lambda sample: [sample]


class Backend(ABC):
    """Turns inputs into the model's outputs, through `stages`."""

    stages: Sequence[Stage]
    _modules: Sequence[str]  # noiseknob's modules that compute its results, apart from the model's own.

    def __init__(self, model: Model) -> None:
        self.model = model

    @cached_property
    def code(self) -> BuiltinCode:
        return builtin_code("noiseknob.run.engine", __name__, *self._modules, with_imports=False)

    @abstractmethod
    def check(self, schedule: Schedule, sampler: Sampler) -> None:
        """Raise ValueError if the model cannot be sampled with these settings."""

    @abstractmethod
    def stage_keys(
        self, weights: Identity, schedule: Schedule, sampler: Sampler, thresholds: Mapping[str, float]
    ) -> list[StageKey]:
        """Return what the results of each stage depend on."""

    @abstractmethod
    def outputs(self, context: Context, samples: Sequence[Sample], previous: Results) -> Iterator[Outputs]:
        """Yield the model's outputs for these samples, in order and in groups. The last stage stores them."""

    def load(self, device: str, precision: str, threads: int, offload: bool | str) -> "Engine":
        """Load the model onto a device. A backend that samples nothing is never asked."""
        raise NotImplementedError

    def _packed_outputs(self, context: Context, samples: Sequence[Sample], previous: Results) -> Iterator[Results]:
        for group in self.outputs(context, samples, previous):
            yield {sample: context.pack(output) for sample, output in group}

    def outputs_under(
        self, context: Context, sample: Sample, stored: bytes, thresholds: Sequence[Mapping[str, float]]
    ) -> list[NDArray[Any] | None]:
        """Decode a stored sample under each set of thresholds. A backend without thresholds is never asked."""
        raise NotImplementedError


class LoopBackend(Backend):
    """Encodes the input, samples latents in noiseknob's loop, and decodes them."""

    _modules = (
        *("noiseknob.sampling.loop", "noiseknob.sampling.plan"),
        *("noiseknob.schedules.knobs", "noiseknob.schedules.solvers", "noiseknob.schedules.tables"),
    )

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.stages = (
            Stage("encodings", "encoded", self._encode, encoding_key),
            Stage("samples", "sampled", self._sample),
            Stage("outputs", "decoded", self._packed_outputs),
        )

    def check(self, schedule: Schedule, sampler: Sampler) -> None:
        levels = self.model.levels
        count, trained = len(schedule.table(levels)), len(Schedule(self.model.schedule).table(levels))
        if count != trained:  # The indices of the table are the network's timesteps.
            raise UserError(
                f"schedule.name={schedule.name} has {count} levels, but the model was trained on {trained}; "
                "choose schedule=model, or a table of that length"
            )
        sampler.plan(schedule, model_levels=levels)

    def stage_keys(
        self, weights: Identity, schedule: Schedule, sampler: Sampler, thresholds: Mapping[str, float]
    ) -> list[StageKey]:
        fingerprint, levels = Fingerprint.of(weights.fingerprint), self.model.levels
        steps = sampler.plan(schedule, model_levels=levels)
        plan = np.array([np.hstack(astuple(step)) for step in steps], np.float32)  # As the loop computes.
        return [
            StageKey(
                "encodings",
                None,
                {"encoder": [weights.key(), fingerprint.encode]},
                {"model": weights.builtin.key(without=_MASKS), "loop": self.code.key()},
            ),
            StageKey(
                "samples",
                [schedule_key(schedule), plan, sampler.seed, sampler.noise],
                {"denoiser": [fingerprint.sample, None if levels is None else levels_key(levels)]} | _levels(schedule),
            ),
            StageKey("outputs", thresholds, {"decoder": fingerprint.decode}, {"decoder": weights.builtin.key()}),
        ]

    def load(self, device: str, precision: str, threads: int, offload: bool | str) -> "Engine":
        from noiseknob.run.engine import LoopEngine

        return LoopEngine(self.model, device, precision, threads, offload)

    def _encode(self, context: Context, samples: Sequence[Sample], _: Results) -> Iterator[Results]:
        encodings = {}
        for sample in samples:
            source = context.input(sample)
            encodings[sample] = save(context.engine().encode(source) | {"size": np.array(_size_of(source))})
        yield encodings

    def _sample(self, context: Context, samples: Sequence[Sample], encodings: Results) -> Iterator[Results]:
        conditions = {content: load(content) for content in {encodings[sample] for sample in samples}}
        sizes = {content: condition.pop("size") for content, condition in conditions.items()}
        for some, latents in _sampled(context, samples, [conditions[encodings[sample]] for sample in samples]):
            pairs = zip(some, latents, strict=True)
            yield {sample: save({"latents": x, "size": sizes[encodings[sample]]}) for sample, x in pairs}

    def outputs(self, context: Context, samples: Sequence[Sample], previous: Results) -> Iterator[Outputs]:
        thresholds = [context.thresholds]
        yield ((sample, self.outputs_under(context, sample, previous[sample], thresholds)[0]) for sample in samples)

    def outputs_under(
        self, context: Context, sample: Sample, stored: bytes, thresholds: Sequence[Mapping[str, float]]
    ) -> list[NDArray[Any] | None]:
        arrays, engine = load(stored), context.engine()
        image = context.input(sample) if engine.network.decode_takes_image else None
        return engine.decode(arrays["latents"], tuple(arrays["size"].tolist()), thresholds, image)


class PipelineBackend(Backend):
    """Calls a pipeline that encodes, samples and decodes by itself. Its samples are its outputs."""

    _modules = ("noiseknob.sampling.loop", "noiseknob.sampling.plan")

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.stages = (Stage("samples", "sampled", self._packed_outputs),)

    def check(self, schedule: Schedule, sampler: Sampler) -> None:
        if has_user_table(schedule):
            schedule.table()

    def stage_keys(
        self, weights: Identity, schedule: Schedule, sampler: Sampler, thresholds: Mapping[str, float]
    ) -> list[StageKey]:
        settings = [schedule_key(schedule), sampler.steps, sampler.eta, sampler.seed, sampler.noise, sampler.solver]
        content = {"pipeline": [weights.key(), weights.fingerprint]} | _levels(schedule)
        return [StageKey("samples", settings, content, {"model": weights.builtin.key(), "pipeline": self.code.key()})]

    def load(self, device: str, precision: str, threads: int, offload: bool | str) -> "Engine":
        from noiseknob.run.engine import PipelineEngine

        return PipelineEngine(self.model, device, precision, threads, offload)

    def outputs(self, context: Context, samples: Sequence[Sample], previous: Results) -> Iterator[Outputs]:
        inputs = {first: context.input(first) for first in {sample._replace(number=0) for sample in samples}}
        for some, outputs in _sampled(context, samples, [inputs[sample._replace(number=0)] for sample in samples]):
            yield zip(some, outputs, strict=True)


class SavedBackend(Backend):
    """Reads predictions that were made elsewhere. No setting of the schedule or the sampler has any effect.

    Args:
        model: A model with `open_outputs`.
        open_outputs: Calls that method for the point's items.
    """

    _modules = ()

    def __init__(self, model: Model, open_outputs: Callable[[], Any]) -> None:
        super().__init__(model)
        self.stages = (Stage("outputs", "read", self._packed_outputs),)
        self._open_outputs = open_outputs

    @cached_property
    def _files(self) -> Any:
        files = self._open_outputs()
        members = Members("model's outputs", files)
        members.method("key", "id")
        members.method("read", "id", "size")
        return files

    def check(self, schedule: Schedule, sampler: Sampler) -> None:
        _ = self._files  # Opening them finds any that are missing.

    def stage_keys(
        self, weights: Identity, schedule: Schedule, sampler: Sampler, thresholds: Mapping[str, float]
    ) -> list[StageKey]:
        content = {"decoder": [weights.key(), weights.fingerprint]}
        return [StageKey("outputs", "saved", content, {"model": weights.builtin.key(), "saved": self.code.key()})]

    def file_hash(self, id_: str) -> str:
        return str(self._files.key(id_))

    def read(self, id_: str, source: Any) -> Any:
        """Return an item's prediction, given its input."""
        return self._files.read(id_, _size_of(source))

    def outputs(self, context: Context, samples: Sequence[Sample], previous: Results) -> Iterator[Outputs]:
        def read(sample: Sample) -> Any:
            output = self.read(sample.item.id, context.input(sample))
            if self.file_hash(sample.item.id) != sample.item.saved_hash:
                raise changed_error(f"the saved prediction for {sample.item.id}")
            return output

        yield ((sample, read(sample)) for sample in samples)


def _size_of(source: Any) -> Size:
    """Return the rows and columns of an input image, or zeros for another kind of input."""
    return source.shape[:2] if isinstance(source, np.ndarray) else (0, 0)


def _levels(schedule: Schedule) -> dict[str, Any]:
    return {"levels": levels_key(schedule.table())} if has_user_table(schedule) else {}


def _sampled(
    context: Context, samples: Sequence[Sample], conditions: Sequence[Any]
) -> Iterator[tuple[Sequence[Sample], Any]]:
    """Sample in batches that fit in memory, and yield each batch's samples with its results."""
    seeds = [context.options.sampler.seed_of(sample.item.id, sample.number) for sample in samples]
    start = 0
    for results, seconds in context.engine().sample(seeds, conditions, context.options):
        context.record_time(len(results), seconds)
        yield samples[start : start + len(results)], results
        start += len(results)
