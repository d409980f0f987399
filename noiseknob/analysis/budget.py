"""Finds the best use of the network passes that one long sample takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from noiseknob.analysis.rows import Row, simultaneous_band
from noiseknob.analysis.verdicts import is_beyond_chance, sign_of

PASSES = "passes"  # As the x axis of `experiment.plot`, it asks for the best use of a budget.


class Budget(NamedTuple):
    """The rows that answer how to spend a budget of passes.

    Attributes:
        reference: The longest single sample with every knob at its default. Its passes are the budget.
        best: The best row within the budget.
        cheapest: The row with the fewest passes that is as good as the reference.
        without_knob: The row that has the best row's sampler and every knob at its default, if there is one.
        beyond_chance: Whether the best row beats the reference by a band that holds for all rows within the budget.
    """

    reference: Row
    best: Row
    cheapest: Row
    without_knob: Row | None
    beyond_chance: bool


def best_use(rows: Sequence[Row]) -> Budget | None:
    """Return the budget's rows, or None unless all rows have a score and differ only by schedule and sampler."""
    singles = [row for row in rows if row.point.is_baseline and row.point.setting("sampler.ensemble") == 1]
    if not (singles and singles[0].point.metrics):
        return None
    metric, reference = singles[0].point.metrics[0], max(singles, key=lambda row: row.point.passes)
    other_labels = reference.labels_without("schedule", "sampler")
    if any(row.labels_without("schedule", "sampler") != other_labels or math.isnan(row.value(metric)) for row in rows):
        return None

    affordable = [row for row in rows if row.point.passes <= reference.point.passes and row.pairs_with(reference)]
    gains = {row: sign_of(metric) * row.difference(reference, metric).value for row in affordable}
    as_good = [row for row in affordable if gains[row] >= 0]
    best = max(as_good, key=lambda row: (gains[row], row is reference), default=reference)
    cheapest = min(as_good, key=lambda row: (row.point.passes, -gains[row]), default=reference)
    same_sampler = [row for row in affordable if row.labels_without("schedule") == best.labels_without("schedule")]
    without_knob = next((row for row in same_sampler if row.point.is_baseline), None)
    pairs = [(row, reference) for row in affordable if row is not reference]
    gap = None if best is reference else simultaneous_band(pairs, metric, 1)[pairs.index((best, reference))]
    return Budget(reference, best, cheapest, without_knob, gap is not None and is_beyond_chance(gap))
