"""A worker: what one process keeps from batch to batch."""

import gc
import threading
from typing import TYPE_CHECKING, Any

from noiseknob.execution.batch import Batch, BatchResult
from noiseknob.execution.components import Components, without_thresholds
from noiseknob.execution.point import Point
from noiseknob.execution.scoring import Scoring
from noiseknob.execution.stages import Stages
from noiseknob.files import digest
from noiseknob.machine import keep_freed_memory
from noiseknob.plugins.members import is_own
from noiseknob.store.memory import Memory
from noiseknob.store.point_store import PointStore
from noiseknob.watch import changed

if TYPE_CHECKING:
    from noiseknob.execution.engine import Engine


class Worker:
    def __init__(self, device: str, threads: int) -> None:
        self.device, self.threads = device, threads
        if device == "cpu":
            keep_freed_memory()
        self.components = Components()
        self._lock, self._scoring = threading.Lock(), threading.Lock()
        self._current: tuple[Point, Memory] | None = None
        self._stores: dict[str, PointStore] = {}  # The current point's and its controls', with their shelves open.
        self._engine: tuple[Any, Engine] | None = None

    def run(self, batch: Batch) -> BatchResult:
        with self._lock:
            if self._current is None or batch.store.id not in self._stores:
                self._current, self._stores = self._open(batch), {}
            point, memory = self._current
            store = self._stores.setdefault(batch.store.id, batch.store)
            controls = [c._replace(store=self._stores.setdefault(c.store.id, c.store)) for c in batch.controls]
        batch = batch._replace(store=store, controls=controls)
        stages = Stages(point, batch, lambda: self._engine_for(point, store))
        if batch.try_compile:
            stages.try_compile()
            return BatchResult([], stages.work, compile=stages.compile)
        return Scoring(stages, memory, self._scoring).run()._replace(compile=stages.compile)

    def _open(self, batch: Batch) -> tuple[Point, Memory]:
        if self.components.id != batch.command:
            self.components = Components()
            self.components.id = batch.command
        point, store = Point(batch.config, self.components), batch.store
        _ = point.items
        evaluator = without_thresholds(point.config["evaluator"]), point.model.gives
        if self.components.first_time("prepare", evaluator, store.watch.names()):
            point.evaluator.prepare(self.device)  # A judge that cannot load fails before any sampling.
            store.watch.check()
        return point, Memory(store.folder, store.keys["judgements"], store.code, point.evaluator.is_own)

    def _engine_for(self, point: Point, store: PointStore) -> "Engine":
        """Loaded when first needed, so that stored work needs neither torch nor weights."""
        from noiseknob.execution.engine import Engine

        wanted = [point.config["model"], store.weights, store.precision]
        with self._lock:
            if self._engine and self._engine[0] != wanted:
                self._engine = None
                gc.collect()
            if self._engine is None:
                try:
                    engine = Engine(point.model, self.device, store.precision, self.threads, self._scoring)
                finally:  # A file that is half written does not load, and this says why.
                    _check_loaded(point, store)
                self._engine = wanted, engine
            return self._engine[1]


def _check_loaded(point: Point, store: PointStore) -> None:
    """What was loaded must be what was hashed. A user's fingerprint may read files that the watch does not see."""
    store.watch.check()
    fingerprint = point.model.fingerprint
    if fingerprint and not is_own(fingerprint.__module__) and digest(fingerprint()) != store.weights[1]:
        raise changed("the model's fingerprint()")
