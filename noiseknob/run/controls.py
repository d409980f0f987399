"""The threshold control: scores a baseline's samples under ever stricter thresholds, until the metric peaks."""

import json
import math
from collections.abc import Sequence

import numpy as np

from noiseknob.errors import UserError
from noiseknob.run.keys import keys_of
from noiseknob.run.point import Point
from noiseknob.run.requests import Control
from noiseknob.stats.metrics import Columns
from noiseknob.store.cache import Cache, PointStore
from noiseknob.store.keys import Item
from noiseknob.sweeps.results import ControlScores

# How many values of each threshold a round tries. A round decodes every item again, and holds an index for each value.
_FIRST_ROUND, _LATER_ROUNDS = 4, 8
_VALUES_PAST_PEAK = 2  # A curve has peaked once this many values beyond the best are no better.


class ControlSearch:
    """Chooses the thresholds to try, round by round, and collects the scores under them."""

    def __init__(self, point: Point, store: PointStore, wanted: bool) -> None:
        self.point, self.store, self.metrics = point, store, point.evaluator.metrics
        proposed = point.evaluator.controls(point.thresholds) if wanted else {}
        if unknown := proposed.keys() - point.thresholds.keys():
            raise UserError(f"the evaluator's controls() names {min(unknown)}, which is no threshold of the model")
        self._untried = {key: list(values) for key, values in proposed.items()}
        self._columns: dict[tuple[str, float], Columns] = {}
        self.round: list[Control] = []
        self.caches: list[Cache] = []  # Of all rounds. They are copies without an index, so a round's is freed.

    def next_round(self) -> bool:
        """Set `round` to the controls to score next. Return False once every curve has peaked."""
        count, self.round = _LATER_ROUNDS if self._columns else _FIRST_ROUND, []
        for key, values in self._untried.items():
            if self._curve_length(key) is None:
                self.round += [self._control(key, value) for value in values[:count]]
                del values[:count]
        self.caches += [control.scores.reopened() for control in self.round]
        return bool(self.round)

    def add(self, item: Item, scores: Sequence[bytes]) -> None:
        """Record an item's scores under each control of the round."""
        for control, content in zip(self.round, scores, strict=True):
            row = json.loads(content)
            columns = self._columns[control.key, control.value]
            for name in columns:
                columns.set(name, item.row, row.get(name))

    def controls(self) -> list[ControlScores]:
        """Return each threshold's curve, up to where it has peaked."""
        curves = [control for key in self._untried for control in self._curve(key)[: self._curve_length(key)]]
        return [control for control in curves if all(map(math.isfinite, control.metrics.values()))]

    def _control(self, key: str, value: float) -> Control:
        names = {column for metric in self.metrics for column in metric.columns()}
        self._columns[key, value] = Columns(len(self.point.items.ids), sorted(names))
        return Control(key, value, keys_of(self.point).scores_under(self.point.thresholds | {key: value}, self.store))

    def _curve(self, key: str) -> list[ControlScores]:
        return [
            ControlScores(key, value, {metric.name: metric.value(columns) for metric in self.metrics}, columns)
            for (threshold, value), columns in self._columns.items()
            if threshold == key
        ]

    def _curve_length(self, key: str) -> int | None:
        """Return how many values show that a threshold's curve has peaked, or None while it may still rise."""
        metric = self.metrics[0]
        curve = np.array([control.metrics[metric.name] for control in self._curve(key)])
        gains = np.nan_to_num(curve * (1 if metric.higher_is_better else -1), nan=-np.inf)
        length = int(gains.argmax()) + 1 + _VALUES_PAST_PEAK if len(curve) else 1
        return max(length, _FIRST_ROUND) if length <= len(curve) else None
