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
from noiseknob.stats.bootstrap import (
    NO_INTERVAL,
    Interval,
    metric_difference,
    metric_interval,
    simultaneous_differences,
)
from noiseknob.stats.metrics import Floats, Metric, SetScore
from noiseknob.stats.sets import set_difference, set_interval
from noiseknob.sweeps.results import ControlScores, Result
from noiseknob.sweeps.sweep import PointSpec

T = TypeVar("T")
_SCHEDULE_DEFAULTS = {f"schedule.{key}": value for key, value in Schedule().settings().items() if key != "lam"}
_WEIGHTS_DIFFER = "were made by different weights or model code", "model"
_SCORER_DIFFERS = "were scored by different evaluator code or judges (the scorer)", "evaluator"
# For a hash in `made_from`: how to say that it differs, and the key or group whose settings may explain that.
# A hash that is not listed here must be equal too.
_CAUSES = {
    "inputs": ("were made from different inputs", "dataset"),
    "reader": ("were made from inputs that different code read", "dataset"),
    "truth": ("were scored against different ground truth (labels)", None),
    "labels": ("were scored against ground truth that different code read", "dataset"),
    "reference": ("were scored against different reference images", None),
    "levels": ("were sampled under different noise levels, since the schedule's function changed", "schedule.name"),
    "saved": ("were read from different saved predictions", "model"),
    "task": ("were merged or scored by different code of their task", None),
    **dict.fromkeys(("encoder", "denoiser", "decoder", "pipeline", "model", "weights"), _WEIGHTS_DIFFER),
    **dict.fromkeys(("evaluator", "scorer"), _SCORER_DIFFERS),
}
# Release 0.2.0 recorded these in place of the hashes of today's cache keys. Editing a comment changes them too.
_EARLIER_HASHES = ("weights", "scorer")
_ONLY_NOTED = ("code",)  # A difference in these gives a note in the findings, and no error.


def grouped(values: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Group the values by the `repr` of their key, which need not be hashable. Groups keep the order of `values`."""
    groups: dict[str, list[T]] = defaultdict(list)
    for value in values:
        groups[repr(key(value))].append(value)
    return list(groups.values())


class PathLabel(str):
    """A path among a row's labels.

    Attributes:
        short: The path without the folders that all rows share.
    """

    short: str


def label_text(value: Any) -> str:
    """Return a label's value for people to read."""
    if value is None:
        return "default"
    return value.short if isinstance(value, PathLabel) else str(value)


def describe(labels: Mapping[str, Any]) -> str:
    """Return the labels as `key=value` words, without the prefix `schedule.`."""
    return " ".join(f"{key.removeprefix('schedule.')}={label_text(value)}" for key, value in labels.items())


def describe_briefly(labels: Mapping[str, Any]) -> str:
    """Return `describe` without the schedule keys at their defaults. `lam` is kept even at its default."""
    return describe({key: value for key, value in labels.items() if _SCHEDULE_DEFAULTS.get(key, ...) != value})


@dataclass(eq=False)
class Row:
    """One row of a table: a point, or several points that differ only by seed.

    Attributes:
        results: One result for each seed.
        labels: The settings that name the row, by key.
        category: If given, only the items of this category count.
        baseline: The row that it is compared with. A baseline is its own baseline.
        deltas: Its paired differences from the baseline, by metric name. It is empty if no comparison involves it.
        mark: Empty, or a text such as `* best` if it is the winner of its family.
    """

    results: list[Result]
    labels: dict[str, Any]
    category: str | None = None
    baseline: "Row | None" = None
    deltas: dict[str, Interval] = field(default_factory=dict)
    mark: str = ""

    @property
    def point(self) -> PointSpec:
        """The point of its first seed."""
        return self.results[0].point

    @property
    def finished(self) -> bool:
        return all(result.finished for result in self.results)

    @property
    def best(self) -> bool:
        """Whether it is marked as a winner."""
        return bool(self.mark)

    @property
    def served_by(self) -> str | None:
        """The model that a remote judge named in its replies."""
        return self.results[0].served_by if self.finished else None

    @property
    def judge(self) -> str | None:
        """The configured judge's name, followed by the model that answered if that is another."""
        asked = self.point.judge
        return asked if self.served_by in (None, asked) else f"{asked} ({self.served_by})"

    @property
    def dtype(self) -> str:
        """The precision that it actually ran in. `runtime.precision` may allow several."""
        return "/".join(dict.fromkeys(result.facts["precision"] for result in self.results if result.finished))

    def labels_without(self, *keys: str) -> dict[str, Any]:
        """Return the labels without these keys. A group's name also leaves out all keys under it."""
        return {k: v for k, v in self.labels.items() if k not in keys and k.partition(".")[0] not in keys}

    def shown_labels(self, *without: str) -> dict[str, Any]:
        """Return `labels_without` the keys that the point does not use, and with default thresholds filled in."""
        return {
            key: self.point.value_in_effect(key) if value is None else value
            for key, value in self.labels_without(*without).items()
            if self.point.uses(key)
        }

    def name(self, *without: str) -> str:
        """Return a short name for legends, without these keys."""
        return describe_briefly(self.shown_labels("seeds", *without))

    def name_beside(self, *others: "Row") -> str:
        """Return the row's name by the keys in which any of the other rows differs from it."""
        ours, theirs = self.shown_labels("seeds"), [other.shown_labels() for other in others]
        differing = {key: value for key, value in ours.items() if any(own.get(key, ...) != value for own in theirs)}
        return describe_briefly(differing) or describe(differing) or self.name()

    def _item_selector(self, result: Result) -> Any:
        """Return an index that selects the items of the row's category, or all items if it has none."""
        return slice(None) if self.category is None else np.array(result.scores.described["category"]) == self.category

    def terms(self, metric: Metric) -> Floats:
        """Return the `Metric.terms` of each seed's items, one seed after another."""
        by_seed = [metric.terms(result.scores.columns)[self._item_selector(result)] for result in self.results]
        return by_seed[0] if len(by_seed) == 1 else np.concatenate(by_seed)

    @cached_property
    def groups(self) -> NDArray[np.intp]:
        """For each row of `terms`, the number of the group that it is resampled with."""
        numbers: dict[str, int] = {}
        by_seed = []
        for result in self.results:
            groups = np.array([numbers.setdefault(group, len(numbers)) for group in result.scores.groups])
            by_seed.append(groups[self._item_selector(result)])
        return np.concatenate(by_seed)

    def set_score(self, metric: Metric) -> SetScore:
        """Return the score of a metric over sets, averaged over the seeds. A category has no such score."""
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
        """Return the metric over the row's items, or NaN if the row is unfinished or has no value for it."""
        if not self.finished or metric not in self.point.metrics:
            return math.nan
        if metric.over_set:
            return math.nan if (value := self.set_score(metric).value) is None else value
        return float(metric.ratio(np.nansum(self.terms(metric), 0)))

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """Each of its metrics with its own 95% interval, by name. It is empty if the row is unfinished."""
        return {metric.name: self._interval(metric) for metric in self.point.metrics if self.finished}

    def _interval(self, metric: Metric) -> Interval:
        if math.isnan(self.value(metric)):
            return NO_INTERVAL
        if metric.over_set:
            return set_interval(self.set_score(metric), self.groups[: self.items()])
        return metric_interval(metric, self.terms(metric), self.groups)

    def total(self, column: str) -> int:
        """Return the sum of a per-item column over all items and seeds, or 0 if there is no such column."""
        results = [result for result in self.results if column in result.scores.columns]
        return int(sum(np.nansum(result.scores.columns[column][self._item_selector(result)]) for result in results))

    def has_scores(self) -> Floats:
        """Return 0 for each item that was blanked or lacks a score, and 1 for the others, in the order of `terms`."""
        by_seed = []
        for result in self.results:
            flags = [column for name, column in result.scores.columns.items() if name in ("missing", "blanked")]
            scored = np.nansum([np.zeros(result.point.items), *flags], 0) == 0
            by_seed.append(scored[self._item_selector(result)])
        return np.concatenate(by_seed).astype(np.float64)

    def has_columns(self, metric: Metric) -> bool:
        """Return whether the evaluator gave every column that the metric reads."""
        return all(column in result.scores.columns for result in self.results for column in metric.columns())

    def sums(self, metric: Metric) -> Floats:
        """Return a metric's numerator and denominator, summed over the items. Both are 0 if a column is absent."""
        return np.nansum(self.terms(metric), 0) if self.has_columns(metric) else np.zeros(2)

    def items(self) -> int:
        """Return the number of items of one seed."""
        scores = self.results[0].scores
        return len(scores.ids) if self.category is None else scores.described["category"].count(self.category)

    @cached_property
    def controls(self) -> list[ControlScores]:
        """A baseline's scores under the stricter thresholds that all of its seeds have, pooled over the seeds."""
        controls = [control for result in self.results if result.finished for control in result.controls]
        pooled = []
        for seeds in grouped(controls, lambda control: (control.key, control.value)):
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
        """Return how a stricter threshold changes the metric. The interval is NaN without per-item scores."""
        if control.columns is None:
            return Interval(control.metrics[metric.name] - self.value(metric), math.nan, math.nan, 0)
        return metric_difference(metric, metric.terms(control.columns), self.terms(metric), self.groups)

    def pairs_with(self, other: "Row") -> bool:
        """Return whether both rows are finished and have the same number of seeds.

        Raises:
            UserError: If they differ in something that their settings do not show.
        """
        if not (self.finished and other.finished and len(self.results) == len(other.results)):
            return False
        for own, theirs in zip(self.results, other.results, strict=True):
            check_comparable(own, theirs)
        return True

    def difference(self, other: "Row", metric: Metric, comparisons: int = 1) -> Interval:
        """Return this row's metric minus the other's, with its paired 95% interval.

        For a metric over sets, the interval is widened to hold for this many `comparisons` at once.
        """
        if other is self and not metric.over_set:
            own = self.intervals[metric.name]
            value, low, high = (number if math.isnan(number) else 0.0 for number in (own.value, own.low, own.high))
            return Interval(value, low, high, own.units)
        if not metric.over_set:
            return metric_difference(metric, self.terms(metric), other.terms(metric), self.groups)
        groups = self.groups[: self.items()]
        gap = set_difference(self.set_score(metric), other.set_score(metric), groups, comparisons)
        if other.results == self.results and gap.low < gap.high:
            # The allowance for small counts would otherwise give a row a wide interval against itself.
            return gap._replace(low=0.0, high=0.0)
        return gap

    def differences(self, other: "Row", metrics: Iterable[Metric]) -> dict[str, Interval]:
        """Return the `difference` in each metric that both rows have. It is empty unless `pairs_with` is true."""
        shared = [metric for metric in metrics if metric in self.point.metrics and metric in other.point.metrics]
        if len(self.point.classes) != len(other.point.classes):
            return {}
        return {m.name: self.difference(other, m) for m in shared} if shared and self.pairs_with(other) else {}


def simultaneous_band(pairs: Sequence[tuple[Row, Row]], metric: Metric, bands: int) -> list[Interval]:
    """Return each pair's difference, with 95% intervals that hold for all pairs at once.

    The 5% chance of an error is shared among `bands` such sets of pairs.
    """
    if metric.over_set:
        return [row.difference(other, metric, len(pairs) * bands) for row, other in pairs]
    terms = [(row.terms(metric), other.terms(metric)) for row, other in pairs]
    return simultaneous_differences(metric, terms, pairs[0][0].groups, bands)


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
    """Return a phrase that says how two points differ beyond their settings, or None if they do not."""
    if one.scores.ids != other.scores.ids:
        return "have different items"
    ours, theirs = one.made_from or {}, other.made_from or {}
    skipped = list(_ONLY_NOTED)
    if has_exact_record(one) and has_exact_record(other):
        skipped += _EARLIER_HASHES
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
    if key == "model" and one.point.choices[key] != other.point.choices[key]:  # Their files may share no key.
        return True
    ours, theirs = one.point.config[key], other.point.config[key]
    unhashed = {"dataset": ["haze"], "evaluator": list(one.point.postprocessing)}.get(key, [])
    return any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys() if name not in unhashed)
