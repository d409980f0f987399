"""Groups rows into curves, along each of which one key varies and all others are fixed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from noiseknob.analysis.budget import PASSES, Budget
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, describe_briefly, grouped
from noiseknob.errors import UserError
from noiseknob.schedules.knobs import KNOBS, LEVEL_OPTIONS
from noiseknob.sweeps.sweep import Sweep

LAM = "schedule.lam"
_STEPS, _ENSEMBLE = "sampler.steps", "sampler.ensemble"
_KNOBS = [f"schedule.{knob}" for knob in KNOBS]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(eq=False)
class Series:
    """One curve: rows that differ only in one key, sorted by it if its values are numbers.

    Attributes:
        key: The config key on the x axis, or `PASSES`.
        fixed: The labels that tell this curve from the others.
        rows: The points of the curve.
        kind: For a curve over passes, how it spends them, such as `one sample`.
        budget: For a curve over passes, the best use of them among all curves.
    """

    key: str
    fixed: dict[str, Any]
    rows: list[Row]
    kind: str = ""
    budget: Budget | None = None

    def __post_init__(self) -> None:
        if self.is_numeric:
            self.rows.sort(key=self.x)

    @property
    def axis(self) -> str:
        """The short name of its key, such as `lam`."""
        return self.key.removeprefix("schedule.")

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.axis, self.fixed_text()]))

    @property
    def is_numeric(self) -> bool:
        return all(is_number(self.x(row)) for row in self.rows)

    @property
    def reference(self) -> Row:
        """The row that changes are measured from: a budget's, the rows' common baseline, or else the first row."""
        if self.budget:
            return self.budget.reference
        baseline, *others = dict.fromkeys(row.baseline for row in self.rows)
        return baseline if baseline and baseline.finished and not others else self.rows[0]

    @property
    def winner(self) -> Row | None:
        """Its row that is the best use of the budget, or else that is marked as a winner."""
        return next((row for row in self.rows if (row is self.budget.best if self.budget else row.best)), None)

    def x(self, row: Row) -> Any:
        """Return the row's position on the x axis."""
        if self.key == PASSES:
            return row.point.passes
        label = row.labels.get(self.key)
        return row.point.value_in_effect(self.key) if label is None else label

    def fixed_text(self, among: Sequence["Series"] = ()) -> str:
        """Return the curve's kind and fixed settings as text, without the settings that all of `among` share."""
        shared = [key for key, value in self.fixed.items() if among and all(s.fixed.get(key) == value for s in among)]
        return ", ".join(
            filter(None, [self.kind, describe_briefly({k: v for k, v in self.fixed.items() if k not in shared})])
        )


def _other_labels(row: Row, *keys: str) -> dict[str, Any]:
    """Return the row's labels without exactly these keys and the number of seeds."""
    return {key: value for key, value in row.labels.items() if key not in (*keys, "seeds")}


def _curve(key: str, members: list[Row], rows: Sequence[Row], *also_varying: str) -> Series:
    """Return the curve of `members` along `key`, named by the fixed labels that differ among all `rows`.

    A knob's curve does not name `lam` if that is 1.
    """
    labels, shown = _other_labels(members[0], key, *also_varying), members[0].shown_labels()
    fixed = {
        name: shown[name] for name in labels if name in shown and any(r.labels.get(name) != labels[name] for r in rows)
    }
    if key in _KNOBS and fixed.get(LAM) == 1:
        del fixed[LAM]
    return Series(key, fixed, members)


def _groups_from_default(key: str, rows: Sequence[Row], *inactive: str) -> Iterator[list[Row]]:
    """Yield the rows of each curve along a key whose default is 1, with a matching row at 1 if there is one.

    The `inactive` keys have no effect while `key` is 1, so curves that differ only in them share that row.
    """
    at_default = [row for row in rows if row.point.setting(key) == 1]
    for members in grouped((row for row in rows if row not in at_default), lambda row: _other_labels(row, key)):
        labels = _other_labels(members[0], key, *inactive)
        starts = [row for row in at_default if _other_labels(row, key, *inactive) == labels]
        yield members + starts[:1]


def _curves_along_passes(rows: Sequence[Row], budget: Budget | None) -> list[Series]:
    """Return the curves over passes: single samples by their steps, and ensembles by their size."""
    singles = [row for row in rows if row.point.setting(_ENSEMBLE) == 1]
    curves = []
    for members in [*grouped(singles, lambda row: _other_labels(row, _STEPS)), *_groups_from_default(_ENSEMBLE, rows)]:
        series, steps = _curve(PASSES, members, rows, _STEPS, _ENSEMBLE), members[0].point.setting(_STEPS)
        series.kind = "one sample" if all(row in singles for row in members) else f"ensemble of {steps}-step samples"
        series.budget = budget
        curves.append(series)
    return curves


def _curves_along(key: str, rows: Sequence[Row]) -> list[Series]:
    """Return the curves along a key that have at least two rows."""
    if key in _KNOBS:
        inactive = [f"schedule.{option}" for option in LEVEL_OPTIONS] if key == LAM else []
        curves = list(_groups_from_default(key, rows, *inactive))
    else:
        curves = grouped(rows, lambda row: _other_labels(row, key))
    return [_curve(key, members, rows) for members in curves if len(members) > 1]


def check_plot(sweep: Sweep) -> None:
    """Raise UserError if `experiment.plot` is malformed, or names a key or metric that the sweep does not have."""
    plot = sweep.experiment.get("plot") or {}
    if not isinstance(plot, dict) or plot.keys() - {"x", "y"}:
        raise UserError("experiment.plot takes only x and y; write it as {x: passes, y: pq}")
    metrics = [metric.name for point in sweep.points for metric in point.metrics]
    for axis, name in plot.items():
        options = [*metrics, *sweep.swept, PASSES] if axis == "x" else metrics
        if name not in options:
            raise UserError(
                f"experiment.plot.{axis}={name} is not in this sweep; "
                f"choose among {', '.join(dict.fromkeys(options))}, or set experiment.plot=null"
            )


def _show_a_trend(curves: Sequence[Series]) -> bool:
    """Return whether any curve has a numeric axis and at least three rows."""
    return any(series.is_numeric and len(series.rows) > 2 for series in curves)


def series_of(comparison: Comparison) -> list[Series]:
    """Return curves that together hold every finished row. The first curve's key is the sweep's main one.

    A row that fits no curve gets one of its own.
    """
    rows = [row for row in comparison.pooled if row.finished]
    requested_x = comparison.sweeps[0].plot.get("x")
    if requested_x == PASSES:
        return _curves_along_passes(rows, comparison.budget)
    keys = dict.fromkeys([*(key for key in comparison.keys if key == requested_x), *_KNOBS, *comparison.keys])
    by_key = {key: _curves_along(key, rows) for key in keys if key != "evaluator"}  # Evaluators share no metric.
    chosen = [key for key, curves in by_key.items() if key in (requested_x, *_KNOBS) or _show_a_trend(curves)]
    result = [series for key in chosen for series in by_key[key]]
    # Each remaining row goes on a curve of any other key, or else on a curve of its own.
    placed = {row for series in result for row in series.rows}
    for series in (series for curves in by_key.values() for series in curves):
        if not placed.issuperset(series.rows):
            result.append(series)
            placed.update(series.rows)
    return result + [_curve(LAM, [row], rows) for row in rows if row not in placed]
