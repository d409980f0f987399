"""Scores a batch: asks the stages for the predictions that the evaluator needs, and checks what it returns."""

import copy
import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.errors import PointError
from noiseknob.execution.batch import BatchResult
from noiseknob.execution.stages import Stages
from noiseknob.files import digest
from noiseknob.stats.metrics import SetScore
from noiseknob.store.codec import pack_set_scores, to_json, unpack, vector_to_text
from noiseknob.store.keys import Item, Sample, score_key
from noiseknob.store.memory import Memory
from noiseknob.store.point_store import CONFIDENCE, ItemResult
from noiseknob.tasks.evaluator import Case, Row
from noiseknob.watch import changed


class Scoring:
    def __init__(self, stages: Stages, memory: Memory, lock: threading.Lock) -> None:
        self.stages, self.memory, self.lock = stages, memory, lock
        self.point, self.batch, self.evaluator = stages.point, stages.batch, stages.point.evaluator
        self.haze = self.point.selection.haze
        self.columns = sorted({column for metric in self.evaluator.metrics for column in metric.columns()})

    def run(self) -> BatchResult:
        if self.batch.features is not None:
            return BatchResult([], self.stages.work, set_scores=self._set_scores(self.batch.features))
        items, store = self.batch.items, self.batch.store
        controls = self._control_scores()
        scores = {item: score for item in items if (score := store.score(item, self.evaluator.still_good))}
        unscored = [item for item in items if item not in scores]

        wanted = [Sample(item, self.haze) for item in scores] + [s for item in unscored for s in self._variants(item)]
        predictions = self.stages.predictions(list(dict.fromkeys(wanted)))
        made = dict(zip(unscored, map(to_json, self._rows(unscored, predictions)), strict=True))
        store["scores"].put({score_key(item, self.haze): row for item, row in made.items()})
        self.stages.work["scored"] += len(made)
        scores |= made
        results = [ItemResult(i, predictions[Sample(i, self.haze)][0], scores[i], controls[i]) for i in items]
        return BatchResult(results, self.stages.work, self.stages.device)

    def _variants(self, item: Item) -> list[Sample]:
        """The first sample of each prediction that the evaluator needs: under each noise, and last without haze."""
        firsts = range(0, self.point.samples_per_item, self.point.sampler.ensemble)
        clean = [Sample(item, 0.0)] if self.evaluator.needs_clean else []
        return [*(Sample(item, self.haze, number) for number in firsts), *clean]

    def _case(self, item: Item, arrays: list[Any]) -> Case:
        outputs, clean = (arrays[:-1], arrays[-1]) if self.evaluator.needs_clean else (arrays, None)
        return Case(
            item.id, outputs[0], clean, self.memory, self.point.items, self.haze, outputs, self.point.model.gives
        )

    def _rows(self, items: Sequence[Item], predictions: Mapping[Sample, tuple[bytes, Any]]) -> list[Row]:
        packed = {item: [predictions[sample][0] for sample in self._variants(item)] for item in items}
        shown = [item for item in items if all(packed[item])]

        def case(item: Item) -> Case:
            return self._case(item, [unpack(content) for content in packed[item]])

        with self.lock, ThreadPoolExecutor(self.evaluator.threads) as pool:
            if self.evaluator.score_batch and shown:
                scored = self.evaluator.score_batch([case(item) for item in shown])
            else:
                each = pool.map if self.evaluator.threads > 1 else map
                scored = list(each(lambda item: self.evaluator.score(case(item)), shown))

        rows = {item: self._checked(row) for item, row in zip(shown, scored, strict=True)}
        for item, row in rows.items():
            self.stages.check_unchanged(item, "truth")
            if confidence := predictions[Sample(item, self.haze)][1]:
                row[CONFIDENCE] = confidence
            if self.point.takes == "prompt" and self.point.model.cuts_short(str(self.point.items.input(item.id))):
                row["cut_short"] = 1
        return [rows.get(item, {"blanked": 1}) for item in items]

    def _checked(self, row: Any) -> Row:
        if not isinstance(row, Mapping):
            raise PointError(f"the evaluator's score() returned a {type(row).__name__}; it must return a dict")
        needed = [*self.columns, *(["features"] if self.evaluator.score_set else [])]
        if lacking := [column for column in needed if column not in row]:
            raise PointError(f"the evaluator's score() returned no `{lacking[0]}`, which its metrics need")
        checked = dict(row) | {c: None for c in self.columns if row[c] is None or not math.isfinite(row[c])}
        if self.evaluator.score_set:
            usable = row["features"] is not None and np.isfinite(np.asarray(row["features"])).all()
            checked["features"] = vector_to_text(row["features"]) if usable else None
        return checked | {"missing": 1} if any(checked[column] is None for column in needed) else checked

    def _control_scores(self) -> dict[Item, list[bytes]]:
        controls, items = self.batch.controls, self.batch.items
        stored = {item: [control.store.score(item) or b"" for control in controls] for item in items}
        lacking = [Sample(item, self.haze) for item in items if not all(stored[item])]
        stricter = [self.point.thresholds | {control.key: control.value} for control in controls]
        made: dict[Item, list[bytes]] = {}
        for sample, outputs in self.stages.under_thresholds(lacking, stricter):
            case = self._case(sample.item, [None])
            _ = case.truth  # Read once, for all the copies.
            made[sample.item] = [to_json(self._checked(self._score_as(case, output))) for output in outputs]
            self.stages.check_unchanged(sample.item, "truth")
        for n, control in enumerate(controls):
            new = {score_key(item, self.haze): rows[n] for item, rows in made.items() if not stored[item][n]}
            control.store["scores"].put(new)
        return stored | made

    def _score_as(self, case: Case, output: Any) -> Row:
        other = copy.copy(case)
        other.output = output
        return self.evaluator.score(other)

    def _set_scores(self, features: NDArray[np.float32]) -> bytes:
        """`features` has a row for each item, of NaN where the item has none."""
        assert self.evaluator.score_set
        present = ~np.isnan(features[:, 0]) if features.size else np.zeros(len(features), bool)
        names = [metric.name for metric in self.evaluator.metrics if metric.over_set]
        if not present.any():
            return pack_set_scores(dict.fromkeys(names, SetScore(None, "no item has features")))
        if digest(self.evaluator.reference_key()) != self.batch.reference:
            raise changed("evaluator.reference")
        with self.lock:
            given = self.evaluator.score_set(features if present.all() else features[present], self.memory)

        scores = {}
        for name in names:
            if name not in given:
                raise PointError(f"the evaluator's score_set() returned no `{name}`, which its metrics name")
            score = given[name]
            if not isinstance(score, SetScore):
                finite = isinstance(score, Real) and math.isfinite(score)
                score = SetScore(float(score or 0)) if finite else SetScore(None, "the evaluator gave no value")
            if score.by_item is not None:
                by_item = np.full(len(features), np.nan)
                by_item[present] = score.by_item
                score = replace(score, by_item=by_item)
            scores[name] = score
        return pack_set_scores(scores)
