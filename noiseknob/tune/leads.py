"""Compares two settings on the same items, such that leaving an item without a score never gains anything."""

import math
from dataclasses import replace

import numpy as np

from noiseknob.analysis.rows import Row
from noiseknob.analysis.verdicts import sign_of
from noiseknob.stats.bootstrap import Interval, metric_difference, simultaneous_differences
from noiseknob.stats.metrics import Floats, Metric, SetScore
from noiseknob.stats.sets import set_difference


def paired_lead(row: Row, other: Row, metric: Metric, comparisons: int = 1) -> Interval:
    """Return the row's metric minus the other's, with a 95% interval that holds for so many `comparisons` at once.

    An item that only one row scored counts for the other as the worst item of either.
    """
    if metric.over_set:
        return _set_lead(row, other, metric, comparisons)
    ours, theirs = np.broadcast_arrays(row.terms(metric), other.terms(metric))
    both = np.concatenate([ours, theirs])
    worst = _worst(metric.ratios(both[both[..., 1] > 0]), metric) / metric.scale

    def filled(terms: Floats, present: Floats) -> Floats:
        stand_in = present.copy()
        stand_in[..., 0] = worst * present[..., 1]
        if metric.absolute:
            stand_in[..., 2:] *= 0
        return np.where(np.isnan(terms), stand_in, terms)

    return simultaneous_differences(metric, [(filled(ours, theirs), filled(theirs, ours))], row.groups, comparisons)[0]


def _worst(values: Floats, metric: Metric) -> float:
    """Return the worst of the values that are not NaN, or NaN if there are none."""
    return float((min if metric.higher_is_better else max)(values[~np.isnan(values)], default=math.nan))


def _set_lead(row: Row, other: Row, metric: Metric, comparisons: int) -> Interval:
    """Return `paired_lead` for a metric over sets, where an item's influence takes the place of its score.

    Without influences, a row that leaves out significantly more items is infinitely far behind.
    """
    ours, theirs = row.set_score(metric), other.set_score(metric)
    if ours.by_item is None or theirs.by_item is None:
        share = Metric("scored")
        gap = metric_difference(
            share, share.terms({"scored": row.has_scores()}), share.terms({"scored": other.has_scores()}), row.groups
        )
        infinite = math.copysign(math.inf, sign_of(metric) * gap.value)
        if gap.excludes_zero():
            return Interval(infinite, infinite, infinite, gap.units)
        return set_difference(ours, theirs, row.groups, comparisons)

    scored = ~np.isnan(ours.by_item) | ~np.isnan(theirs.by_item)
    worst = _worst(np.concatenate([each - np.nanmean(each) for each in (ours.by_item, theirs.by_item)]), metric)

    def filled(score: SetScore, influences: Floats) -> SetScore:
        by_item = np.where(np.isnan(influences) & scored, np.nanmean(influences) + worst, influences)
        shift = float(np.nanmean(by_item) - np.nanmean(influences))
        return replace(score, value=None if score.value is None else score.value + shift, by_item=by_item)

    return set_difference(filled(ours, ours.by_item), filled(theirs, theirs.by_item), row.groups, comparisons)
