"""Sorts rows into curves: one key moves, and everything else stays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, grouped
from noiseknob.errors import UserError
from noiseknob.schedules.knobs import KNOBS, LEVEL_OPTIONS
from noiseknob.sweeps.sweep import Sweep

PASSES = "passes"
LAM = "schedule.lam"
_STEPS, _ENSEMBLE = "sampler.steps", "sampler.ensemble"
_KNOBS = [f"schedule.{knob}" for knob in KNOBS]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(eq=False)
class Series:
    key: str  # A key of the config, or PASSES.
    fixed: dict[str, Any]  # The labels that tell it from other curves.
    rows: list[Row]
    kind: str = ""  # How a curve over passes spends them.

    def __post_init__(self) -> None:
        if self.is_numeric:
            self.rows.sort(key=self.x)

    @property
    def axis(self) -> str:
        return self.key.removeprefix("schedule.")

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.axis, self.where()]))

    @property
    def is_numeric(self) -> bool:
        return all(is_number(self.x(row)) for row in self.rows)

    @property
    def reference(self) -> Row:
        """What an item's change is measured from: the baseline, if the curve has one, or else its start."""
        baseline, *others = dict.fromkeys(row.baseline for row in self.rows)
        return baseline if baseline and baseline.finished and not others else self.rows[0]

    def x(self, row: Row) -> Any:
        return row.point.passes if self.key == PASSES else row.point.setting(self.key)

    def where(self, among: Sequence["Series"] = ()) -> str:
        """Its fixed settings, less those that all of `among` share."""
        shared = [key for key, value in self.fixed.items() if among and all(s.fixed.get(key) == value for s in among)]
        return ", ".join(filter(None, [self.kind, Row([], self.fixed).name(*shared)]))


def _others(row: Row, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in row.labels.items() if key not in (*keys, "seeds")}


def _curve(key: str, members: list[Row], rows: Sequence[Row], *moving: str) -> Series:
    """It is named by what differs among `rows`, and a rival knob's not after a `lam` that is at rest."""
    labels = _others(members[0], key, *moving)
    fixed = {name: value for name, value in labels.items() if any(row.labels.get(name) != value for row in rows)}
    if key in _KNOBS and fixed.get(LAM) == 1:
        del fixed[LAM]
    return Series(key, fixed, members)


def _from_rest(key: str, rows: Sequence[Row], *idle: str) -> Iterator[list[Row]]:
    """For a key that is at rest at 1, where the `idle` keys do nothing: curves may share their start."""
    resting = [row for row in rows if row.point.setting(key) == 1]
    for moved in grouped((row for row in rows if row not in resting), lambda row: _others(row, key)):
        starts = [row for row in resting if _others(row, key, *idle) == _others(moved[0], key, *idle)]
        yield moved + starts[:1]


def _along_passes(rows: Sequence[Row]) -> list[Series]:
    """Single samples of ever more steps, and ever larger ensembles of samples of the same steps."""
    singles = [row for row in rows if row.point.setting(_ENSEMBLE) == 1]
    curves = []
    for members in [*grouped(singles, lambda row: _others(row, _STEPS)), *_from_rest(_ENSEMBLE, rows)]:
        series, steps = _curve(PASSES, members, rows, _STEPS, _ENSEMBLE), members[0].point.setting(_STEPS)
        series.kind = "one sample" if all(row in singles for row in members) else f"ensemble of {steps}-step samples"
        curves.append(series)
    return curves


def _along(key: str, rows: Sequence[Row]) -> list[Series]:
    if key in _KNOBS:
        idle = [f"schedule.{option}" for option in LEVEL_OPTIONS] if key == LAM else []
        curves = list(_from_rest(key, rows, *idle))
    else:
        curves = grouped(rows, lambda row: _others(row, key))
    return [_curve(key, members, rows) for members in curves if len(members) > 1]


def plot_of(sweep: Sweep) -> dict[str, str]:
    """The experiment's own plot: `x`, a swept key, passes or a metric; and `y`, a metric."""
    plot = sweep.experiment.get("plot")
    return {axis: str(name) for axis, name in plot.items()} if isinstance(plot, dict) else {}


def check_plot(sweep: Sweep) -> None:
    plot, metrics = sweep.experiment.get("plot") or {}, [m.name for point in sweep.points for m in point.metrics]
    if not isinstance(plot, dict) or plot.keys() - {"x", "y"}:
        raise UserError("experiment.plot takes x and y alone; write it as {x: passes, y: pq}")
    for axis, name in plot.items():
        known = list(dict.fromkeys([*metrics, *([*sweep.swept, PASSES] if axis == "x" else [])]))
        if name not in known:
            raise UserError(
                f"experiment.plot.{axis}={name} is not in this sweep; choose among {', '.join(known)}, "
                "or set experiment.plot=null"
            )


def _show_a_trend(curves: Sequence[Series]) -> bool:
    return any(series.is_numeric and len(series.rows) > 2 for series in curves)


def series_of(comparison: Comparison) -> list[Series]:
    """Every finished row is on a curve, if only one of its own. The first curve's key is the sweep's main one."""
    rows, asked = [row for row in comparison.pooled if row.finished], plot_of(comparison.sweeps[0]).get("x")
    if asked == PASSES:
        return _along_passes(rows)
    keys = dict.fromkeys([*(key for key in comparison.keys if key == asked), *_KNOBS, *comparison.keys])
    by_key = {key: _along(key, rows) for key in keys if key != "evaluator"}  # Evaluators share no metric.
    chosen = [key for key, curves in by_key.items() if key in (asked, *_KNOBS) or _show_a_trend(curves)]
    found = [series for key in chosen for series in by_key[key]]
    # What is left goes on a curve of any key, or else stands alone.
    placed = {row for series in found for row in series.rows}
    for series in (series for curves in by_key.values() for series in curves):
        if not placed.issuperset(series.rows):
            found.append(series)
            placed.update(series.rows)
    return found + [_curve(LAM, [row], rows) for row in rows if row not in placed]
