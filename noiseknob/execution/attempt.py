"""One point at one precision: finds what the store lacks, hands it to workers, and writes the point's folder."""

import contextlib
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.execution.batch import Batch, BatchResult, Control
from noiseknob.execution.controls import ControlSearch
from noiseknob.execution.placement import COMPILES
from noiseknob.execution.point import Point
from noiseknob.files import digest
from noiseknob.store.keys import Item, set_score_key
from noiseknob.store.point_store import ItemResult
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.sweeps.writer import PointWriter

Work = Callable[[Iterable[Batch]], Generator[BatchResult, None, None]]


class Attempt:
    def __init__(
        self, sweep: Sweep, spec: PointSpec, point: Point, precision: str, work: Work, batch_size: int, workers: int
    ) -> None:
        self.sweep, self.spec, self.point, self.work = sweep, spec, point, work
        self.store = point.store(sweep.store, precision)
        share = math.ceil(spec.items / workers)
        self._items_in_batch = min(batch_size, share)
        self._size = min(batch_size, share * point.samples_per_item)
        self._done: Counter[str] = Counter()
        self._device: str | None = None
        self._compile: str | None = None

    def run(self, on_item: Callable[[], Any] = lambda: None, try_compile: bool = False) -> None:
        began = time.monotonic()
        search = ControlSearch(self.point, self.store, wanted=self.spec.has_controls)
        with PointWriter(self.sweep, self.spec, self.point.items.describe) as writer, self._labelling(search):

            def take(result: ItemResult) -> None:
                writer.add(result)
                search.add(result)
                on_item()

            self._each_result(search.next_round(), take)
            while controls := search.next_round():
                self.store = self.store.reopened()
                self._each_result(controls, search.add)
            if try_compile:
                (trial,) = self.work([self._batch(items=[next(self.point.each_item())], try_compile=True)])
                self._compile = trial.compile
            writer.finish(
                search.controls(),
                self._set_scores(writer.features()) if self.point.evaluator.score_set else None,
                precision=self.store.precision,
                made_from=self.point.made_from(),
                timing=self._timing(),
                compile=self._compile,
                work=+self._done,
                seconds=time.monotonic() - began,
            )

    @contextlib.contextmanager
    def _labelling(self, search: ControlSearch) -> Iterator[None]:
        """Also after a failure, which leaves shelves behind too."""
        try:
            yield
        finally:
            for store in (self.store, *search.stores):
                store.label(self.spec.choices.get("model") or self.spec.setting("model._target_"))

    def _batch(self, **content: Any) -> Batch:
        return Batch(self.point.components.id, self.point.config, self.store, size=self._size, **content)

    def _stored(self, item: Item, controls: Sequence[Control]) -> ItemResult | None:
        score = self.store.score(item, self.point.evaluator.still_good)
        output = None if score is None else self.store.prediction(item)
        if score is None or output is None:
            return None
        rows = [row for control in controls if (row := control.store.score(item))]
        return ItemResult(item, output, score, rows) if len(rows) == len(controls) else None

    def _each_result(self, controls: Sequence[Control], take: Callable[[ItemResult], None]) -> None:
        """Every item's result, in any order."""

        def batches() -> Iterator[Batch]:
            lacking: list[Item] = []
            for item in self.point.each_item():
                if stored := self._stored(item, controls):
                    take(stored)
                else:
                    lacking.append(item)
                if lacking and (len(lacking) == self._items_in_batch or item.row == self.spec.items - 1):
                    yield self._batch(items=lacking, controls=controls)
                    lacking = []

        with contextlib.closing(self.work(batches())) as results:
            for result in results:
                self._done.update(result.work)
                self._device = result.device or self._device
                if self._compile in (None, COMPILES):  # One worker's failure outweighs the others' success.
                    self._compile = result.compile or self._compile
                for item_result in result.items:
                    take(item_result)

    def _set_scores(self, features: NDArray[np.float32]) -> bytes:
        reference = digest(self.point.evaluator.reference_key())

        def make(_: Any) -> Iterator[dict[int, bytes]]:
            (result,) = self.work([self._batch(features=features, reference=reference)])
            assert result.set_scores
            yield {0: result.set_scores}

        return self.store["scores"].fetch({0: set_score_key(features, reference)}, make).values[0]

    def _timing(self) -> Any:
        """How fast these samples were made, which a later sweep that finds them stored still wants to know."""
        timings = [json.loads(timing) for timing in self.store["timings"].values("sampling")]
        count, milliseconds = self._done.pop("timed", 0), self._done["sampling_ms"]
        if self._done["sampled"] > max((timing["items"] for timing in timings), default=0):
            timings.append({"device": self._device, "seconds_per_item": milliseconds / 1000 / count, "items": count})
            self.store["timings"].put({"sampling": json.dumps(timings[-1]).encode()})
        return max(timings, key=lambda timing: timing["items"], default=None)
