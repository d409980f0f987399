"""Metrics as data. Most are ratios of sums over items, so that they can be pooled and resampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Metric:
    """A metric that an evaluator reports: a ratio of two weighted sums of its per-item columns.

    By default it is the mean of the column `name`. An item that has NaN or None in a column that the metric uses is
    left out.

    Args:
        name: The metric's name in tables.
        higher_is_better: Which direction counts as a gain.
        numerator: Maps columns to their weights in the numerator. By default it is `{name: 1}`.
        denominator: Maps columns to their weights in the denominator. By default each item counts as 1.
        scale: A factor on the ratio, such as 100 for a percentage.
        if_empty: The value where the denominator is 0. None gives NaN.
        digits: The decimal places shown in tables. results.csv keeps full precision.
        over_set: True for a `SetMetric`, which has no columns or terms.

    Examples:
        >>> rmse = Metric("rmse", higher_is_better=False)
        >>> recall = Metric("recall", numerator={"tp": 1}, denominator={"tp": 1, "fn": 1}, scale=100)
        >>> recall.value({"tp": np.array([3.0, 0.0]), "fn": np.array([0.0, 1.0])})
        75.0
    """

    name: str
    higher_is_better: bool = True
    numerator: Mapping[str, float] = field(default_factory=dict)
    denominator: Mapping[str, float] = field(default_factory=dict)
    scale: float = 1.0
    if_empty: float | None = None
    digits: int = 3
    over_set: bool = False

    def columns(self) -> list[str]:
        """Return the names of the per-item columns that the metric reads."""
        return [] if self.over_set else [*(self.numerator or [self.name]), *self.denominator]

    def terms(self, columns: Mapping[str, Floats]) -> Floats:
        """Return each item's numerator and denominator, with the shape (..., 2). Both are NaN for an unscored item."""
        weights = self.numerator or {self.name: 1}
        numerator = np.sum([weight * columns[name] for name, weight in weights.items()], 0)
        if self.denominator:
            denominator = np.sum([weight * columns[name] for name, weight in self.denominator.items()], 0)
        else:
            denominator = np.ones_like(numerator)
        terms = np.stack([numerator, denominator], -1).astype(np.float64)
        terms[np.isnan(numerator + denominator)] = np.nan
        return terms

    def ratio(self, sums: Floats) -> Floats:
        """Return the metric, given summed terms with the shape (..., 2)."""
        result = np.full(sums.shape[:-1], np.nan if self.if_empty is None else self.if_empty, np.float64)
        return np.divide(self.scale * sums[..., 0], sums[..., 1], out=result, where=sums[..., 1] != 0)

    def value(self, columns: Mapping[str, Floats]) -> float:
        """Return the metric over all scored items, given each column as an array with the shape (items,)."""
        return float(self.ratio(np.nansum(self.terms(columns), 0)))


@dataclass(frozen=True)
class SetMetric(Metric):
    """A metric that is computed from all items' features at once, such as KID.

    The evaluator's `score` returns one vector for each item as `features`. Its `score_set` gets them as an array with
    the shape (items, features), and returns a number or a `SetScore` under this metric's name.

    Args:
        name: The metric's name in tables, and its key in the result of `score_set`.
        higher_is_better: Which direction counts as a gain.
        digits: The decimal places shown in tables.
    """

    over_set: bool = True


@dataclass(frozen=True)
class SetScore:
    """The value of a `SetMetric` at one point, optionally with the influences that give it a paired interval.

    To first order, the metric's error is the mean of the items' influences plus the mean of the reference images'
    influences, each minus its expectation.

    Args:
        value: The metric, or None if it cannot be computed.
        reason: Why there is no value. It is shown to the user.
        by_item: Each item's influence, as floats with the shape (items,): one for each row that `score_set` got. In a
            sweep's folder there is one for every item, and it is NaN where the item has no features.
        by_reference: Each reference image's influence, as floats with the shape (reference images,).
    """

    value: float | None
    reason: str = ""
    by_item: Floats | None = None
    by_reference: Floats | None = None
