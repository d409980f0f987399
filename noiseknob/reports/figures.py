"""Draws charts and image grids with matplotlib, for PDF and PNG files."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from noiseknob.analysis.rows import grouped
from noiseknob.reports.charts import Chart, Trace
from noiseknob.reports.examples import Examples
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TABLES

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


_CELL, _HEAD, _SIDE = 1.3, 0.5, 1.6  # Inches.
_MAX_ROWS, _MAX_COLUMNS = 8, 12


def grid(cells: Sequence[Sequence[Any]], rows: Sequence[str], columns: Sequence[str]) -> Figure:
    """Pictures in rows and columns. A string in place of a picture is written out."""
    width, height = _SIDE + _CELL * len(columns), _HEAD + _CELL * len(rows)
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), dpi=150)
        layout = {
            "left": _SIDE / width,
            "right": 0.995,
            "top": 1 - _HEAD / height,
            "bottom": 0.005,
            "wspace": 0.04,
            "hspace": 0.04,
        }
        panels = figure.subplots(len(rows), len(columns), squeeze=False, gridspec_kw=layout)
        for line, pictures, label in zip(panels, cells, rows, strict=True):
            for axes, picture in zip(line, pictures, strict=True):
                axes.set_axis_off()
                if isinstance(picture, str):
                    axes.text(0.5, 0.5, picture, ha="center", va="center", color="0.4")
                else:
                    axes.imshow(picture, interpolation="nearest" if max(picture.shape) < 200 else "antialiased")
            text = textwrap.fill(label, 24, max_lines=7, placeholder="…")
            line[0].text(-0.06, 0.5, text, ha="right", va="center", size=8, transform=line[0].transAxes)
        for axes, label in zip(panels[0], columns, strict=True):
            axes.set_title(textwrap.fill(label, 20, max_lines=3, placeholder="…"), size=8)
    return figure


def noised_labels(photos: Examples) -> Figure | None:
    """Figure 1: one label map with the same noise, under the training schedule and under a power of it."""
    rows = [row for row in photos.rows if row.point.setting("schedule.name") in TABLES]
    for _, view in photos.views(rows[0], photos.items[:1]) if rows else ():
        panels = {panel.name: panel for panel in view.panels or ()}
        if not panels:
            continue
        clean = panels.get("truth", panels["prediction"]).picture() / 127.5 - 1
        noise = np.random.default_rng(0).standard_normal(clean.shape)
        lam = max((row.point.setting("schedule.lam") for row in rows), key=lambda lam: abs(lam - 1))
        lams, steps = (1.0, 1.3 if lam == 1 else lam), [0, 100, 250, 500, 750, 999]
        levels = Schedule(rows[0].point.setting("schedule.name")).table()[steps]
        tables = [levels**lam for lam in lams]
        cells = [[((a**0.5 * clean + (1 - a) ** 0.5 * noise + 1) / 2).clip(0, 1) for a in table] for table in tables]
        return grid(cells, [f"lam={lam}" for lam in lams], [f"t={t}" for t in steps])
    return None


def masks_by_haze(photos: Examples) -> Figure | None:
    """Figure 2: the photo that was helped most, at each level of haze, and each point's prediction."""
    for item in photos.items[:1]:
        columns = grouped(photos.rows, lambda row: row.point.setting("dataset.haze"))[:_MAX_COLUMNS]
        lines = grouped(photos.rows, lambda row: row.without("dataset.haze", "dataset"))[:_MAX_ROWS]
        cells: list[list[Any]] = [[photos.input_image(column[0], item) for column in columns]]
        for line in lines:
            drawn = {row: picture for row in line for picture in photos.pictures(row, [item]).values()}
            cells.append([next((drawn[row] for row in column if row in drawn), "") for column in columns])
        names = [line[0].name("dataset.haze", "dataset") for line in lines]
        hazes = [f"haze={column[0].point.setting('dataset.haze')}" for column in columns]
        if len(columns) == 1:  # A row fits a paper better than a column.
            return grid([[line[0] for line in cells]], hazes, [item.id, *names])
        return grid(cells, [item.id, *names], hazes)
    return None


def prompt_grid(pictures: Examples) -> Figure | None:
    """Figure 3: the prompts that were helped and hurt most, or the first seeds, across the points."""
    if not (items := pictures.items[:_MAX_ROWS]):
        return None
    rows = [same[0] for same in grouped(pictures.rows, lambda row: row.without("evaluator"))][:_MAX_COLUMNS]
    columns = [pictures.pictures(row, items) for row in rows]
    cells = [[column.get(item, "") for column in columns] for item in items]
    return grid(cells, [pictures.title(item) for item in items], [row.name("evaluator") for row in rows])
