"""Draws charts and image grids with matplotlib, for PDF and PNG files."""

import io
import math
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from noiseknob.analysis.changes import ItemKey
from noiseknob.analysis.rows import Row, grouped
from noiseknob.reports.charts import Chart, Trace
from noiseknob.reports.examples import Examples
from noiseknob.reports.fonts import families_for
from noiseknob.reports.labels import place_labels
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TABLES

STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a user's text does not start a formula.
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
_PIXELS_PER_INCH = 100  # At this scale, a label of 7 points is no larger than the page's of 11 pixels.
_CELL_SIZE, _TOP_MARGIN, _LEFT_MARGIN = 1.3, 0.5, 1.6  # Of an image grid, in inches.
_MAX_ROWS, _MAX_COLUMNS = 8, 12


def render(figure: Figure, file_format: str) -> bytes:
    """Return the figure as a file, such as `"pdf"` or `"png"`. The same figure always gives the same bytes."""
    for text in figure.findobj(Text):
        if not text.get_text().isascii() and (families := families_for(text.get_text())):
            text.set_fontfamily(families)
    file = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(file, format=file_format, metadata={"CreationDate": None} if file_format == "pdf" else None)
    return file.getvalue()


def _error_bars(trace: Trace) -> Any:
    """Return how far each interval reaches below and above its point, as (2, points), or None without intervals."""
    return np.abs(np.array([trace.low, trace.high]) - trace.y) if trace.low else None


def _draw_curve(axes: Any, trace: Trace, banded: bool) -> Any:
    """Draw a trace with its labels and intervals, and return its line. `banded` draws a band in place of bars."""
    style = {"color": trace.colour, "linestyle": trace.line, "marker": _MARKERS[trace.marker]}
    thin = {"linewidth": 0.8, "markersize": 2.5} if trace.minor else {}
    (line,) = axes.plot(
        trace.x, trace.y, markerfacecolor="none" if trace.marker == "diamond" else None, **style, **thin
    )
    if trace.low and banded and len(trace.x) > 1:
        axes.fill_between(trace.x, trace.low, trace.high, color=trace.colour, alpha=0.15, linewidth=0)
    elif trace.low:
        axes.errorbar(trace.x, trace.y, _error_bars(trace), fmt="none", color=trace.colour, capsize=2)
    return line


def _draw_labels(axes: Any, chart: Chart, width: float, height: float) -> None:
    """Draw the labels of the chart's points, on axes of this size in inches."""
    for placed in place_labels(chart, round(width * _PIXELS_PER_INCH), round(height * _PIXELS_PER_INCH)):
        label = placed.label
        leader = {"arrowstyle": "-", "color": label.colour, "linewidth": 0.4, "shrinkA": 0, "shrinkB": 2}
        style = {"size": 7, "color": label.colour, "weight": "bold" if label.is_best else "normal"}
        axes.annotate(
            label.text, (label.x, label.y), (placed.x, placed.y), ha="center", va="center", arrowprops=leader, **style
        )


def _draw_traces(axes: Any, chart: Chart) -> list[Any]:
    """Draw the chart's traces, and return the legend handle of each."""
    if chart.kind == "ranking":
        axes.invert_yaxis()
        return [axes.barh(t.x, t.y, 0.6, xerr=_error_bars(t), color=t.colour, capsize=2) for t in chart.traces]
    if chart.kind == "bars":
        places, width = np.arange(len(chart.traces[0].x)), 0.8 / len(chart.traces)
        axes.set_xticks(places, [name.replace(" ", "\n") for name in chart.traces[0].x], size=8)
        return [
            axes.bar(places + (n + 0.5) * width - 0.4, t.y, width, color=t.colour) for n, t in enumerate(chart.traces)
        ]
    axes.margins(0.07)
    return [_draw_curve(axes, trace, chart.kind == "curves") for trace in chart.traces]


def figure_of(chart: Chart) -> Figure:
    """Return the chart as a matplotlib figure. The legend goes under the axes, where it hides nothing."""
    names = [textwrap.shorten(t.name, 70, placeholder="…") for t in chart.traces if t.in_legend][:_MAX_LEGEND]
    width = 6.5 if chart.wide else 4.4  # All sizes are in inches.
    left = 2.2 if chart.kind == "ranking" else 0.7
    columns = max(1, int(width * 15 / (max(map(len, names), default=0) + 10)))
    legend_height = 0.17 * math.ceil(len(names) / columns) + 0.1 if len(names) > 1 else 0
    height = 3.3 + legend_height
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height))
        axes = figure.add_axes((left / width, (legend_height + 0.5) / height, 1 - (left + 0.15) / width, 2.7 / height))
        titles = (chart.y_title, chart.x_title) if chart.kind == "ranking" else (chart.x_title, chart.y_title)
        axes.set(xlabel=titles[0], ylabel=titles[1], xscale="log" if chart.log_x else "linear")
        if chart.x_ticks:
            axes.set_xticks(chart.x_ticks, [f"{tick:g}" for tick in chart.x_ticks])
            axes.minorticks_off()
        elif chart.kind == "curves":
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        handles = [
            handle for handle, trace in zip(_draw_traces(axes, chart), chart.traces, strict=True) if trace.in_legend
        ]
        axes.set(**{name: ends for name, ends in (("xlim", chart.x_range), ("ylim", chart.y_range)) if ends})
        _draw_labels(axes, chart, width - left - 0.15, 2.7)
        if legend_height:
            figure.legend(handles[:_MAX_LEGEND], names, loc="lower center", ncols=columns)
    return figure


def _wrapped(label: str) -> str:
    """Return a row's label in a few lines that fit the margin. East Asian letters take twice the room."""
    is_wide = any(unicodedata.east_asian_width(letter) == "W" for letter in label)
    return textwrap.fill(label, 12 if is_wide else 24, max_lines=6, placeholder="…")


def grid(cells: Sequence[Sequence[Any]], rows: Sequence[str], columns: Sequence[str]) -> Figure:
    """Return a figure of images, `cells[row][column]`, with these labels. A string cell is shown as text."""
    width, height = _LEFT_MARGIN + _CELL_SIZE * len(columns), _TOP_MARGIN + _CELL_SIZE * len(rows)
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), dpi=150)
        layout = {
            "left": _LEFT_MARGIN / width,
            "right": 0.995,
            "top": 1 - _TOP_MARGIN / height,
            "bottom": 0.005,
            "wspace": 0.04,
            "hspace": 0.04,
        }
        panels = figure.subplots(len(rows), len(columns), squeeze=False, gridspec_kw=layout)
        for row_axes, row_cells, label in zip(panels, cells, rows, strict=True):
            for axes, cell in zip(row_axes, row_cells, strict=True):
                axes.set_axis_off()
                if isinstance(cell, str):
                    axes.text(0.5, 0.5, cell, ha="center", va="center", color="0.4")
                else:
                    axes.imshow(cell, interpolation="nearest" if max(cell.shape) < 200 else "antialiased")
            text = "\n".join(_wrapped(part) for part in label.split("\n"))
            row_axes[0].text(-0.06, 0.5, text, ha="right", va="center", size=8, transform=row_axes[0].transAxes)
        for axes, label in zip(panels[0], columns, strict=True):
            axes.set_title(textwrap.fill(label, 20, max_lines=3, placeholder="…"), size=8)
    return figure


def noised_labels(examples: Examples) -> Figure | None:
    """Return Figure 1: one label map with the same noise, under the training schedule and under a power of it.

    Return None if no row has a built-in schedule, or if there is no label map to draw.
    """
    rows = [row for row in examples.rows if row.point.setting("schedule.name") in TABLES]
    if not rows:
        return None
    drawn = [view.panels for _, view in examples.views(rows[0], list(examples.entries)[:1]) if view.panels]
    if not drawn:
        return None
    panels = {panel.name: panel for panel in drawn[0]}
    clean = panels.get("truth", panels["prediction"]).picture() / 127.5 - 1
    noise = np.random.default_rng(0).standard_normal(clean.shape)
    farthest_lam = max((row.point.setting("schedule.lam") for row in rows), key=lambda lam: abs(lam - 1))
    lams = 1.0, (1.3 if farthest_lam == 1 else farthest_lam)
    steps = [0, 100, 250, 500, 750, 999]
    levels = Schedule(rows[0].point.setting("schedule.name")).table()[steps]
    tables = [levels**lam for lam in lams]
    cells = [[((a**0.5 * clean + (1 - a) ** 0.5 * noise + 1) / 2).clip(0, 1) for a in table] for table in tables]
    return grid(cells, [f"lam={lam}" for lam in lams], [f"t={t}" for t in steps])


def _best_and_worst(examples: Examples, count: int) -> dict[ItemKey, str]:
    """Return a label for each of the most helped entries, and then the most hurt, up to `count` of each.

    If none has changed, the first entries take their place. A name that no installed font can write is replaced by its
    item's number.
    """
    notes: dict[ItemKey, str] = {}
    if changes := examples.ranking.featured:
        setting = changes.row.name_beside(changes.reference)
        for verb, order in (("Helped", changes.helped), ("Hurt", changes.hurt)):
            shown = [entry for entry in order if entry in examples.entries][:count]
            notes |= {entry: f"\n{verb} by {setting}: {changes.text(entry)}" for entry in shown}
    noun = "image" if examples.on_input else "prompt"
    return {
        entry: (entry.id if families_for(entry.id) else f"{noun} {examples.number(entry)}") + note
        for entry, note in (notes or dict.fromkeys(list(examples.entries)[: 2 * count], "")).items()
    }


def _columns(examples: Examples) -> list[Row]:
    """Return the points to show side by side, in the order of their curves. The featured ones are never left out."""
    rows = [same[0] for same in grouped(examples.rows, lambda row: row.labels_without("evaluator"))]
    changes = examples.ranking.featured
    featured = [row for row in rows if changes and row in (changes.row, changes.reference)]
    kept = list(dict.fromkeys([*featured, *rows]))[:_MAX_COLUMNS]
    return [row for row in rows if row in kept]


def masks_by_haze(examples: Examples) -> Figure | None:
    """Return Figure 2: the most helped input image at each level of haze, with each point's prediction.

    With one level, it has the most helped and most hurt images instead. Return None if there is no input image.
    """
    if not examples.entries:
        return None
    by_haze = grouped(examples.rows, lambda row: row.point.setting("dataset.haze"))
    by_haze = sorted(by_haze, key=lambda column: column[0].point.setting("dataset.haze"))[:_MAX_COLUMNS]
    if len(by_haze) == 1:
        labels, points = _best_and_worst(examples, 2), _columns(examples)
        columns = [examples.pictures(row, list(labels)) for row in points]
        rows = [
            [examples.input_image(points[0], item), *(column.get(item, "") for column in columns)] for item in labels
        ]
        return grid(rows, list(labels.values()), ["input", *(row.name("evaluator", "dataset") for row in points)])
    item, label = next(iter(_best_and_worst(examples, 1).items()))
    by_settings = grouped(examples.rows, lambda row: row.labels_without("dataset"))[:_MAX_ROWS]
    cells: list[list[Any]] = [[examples.input_image(column[0], item) for column in by_haze]]
    for alike in by_settings:
        drawn = {row: image for row in alike for image in examples.pictures(row, [item]).values()}
        cells.append([next((drawn[row] for row in column if row in drawn), "") for column in by_haze])
    hazes = [f"haze={column[0].point.setting('dataset.haze')}" for column in by_haze]
    return grid(cells, [label, *(alike[0].name("dataset") for alike in by_settings)], hazes)


def prompt_grid(examples: Examples) -> Figure | None:
    """Return Figure 3: the first image of the most helped and most hurt prompts, or the first seeds, under each point.

    Return None if there are no generated images.
    """
    if not (labels := _best_and_worst(examples, _MAX_ROWS // 2)):
        return None
    items, points = [examples.entries[entry][0] for entry in labels], _columns(examples)
    columns = [examples.pictures(row, items) for row in points]
    cells = [[column.get(item, "") for column in columns] for item in items]
    return grid(cells, list(labels.values()), [row.name("evaluator") for row in points])
