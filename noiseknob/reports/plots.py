"""The plots of a comparison, for the HTML report and as PDF."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from noiseknob.reports.compare import Comparison, Row, grouped
from noiseknob.reports.findings import controls_of
from noiseknob.reports.series import Series, series_of
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TABLES
from noiseknob.stats.bootstrap import NO_INTERVAL
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.segmentation.panoptic import KINDS, SIZES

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
    "legend.framealpha": 0.7,
    "legend.edgecolor": "none",
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}
Plot = tuple[str, str, Figure]  # File name, caption, figure.
_MAX_LEGEND, _MAX_LEGEND_INSIDE = 12, 5
_BANDS = "Bands: 95% intervals of the difference from the baseline."


def rendered(figure: Figure, form: str) -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(file, format=form)
    return file.getvalue()


def _axes(x: str, y: str) -> Any:
    axes = Figure((4.4, 3.3)).add_axes((0.15, 0.14, 0.82, 0.83))
    axes.set(xlabel=x, ylabel=y)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return axes


def _finish(axes: Any) -> Figure:
    """A long legend would hide points, so it goes under the axes."""
    handles, labels = (some[:_MAX_LEGEND] for some in axes.get_legend_handles_labels())
    if len(labels) > _MAX_LEGEND_INSIDE:
        columns = 2 if max(map(len, labels)) <= 30 else 1
        (width, height), box = axes.figure.get_size_inches(), axes.get_position()
        taller = height + 0.16 * math.ceil(len(labels) / columns) + 0.1
        axes.figure.set_size_inches(width, taller)
        axes.set_position((box.x0, 1 - (1 - box.y0) * height / taller, box.width, box.height * height / taller))
        axes.figure.legend(handles, labels, loc="lower center", ncols=columns)
    elif labels:
        axes.legend(handles, labels)
    return axes.figure


def _curves(metric: Metric, curves: Sequence[Series]) -> Figure:
    axes = _axes(" / ".join(dict.fromkeys(series.knob for series in curves)), metric.name)
    label = "published"
    for number, series in enumerate(curves):
        x, y = [series.x(row) for row in series.rows], np.array([row.value(metric) for row in series.rows])
        deltas = np.array([row.deltas.get(metric.name, NO_INTERVAL) for row in series.rows])
        axes.plot(x, y, "o-", color=f"C{number}", label=series.name if len(curves) > 1 else "measured")
        low, high = (y + deltas[:, end] - deltas[:, 0] for end in (1, 2))
        axes.fill_between(x, low, high, color=f"C{number}", alpha=0.15, linewidth=0)
        if any(metric.name in row.point.published for row in series.rows):
            published = [row.point.published.get(metric.name, np.nan) for row in series.rows]
            other = " (another judge)" if series.rows[0].point.judge else ""
            axes.plot(x, published, "D:", color=f"C{number}", markerfacecolor="none", label=label and label + other)
            label = ""
    return _finish(axes)


def _precision_recall(precision: Metric, recall: Metric, curves: Sequence[Series], rows: Sequence[Row]) -> Figure:
    axes = _axes("recall", "precision")
    for series in curves:
        x, y = ([row.value(metric) for row in series.rows] for metric in (recall, precision))
        (line,) = axes.plot(x, y, "o-", label=series.name)
        for end in {0, len(x) - 1}:
            text = f"{series.x(series.rows[end]):g}"
            axes.annotate(text, (x[end], y[end]), (4, 3), textcoords="offset points", size=7, color=line.get_color())
    if published := [row.point.published for row in rows if {"precision", "recall"} <= row.point.published.keys()]:
        x, y = ([values[name] for values in published] for name in ("recall", "precision"))
        axes.plot(x, y, "kD", markerfacecolor="none", label="published")
    styles = {"mask_th": ("s--", "0.35"), "count_th": ("^:", "0.55")}
    for number, row in enumerate(row for row in rows if controls_of(row)):
        for controls in grouped(controls_of(row), lambda control: control["key"]):
            key = str(controls[0]["key"])
            x, y = ([row.value(m), *(control[m.name] for control in controls)] for m in (recall, precision))
            style, shade = styles.get(key, ("x:", "0.5"))
            axes.plot(
                x,
                y,
                style,
                color=shade,
                zorder=1,
                label=None if number else f"baseline, {key} up to {controls[-1]['value']}",
            )
    axes.margins(0.08)
    return _finish(axes)


def _errors(rows: Sequence[Row], parts: Sequence[str]) -> Figure:
    axes = _axes("", "share of segments (%)")
    kinds = [(part, count, word) for part in parts for count, word in (("fn", "missed"), ("fp", "false"))]
    width = 0.8 / len(rows)
    for number, row in enumerate(rows):
        wrong, right = (np.array([row.total(f"{c or count}_{part}") for part, count, _ in kinds]) for c in ("", "tp"))
        axes.bar(
            np.arange(len(kinds)) + (number + 0.5) * width - 0.4,
            100 * wrong / np.maximum(wrong + right, 1),
            width,
            label=row.name(),
        )
    axes.set_xticks(range(len(kinds)), [f"{part}\n{word}" for part, _, word in kinds], size=8)
    axes.grid(False, axis="x")
    axes.margins(y=0.1 * len(rows))  # Room for the legend.
    return _finish(axes)


def _schedules(rows: Sequence[Row], as_snr: bool) -> Figure:
    """The three tables, and the sweep's mildest and strongest powers."""
    used = [Schedule(**row.point.config["schedule"]) for row in rows]
    powered = sorted((s for s in used if s.lam != 1 and s.name in TABLES), key=lambda schedule: schedule.lam)
    axes = _axes("timestep", "log10 SNR" if as_snr else "alpha_bar")
    for schedule in dict.fromkeys([*map(Schedule, TABLES), *powered[:1], *powered[-1:]]):
        a = schedule.powered(schedule.table(), np.arange(len(schedule.table())))
        label = schedule.name + (f", lam={schedule.lam}" if schedule.lam != 1 else "")
        if schedule.t_min > 0 or schedule.t_max < len(a) - 1:
            label += f" on {schedule.t_min} to {schedule.t_max}"
        axes.plot(np.log10(a / (1 - a)) if as_snr else a, "-" if schedule.lam == 1 else "--", label=label)
    if as_snr:
        axes.set_ylim(bottom=-5)
    return _finish(axes)


def plots(comparison: Comparison) -> list[Plot]:
    with matplotlib.rc_context(STYLE):
        return list(_plots(comparison))


def _plots(comparison: Comparison) -> Iterator[Plot]:
    rows, curves = [row for row in comparison.pooled if row.finished], series_of(comparison.pooled)
    metrics = {metric.name: metric for metric in comparison.metrics}
    judges = ", ".join(dict.fromkeys(row.point.judge for row in rows if row.point.judge))
    if len(rows) > 1:
        for number, metric in enumerate(comparison.metrics):
            if number == 0 or metric.name not in ("sq", "rq"):
                caption = f"{metric.name}{judges and f', judged by {judges}'}. {_BANDS}"
                yield f"curve_{re.sub(r'[^A-Za-z0-9]', '_', metric.name)}", caption, _curves(metric, curves)
    if {"precision", "recall"} <= metrics.keys():
        caption = "Precision against recall. To beat stricter thresholds, a knob must lie beyond the grey curves."
        yield "precision_recall", caption, _precision_recall(metrics["precision"], metrics["recall"], curves, rows)
    # The baseline, the ends of the sweep and the best point show the trend; more bars would not be read.
    shown = [
        row
        for row in rows
        if row in (rows[0], rows[-1], rows[0].baseline) or (row.best and row.baseline is rows[0].baseline)
    ]
    for name, parts in (("size", list(SIZES)), ("kind", list(KINDS.values()))):
        if any(row.total(f"{count}_{part}") for row in shown for part in parts for count in ("tp", "fn")):
            caption = f"Errors by segment {name}: true segments that were missed, and predicted ones that were false."
            yield f"errors_by_{name}", caption, _errors(shown, parts)
    yield "alpha_bar", "The schedules as alpha_bar. The power hardly moves the end points.", _schedules(rows, False)
    yield "snr", "The same schedules as signal-to-noise ratio, where the noisy end does move.", _schedules(rows, True)
