"""95% bootstrap intervals for metrics that are functions of sums over items."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.stats.metrics import Floats, Metric, is_scored

RESAMPLES = 2000
_DRAWS_AT_ONCE = 2**21  # How many draw counts are converted to floats at a time.
_Z_95 = NormalDist().inv_cdf(0.975)
_Z_POWER = NormalDist().inv_cdf(0.8)  # For a test with 80% power.
Statistic = Callable[[Floats], Floats]  # Maps summed terms, with any leading axes, to the metric.


class Interval(NamedTuple):
    """An estimate with its 95% interval.

    Attributes:
        value: The estimate.
        low: The lower bound. Like `high`, it is NaN if there are fewer than two units to resample.
        high: The upper bound.
        units: The number of independent items, or groups of items, behind it.
    """

    value: float
    low: float
    high: float
    units: int

    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def cells(self, metric: str) -> dict[str, float]:
        """Return this difference as the columns `delta_<metric>`, `delta_<metric>_low` and `delta_<metric>_high`."""
        return {f"delta_{metric}": self.value, f"delta_{metric}_low": self.low, f"delta_{metric}_high": self.high}

    def text(self, digits: int) -> str:
        """Return it as `+0.4 [-0.2, +1.1]`, without the bounds if there are none. It is empty if the value is NaN."""
        if math.isnan(self.low):
            return "" if math.isnan(self.value) else f"{self.value:+z.{digits}f}"
        return f"{self.value:+z.{digits}f} [{self.low:+z.{digits}f}, {self.high:+z.{digits}f}]"

    def bounds_text(self, digits: int) -> str:
        """Return the bounds as `[51.2, 52.6]`, or an empty string if there are none."""
        return "" if math.isnan(self.low) else f"[{self.low:.{digits}f}, {self.high:.{digits}f}]"


NO_INTERVAL = Interval(math.nan, math.nan, math.nan, 0)


@lru_cache(maxsize=2)
def _draw_counts(units: int) -> NDArray[np.uint8]:
    """Return how often each unit is drawn in each resample, with the shape (RESAMPLES, units).

    The seed is fixed, so that reports are reproducible.
    """
    rng, draws = np.random.default_rng(0), np.empty((RESAMPLES, units), np.uint8)
    for row in draws:
        row[:] = np.bincount(rng.integers(units, size=units), minlength=units)
    return draws


def expanded_quantile(z: float, units: int) -> float:
    """Widen a normal quantile to correct a bootstrap's overconfidence on few units (Hesterberg's expansion).

    Student's quantile is approximated by its series. Importing SciPy for it would add 0.2 s, which is over a fifth of
    a small `noiseknob pq` or stored sweep, and would move the intervals that existing sweeps report.
    """
    dof = units - 1
    student = z + (z**3 + z) / (4 * dof) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * dof**2)
    return student * math.sqrt(units / dof)


def resampled_sums(terms: Floats) -> Floats:
    """Return `terms.sum(0)` for each bootstrap resample of the first axis, with the shape (RESAMPLES, ...)."""
    flat, rows = terms.reshape(len(terms), -1), max(1, min(250, _DRAWS_AT_ONCE // len(terms)))
    draws = _draw_counts(len(terms))
    used = flat.any(0)  # Many classes occur in no item.
    flat, sums = flat[:, used], np.zeros((RESAMPLES, flat.shape[1]))
    for start in range(0, RESAMPLES, rows):
        sums[start : start + rows, used] = draws[start : start + rows] @ flat
    return sums.reshape(RESAMPLES, *terms.shape[1:])


def percentile_interval(value: float, resampled: Floats, units: int) -> Interval:
    """Return the expanded percentile interval of `value`, given its `resampled` values and the number of units."""
    if units < 2 or math.isnan(value):
        return Interval(value, math.nan, math.nan, units)
    tail = NormalDist().cdf(-expanded_quantile(_Z_95, units))
    low, high = np.nanquantile(resampled, [tail, 1 - tail])
    return Interval(value, float(low), float(high), units)


def bootstrap(statistic: Statistic, terms: Floats) -> Interval:
    """Return the interval of `statistic(terms.sum(0))`, with the units along the first axis of `terms`."""
    resampled = statistic(resampled_sums(terms)) if len(terms) > 1 else np.empty(0)
    return percentile_interval(float(statistic(terms.sum(0))), resampled, len(terms))


def _jackknife_error(statistic: Statistic, terms: Floats) -> Floats:
    """Return the statistic's standard error from leaving out one unit at a time, on the scale of a bootstrap's."""
    values = statistic(terms.sum(0) - terms)
    spread = np.nansum((values - np.nanmean(values, 0)) ** 2, 0)
    return np.sqrt(spread) * (len(terms) - 1) / len(terms)


def _widened(interval: Interval, z: float, error: float) -> Interval:
    """Return an interval that reaches at least `z` standard errors to each side of its value."""
    if math.isnan(interval.low):
        return interval
    margin = expanded_quantile(z, interval.units) * error
    return interval._replace(
        low=min(interval.low, interval.value - margin), high=max(interval.high, interval.value + margin)
    )


def _metric_bootstrap(metric: Metric, statistic: Statistic, terms: Floats) -> Interval:
    """Return `bootstrap`, widened for a mean of ratios to the jackknife's interval.

    A bootstrap underrates the error of a class that occurs in few units, and such a class weighs as much as any other.
    """
    interval = bootstrap(statistic, terms)
    if not metric.mean_of_ratios or math.isnan(interval.low):
        return interval
    return _widened(interval, _Z_95, float(_jackknife_error(statistic, terms)))


def _as_difference(statistic: Statistic, terms: Floats, baseline: Floats) -> tuple[Statistic, Floats]:
    """Return the statistic and the terms with which `bootstrap` gives the paired difference from the baseline."""

    def difference(sums: Floats) -> Floats:
        base, change = np.moveaxis(sums, -1, 0)
        return statistic(base + change) - statistic(base)

    # Summing the change, not the second side, keeps the difference of equal runs at exactly 0.
    return difference, np.stack([baseline, terms - baseline], -1)


def _sum_by_group(terms: Floats, groups: NDArray[np.intp], scored: NDArray[np.bool_]) -> Floats:
    """Return the terms of the `scored` items, summed within each group that has any, with a row for each group."""
    names, index = np.unique(groups[scored], return_inverse=True)
    if len(names) == len(index):  # Each item is its own group.
        return terms[np.flatnonzero(scored)[np.argsort(index)]]
    sums = np.zeros((len(names), *terms.shape[1:]))
    np.add.at(sums, index, terms[scored])
    return sums


def metric_interval(metric: Metric, terms: Floats, groups: NDArray[np.intp]) -> Interval:
    """Return a metric's value and interval, given each item's `Metric.terms` and group number.

    Items of one group, such as a prompt's images or one input under several seeds, are resampled together.
    """
    return _metric_bootstrap(metric, metric.ratio, _sum_by_group(terms, groups, is_scored(terms)))


def metric_difference(metric: Metric, terms: Floats, baseline: Floats, groups: NDArray[np.intp]) -> Interval:
    """Return a metric's difference from the baseline, with its paired interval.

    An item that has no score on one side is left out of both. Items of one group are resampled together.
    """
    scored = is_scored(terms) & is_scored(baseline)
    if not scored.any():
        return NO_INTERVAL
    sides = (_sum_by_group(side, groups, scored) for side in (terms, baseline))
    return _metric_bootstrap(metric, *_as_difference(metric.ratio, *sides))


class ClassBootstrap:
    """A metric's value for each class, and its values in the resamples of the `scored` items.

    Args:
        metric: A metric whose columns hold a list with an entry for each class.
        terms: Its `Metric.terms`.
        groups: Each item's group number.
        scored: Which items count.
    """

    def __init__(self, metric: Metric, terms: Floats, groups: NDArray[np.intp], scored: NDArray[np.bool_]) -> None:
        by_group = _sum_by_group(terms, groups, scored)
        self._occurs = by_group[..., 1] != 0  # (groups, classes).
        self._values, self._resampled = metric.ratios(by_group.sum(0)), metric.ratios(resampled_sums(by_group))

    def intervals(self) -> list[Interval]:
        """Return each class's value with its interval. Its units are the groups in which the class occurs."""
        return _class_intervals(self._values, self._resampled, self._occurs)

    def differences(self, baseline: "ClassBootstrap") -> list[Interval]:
        """Return each class's paired difference from a baseline that has the same `scored` items."""
        occurs = self._occurs | baseline._occurs
        return _class_intervals(self._values - baseline._values, self._resampled - baseline._resampled, occurs)


def _class_intervals(values: Floats, resampled: Floats, occurs: NDArray[np.bool_]) -> list[Interval]:
    return list(map(percentile_interval, values.tolist(), resampled.T, occurs.sum(0).tolist()))


def simultaneous_differences(
    metric: Metric, pairs: Sequence[tuple[Floats, Floats]], groups: NDArray[np.intp], bands: int = 1
) -> list[Interval]:
    """Return `metric_difference` for each pair of terms and baseline, widened into a simultaneous max-t band.

    All the intervals hold at once 95% of the time. The remaining 5% is divided among `bands` such bands.
    """
    singles = [metric_difference(metric, *pair, groups) for pair in pairs]
    all_items = np.ones(len(groups), bool)
    if len(pairs) * bands == 1 or len(np.unique(groups)) < 2:
        return singles

    def by_group(terms: Floats, other: Floats) -> Floats:
        """Sum the terms by group. An unscored item adds 0 but keeps its group, so all pairs draw the same groups."""
        return _sum_by_group(np.where(np.isnan(terms + other), 0, terms), groups, all_items)

    sides = [np.stack([by_group(pair[side], pair[1 - side]) for pair in pairs], 1) for side in (0, 1)]
    difference, terms = _as_difference(metric.ratio, *sides)
    errors = np.nan_to_num(difference(resampled_sums(terms)) - [single.value for single in singles])
    deviations = np.sqrt(np.mean(errors**2, 0))
    largest = np.max(np.abs(errors) / np.where(deviations > 0, deviations, np.inf), 1)
    alpha = 0.05 / bands
    z = NormalDist().inv_cdf(1 - alpha / 2 / len(pairs))  # Bonferroni's quantile is an upper bound.
    if alpha * RESAMPLES >= 20:  # Enough resamples lie in the tail to estimate the quantile.
        z = min(z, float(np.quantile(largest, 1 - alpha)))
    if metric.mean_of_ratios:
        deviations = np.maximum(deviations, _jackknife_error(difference, terms))
    return [_widened(single, z, deviation) for single, deviation in zip(singles, deviations.tolist(), strict=True)]


def detectable_gain(single: Interval, band: Interval | None = None) -> float:
    """Return the smallest gain that these units would detect 80% of the time.

    That is 2.8 standard errors of the interval `single`, or more if the test uses the wider simultaneous `band`.
    """
    band = band or single
    return (band.high - band.low) / 2 + _Z_POWER * (single.high - single.low) / 2 / _Z_95


def units_needed(units: int, smallest: float, gain: float) -> int:
    """Return how many units it takes to detect `gain`, rounded to two significant digits.

    `smallest` is the smallest gain that is detectable with the present number of `units`.
    """
    return math.ceil(float(f"{units * (smallest / gain) ** 2:.2g}"))
