"""A figure as plain data. The page draws it with plotly.js, and `paper` as PDF."""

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
_FEW_CURVES = 3
_LABEL_WIDTH, _LABEL_HEIGHT = 0.09, 0.07  # The room that a label takes, as shares of the axes.


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


@dataclass
class Trace:
    name: str
    x: Sequence[Any]  # Numbers, or names.
    y: Sequence[float]  # NaN leaves a gap.
    colour: str
    line: Line = "solid"
    marker: Literal["circle", "square", "diamond", "none"] = "circle"  # A diamond is hollow.
    low: Sequence[float] = ()  # With `high`, an interval for each y.
    high: Sequence[float] = ()
    labels: list[str] = field(default_factory=list)  # Written beside the points.
    notes: Sequence[str] = ()  # Shown when a point is pointed at.
    in_legend: bool = True


@dataclass
class Chart:
    name: str  # Of its files.
    caption: str
    x_title: str
    y_title: str
    traces: list[Trace]
    # A ranking is bars that lie on their side, the first on top.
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
        """Drops labels that would cover another, or a point. Ends come first; of many curves, only they have any."""
        every = [(trace, n) for trace in self.traces for n in range(len(trace.x))]
        places = [(trace.x[n], trace.y[n]) for trace, n in every if math.isfinite(trace.x[n] + trace.y[n])]
        xs, ys = [x for x, _ in places], [y for _, y in places]
        width = _LABEL_WIDTH * (max(xs, default=0) - min(xs, default=0))
        height = _LABEL_HEIGHT * (max(ys, default=0) - min(ys, default=0))
        labelled = [(trace, n, 0 < n < len(trace.x) - 1) for trace, n in every if trace.labels]
        crowded = sum(bool(trace.labels) for trace in self.traces) > _FEW_CURVES
        taken: list[tuple[float, float]] = []
        for trace, n, inner in sorted(labelled, key=lambda point: point[2]):
            x, y = trace.x[n], trace.y[n]
            on_label = any(abs(u - x) <= width and abs(v - y) <= height for u, v in taken)
            on_point = any(0 < u - x <= width and 0 <= v - y <= height for u, v in places)
            if on_label or (inner and (on_point or crowded)) or (on_point and crowded):
                trace.labels[n] = ""
            else:
                taken.append((x, y))
