"""Metrics over sets of features, and their paired intervals. No table of all pairs is ever held whole."""

import math
from collections.abc import Iterator
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.stats.bootstrap import NO_INTERVAL, Interval, expanded
from noiseknob.stats.metrics import Floats, SetScore

MIN_UNITS = 20  # With fewer, the variance of the influences is too poor a guide.
_BLOCK = 1024
_ROUNDING = 1e-12  # Of a squared distance, as a share of the squared lengths that it is worked out from.


class FeatureSet:
    """One row for each picture. What concerns this set alone is worked out once, so a reference serves many points."""

    def __init__(self, features: NDArray[Any], k: int) -> None:
        self.rows, self.k = np.asarray(features, np.float64), k
        self.size, self.width = self.rows.shape
        self.squares: Floats = np.einsum("ij,ij->i", self.rows, self.rows)

    @cached_property
    def _within(self) -> tuple[Floats, Floats]:
        sums, nearest = np.zeros(self.size), np.full((self.size, self.k), np.inf)
        for rows, cols, kernel, distances in _blocks(self, self, upper_half=True):
            if rows == cols:
                np.fill_diagonal(kernel, 0)
                np.fill_diagonal(distances, np.inf)
            else:
                sums[cols] += kernel.sum(0)
                _keep_nearest(nearest[cols], distances.T)
            sums[rows] += kernel.sum(1)
            _keep_nearest(nearest[rows], distances)
        return sums, nearest.max(1)

    @property
    def kernel_means(self) -> Floats:
        """Each row's mean kernel with all the others."""
        return self._within[0] / (self.size - 1)

    @cached_property
    def radii(self) -> Floats:
        """The squared distance to each row's k-th neighbour, less rounding, so that a copy of it stays outside."""
        return self._within[1] * (1 - _ROUNDING) - _ROUNDING * self.squares

    @cached_property
    def covariance_root(self) -> Floats:
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(self.rows, rowvar=False)))
        return vectors * np.sqrt(values.clip(0))


def _blocks(
    first: FeatureSet, second: FeatureSet, upper_half: bool = False
) -> Iterator[tuple[slice, slice, Floats, Floats]]:
    """KID's kernel and the squared distance of all pairs, block by block. Both come from one matrix product."""
    for top in range(0, first.size, _BLOCK):
        for left in range(top if upper_half else 0, second.size, _BLOCK):
            rows, cols = slice(top, top + _BLOCK), slice(left, left + _BLOCK)
            products = first.rows[rows] @ second.rows[cols].T
            base = products / first.width + 1
            yield rows, cols, base * base * base, first.squares[rows, None] - 2 * products + second.squares[cols]


def _keep_nearest(nearest: Floats, distances: Floats) -> None:
    k = nearest.shape[1]
    changed = distances.min(1) < nearest.max(1)
    nearest[changed] = np.partition(np.hstack([nearest[changed], distances[changed]]), k - 1)[:, :k]


def _too_few(least: int, what: str, features: FeatureSet, why: str = "") -> SetScore | None:
    if features.size >= least:
        return None
    return SetScore(None, f"it needs at least {least:,} {what}{why}, and has {features.size:,}")


def vendi(samples: FeatureSet) -> SetScore:
    """The effective number of different pictures (Friedman and Dieng, arXiv:2210.02410)."""
    if empty := _too_few(2, "pictures", samples):
        return empty
    units = samples.rows / np.sqrt(samples.squares.clip(np.finfo(float).tiny))[:, None]
    similarities = units @ units.T if samples.size < samples.width else units.T @ units  # Alike in their eigenvalues.
    shares = np.linalg.eigvalsh(similarities / samples.size)
    shares = shares[shares > 0]
    return SetScore(math.exp(-shares @ np.log(shares)))


def frechet(samples: FeatureSet, reference: FeatureSet) -> SetScore:
    least, why = samples.width + 1, f" (more than the {samples.width:,} features)"
    if empty := _too_few(least, "pictures", samples, why) or _too_few(least, "reference pictures", reference, why):
        return empty
    ours, theirs = samples.covariance_root, reference.covariance_root
    shift = samples.rows.mean(0) - reference.rows.mean(0)
    return SetScore(
        float(shift @ shift + (ours**2).sum() + (theirs**2).sum() - 2 * np.linalg.norm(ours.T @ theirs, "nuc"))
    )


def against_reference(samples: FeatureSet, reference: FeatureSet) -> dict[str, SetScore]:
    """KID, and the four metrics of balls that reach to a picture's k-th neighbour (Naeem et al., arXiv:2002.09797)."""
    k = samples.k
    sample_kernel, reference_kernel = np.zeros(samples.size), np.zeros(reference.size)
    balls_around = np.zeros(samples.size)
    covered, recalled = np.zeros(reference.size, bool), np.zeros(reference.size, bool)
    for rows, cols, kernel, distances in _blocks(samples, reference):
        sample_kernel[rows] += kernel.sum(1) / reference.size
        reference_kernel[cols] += kernel.sum(0) / samples.size
        inside = distances < reference.radii[cols]
        balls_around[rows] += inside.sum(1)
        covered[cols] |= inside.any(0)
        recalled[cols] |= (distances < samples.radii[rows, None]).any(0)

    def kid() -> SetScore:
        own, theirs = samples.kernel_means - sample_kernel, reference.kernel_means - reference_kernel
        return SetScore(float(own.mean() + theirs.mean()), by_item=2 * own, by_reference=2 * theirs)

    why = " (more than evaluator.k)"
    no_balls = _too_few(k + 1, "reference pictures", reference, why)
    return {
        "kid": _too_few(2, "pictures", samples) or _too_few(2, "reference pictures", reference) or kid(),
        "precision": no_balls or _mean_over_items(100.0 * (balls_around > 0)),
        "recall": _too_few(k + 1, "pictures", samples, why) or SetScore(100 * float(recalled.mean())),
        "density": no_balls or _mean_over_items(balls_around / k),
        "coverage": no_balls or SetScore(100 * float(covered.mean())),
    }


def _mean_over_items(values: NDArray[Any]) -> SetScore:
    return SetScore(float(values.mean()), by_item=values)


def set_difference(score: SetScore, baseline: SetScore, groups: NDArray[np.intp], comparisons: int = 1) -> Interval:
    """The paired 95% interval. Items of one group count as one unit, and the 5% is shared among `comparisons`."""
    if score.value is None or baseline.value is None:
        return NO_INTERVAL
    value = score.value - baseline.value
    if score.by_item is None or baseline.by_item is None:
        return Interval(value, math.nan, math.nan, len(np.unique(groups)))

    scored = ~np.isnan(score.by_item) | ~np.isnan(baseline.by_item)
    _, index = np.unique(groups[scored], return_inverse=True)
    errors: list[NDArray[Any]] = [np.bincount(index, (_errors(score.by_item) - _errors(baseline.by_item))[scored])]
    if score.by_reference is not None and baseline.by_reference is not None:
        errors.append(_errors(score.by_reference) - _errors(baseline.by_reference))
    units, fewest = len(errors[0]), min(map(len, errors))
    steps = np.diff(np.unique(np.concatenate([score.by_item, baseline.by_item])))
    steps = steps[~np.isnan(steps)]
    if fewest < MIN_UNITS or not steps.size:
        return Interval(value, math.nan, math.nan, units)
    variance = sum(part @ part for part in errors)
    # Where influences are counts, few pairs or none may differ by chance. As in Bonett and Price's interval for paired
    # proportions, two units more are supposed: one a step up, and one a step down.
    variance += 2 * (steps.min() / units) ** 2
    reach = expanded(NormalDist().inv_cdf(1 - 0.025 / comparisons), fewest) * math.sqrt(variance)
    return Interval(value, value - reach, value + reach, units)


def _errors(influences: Floats) -> Floats:
    """Each one's share of the metric's error, and 0 where it has no features."""
    return np.nan_to_num(influences - np.nanmean(influences)) / np.count_nonzero(~np.isnan(influences))
