"""Ranks items by how much a setting helped or hurt them, to choose which ones a report shows."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from noiseknob.analysis.rows import Row
from noiseknob.analysis.series import Series
from noiseknob.analysis.verdicts import sign_of
from noiseknob.datasets.selection import SAME_DATA_KEYS
from noiseknob.stats.metrics import Floats, Metric, is_scored

_FEATURED_WEIGHT = 3  # The featured order contributes this many items for each one that another order does.


class ItemKey(NamedTuple):
    """Identifies an item, or a prompt with all its images, across the rows of a comparison."""

    data: str  # Tells the data sets of a comparison apart.
    id: str


def _data_of(row: Row) -> str:
    keys = [key for key in row.labels if key.partition(".")[0] == "dataset"]
    labels = [row.labels[key] for key in keys if key.partition(".")[2] not in SAME_DATA_KEYS]
    return repr(labels) + (row.point.other_truth_kind or "")


@lru_cache(maxsize=16)
def _keys(data: str, ids: tuple[str, ...]) -> list[ItemKey]:
    return [ItemKey(data, id_) for id_ in ids]


def items_of(row: Row) -> list[ItemKey]:
    """Return the keys of the row's items, in the order of its scores."""
    return _keys(_data_of(row), tuple(row.results[0].scores.ids))


def entries_of(row: Row) -> list[ItemKey]:
    """Return the key under which each of the row's items is ranked: that of its prompt, or else its own."""
    scores = row.results[0].scores
    return _keys(_data_of(row), tuple(scores.groups if row.point.takes == "prompt" else scores.ids))


def item_metrics(row: Row) -> list[Metric]:
    """Return the row's metrics that have a value for each item."""
    return [metric for metric in row.point.metrics if not metric.over_set]


def item_scores(row: Row, metric: Metric) -> Floats:
    """Return each item's value of the metric, or NaN where it has none.

    A row of several seeds gives the first seed's, since that seed's outputs are the ones shown.
    """
    return metric.ratio(metric.terms(row.results[0].scores.columns))


class Changes:
    """How a metric changes from a reference row to another row, for each input image or prompt.

    A prompt's change is over those of its images that have a score on both sides.

    Attributes:
        by_entry: The value in `row` minus that in `reference`, by the keys of `entries_of`. An entry without a score on
            either side has none.
    """

    def __init__(self, row: Row, reference: Row, metric: Metric) -> None:
        self.row, self.reference, self.metric = row, reference, metric
        positions = {item: position for position, item in enumerate(items_of(reference))}
        partners = np.array([positions.get(item, -1) for item in items_of(row)])
        after = metric.terms(row.results[0].scores.columns)
        before = metric.terms(reference.results[0].scores.columns)[partners]
        self.by_entry: dict[ItemKey, float] = {}
        if after.shape != before.shape:  # They have different classes.
            return
        paired = np.flatnonzero((partners >= 0) & is_scored(after) & is_scored(before))
        numbers: dict[ItemKey, int] = {}
        entries = entries_of(row)
        index = np.array([numbers.setdefault(entries[position], len(numbers)) for position in paired], np.intp)

        def values(terms: Floats) -> Floats:
            sums = terms[paired]
            if len(numbers) < len(paired):
                sums = np.zeros((len(numbers), *terms.shape[1:]))
                np.add.at(sums, index, terms[paired])
            return metric.ratio(sums)

        changes = zip(numbers, (values(after) - values(before)).tolist(), strict=True)
        self.by_entry = {entry: change for entry, change in changes if math.isfinite(change)}

    @property
    def gain(self) -> float:
        """The change over all items. Positive is better."""
        return sign_of(self.metric) * (self.row.value(self.metric) - self.reference.value(self.metric))

    def _largest_first(self, sign: int) -> list[ItemKey]:
        moved = [entry for entry, change in self.by_entry.items() if sign * change > 0]
        return sorted(moved, key=self.by_entry.__getitem__, reverse=sign > 0)

    @cached_property
    def helped(self) -> list[ItemKey]:
        """The entries that got better, the most helped first."""
        return self._largest_first(sign_of(self.metric))

    @cached_property
    def hurt(self) -> list[ItemKey]:
        """The entries that got worse, the most hurt first."""
        return self._largest_first(-sign_of(self.metric))

    def text(self, entry: ItemKey) -> str:
        """Return an entry's change after the metric's name, such as `pq +3.20`."""
        return f"{self.metric.name} {self.by_entry[entry]:+.{self.metric.digits}f}"


def changes_along(series: Series) -> list[Changes]:
    """Return the changes from the curve's reference, for each other row and each metric that single items have.

    The first entry is the featured one: that of the winner, or else of the best row, in the first metric.
    """
    reference = series.reference
    metrics = [m for m in item_metrics(reference) if m.name not in reference.point.task.derived_metrics]

    def merit(row: Row) -> tuple[bool, float]:
        value = sign_of(metrics[0]) * row.value(metrics[0])
        return row is series.winner, -math.inf if math.isnan(value) else value

    rows = sorted((row for row in series.rows if metrics and row is not reference), key=merit, reverse=True)
    return [Changes(row, reference, metric) for row in rows for metric in metrics if metric in row.point.metrics]


class Ranking:
    """The input images or prompts of some curves, ranked by how much they change.

    Attributes:
        changes: The result of `changes_along` for each curve.
        featured: Of the curves' first changes, those of a winner, or else those with the largest gain.
        entries: The items of each input image or prompt. Those that any row helped or hurt most come first.
    """

    def __init__(self, curves: Sequence[Series]) -> None:
        self.changes = {series: changes_along(series) for series in curves}
        leading = {own[0]: series for series, own in self.changes.items() if own}
        alike = [changes for changes in leading if changes.metric == next(iter(leading)).metric]
        self.featured = max(alike, key=lambda own: (own.row is leading[own].winner, own.gain), default=None)
        members: dict[ItemKey, ItemKey] = {}
        for row in dict.fromkeys(row for series in curves for row in series.rows):
            members.update(zip(items_of(row), entries_of(row), strict=True))
        best_rank = dict.fromkeys(members.values(), math.inf)
        for changes in (changes for own in self.changes.values() for changes in own):
            step = 1 if changes is self.featured else _FEATURED_WEIGHT
            for order in (changes.helped, changes.hurt):
                for rank, entry in enumerate(order, start=1):
                    if rank * step < best_rank[entry]:
                        best_rank[entry] = rank * step
        self.entries: dict[ItemKey, list[ItemKey]] = {
            entry: [] for entry in sorted(best_rank, key=best_rank.__getitem__)
        }
        for item, entry in members.items():
            self.entries[entry].append(item)

    @property
    def items(self) -> list[ItemKey]:
        """All items, in the order of their entries."""
        return [item for items in self.entries.values() for item in items]
