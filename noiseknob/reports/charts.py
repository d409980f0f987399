"""Charts as plain data. The page draws them with plotly.js, and `figures.py` with matplotlib."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    notes: Sequence[str] = ()  # Each point's hover text.
    in_legend: bool = True
    minor: bool = False  # Whether it is drawn thinner than the others.


@dataclass
class PointLabel:
    """A text beside one point of a trace."""

    text: str
    x: float
    y: float
    colour: str
    trace: str  # The trace's name.
    is_best: bool = False


@dataclass
class Chart:
    """A chart's traces, axes and caption."""

    name: str  # The name of its files.
    caption: str
    x_title: str
    y_title: str
    traces: list[Trace]
    # A ranking has horizontal bars, with the first on top.
    kind: Literal["curves", "categories", "bars", "ranking"] = "curves"
    log_x: bool = False
    x_ticks: Sequence[float] = ()
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    labels: Sequence[PointLabel] = ()  # The most important first. They need both ranges.
    wide: bool = False
    leading: bool = False  # The experiment's own plot, which goes above the tables.
