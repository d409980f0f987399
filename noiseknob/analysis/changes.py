"""Ranks items by how much a setting helped or hurt them, to choose which ones a report shows."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from noiseknob.analysis.rows import Row
from noiseknob.analysis.series import Series
from noiseknob.analysis.verdicts import sign_of
from noiseknob.datasets.selection import SAME_DATA_KEYS
from noiseknob.stats.metrics import Floats, Metric

_FEATURED_WEIGHT = 3  # The featured row contributes this many items for each one that another row does.


class ItemKey(NamedTuple):
    """Identifies an item across the rows of a comparison."""

    data: str  # Tells the data sets of a comparison apart.
    id: str


def items_of(row: Row) -> list[ItemKey]:
    """Return the keys of the row's items, in the order of its scores."""
    keys = [key for key in row.labels if key.partition(".")[0] == "dataset"]
    data = repr([row.labels[key] for key in keys if key.partition(".")[2] not in SAME_DATA_KEYS])
    data += row.point.other_truth_kind or ""
    return [ItemKey(data, id_) for id_ in row.results[0].scores.ids]


def item_metrics(row: Row) -> list[Metric]:
    """Return the row's metrics that have a value for each item."""
    return [metric for metric in row.point.metrics if not metric.over_set]


def item_scores(row: Row, metric: Metric) -> Floats:
    """Return each item's value of the metric, or NaN where it has none.

    A row of several seeds gives the first seed's, since that seed's outputs are the ones shown.
    """
    return metric.ratio(metric.terms(row.results[0].scores.columns))


class Changes:
    """How each item's metric changes from a reference row to another row.

    Attributes:
        by_item: Each item's value in `row` minus that in `reference`.
    """

    def __init__(self, row: Row, reference: Row, metric: Metric) -> None:
        self.row, self.reference, self.metric = row, reference, metric
        before = dict(zip(items_of(reference), item_scores(reference, metric).tolist(), strict=True))
        items = items_of(row)
        changes = item_scores(row, metric) - [before.get(item, np.nan) for item in items]
        # An item without a score on either side has no change, and so no rank.
        pairs = zip(items, changes.tolist(), strict=True)
        self.by_item = {item: change for item, change in pairs if np.isfinite(change)}

    @cached_property
    def by_gain(self) -> list[ItemKey]:
        """The items, the most helped first."""
        return sorted(self.by_item, key=lambda item: -sign_of(self.metric) * self.by_item[item])

    @cached_property
    def by_loss(self) -> list[ItemKey]:
        """The items, the most hurt first."""
        return sorted(self.by_item, key=lambda item: sign_of(self.metric) * self.by_item[item])


def changes_along(series: Series) -> list[Changes]:
    """Return the changes in the first per-item metric, for each row of the curve except its reference.

    The first entry is the featured one: the winner's, or else that of the curve's last row.
    """
    reference = series.reference
    metrics = [metric for metric in item_metrics(series.rows[0]) if metric in reference.point.metrics]
    rows = sorted((row for row in reversed(series.rows) if row is not reference), key=lambda row: not row.best)
    return [Changes(row, reference, metrics[0]) for row in rows if metrics and metrics[0] in row.point.metrics]


def items_by_change(curves: Sequence[Series]) -> list[ItemKey]:
    """Return all items of the curves, starting with those that any row helped or hurt most."""
    items = dict.fromkeys(item for series in curves for row in series.rows for item in items_of(row))
    best_rank = dict.fromkeys(items, np.inf)
    all_changes = [changes for series in curves for changes in changes_along(series)]
    first = all_changes[0] if all_changes else None
    featured = next((changes for changes in all_changes if changes.row.best), first)
    for changes in all_changes:
        step = 1 if changes is featured else _FEATURED_WEIGHT
        for order in (changes.by_gain, changes.by_loss):
            for rank, item in enumerate(order, start=1):
                best_rank[item] = min(best_rank[item], rank * step)
    return sorted(best_rank, key=best_rank.__getitem__)
