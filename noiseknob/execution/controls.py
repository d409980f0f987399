"""The threshold control: a baseline's samples under ever stricter thresholds, until the metric's curve turns."""

import json
import math

import numpy as np

from noiseknob.execution.batch import Control
from noiseknob.execution.point import Point
from noiseknob.stats.metrics import Floats
from noiseknob.store.point_store import ItemResult, PointStore
from noiseknob.sweeps.results import ControlScores

_ROUND = 4  # Values of each threshold that one pass over the items tries.
_PAST_THE_TOP = 2  # The curve has turned once this many values beyond the best are no better.


class ControlSearch:
    def __init__(self, point: Point, store: PointStore, wanted: bool) -> None:
        self.point, self.store, self.metrics = point, store, point.evaluator.metrics
        self._untried = point.evaluator.controls(point.thresholds) if wanted else {}
        self._columns: dict[tuple[str, float], dict[str, Floats]] = {}
        self._round: list[Control] = []
        self.stores: list[PointStore] = []

    def next_round(self) -> list[Control]:
        """The controls to score every item under next. Empty once every curve has turned."""
        self._round = []
        for key, values in self._untried.items():
            if not self._has_turned(key):
                self._round += [self._control(key, value) for value in values[:_ROUND]]
                del values[:_ROUND]
        self.stores += [control.store for control in self._round]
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

    def _has_turned(self, key: str) -> bool:
        metric = self.metrics[0]
        curve = [metric.value(columns) for (own, _), columns in self._columns.items() if own == key]
        gains = np.nan_to_num(np.array(curve) * (1 if metric.higher_is_better else -1), nan=-np.inf)
        return bool(curve) and int(gains.argmax()) < len(curve) - _PAST_THE_TOP

    def controls(self) -> list[ControlScores]:
        keys = list(self._untried)
        scored = [
            ControlScores(key, value, {metric.name: metric.value(columns) for metric in self.metrics}, columns)
            for (key, value), columns in sorted(self._columns.items(), key=lambda entry: keys.index(entry[0][0]))
        ]
        return [control for control in scored if all(map(math.isfinite, control.metrics.values()))]
