"""Sets finished points side by side: their metrics, their paired differences, and which one wins."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from noiseknob.errors import UserError
from noiseknob.schedules.knobs import Schedule
from noiseknob.stats.bootstrap import Interval, metric_difference
from noiseknob.stats.metrics import Floats, Metric
from noiseknob.sweeps.results import Result, results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep

T = TypeVar("T")
SEED = "sampler.seed"
MIN_UNITS = 10  # On fewer items a bootstrap interval is too often wrong to name a winner by.
_RESTING = {f"schedule.{key}": value for key, value in vars(Schedule()).items() if key != "lam"}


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
    best: bool = False

    @property
    def point(self) -> PointSpec:
        return self.results[0].point

    @property
    def finished(self) -> bool:
        return all(result.finished for result in self.results)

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

    def value(self, metric: Metric) -> float:
        if not self.finished or metric not in self.point.metrics:
            return math.nan
        return float(metric.ratio(np.nansum(self.terms(metric), 0)))

    def total(self, column: str) -> int:
        return int(
            sum(
                np.nansum(r.scores.columns[column][self._chosen(r)]) for r in self.results if column in r.scores.columns
            )
        )

    def items(self) -> int:
        scores = self.results[0].scores
        return len(scores.ids) if self.category is None else scores.described["category"].count(self.category)

    def differences(self, other: "Row", metrics: Iterable[Metric]) -> dict[str, Interval]:
        """Empty unless both rows are finished on the same items."""
        if not (self.finished and other.finished):
            return {}
        if [r.scores.ids for r in self.results] != [r.scores.ids for r in other.results]:
            return {}
        numbers: dict[str, int] = {}
        groups = np.concatenate(
            [
                np.array([numbers.setdefault(g, len(numbers)) for g in r.scores.groups])[self._chosen(r)]
                for r in self.results
            ]
        )
        shared = [metric for metric in metrics if metric in self.point.metrics and metric in other.point.metrics]
        return {m.name: metric_difference(m, self.terms(m), other.terms(m), groups) for m in shared}


def _flat(point: PointSpec) -> Iterator[str]:
    for group, spec in point.config.items():
        yield from (f"{group}.{key}" for key in spec if group != "runtime" or key == "precision")


def _keys(sweeps: Sequence[Sweep]) -> list[str]:
    """The swept keys, and whatever else tells merged sweeps apart."""
    keys = [key for sweep in sweeps for key in sweep.swept]
    points = [point for sweep in sweeps for point in sweep.points]
    for key in dict.fromkeys(key for point in points for key in [*point.choices, *_flat(point)]):
        group = key.partition(".")[0]
        alike = [points] if key == group else grouped(points, lambda point: point.choices.get(group))  # noqa: B023
        if any(len({repr(point.setting(key)) for point in some}) > 1 for some in alike):
            keys.append(key)
    return list(dict.fromkeys(keys))


class Comparison:
    def __init__(self, sweeps: Sequence[Sweep], baseline: Mapping[str, Any] | None = None) -> None:
        self.sweeps, self.keys, self.chosen_baseline = sweeps, _keys(sweeps), dict(baseline or {})
        results = [result for sweep in sweeps for result in results_of(sweep)]
        rows = [Row([result], {key: result.point.setting(key) for key in self.keys}) for result in results]
        self.rows = [max(same, key=lambda row: row.finished) for same in grouped(rows, lambda row: row.labels)]
        self.metrics = list({metric.name: metric for row in self.rows for metric in row.point.metrics}.values())
        self.counts = list(dict.fromkeys(count for row in self.rows for count in row.point.counts))
        if "missing" not in self.counts and any(row.total("missing") for row in self.rows if row.finished):
            self.counts.append("missing")

        families = grouped(self.rows, self._family)
        for family in families:
            candidates = [row for row in family if self._is_baseline(row)]
            for row in family:
                row.baseline = max(
                    candidates, key=lambda c: sum(c.labels[k] == v for k, v in row.labels.items()), default=None
                )
        if self.chosen_baseline and not any(row.baseline for row in self.rows):
            raise UserError(
                f"no point has {describe(self.chosen_baseline)}; give --baseline a key and value of the table"
            )
        self._subtract(self.rows)
        self.pooled = self._pool() if SEED in self.keys and SEED not in self.chosen_baseline else self.rows
        self.verdicts = [text for family in grouped(self.pooled, self._family) if (text := self._crown(family))]

    @property
    def unfinished(self) -> list[Row]:
        return [row for row in self.rows if not row.finished]

    def _family(self, row: Row) -> dict[str, Any]:
        return row.without(*self.chosen_baseline or ["schedule"])

    def _is_baseline(self, row: Row) -> bool:
        if not self.chosen_baseline:
            return row.point.is_baseline
        return all(
            value in (row.point.setting(key), str(row.point.setting(key)))
            for key, value in self.chosen_baseline.items()
        )

    def _subtract(self, rows: Iterable[Row]) -> None:
        for row in rows:
            row.deltas = row.differences(row.baseline, self.metrics) if row.baseline else {}

    def _pool(self) -> list[Row]:
        pooled = []
        for seeds in grouped(self.rows, lambda row: row.without(SEED)):
            seeds.sort(key=lambda row: row.labels[SEED])
            row = Row([seed.results[0] for seed in seeds], seeds[0].without(SEED) | {"seeds": len(seeds)})
            if baselines := [seed.baseline for seed in seeds if seed.baseline]:
                row.baseline = Row([base.results[0] for base in baselines], baselines[0].without(SEED))
            pooled.append(row)
        for row in pooled:
            row.baseline = next((p for p in pooled if row.baseline and p.results == row.baseline.results), row.baseline)
        self._subtract(pooled)
        return pooled

    def by_category(self) -> list[Row]:
        finished = [row for row in self.pooled if row.finished]
        names = {name for row in finished for name in row.results[0].scores.described["category"] if name}
        rows = [
            Row(
                row.results, {"category": name} | row.labels, name, row.baseline and Row(row.baseline.results, {}, name)
            )
            for name in sorted(names)
            for row in finished
            if name in row.results[0].scores.described["category"]
        ]
        self._subtract(rows)
        return rows

    def _crown(self, family: list[Row]) -> str | None:
        """The best row wins if it beats the baseline, or, lacking another baseline, all rows, beyond chance."""
        if len(family) < 2 or not family[0].point.metrics:
            return None
        metric, where = family[0].point.metrics[0], describe(self._family(family[0]))
        lead = f"{where}: " if where else ""
        if any(math.isnan(row.value(metric)) for row in family):
            return f"{lead}No winner: not every point has a {metric.name}."
        sign = 1 if metric.higher_is_better else -1
        top = max(family, key=lambda row: (sign * row.value(metric), row.baseline is row))
        name = describe({k: v for k, v in top.labels.items() if len({repr(row.labels[k]) for row in family}) > 1})
        if top.baseline and top.baseline is not top:
            against, gaps = "the baseline", [top.deltas.get(metric.name)]
        else:
            # Points with every knob at rest are the same samples, whatever their other schedule keys.
            twins = [row for row in family if top.baseline and top.point.is_baseline and row.point.is_baseline]
            gaps = [top.differences(row, [metric]).get(metric.name) for row in family if row not in (top, *twins)]
            against = "the closest other point"
        known = [gap for gap in gaps if gap]
        if not known or len(known) < len(gaps):
            return None
        gap = min(known, key=lambda gap: gap.low if sign > 0 else -gap.high)
        extreme = "highest" if sign > 0 else "lowest"
        text = f"{extreme} {metric.name} is at {name}, {gap.text(metric.digits)} against {against}"
        if gap.units < MIN_UNITS:
            return f"{lead}No winner: the {text}, but under {MIN_UNITS} items are too few to tell."
        top.best = gap.low > 0 if sign > 0 else gap.high < 0
        return f"{lead}Best: the {text}." if top.best else f"{lead}No winner: the {text}, which may be chance."
