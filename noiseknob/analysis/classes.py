"""Compares the rows class by class, for evaluators that have `class_metrics`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.analysis.rows import Row, grouped
from noiseknob.stats.bootstrap import ClassBootstrap, Interval
from noiseknob.stats.metrics import Metric, is_scored


class ClassScores(NamedTuple):
    """One row's scores for one class. The dicts hold them by the name of their metric."""

    row: Row
    id: int
    name: str
    intervals: dict[str, Interval]
    deltas: dict[str, Interval]


def _bootstrap(row: Row, metric: Metric, scored: NDArray[np.bool_]) -> ClassBootstrap:
    return ClassBootstrap(metric, row.terms(metric), row.groups, scored)


def _scored_items(row: Row | None, metric: Metric) -> NDArray[np.bool_] | None:
    """Return which of a row's items have the metric, or None if none has."""
    if not (row and metric in row.point.class_metrics and row.has_columns(metric)):
        return None
    scored = is_scored(row.terms(metric))
    return scored if scored.any() else None


def _compare(rows: Sequence[Row], metric: Metric) -> Iterator[tuple[Row, list[Interval], list[Interval]]]:
    """Yield each row's intervals and its differences, with an entry for each class. The rows share one baseline."""
    baseline = rows[0].baseline if rows[0].deltas else None
    theirs = _scored_items(baseline, metric)
    whole_baseline = None if baseline is None or theirs is None else _bootstrap(baseline, metric, theirs)
    for row in rows:
        if (ours := _scored_items(row, metric)) is None:
            continue
        own = whole_baseline if row is baseline and whole_baseline else _bootstrap(row, metric, ours)
        differences = []
        if baseline and whole_baseline and theirs is not None:
            if np.array_equal(ours, theirs):
                differences = own.differences(whole_baseline)
            elif (shared := ours & theirs).any():
                differences = _bootstrap(row, metric, shared).differences(_bootstrap(baseline, metric, shared))
        yield row, own.intervals(), differences


def by_class(rows: Sequence[Row]) -> list[ClassScores]:
    """Return the scores of each finished row for each of its classes, ordered by class."""
    rows = [row for row in rows if row.finished and row.point.class_metrics]
    scores = {row: [ClassScores(row, *named, {}, {}) for named in enumerate(row.point.classes)] for row in rows}
    for together in grouped(rows, lambda row: id(row.baseline) if row.deltas else -id(row)):
        for metric in together[0].point.class_metrics:
            for row, intervals, differences in _compare(together, metric):
                for entry, interval in zip(scores[row], intervals, strict=False):
                    entry.intervals[metric.name] = interval
                for entry, difference in zip(scores[row], differences, strict=False):
                    entry.deltas[metric.name] = difference
    return sorted((entry for entries in scores.values() for entry in entries), key=lambda entry: entry.id)
