"""Metrics over sets of features, and their paired intervals. The full pairwise matrix is never held in memory."""

import math
from collections.abc import Iterator
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.stats.bootstrap import NO_INTERVAL, Interval, expanded_quantile
from noiseknob.stats.metrics import Floats, SetScore

MIN_UNITS = 20  # With fewer, the variance of the influences is too unreliable for an interval.
_BLOCK = 1024
_ROUNDING = 1e-12  # The rounding error of a squared distance, relative to the squared norms that it is computed from.


class FeatureSet:
    """The features of a set of images, with the shape (images, features), and the `k` of its nearest-neighbour radii.

    Whatever depends on this set alone is cached, so that one reference set serves many points.

    Attributes:
        rows: The features, in float64.
        size: The number of images.
        width: The number of features.
        squares: The squared norm of each row.
    """

    def __init__(self, features: NDArray[Any], k: int) -> None:
        self.rows, self.k = np.asarray(features, np.float64), k
        self.size, self.width = self.rows.shape
        self.squares: Floats = np.einsum("ij,ij->i", self.rows, self.rows)

    @cached_property
    def _kernel_sums_and_kth_distances(self) -> tuple[Floats, Floats]:
        """Each row's kernel summed over all other rows, and the squared distance to its k-th nearest neighbour."""
        sums, nearest = np.zeros(self.size), np.full((self.size, self.k), np.inf)
        for rows, cols, kernel, distances in _pairwise_blocks(self, self, upper_half=True):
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
        return self._kernel_sums_and_kth_distances[0] / (self.size - 1)

    @cached_property
    def radii(self) -> Floats:
        """The squared distance to each row's k-th neighbour, minus rounding error.

        This keeps an exact copy of that neighbour outside the row's ball.
        """
        return self._kernel_sums_and_kth_distances[1] * (1 - _ROUNDING) - _ROUNDING * self.squares

    @cached_property
    def covariance_root(self) -> Floats:
        """A matrix `R` such that `R @ R.T` is the covariance of the features."""
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(self.rows, rowvar=False)))
        return vectors * np.sqrt(values.clip(0))


def _pairwise_blocks(
    first: FeatureSet, second: FeatureSet, upper_half: bool = False
) -> Iterator[tuple[slice, slice, Floats, Floats]]:
    """Yield the rows, the columns, KID's kernel and the squared distances for each block of the pairwise matrix.

    Kernel and distances come from one matrix product. `upper_half` skips the blocks below the diagonal.
    """
    for top in range(0, first.size, _BLOCK):
        for left in range(top if upper_half else 0, second.size, _BLOCK):
            rows, cols = slice(top, top + _BLOCK), slice(left, left + _BLOCK)
            products = first.rows[rows] @ second.rows[cols].T
            base = products / first.width + 1
            yield rows, cols, base * base * base, first.squares[rows, None] - 2 * products + second.squares[cols]


def _keep_nearest(nearest: Floats, distances: Floats) -> None:
    """Update `nearest`, with the shape (rows, k), in place, to the k smallest of its own values and `distances`."""
    k = nearest.shape[1]
    changed = distances.min(1) < nearest.max(1)
    nearest[changed] = np.partition(np.hstack([nearest[changed], distances[changed]]), k - 1)[:, :k]


def _too_few(minimum: int, what: str, features: FeatureSet, explanation: str = "") -> SetScore | None:
    """Return an empty score with the reason if the set has fewer than `minimum` images, or else None."""
    if features.size >= minimum:
        return None
    return SetScore(None, f"it needs at least {minimum:,} {what}{explanation}, and has {features.size:,}")


def vendi(samples: FeatureSet) -> SetScore:
    """Return the Vendi score: the effective number of different images (Friedman and Dieng, arXiv:2210.02410)."""
    if too_few := _too_few(2, "pictures", samples):
        return too_few
    normalised = samples.rows / np.sqrt(samples.squares.clip(np.finfo(float).tiny))[:, None]
    # Both products have the same non-zero eigenvalues, so the smaller one is used.
    similarities = normalised @ normalised.T if samples.size < samples.width else normalised.T @ normalised
    eigenvalues = np.linalg.eigvalsh(similarities / samples.size)
    eigenvalues = eigenvalues[eigenvalues > 0]
    return SetScore(math.exp(-eigenvalues @ np.log(eigenvalues)))


def frechet(samples: FeatureSet, reference: FeatureSet) -> SetScore:
    """Return the Fréchet distance between Gaussians fitted to the two sets. Each needs more images than features."""
    minimum, explanation = samples.width + 1, f" (more than the {samples.width:,} features)"
    for name, features in (("pictures", samples), ("reference pictures", reference)):
        if too_few := _too_few(minimum, name, features, explanation):
            return too_few
    sample_root, reference_root = samples.covariance_root, reference.covariance_root
    shift = samples.rows.mean(0) - reference.rows.mean(0)
    cross_term = np.linalg.norm(sample_root.T @ reference_root, "nuc")
    return SetScore(float(shift @ shift + (sample_root**2).sum() + (reference_root**2).sum() - 2 * cross_term))


def reference_metrics(samples: FeatureSet, reference: FeatureSet) -> dict[str, SetScore]:
    """Return `kid`, `precision`, `recall`, `density` and `coverage` of the samples against the reference set.

    The last four use the ball around each image that reaches to its k-th neighbour (Naeem et al., arXiv:2002.09797).
    """
    k = samples.k
    sample_kernel, reference_kernel = np.zeros(samples.size), np.zeros(reference.size)
    balls_around = np.zeros(samples.size)
    covered, recalled = np.zeros(reference.size, bool), np.zeros(reference.size, bool)
    for rows, cols, kernel, distances in _pairwise_blocks(samples, reference):
        sample_kernel[rows] += kernel.sum(1) / reference.size
        reference_kernel[cols] += kernel.sum(0) / samples.size
        inside = distances < reference.radii[cols]
        balls_around[rows] += inside.sum(1)
        covered[cols] |= inside.any(0)
        recalled[cols] |= (distances < samples.radii[rows, None]).any(0)

    def kid() -> SetScore:
        sample_terms, reference_terms = samples.kernel_means - sample_kernel, reference.kernel_means - reference_kernel
        value = float(sample_terms.mean() + reference_terms.mean())
        return SetScore(value, by_item=2 * sample_terms, by_reference=2 * reference_terms)

    explanation = " (more than evaluator.k)"
    too_few_references = _too_few(k + 1, "reference pictures", reference, explanation)
    return {
        "kid": _too_few(2, "pictures", samples) or _too_few(2, "reference pictures", reference) or kid(),
        "precision": too_few_references or _mean_over_items(100.0 * (balls_around > 0)),
        "recall": _too_few(k + 1, "pictures", samples, explanation) or SetScore(100 * float(recalled.mean())),
        "density": too_few_references or _mean_over_items(balls_around / k),
        "coverage": too_few_references or SetScore(100 * float(covered.mean())),
    }


def _mean_over_items(values: NDArray[Any]) -> SetScore:
    return SetScore(float(values.mean()), by_item=values)


def set_difference(score: SetScore, baseline: SetScore, groups: NDArray[np.intp], comparisons: int = 1) -> Interval:
    """Return a set metric's difference from the baseline, with its paired 95% interval.

    Items of one group count as one unit, and the 5% is divided among `comparisons`. The bounds are NaN if a score has
    no influences, if those are all equal, or if there are fewer than `MIN_UNITS` units or reference images.
    """
    if score.value is None or baseline.value is None:
        return NO_INTERVAL
    value = score.value - baseline.value
    if score.by_item is None or baseline.by_item is None:
        return Interval(value, math.nan, math.nan, len(np.unique(groups)))

    scored = ~np.isnan(score.by_item) | ~np.isnan(baseline.by_item)
    _, index = np.unique(groups[scored], return_inverse=True)
    item_errors = _error_contributions(score.by_item) - _error_contributions(baseline.by_item)
    errors: list[NDArray[Any]] = [np.bincount(index, item_errors[scored])]
    if score.by_reference is not None and baseline.by_reference is not None:
        errors.append(_error_contributions(score.by_reference) - _error_contributions(baseline.by_reference))
    units, fewest = len(errors[0]), min(map(len, errors))
    steps = np.diff(np.unique(np.concatenate([score.by_item, baseline.by_item])))
    steps = steps[~np.isnan(steps)]
    if fewest < MIN_UNITS or not steps.size:
        return Interval(value, math.nan, math.nan, units)
    variance = sum(part @ part for part in errors)
    # Where influences are counts, few pairs or none may differ by chance. As in Bonett and Price's interval for paired
    # proportions, two pseudo-units are added: one that differs by a step up, and one by a step down.
    variance += 2 * (steps.min() / units) ** 2
    margin = expanded_quantile(NormalDist().inv_cdf(1 - 0.025 / comparisons), fewest) * math.sqrt(variance)
    return Interval(value, value - margin, value + margin, units)


def set_interval(score: SetScore, groups: NDArray[np.intp]) -> Interval:
    """Return a set metric with its own 95% interval, under the conditions of `set_difference`."""
    by_item, by_reference = (None if part is None else 0 * part for part in (score.by_item, score.by_reference))
    found = set_difference(score, SetScore(0.0, "", by_item, by_reference), groups)
    if score.by_item is None or score.by_reference is not None or math.isnan(found.low):
        return found
    # No other draw of these items moves the metric beyond its extreme influences, such as 0 and 100 for a percentage.
    extremes = found.value + score.by_item - np.nanmean(score.by_item)
    low, high = np.clip([found.low, found.high], np.nanmin(extremes), np.nanmax(extremes)).tolist()
    return found._replace(low=low, high=high)


def _error_contributions(influences: Floats) -> Floats:
    """Return what each image adds to the metric's error. An image without features adds 0."""
    return np.nan_to_num(influences - np.nanmean(influences)) / np.count_nonzero(~np.isnan(influences))
