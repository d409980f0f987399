"""Which items a setting helped and hurt most, and so which are worth a look."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from noiseknob.analysis.rows import Row
from noiseknob.analysis.series import Series
from noiseknob.analysis.verdicts import sign_of
from noiseknob.datasets.selection import SELECTION_KEYS
from noiseknob.stats.metrics import Floats, Metric

_FEATURED = 3  # So many items are taken from the featured order for each one from any other.


class ItemKey(NamedTuple):
    data: str  # Tells the data sets of a comparison apart.
    id: str


def items_of(row: Row) -> list[ItemKey]:
    keys = [key for key in row.labels if key.partition(".")[0] == "dataset"]
    data = repr([row.labels[key] for key in keys if key.partition(".")[2] not in SELECTION_KEYS])
    return [ItemKey(data, id_) for id_ in row.results[0].scores.ids]


def item_metrics(row: Row) -> list[Metric]:
    return [metric for metric in row.point.metrics if not metric.over_set]


def item_scores(row: Row, metric: Metric) -> Floats:
    """Of several seeds, the first's, whose pictures are shown. NaN where an item has none."""
    return metric.ratio(metric.terms(row.results[0].scores.columns))


class Changes:
    """Each item's first metric at one row, less that at a reference."""

    def __init__(self, row: Row, reference: Row, metric: Metric) -> None:
        self.row, self.reference, self.metric = row, reference, metric
        before = dict(zip(items_of(reference), item_scores(reference, metric).tolist(), strict=True))
        items = items_of(row)
        changes = item_scores(row, metric) - [before.get(item, np.nan) for item in items]
        # An item that lacks a score on either side has no change, and so no rank.
        self.of = {item: change for item, change in zip(items, changes.tolist(), strict=True) if np.isfinite(change)}

    @cached_property
    def by_gain(self) -> list[ItemKey]:
        return sorted(self.of, key=lambda item: -sign_of(self.metric) * self.of[item])

    @cached_property
    def by_loss(self) -> list[ItemKey]:
        return sorted(self.of, key=lambda item: sign_of(self.metric) * self.of[item])


def changes_along(series: Series) -> list[Changes]:
    """For each row but the reference. The featured one comes first: the winner, or else the far end."""
    reference = series.reference
    metrics = [metric for metric in item_metrics(series.rows[0]) if metric in reference.point.metrics]
    rows = sorted((row for row in reversed(series.rows) if row is not reference), key=lambda row: not row.best)
    return [Changes(row, reference, metrics[0]) for row in rows if metrics and metrics[0] in row.point.metrics]


def items_by_interest(curves: Sequence[Series]) -> list[ItemKey]:
    """All items, such that any first few hold the head of every order by gain and by loss."""
    every = dict.fromkeys(item for series in curves for row in series.rows for item in items_of(row))
    places = dict.fromkeys(every, np.inf)
    orders = [changes for series in curves for changes in changes_along(series)]
    featured = next((changes for changes in orders if changes.row.best), orders[0] if orders else None)
    for changes in orders:
        step = 1 if changes is featured else _FEATURED
        for order in (changes.by_gain, changes.by_loss):
            for rank, item in enumerate(order, start=1):
                places[item] = min(places[item], rank * step)
    return sorted(places, key=places.__getitem__)
