"""95% bootstrap intervals for metrics that are functions of sums over items."""

import math
from collections.abc import Callable
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.stats.metrics import Floats, Metric

RESAMPLES = 2000
Statistic = Callable[[Floats], Floats]  # From sums, with any leading axes, to the metric.


class Interval(NamedTuple):
    value: float
    low: float  # NaN, like `high`, where there are under two units to resample.
    high: float
    units: int

    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def cells(self, metric: str) -> dict[str, float]:
        """A difference under its public names."""
        return {f"delta_{metric}": self.value, f"delta_{metric}_low": self.low, f"delta_{metric}_high": self.high}

    def text(self, digits: int) -> str:
        if math.isnan(self.low):
            return "" if math.isnan(self.value) else f"{self.value:+.{digits}f}"
        return f"{self.value:+.{digits}f} [{self.low:+.{digits}f}, {self.high:+.{digits}f}]"


NO_INTERVAL = Interval(math.nan, math.nan, math.nan, 0)


@lru_cache(maxsize=2)
def _draws(units: int) -> NDArray[np.uint8]:
    """How often each unit is drawn in each resample. The seed is fixed, so a report can be made again."""
    rng, draws = np.random.default_rng(0), np.empty((RESAMPLES, units), np.uint8)
    for row in draws:
        row[:] = np.bincount(rng.integers(units, size=units), minlength=units)
    return draws


def _tail(units: int) -> float:
    """2.5%, narrowed to undo the percentile interval's overconfidence on few units (Hesterberg's expansion)."""
    normal, freedom = NormalDist(), units - 1
    z = normal.inv_cdf(0.975)
    student = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return normal.cdf(-student * math.sqrt(units / freedom))


def bootstrap(statistic: Statistic, terms: Floats) -> Interval:
    """The interval of `statistic(terms.sum(0))` when the units along the first axis are drawn again."""
    units, value = len(terms), float(statistic(terms.sum(0)))
    if units < 2 or math.isnan(value):
        return Interval(value, math.nan, math.nan, units)
    flat = terms.reshape(units, -1)
    sums = np.concatenate([block @ flat for block in np.array_split(_draws(units), RESAMPLES // 50)])
    low, high = np.nanquantile(statistic(sums.reshape(RESAMPLES, *terms.shape[1:])), [_tail(units), 1 - _tail(units)])
    return Interval(value, float(low), float(high), units)


def paired_bootstrap(statistic: Statistic, terms: Floats, baseline: Floats) -> Interval:
    """The interval of the difference, with the same units drawn on both sides."""

    def difference(sums: Floats) -> Floats:
        base, change = np.moveaxis(sums, -1, 0)
        return statistic(base + change) - statistic(base)

    # Summing the change, not the second side, keeps the difference of equal runs at exactly 0.
    return bootstrap(difference, np.stack([baseline, terms - baseline], -1))


def _by_group(terms: Floats, groups: NDArray[np.intp], scored: NDArray[np.bool_]) -> Floats:
    names, index = np.unique(groups[scored], return_inverse=True)
    sums = np.zeros((len(names), 2))
    np.add.at(sums, index, terms[scored])
    return sums


def metric_interval(metric: Metric, terms: Floats, groups: NDArray[np.intp]) -> Interval:
    """Items of one group (a prompt's images, a photo under several seeds) are drawn together."""
    return bootstrap(metric.ratio, _by_group(terms, groups, ~np.isnan(terms[:, 0])))


def metric_difference(metric: Metric, terms: Floats, baseline: Floats, groups: NDArray[np.intp]) -> Interval:
    """An item without a score on either side leaves both."""
    scored = ~np.isnan(terms[:, 0] + baseline[:, 0])
    return paired_bootstrap(metric.ratio, _by_group(terms, groups, scored), _by_group(baseline, groups, scored))
