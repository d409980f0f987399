"""Draws charts with matplotlib, for files."""

import io
import math
import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from noiseknob.reports.charts import Chart, Trace

STYLE: Any = {
    "text.parse_math": False,  # Users' text stays text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titley": 1.01,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "legend.fontsize": 7.5,
    "legend.handlelength": 3,
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
}
_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "none": ""}
_MAX_LEGEND = 24


def rendered(figure: Figure, form: str) -> bytes:
    """The same figure gives the same bytes."""
    file = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(file, format=form, metadata={"CreationDate": None} if form == "pdf" else None)
    return file.getvalue()


def _reach(trace: Trace) -> Any:
    """How far each interval reaches down and up."""
    return np.abs(np.array([trace.low, trace.high]) - trace.y) if trace.low else None


def _curve(axes: Any, trace: Trace, banded: bool) -> Any:
    style = {"color": trace.colour, "linestyle": trace.line, "marker": _MARKERS[trace.marker]}
    (line,) = axes.plot(trace.x, trace.y, markerfacecolor="none" if trace.marker == "diamond" else None, **style)
    if trace.low and banded and len(trace.x) > 1:
        axes.fill_between(trace.x, trace.low, trace.high, color=trace.colour, alpha=0.15, linewidth=0)
    elif trace.low:
        axes.errorbar(trace.x, trace.y, _reach(trace), fmt="none", color=trace.colour, capsize=2)
    for label, x, y in zip(trace.labels, trace.x, trace.y, strict=False):
        if label:
            axes.annotate(label, (x, y), (4, 3), textcoords="offset points", size=7, color=trace.colour)
    return line


def _marks(axes: Any, chart: Chart) -> list[Any]:
    """Draws the traces, and gives what stands for each in the legend."""
    if chart.kind == "ranking":
        axes.invert_yaxis()
        return [axes.barh(t.x, t.y, 0.6, xerr=_reach(t), color=t.colour, capsize=2) for t in chart.traces]
    if chart.kind == "bars":
        places, width = np.arange(len(chart.traces[0].x)), 0.8 / len(chart.traces)
        axes.set_xticks(places, [name.replace(" ", "\n") for name in chart.traces[0].x], size=8)
        return [
            axes.bar(places + (n + 0.5) * width - 0.4, t.y, width, color=t.colour) for n, t in enumerate(chart.traces)
        ]
    axes.margins(0.07)
    return [_curve(axes, trace, chart.kind == "curves") for trace in chart.traces]


def figure_of(chart: Chart) -> Figure:
    """Sizes are in inches. The legend goes under the axes, where it hides nothing."""
    names = [textwrap.shorten(t.name, 70, placeholder="…") for t in chart.traces if t.in_legend][:_MAX_LEGEND]
    width, left = 6.5 if chart.wide else 4.4, 2.2 if chart.kind == "ranking" else 0.7
    columns = max(1, int(width * 15 / (max(map(len, names), default=0) + 10)))
    legend = 0.17 * math.ceil(len(names) / columns) + 0.1 if len(names) > 1 else 0
    height = 3.3 + legend
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height))
        axes = figure.add_axes((left / width, (legend + 0.5) / height, 1 - (left + 0.15) / width, 2.7 / height))
        titles = (chart.y_title, chart.x_title) if chart.kind == "ranking" else (chart.x_title, chart.y_title)
        axes.set(xlabel=titles[0], ylabel=titles[1], xscale="log" if chart.log_x else "linear")
        if chart.x_ticks:
            axes.set_xticks(chart.x_ticks, [f"{tick:g}" for tick in chart.x_ticks])
            axes.minorticks_off()
        elif chart.kind == "curves":
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        marks = [mark for mark, trace in zip(_marks(axes, chart), chart.traces, strict=True) if trace.in_legend]
        if chart.y_range:
            axes.set_ylim(chart.y_range)
        if legend:
            figure.legend(marks[:_MAX_LEGEND], names, loc="lower center", ncols=columns)
    return figure
