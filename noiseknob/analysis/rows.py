"""A row of a table: its values, its paired difference from another row, and whether the two may be compared."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from noiseknob.errors import UserError
from noiseknob.schedules.knobs import Schedule
from noiseknob.stats.bootstrap import Interval, metric_difference, simultaneous_differences
from noiseknob.stats.metrics import Floats, Metric, SetScore
from noiseknob.stats.sets import set_difference
from noiseknob.sweeps.results import ControlScores, Result
from noiseknob.sweeps.sweep import PointSpec

T = TypeVar("T")
_RESTING = {f"schedule.{key}": value for key, value in Schedule().settings().items() if key != "lam"}


def grouped(values: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    groups: dict[str, list[T]] = defaultdict(list)
    for value in values:
        groups[repr(key(value))].append(value)
    return list(groups.values())


def describe(labels: Mapping[str, Any]) -> str:
    return " ".join(f"{key.removeprefix('schedule.')}={value}" for key, value in labels.items())


@dataclass(eq=False)
class Row:
    """One point, or the points that differ by seed alone; with `category`, only those of their items."""

    results: list[Result]
    labels: dict[str, Any]
    category: str | None = None
    baseline: "Row | None" = None
    deltas: dict[str, Interval] = field(default_factory=dict)
    mark: str = ""  # That it wins, and among which rows.

    @property
    def point(self) -> PointSpec:
        return self.results[0].point

    @property
    def finished(self) -> bool:
        return all(result.finished for result in self.results)

    @property
    def best(self) -> bool:
        return bool(self.mark)

    @property
    def served_by(self) -> str | None:
        """The model that a remote judge's replies named."""
        return self.results[0].served_by if self.finished else None

    @property
    def judge(self) -> str | None:
        asked = self.point.judge
        return asked if self.served_by in (None, asked) else f"{asked} ({self.served_by})"

    @property
    def dtype(self) -> str:
        """The precision that it ran in, which `runtime.precision` may leave open."""
        return "/".join(dict.fromkeys(result.facts["precision"] for result in self.results if result.finished))

    def without(self, *keys: str) -> dict[str, Any]:
        """The labels but for these keys and the keys under them."""
        return {k: v for k, v in self.labels.items() if k not in keys and k.partition(".")[0] not in keys}

    def name(self, *without: str) -> str:
        """A short name for legends: it leaves out the rival knobs and options of `lam` that are at rest."""
        return describe({k: v for k, v in self.without("seeds", *without).items() if _RESTING.get(k, ...) != v})

    def _chosen(self, result: Result) -> Any:
        return slice(None) if self.category is None else np.array(result.scores.described["category"]) == self.category

    def terms(self, metric: Metric) -> Floats:
        return np.concatenate([metric.terms(r.scores.columns)[self._chosen(r)] for r in self.results])

    @cached_property
    def groups(self) -> NDArray[np.intp]:
        """For each of `terms`, the number of the group that it is resampled with."""
        numbers: dict[str, int] = {}
        every = [np.array([numbers.setdefault(group, len(numbers)) for group in r.scores.groups]) for r in self.results]
        return np.concatenate([own[self._chosen(result)] for own, result in zip(every, self.results, strict=True)])

    def set_score(self, metric: Metric) -> SetScore:
        """Of several seeds, the mean."""
        scores = [result.set_scores[metric.name] for result in self.results]
        if self.category is not None:
            return SetScore(None)
        if empty := [score for score in scores if score.value is None]:
            return empty[0]

        def mean(values: list[Any]) -> Any:
            return None if any(value is None for value in values) else np.mean(values, 0)

        by_item, by_reference = mean([s.by_item for s in scores]), mean([s.by_reference for s in scores])
        return SetScore(float(mean([score.value for score in scores])), "", by_item, by_reference)

    def value(self, metric: Metric) -> float:
        if not self.finished or metric not in self.point.metrics:
            return math.nan
        if metric.over_set:
            return math.nan if (value := self.set_score(metric).value) is None else value
        return float(metric.ratio(np.nansum(self.terms(metric), 0)))

    def total(self, column: str) -> int:
        holders = [result for result in self.results if column in result.scores.columns]
        return int(sum(np.nansum(result.scores.columns[column][self._chosen(result)]) for result in holders))

    def sums(self, metric: Metric) -> Floats:
        """Return a metric's numerator and denominator, summed over the items. Both are 0 if a column is absent."""
        if all(column in result.scores.columns for result in self.results for column in metric.columns()):
            return np.nansum(self.terms(metric), 0)
        return np.zeros(2)

    def items(self) -> int:
        scores = self.results[0].scores
        return len(scores.ids) if self.category is None else scores.described["category"].count(self.category)

    @cached_property
    def controls(self) -> list[ControlScores]:
        """A baseline's scores under stricter thresholds: those that all of its seeds have, pooled."""
        every = [control for result in self.results if result.finished for control in result.controls]
        pooled = []
        for seeds in grouped(every, lambda control: (control.key, control.value)):
            if len(seeds) < len(self.results):
                continue
            tables = [control.columns for control in seeds if control.columns]
            if len(tables) == len(seeds):
                columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
                values = {metric.name: metric.value(columns) for metric in self.point.metrics}
                pooled.append(seeds[0]._replace(metrics=values, columns=columns))
            else:
                values = {name: float(np.mean([seed.metrics[name] for seed in seeds])) for name in seeds[0].metrics}
                pooled.append(seeds[0]._replace(metrics=values, columns=None))
        return pooled

    def control_gain(self, control: ControlScores, metric: Metric) -> Interval:
        if control.columns is None:
            return Interval(control.metrics[metric.name] - self.value(metric), math.nan, math.nan, 0)
        return metric_difference(metric, metric.terms(control.columns), self.terms(metric), self.groups)

    def pairs_with(self, other: "Row") -> bool:
        """Whether both are finished on the same seeds. Raises UserError if they differ in what their settings hide."""
        if not (self.finished and other.finished and len(self.results) == len(other.results)):
            return False
        for own, theirs in zip(self.results, other.results, strict=True):
            check_comparable(own, theirs)
        return True

    def difference(self, other: "Row", metric: Metric, comparisons: int = 1) -> Interval:
        if metric.over_set:
            groups = self.groups[: self.items()]
            gap = set_difference(self.set_score(metric), other.set_score(metric), groups, comparisons)
            # Their allowance for small counts would give a row an interval against itself.
            return gap._replace(low=0.0, high=0.0) if other.results == self.results and gap.low < gap.high else gap
        return metric_difference(metric, self.terms(metric), other.terms(metric), self.groups)

    def differences(self, other: "Row", metrics: Iterable[Metric]) -> dict[str, Interval]:
        """Empty unless the two rows pair."""
        shared = [metric for metric in metrics if metric in self.point.metrics and metric in other.point.metrics]
        return {m.name: self.difference(other, m) for m in shared} if shared and self.pairs_with(other) else {}


def band(pairs: Sequence[tuple[Row, Row]], metric: Metric, bands: int) -> list[Interval]:
    """The pairs' differences, with 95% intervals that hold all at once, and together with so many such `bands`."""
    if metric.over_set:
        return [row.difference(other, metric, len(pairs) * bands) for row, other in pairs]
    terms = [(row.terms(metric), other.terms(metric)) for row, other in pairs]
    return simultaneous_differences(metric, terms, pairs[0][0].groups, bands)


_WEIGHTS = "were made by different weights or model code", "model"
_SCORER = "were scored by different evaluator code or judges (the scorer)", "evaluator"
# For a hash in `made_from`: how to say that it differs, and the key or group whose settings may explain that.
# A hash that is not listed here must be equal too.
_CAUSES = {
    "inputs": ("were made from different inputs", "dataset"),
    "reader": ("were made from inputs that different code read", "dataset"),
    "truth": ("were scored against different ground truth (labels)", None),
    "labels": ("were scored against ground truth that different code read", None),
    "reference": ("were scored against different reference images", None),
    "levels": ("were sampled under different noise levels, since the schedule's function changed", "schedule.name"),
    "task": ("were merged or scored by different code of their task", None),
    **dict.fromkeys(("encoder", "denoiser", "decoder", "pipeline", "model", "weights"), _WEIGHTS),
    **dict.fromkeys(("evaluator", "scorer"), _SCORER),
}
# Release 0.2.0 recorded these, and none of the hashes of today's keys. They also count comments.
_EARLIER_HASHES = ("weights", "scorer")
_ONLY_NOTED = ("code",)


def check_comparable(one: Result, other: Result) -> None:
    """Raise UserError if two points differ in something that their settings do not show."""
    if one is not other and (cause := _hidden_difference(one, other)):
        first, second = (f"{result.sweep.label(result.point)} in {result.sweep.folder}" for result in (one, other))
        raise UserError(
            f"{first} and {second} {cause}, so they cannot be compared; run both again on the same files "
            "(stored samples are reused), or report each alone"
        )


def can_be_checked(one: Result, other: Result) -> bool:
    """Return whether both points come from one sweep, or recorded what they were made from."""
    return one.sweep.id == other.sweep.id or bool(one.made_from and other.made_from)


def has_exact_record(result: Result) -> bool:
    """Return whether the point recorded the hashes of today's cache keys."""
    return "evaluator" in (result.made_from or {})


def _hidden_difference(one: Result, other: Result) -> str | None:
    if one.scores.ids != other.scores.ids:
        return "have different items"
    ours, theirs = one.made_from or {}, other.made_from or {}
    skipped = (*_ONLY_NOTED, *(_EARLIER_HASHES if has_exact_record(one) and has_exact_record(other) else ()))
    for name in ours:
        if name in skipped or not (ours[name] and theirs.get(name)) or ours[name] == theirs[name]:
            continue
        unlisted = f"were made by different versions of noiseknob's code ({name.removeprefix('builtin ')})", None
        cause, explaining_key = _CAUSES.get(name.removeprefix("builtin "), unlisted)
        if not (explaining_key and _settings_differ(one, other, explaining_key)):
            return cause
    judges = one.served_by, other.served_by
    if all(judges) and judges[0] != judges[1] and not _settings_differ(one, other, "evaluator"):
        return f"were judged by different models, {judges[0]} and {judges[1]}"
    return None


def _settings_differ(one: Result, other: Result, key: str) -> bool:
    """Return whether a key differs between the points, or for a group, any of its keys that a hash may depend on."""
    if "." in key:
        return bool(one.point.setting(key) != other.point.setting(key))
    ours, theirs = one.point.config[key], other.point.config[key]
    unhashed = {"dataset": ["haze"], "evaluator": list(one.point.postprocessing)}.get(key, [])
    return any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys() if name not in unhashed)
