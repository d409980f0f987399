"""Metrics as data. Most are ratios of sums over items, so that they can be pooled and resampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Metric:
    """`Metric("rmse", higher_is_better=False)` is the mean of the per-item column `rmse`.

    `numerator` and `denominator` map columns to weights, for a metric that is not a mean over items.
    """

    name: str
    higher_is_better: bool = True
    numerator: Mapping[str, float] = field(default_factory=dict)
    denominator: Mapping[str, float] = field(default_factory=dict)
    scale: float = 1.0
    if_empty: float | None = None  # The value where the denominator is 0.
    digits: int = 3  # In tables; results.csv keeps full precision.
    over_set: bool = False  # True for a SetMetric, which has no columns or terms.

    def columns(self) -> list[str]:
        return [] if self.over_set else [*(self.numerator or [self.name]), *self.denominator]

    def terms(self, columns: Mapping[str, Floats]) -> Floats:
        """(..., 2): each item's numerator and denominator, both NaN where the item has no score."""
        top = np.sum([weight * columns[name] for name, weight in (self.numerator or {self.name: 1}).items()], 0)
        bottom = np.sum([weight * columns[name] for name, weight in self.denominator.items()] or [np.ones_like(top)], 0)
        terms = np.stack([top, bottom], -1).astype(np.float64)
        terms[np.isnan(top + bottom)] = np.nan
        return terms

    def ratio(self, sums: Floats) -> Floats:
        """The metric from summed terms (..., 2)."""
        result = np.full(sums.shape[:-1], np.nan if self.if_empty is None else self.if_empty, np.float64)
        return np.divide(self.scale * sums[..., 0], sums[..., 1], out=result, where=sums[..., 1] != 0)

    def value(self, columns: Mapping[str, Floats]) -> float:
        return float(self.ratio(np.nansum(self.terms(columns), 0)))


@dataclass(frozen=True)
class SetMetric(Metric):
    """A metric of all items' features at once, such as KID. The evaluator's `score_set` computes it."""

    over_set: bool = True


@dataclass(frozen=True)
class SetScore:
    """A SetMetric's value at one point.

    With influences it gets a paired interval: to first order, its error is the mean of the items' influences plus the
    mean of the reference pictures', each less its expectation.
    """

    value: float | None
    reason: str = ""  # Why there is no value.
    by_item: Floats | None = None  # In a sweep's folder: one for each item, NaN where that has no features.
    by_reference: Floats | None = None
