"""95% bootstrap intervals for metrics that are functions of sums over items."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.stats.metrics import Floats, Metric

RESAMPLES = 2000
_BLOCK = 2**21  # Draws that are turned into floats at a time.
_Z = NormalDist().inv_cdf(0.975)
_POWER = NormalDist().inv_cdf(0.8)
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


def expanded(z: float, units: int) -> float:
    """Widen a normal quantile to correct a bootstrap's overconfidence on few units (Hesterberg's expansion).

    Student's quantile is approximated by its series. Importing SciPy for it would add 0.2 s, which is over a fifth of
    a small `noiseknob pq` or stored sweep, and would move the intervals that existing sweeps report.
    """
    freedom = units - 1
    student = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return student * math.sqrt(units / freedom)


def resampled_sums(terms: Floats) -> Floats:
    """(RESAMPLES, ...): `terms.sum(0)` when the units along the first axis are drawn again."""
    flat, rows = terms.reshape(len(terms), -1), max(1, min(250, _BLOCK // len(terms)))
    draws = _draws(len(terms))
    sums = np.concatenate([draws[top : top + rows] @ flat for top in range(0, RESAMPLES, rows)])
    return sums.reshape(RESAMPLES, *terms.shape[1:])


def percentile_interval(value: float, resampled: Floats, units: int) -> Interval:
    if units < 2 or math.isnan(value):
        return Interval(value, math.nan, math.nan, units)
    tail = NormalDist().cdf(-expanded(_Z, units))
    low, high = np.nanquantile(resampled, [tail, 1 - tail])
    return Interval(value, float(low), float(high), units)


def bootstrap(statistic: Statistic, terms: Floats) -> Interval:
    """The interval of `statistic(terms.sum(0))`."""
    resampled = statistic(resampled_sums(terms)) if len(terms) > 1 else np.empty(0)
    return percentile_interval(float(statistic(terms.sum(0))), resampled, len(terms))


def _paired(statistic: Statistic, terms: Floats, baseline: Floats) -> tuple[Statistic, Floats]:
    def difference(sums: Floats) -> Floats:
        base, change = np.moveaxis(sums, -1, 0)
        return statistic(base + change) - statistic(base)

    # Summing the change, not the second side, keeps the difference of equal runs at exactly 0.
    return difference, np.stack([baseline, terms - baseline], -1)


def paired_bootstrap(statistic: Statistic, terms: Floats, baseline: Floats) -> Interval:
    """The interval of the difference, with the same units drawn on both sides."""
    return bootstrap(*_paired(statistic, terms, baseline))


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


def simultaneous_differences(
    metric: Metric, pairs: Sequence[tuple[Floats, Floats]], groups: NDArray[np.intp], bands: int = 1
) -> list[Interval]:
    """`metric_difference` of each pair, widened so that all hold at once 95% of the time: a max-t band.

    That 5% is shared among so many `bands`.
    """
    singles = [metric_difference(metric, *pair, groups) for pair in pairs]
    every = np.ones(len(groups), bool)
    if len(pairs) * bands == 1 or len(np.unique(groups)) < 2:
        return singles

    def by_group(terms: Floats, other: Floats) -> Floats:
        """An unscored item adds nothing, but its group stays, so that all pairs draw the same groups."""
        return _by_group(np.where(np.isnan(terms + other), 0, terms), groups, every)

    sides = [np.stack([by_group(pair[own], pair[1 - own]) for pair in pairs], 1) for own in (0, 1)]
    difference, terms = _paired(metric.ratio, *sides)
    errors = np.nan_to_num(difference(resampled_sums(terms)) - [single.value for single in singles])
    deviations = np.sqrt(np.mean(errors**2, 0))
    largest = np.max(np.abs(errors) / np.where(deviations > 0, deviations, np.inf), 1)
    chance = 0.05 / bands
    z = NormalDist().inv_cdf(1 - chance / 2 / len(pairs))  # Bonferroni's: the most that is ever needed.
    if chance * RESAMPLES >= 20:
        z = min(z, float(np.quantile(largest, 1 - chance)))

    def widened(single: Interval, deviation: float) -> Interval:
        if math.isnan(single.low):
            return single
        margin = expanded(z, single.units) * deviation
        return single._replace(low=min(single.low, single.value - margin), high=max(single.high, single.value + margin))

    return [widened(single, deviation) for single, deviation in zip(singles, deviations.tolist(), strict=True)]


def detectable(single: Interval, band: Interval | None = None) -> float:
    """The gain that these units would show 80% of the time: 2.8 standard errors, or more for a wider `band`."""
    band = band or single
    return (band.high - band.low) / 2 + _POWER * (single.high - single.low) / 2 / _Z


def units_needed(units: int, smallest: float, gain: float) -> int:
    """For a gain to be detectable, where on so many `units` the `smallest` one is. Rounded to two digits."""
    return math.ceil(float(f"{units * (smallest / gain) ** 2:.2g}"))
