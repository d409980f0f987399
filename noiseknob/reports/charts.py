"""Charts as plain data. The page draws them with plotly.js, and `figures.py` with matplotlib."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# Okabe and Ito's colours, which stay apart for colour-blind readers, and some more.
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#6a3d9a",
    "#8c564b",
    "#999933",
    "#000000",
)
Line = Literal["solid", "dashed", "dotted", "none"]
GREY = "#6f7780"
_FEW_CURVES = 3  # With more labelled curves than this, only their ends are labelled.
_LABEL_WIDTH, _LABEL_HEIGHT = 0.09, 0.07  # The room that a label takes, as shares of the axes.


def colour(number: int) -> str:
    """Return the colour at this index of the palette, which repeats."""
    return _COLOURS[number % len(_COLOURS)]


@dataclass
class Trace:
    """One curve, or one set of bars, of a chart."""

    name: str
    x: Sequence[Any]  # Numbers, or names.
    y: Sequence[float]  # NaN leaves a gap.
    colour: str
    line: Line = "solid"
    marker: Literal["circle", "square", "diamond", "none"] = "circle"  # A diamond is hollow.
    low: Sequence[float] = ()  # With `high`, an interval for each y.
    high: Sequence[float] = ()
    labels: list[str] = field(default_factory=list)  # Written beside the points.
    notes: Sequence[str] = ()  # Each point's hover text.
    in_legend: bool = True


@dataclass
class Chart:
    """A chart's traces, axes and caption. Point labels that would overlap are removed on construction."""

    name: str  # The name of its files.
    caption: str
    x_title: str
    y_title: str
    traces: list[Trace]
    # A ranking has horizontal bars, with the first on top.
    kind: Literal["curves", "categories", "bars", "ranking"] = "curves"
    log_x: bool = False
    x_ticks: Sequence[float] = ()
    y_range: tuple[float, float] | None = None
    wide: bool = False
    leading: bool = False  # The experiment's own plot, which goes above the tables.

    def __post_init__(self) -> None:
        if any(trace.labels for trace in self.traces):
            self._thin_labels()

    def _thin_labels(self) -> None:
        """Blank the labels that would cover another label or a point.

        The ends of curves have priority. If there are many curves, only their ends keep labels.
        """
        points = [(trace, n) for trace in self.traces for n in range(len(trace.x))]
        positions = [(trace.x[n], trace.y[n]) for trace, n in points if math.isfinite(trace.x[n] + trace.y[n])]
        xs, ys = [x for x, _ in positions], [y for _, y in positions]
        width = _LABEL_WIDTH * (max(xs, default=0) - min(xs, default=0))
        height = _LABEL_HEIGHT * (max(ys, default=0) - min(ys, default=0))
        labelled = [(trace, n, 0 < n < len(trace.x) - 1) for trace, n in points if trace.labels]
        crowded = sum(bool(trace.labels) for trace in self.traces) > _FEW_CURVES
        taken: list[tuple[float, float]] = []
        for trace, n, is_inner in sorted(labelled, key=lambda point: point[2]):
            x, y = trace.x[n], trace.y[n]
            on_label = any(abs(u - x) <= width and abs(v - y) <= height for u, v in taken)
            on_point = any(0 < u - x <= width and 0 <= v - y <= height for u, v in positions)
            if on_label or (is_inner and (on_point or crowded)) or (on_point and crowded):
                trace.labels[n] = ""
            else:
                taken.append((x, y))
