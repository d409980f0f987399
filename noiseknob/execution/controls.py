"""The threshold control: a baseline's samples under ever stricter thresholds, until the metric's curve turns."""

import json
import math

import numpy as np

from noiseknob.execution.batch import Control
from noiseknob.execution.point import Point
from noiseknob.stats.metrics import Floats
from noiseknob.store.point_store import ItemResult, PointStore
from noiseknob.sweeps.results import ControlScores

# Values of each threshold. Each round decodes every item again, and each value holds an index of the items in memory.
_FIRST_ROUND, _LATER_ROUNDS = 4, 8
_PAST_THE_TOP = 2  # The curve has turned once this many values beyond the best are no better.


class ControlSearch:
    def __init__(self, point: Point, store: PointStore, wanted: bool) -> None:
        self.point, self.store, self.metrics = point, store, point.evaluator.metrics
        self._untried = point.evaluator.controls(point.thresholds) if wanted else {}
        self._columns: dict[tuple[str, float], dict[str, Floats]] = {}
        self._round: list[Control] = []
        self._count = _FIRST_ROUND
        self.stores: list[PointStore] = []

    def next_round(self) -> list[Control]:
        """The controls to score every item under next. Empty once every curve has turned."""
        self._round = []
        for key, values in self._untried.items():
            if self._end_of(key) is None:
                self._round += [self._control(key, value) for value in values[: self._count]]
                del values[: self._count]
        self._count = _LATER_ROUNDS
        # Copies with no shelf open, so that a round's indexes are freed with it.
        self.stores += [control.store.reopened() for control in self._round]
        return self._round

    def _control(self, key: str, value: float) -> Control:
        names = {column for metric in self.metrics for column in metric.columns()}
        self._columns[key, value] = {name: np.full(len(self.point.items.ids), np.nan) for name in sorted(names)}
        return Control(key, value, self.point.control(key, value).store(self.store.folder, self.store.precision))

    def add(self, result: ItemResult) -> None:
        for control, content in zip(self._round, result.controls, strict=True):
            row = json.loads(content)
            for name, column in self._columns[control.key, control.value].items():
                column[result.item.row] = row.get(name)

    def _curve(self, key: str) -> list[ControlScores]:
        return [
            ControlScores(key, value, {metric.name: metric.value(columns) for metric in self.metrics}, columns)
            for (own, value), columns in self._columns.items()
            if own == key
        ]

    def _end_of(self, key: str) -> int | None:
        """How many values show that the curve has turned. None while it may still rise."""
        metric = self.metrics[0]
        curve = np.array([control.metrics[metric.name] for control in self._curve(key)])
        gains = np.nan_to_num(curve * (1 if metric.higher_is_better else -1), nan=-np.inf)
        end = int(gains.argmax()) + 1 + _PAST_THE_TOP if len(curve) else 1
        return max(end, _FIRST_ROUND) if end <= len(curve) else None

    def controls(self) -> list[ControlScores]:
        curves = [control for key in self._untried for control in self._curve(key)[: self._end_of(key)]]
        return [control for control in curves if all(map(math.isfinite, control.metrics.values()))]
