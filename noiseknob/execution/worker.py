"""One worker's way through a batch: encode, sample, decode, score. Each stage first looks in the store."""

import gc
import json
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import load, save

from noiseknob.errors import PointError, UserError
from noiseknob.execution.point import Point
from noiseknob.files import digest
from noiseknob.machine import keep_freed_memory
from noiseknob.plugins.build import Parts
from noiseknob.store.codec import pack, unpack
from noiseknob.store.point_store import Done, Entry, Outcome, Records, Task
from noiseknob.tasks.evaluator import Case, Row

if TYPE_CHECKING:
    from noiseknob.execution.engine import Engine


class Station:
    """What a worker keeps from point to point: its network, judge and data sets."""

    def __init__(self, device: str, threads: int, parts: Parts | None = None) -> None:
        self.device, self.threads, self.parts = device, threads, parts or Parts()
        if device == "cpu":
            keep_freed_memory()
        self.lock, self.scoring = threading.Lock(), threading.Lock()
        self._current: tuple[Point, Records] | None = None
        self._engine: tuple[Any, Engine] | None = None

    def engine(self, point: Point, precision: str) -> "Engine":
        """Loaded when first needed, so that stored work needs neither torch nor weights."""
        from noiseknob.execution.engine import Engine

        wanted = [point.config["model"], precision]
        with self.lock:
            if self._engine and self._engine[0] != wanted:
                self._engine = None
                gc.collect()
            self._engine = self._engine or (wanted, Engine(point.model, self.device, precision, self.threads))
            return self._engine[1]

    def run(self, task: Task) -> Outcome:
        with self.lock:
            if self._current is None or self._current[1].job.id != task.job.id:
                point = Point(task.job.config, self.parts)
                if prepare := getattr(point.evaluator, "prepare", None):  # A judge that cannot load fails now.
                    self.parts.once(["prepare", point.config["evaluator"]], lambda: prepare(self.device))
                _ = point.items
                self._current = point, Records(task.job)
            point, records = self._current
        return _Batch(self, point, records, task).run()


def _to_json(value: Any) -> bytes:
    return json.dumps(value, default=lambda array: array.tolist()).encode()


class _Batch:
    def __init__(self, station: Station, point: Point, records: Records, task: Task) -> None:
        self.station, self.point, self.records, self.task = station, point, records, task
        self.work: Counter[str] = Counter()
        self.device: str | None = None
        self.columns = sorted({column for metric in point.evaluator.metrics for column in metric.columns()})

    @property
    def engine(self) -> "Engine":
        return self.station.engine(self.point, self.task.job.precision)

    def run(self) -> Outcome:
        entries, hazes, records = self.task.entries, self.task.job.hazes, self.records
        keys = {entry: records.score_key(entry) for entry in entries}
        controls = {entry: records["controls"].get(keys[entry]) for entry in entries if self.task.job.has_controls}
        clean = self._outputs(entries, hazes[0], {}) if len(hazes) > 1 else None
        outputs = self._outputs(entries, hazes[-1], controls)

        def score(entry: Entry) -> bytes:
            return _to_json(self._score(entry, outputs[entry], (clean or outputs)[entry]))

        scores = {entry: stored for entry in entries if (stored := records["scores"].get(keys[entry])) is not None}
        unscored = [entry for entry in entries if entry not in scores]
        threads = getattr(self.point.evaluator, "threads", 1)
        with self.station.scoring, ThreadPoolExecutor(threads) as pool:
            scores.update(zip(unscored, (pool.map if threads > 1 else map)(score, unscored), strict=True))
        records["scores"].put({keys[entry]: scores[entry] for entry in unscored})
        self.work["scored"] += len(unscored)
        return Outcome([Done(e, outputs[e], scores[e], controls.get(e)) for e in entries], self.work, self.device)

    def _unchanged(self, entry: Entry, what: Any, key: str | None) -> None:
        """A result must not be stored under the key of content that it did not come from."""
        if key is not None and self.point.items.key(what, entry.id) != key:
            raise UserError(f"the {what} of {entry.id} changed while the sweep ran; run the same command again")

    def _encodings(self, entries: Sequence[Entry], haze: float) -> list[dict[str, Any]]:
        shelf, found = self.records["encodings"], []
        made: dict[str, bytes] = {}
        for entry in entries:
            key = self.records.encoding_key(entry, haze)
            content = made.get(key) or shelf.get(key)
            if content is None:
                source = self.point.items.input(entry.id, haze)
                self._unchanged(entry, "input", entry.source)
                size = np.array((0, 0) if isinstance(source, str) else source.shape[:2])
                content = made[key] = save({"condition": self.engine.encode(source), "size": size})
            found.append(load(content))
        shelf.put(made)
        self.work["encoded"] += len(made)
        return found

    def _samples(self, entries: Sequence[Entry], haze: float) -> dict[Entry, bytes]:
        shelf, point, task = self.records["samples"], self.point, self.task
        keys = {entry: self.records.sample_key(entry, haze) for entry in entries}
        samples = {entry: stored for entry in entries if (stored := shelf.get(keys[entry])) is not None}
        wanted = [entry for entry in entries if entry not in samples]
        if not wanted:
            return samples
        encodings = self._encodings(wanted, haze)
        ids, conditions = [entry.id for entry in wanted], np.stack([encoding["condition"] for encoding in encodings])
        waiting = zip(wanted, encodings, strict=True)
        for batch, seconds in self.engine.sample(
            ids, conditions, point.schedule, point.sampler, task.job.batch_size, point.runtime.compile, task.remaining
        ):
            made = {
                entry: save({"latents": latents, "size": encoding["size"]})
                for latents, (entry, encoding) in zip(batch, waiting, strict=False)
            }
            shelf.put({keys[entry]: content for entry, content in made.items()})
            samples |= made
            self.work.update(sampled=len(made), sampling_ms=round(1000 * seconds))
        self.device = self.engine.name
        return samples

    def _outputs(
        self, entries: Sequence[Entry], haze: float, controls: dict[Entry, bytes | None]
    ) -> dict[Entry, bytes]:
        """Also fills the gaps in `controls`, while each item's logits are at hand."""
        records, thresholds = self.records, self.point.thresholds
        keys = {entry: records.sample_key(entry, haze) for entry in entries}
        outputs = {entry: stored for entry in entries if (stored := records["outputs"].get(keys[entry])) is not None}
        uncontrolled = [entry for entry, stored in controls.items() if stored is None]
        made, controlled = {}, {}
        for entry, content in self._samples(
            [e for e in entries if e not in outputs or e in uncontrolled], haze
        ).items():
            sample = load(content)
            stricter = [thresholds | {key: value} for key, value in self.point.controls if entry in uncontrolled]
            output, *others = self.engine.decode(
                sample["latents"], tuple(sample["size"].tolist()), [thresholds, *stricter]
            )
            if entry not in outputs:
                outputs[entry] = made[keys[entry]] = pack(output)
            if others:
                controls[entry] = controlled[records.score_key(entry)] = self._controls(entry, others)
        records["outputs"].put(made)
        records["controls"].put(controlled)
        self.work["decoded"] += len(made)
        return outputs

    def _case(self, entry: Entry, output: Any, clean_output: Any = None) -> Case:
        return Case(entry.id, output, clean_output, self._remember, self.point.items, self.task.job.hazes[-1])

    def _controls(self, entry: Entry, outputs: Sequence[Any]) -> bytes:
        case, rows = self._case(entry, None), []
        for case.output in outputs:  # One case, so that the ground truth is read once.
            row = self.point.evaluator.score(case)
            rows.append([row[column] for column in self.columns])
        self._unchanged(entry, "truth", entry.truth)
        return _to_json({column: [row[n] for row in rows] for n, column in enumerate(self.columns)})

    def _score(self, entry: Entry, output: bytes, clean_output: bytes) -> Row:
        if not output:
            return {"blanked": 1}
        clean = unpack(clean_output) if getattr(self.point.evaluator, "needs_clean", False) else None
        row = self.point.evaluator.score(self._case(entry, unpack(output), clean))
        self._unchanged(entry, "truth", entry.truth)
        if lacking := [column for column in self.columns if column not in row]:
            raise PointError(f"the evaluator's score() returned no `{lacking[0]}`, which its metrics name")
        gaps = {column: None for column in self.columns if row[column] is None or not math.isfinite(row[column])}
        return row | gaps | {"missing": 1} if gaps else row

    def _remember(self, key: Any, compute: Callable[[], Any]) -> Any:
        shelf, name = self.records["judgements"], digest(key)
        if (content := shelf.get(name)) is None:
            content = _to_json(compute())
            shelf.put({name: content})
        return json.loads(content)
