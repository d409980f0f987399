"""A batch's way from inputs to predictions: encode, sample, decode, merge. Each stage first looks in the store."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from noiseknob.errors import UserError
from noiseknob.execution.batch import Batch
from noiseknob.execution.point import Point
from noiseknob.store.codec import pack, unpack
from noiseknob.store.keys import Item, Sample, encoding_key, sample_key
from noiseknob.store.shelf import Make
from noiseknob.tasks.base import Merged
from noiseknob.watch import changed

if TYPE_CHECKING:
    from noiseknob.execution.engine import Engine

_WORK = {"encodings": "encoded", "samples": "sampled", "outputs": "decoded"}


class Stages:
    def __init__(self, point: Point, batch: Batch, engine: Callable[[], "Engine"]) -> None:
        self.point, self.batch, self.engine = point, batch, engine
        self.work: Counter[str] = Counter()
        self.device: str | None = None  # Where it sampled, if it did.
        self.compile: str | None = None  # How compiling went, if it was tried.
        self._decoded: dict[Sample, bytes] = {}  # Outputs that `under_thresholds` had at hand.

    def check_unchanged(self, item: Item, what: Literal["input", "truth"]) -> None:
        """A result must not be stored under the key of content that it did not come from."""
        key = item.source if what == "input" else item.truth
        if key is not None and self.point.items.dataset.key(what, item.id) != key:
            raise changed(f"the {what} of {item.id}")

    def _fetch(
        self, stage: str, samples: Sequence[Sample], make: Make[Sample], key: Callable[[Sample], str] = sample_key
    ) -> dict[Sample, bytes]:
        def make_from_hashed_weights(lacking: list[Sample]) -> Iterator[Mapping[Sample, bytes]]:
            for made in make(lacking):
                self.batch.store.watch.check(weights_only=True)
                yield made

        fetched = self.batch.store[stage].fetch({sample: key(sample) for sample in samples}, make_from_hashed_weights)
        self.work.update({_WORK[stage]: fetched.made, "rechecked": fetched.rechecked})
        return fetched.values

    def _input(self, sample: Sample) -> Any:
        source = self.point.items.input(sample.item.id, sample.haze)
        self.check_unchanged(sample.item, "input")
        return source

    def _encode(self, samples: list[Sample]) -> Iterator[dict[Sample, bytes]]:
        encodings = {}
        for sample in samples:
            source = self._input(sample)
            size = np.array(source.shape[:2] if isinstance(source, np.ndarray) else (0, 0))
            encodings[sample] = save(self.engine().encode(source) | {"size": size})
        yield encodings

    def _sample(self, samples: list[Sample]) -> Iterator[dict[Sample, bytes]]:
        point, batch = self.point, self.batch
        seeds = [point.sampler.seed_of(sample.item.id, sample.number) for sample in samples]
        remaining = batch.remaining * point.samples_per_item
        settings = point.schedule, point.sampler, batch.size, batch.try_compile or point.runtime.compile, remaining
        passes: Iterator[tuple[Any, float]]
        if point.model.is_pipeline:
            inputs = {first: self._input(first) for first in dict.fromkeys(s._replace(number=0) for s in samples)}
            sources = [inputs[sample._replace(number=0)] for sample in samples]
            passes = self.engine().generate(seeds, sources, *settings)
        else:
            encodings = self._fetch("encodings", samples, self._encode, encoding_key)
            conditions = [load(encodings[sample]) for sample in samples]
            sizes = {sample: condition.pop("size") for sample, condition in zip(samples, conditions, strict=True)}
            passes = self.engine().sample(seeds, conditions, *settings)

        waiting = iter(samples)
        for results, seconds in passes:
            self.device, self.compile = self.engine().name, self.engine().compiler.outcome
            self.work.update(timed=len(results), sampling_ms=round(1000 * seconds))
            made: dict[Sample, Any] = {sample: result for result, sample in zip(results, waiting, strict=False)}
            if point.model.is_pipeline:
                yield {sample: self._packed(output) for sample, output in made.items()}
            else:
                yield {sample: save({"latents": latents, "size": sizes[sample]}) for sample, latents in made.items()}

    def try_compile(self) -> None:
        """Past the store: these samples are neither looked up nor kept."""
        list(self._sample([Sample(item, self.point.selection.haze) for item in self.batch.items]))

    def _packed(self, output: Any) -> bytes:
        if output is None:
            return pack(None)
        array = np.asarray(output)
        if wanted := "an array of numbers" if array.dtype.hasobject else self.point.task.misfit(array):
            raise UserError(f"the model gives {self.point.model.gives}, so its decode() must return {wanted}")
        return pack(array)

    def under_thresholds(
        self, samples: Sequence[Sample], others: Sequence[Mapping[str, float]]
    ) -> Iterator[tuple[Sample, list[NDArray[Any] | None]]]:
        """Each sample's outputs under other thresholds. One decoding serves them and the point's own."""
        for sample, content in self._fetch("samples", samples, self._sample).items():
            arrays = load(content)
            size = tuple(arrays["size"].tolist())
            own, *outputs = self.engine().decode(arrays["latents"], size, [self.point.thresholds, *others])
            self._decoded[sample] = self._packed(own)
            yield sample, outputs

    def _decode(self, samples: list[Sample]) -> Iterator[dict[Sample, bytes]]:
        list(self.under_thresholds([sample for sample in samples if sample not in self._decoded], []))
        yield {sample: self._decoded[sample] for sample in samples}

    def outputs(self, samples: Sequence[Sample]) -> dict[Sample, bytes]:
        if self.point.model.is_pipeline:
            return self._fetch("samples", samples, self._sample)
        return self._fetch("outputs", samples, self._decode)

    def predictions(self, firsts: Sequence[Sample]) -> dict[Sample, tuple[bytes, Mapping[int, float] | None]]:
        """For each sample, the ensemble that it opens, packed, and its confidence."""
        count, merge = self.point.sampler.ensemble, self.point.task.merge
        members = {first: [first._replace(number=first.number + n) for n in range(count)] for first in firsts}
        outputs = self.outputs([member for some in members.values() for member in some])
        if count == 1 or merge is None:
            return {first: (outputs[first], None) for first in firsts}

        merged: dict[Sample, Merged] = {
            first: merge([unpack(outputs[member]) for member in some], self.point.evaluator.vote_th)
            for first, some in members.items()
        }
        packed = {first: pack(result.output) for first, result in merged.items()}
        self.batch.store["ensembles"].fetch(
            {first: sample_key(first) for first in firsts},
            lambda lacking: [{first: packed[first] for first in lacking}],
        )
        return {first: (packed[first], merged[first].confidence) for first in firsts}
