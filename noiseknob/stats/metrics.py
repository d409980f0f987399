"""Metrics as data. Most are ratios of sums over items, so that they can be pooled and resampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
        mean_of_ratios: If true, each column holds a list with a number for each class. The metric is the mean of the
            classes' ratios, over the classes that occur.
        occurs_in: For a mean of ratios, the columns that are above 0 for a class that occurs. By default a class occurs
            if its denominator is not 0.
        absolute: If true, the numerator's columns hold a list with a number for each bin. Each bin is summed over the
            items, and the numerator is the total of their absolute values.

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
    mean_of_ratios: bool = False
    occurs_in: Sequence[str] = field(default_factory=list)
    absolute: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "occurs_in", list(self.occurs_in))  # As it is read back from sweep.json.
        if self.absolute and self.occurs_in:
            raise ValueError(f"the metric {self.name} has both `absolute` and `occurs_in`; remove one")

    def columns(self) -> list[str]:
        """Return the names of the per-item columns that the metric reads."""
        return [] if self.over_set else [*(self.numerator or [self.name]), *self.denominator, *self.occurs_in]

    def terms(self, columns: Mapping[str, Floats]) -> Floats:
        """Return what each item adds to the metric's sums, with the shape (items, terms) or (items, classes, terms).

        The terms are the numerator and the denominator. They are followed by the total of `occurs_in`, or by the
        further bins of an absolute numerator. All are NaN for an unscored item.
        """
        numerator = _weighted_sum(columns, self.numerator or {self.name: 1})
        if not self.absolute or numerator.ndim == 1:
            numerator = numerator[..., None]
        denominator = _weighted_sum(columns, self.denominator) if self.denominator else np.ones(numerator.shape[:-1])
        parts = [numerator[..., :1], denominator[..., None], numerator[..., 1:]]
        if self.occurs_in:
            parts.append(_weighted_sum(columns, dict.fromkeys(self.occurs_in, 1))[..., None])
        terms = np.concatenate(parts, -1, dtype=np.float64)
        terms[np.isnan(terms).any(tuple(range(1, terms.ndim)))] = np.nan
        return terms[:, None] if self.mean_of_ratios and terms.ndim == 2 else terms  # No item had a list.

    def ratios(self, sums: Floats) -> Floats:
        """Return the scaled ratio for summed terms, for each class if there are classes."""
        numerator, denominator = sums[..., 0], sums[..., 1]
        if self.absolute:
            numerator = np.abs(numerator) + np.abs(sums[..., 2:]).sum(-1)
        result = np.full(sums.shape[:-1], np.nan if self.if_empty is None else self.if_empty, np.float64)
        return np.divide(self.scale * numerator, denominator, out=result, where=denominator != 0)

    def ratio(self, sums: Floats) -> Floats:
        """Return the metric for summed terms, which may have any leading axes."""
        if not self.mean_of_ratios:
            return self.ratios(sums)
        occurs = sums[..., 2 if self.occurs_in else 1] != 0
        with np.errstate(invalid="ignore"):
            return np.where(occurs, self.ratios(sums), 0).sum(-1) / occurs.sum(-1)

    def value(self, columns: Mapping[str, Floats]) -> float:
        """Return the metric over all scored items, given each column as an array with a row for each item."""
        return float(self.ratio(np.nansum(self.terms(columns), 0)))


def _weighted_sum(columns: Mapping[str, Floats], weights: Mapping[str, float]) -> Floats:
    return np.asarray(sum(weight * columns[name] for name, weight in weights.items()))


def is_scored(terms: Floats) -> NDArray[np.bool_]:
    """Return whether each item has a score, given its `Metric.terms`."""
    return ~np.isnan(terms.reshape(len(terms), -1)[:, 0])


class Columns(dict[str, Floats]):
    """Collects the items' scores as one array for each column, with a row for each item. A missing score is NaN."""

    def __init__(self, items: int, names: Sequence[str] = ()) -> None:
        super().__init__({name: np.full(items, np.nan) for name in names})
        self._items = items

    def set(self, name: str, row: int, value: float | list[Any] | None) -> None:
        """Set an item's number, or its list of numbers. Raise ValueError if other items' lists have another length."""
        if name not in self:
            self[name] = np.full(self._items, np.nan)
        if isinstance(value, list) and self[name].ndim == 1:
            self[name] = np.full((self._items, *np.shape(value)), np.nan)
        self[name][row] = value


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
