"""Builds the charts of a comparison as plain data."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, describe, grouped
from noiseknob.analysis.series import LAM, PASSES, Series, plot_of, series_of
from noiseknob.analysis.verdicts import ranking, short_name
from noiseknob.reports.charts import GREY, Chart, Line, Trace, colour
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TABLES, TRAIN_STEPS, Table
from noiseknob.stats.bootstrap import NO_INTERVAL, Interval
from noiseknob.stats.metrics import Metric

_MAX_TICKS = 10
_ITSELF = Interval(0, 0, 0, 0)


def _file_name(*words: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", "_".join(filter(None, words)))


def _axis_title(axis: str) -> str:
    return {"lam": "λ", PASSES: "network passes for one item"}.get(axis, axis)


def _number(value: float, metric: Metric) -> str:
    return f"{metric.name} {value:.{metric.digits}f}"


def _styled(curves: Sequence[Series]) -> Iterator[tuple[Series, str, Line]]:
    """Each curve's colour and line. With and without `lam`, a curve keeps its colour."""
    paired = len({series.fixed.get(LAM) for series in curves} - {None}) == 2
    alike = grouped(curves, lambda series: (series.kind, series.fixed | {LAM: None}) if paired else id(series))
    for number, same in enumerate(alike):
        for series in same:
            yield (
                series,
                colour(number),
                "none" if not series.is_numeric else "solid" if series is same[0] else "dashed",
            )


def _values(series: Series, metric: Metric) -> list[float]:
    return [row.value(metric) for row in series.rows]


def _with_intervals(trace: Trace, series: Series, metric: Metric) -> Trace:
    y = trace.y
    deltas = [_ITSELF if row.baseline is row else row.deltas.get(metric.name, NO_INTERVAL) for row in series.rows]
    if any(delta.low < delta.high for delta in deltas):
        trace.low = [value + delta.low - delta.value for value, delta in zip(y, deltas, strict=True)]
        trace.high = [value + delta.high - delta.value for value, delta in zip(y, deltas, strict=True)]
    trace.notes = [
        f"{row.name()}\n{_number(value, metric)}"
        + (f"\n{delta.text(metric.digits)} against the baseline" if row.deltas and row.baseline is not row else "")
        for row, value, delta in zip(series.rows, y, deltas, strict=True)
    ]
    return trace


def _curves(metric: Metric, curves: Sequence[Series], suffix: str) -> Chart:
    """One metric against one key."""
    numeric, traces = all(series.is_numeric for series in curves), []
    published: list[Trace] = []
    judges = ", ".join(dict.fromkeys(row.judge for series in curves for row in series.rows if row.judge))
    for series, shade, line in _styled(curves):
        x = [series.x(row) if numeric else str(series.x(row)) for row in series.rows]
        name = series.where(curves) or (series.axis if len(curves) > 1 else "measured")
        traces.append(_with_intervals(Trace(name, x, _values(series, metric), shade, line), series, metric))
        if any(metric.name in row.point.published for row in series.rows):
            y = [row.point.published.get(metric.name, math.nan) for row in series.rows]
            name = "published" + " (another judge)" * bool(judges)
            published.append(
                Trace(name, x, y, shade, "dotted" if numeric else "none", "diamond", in_legend=not published)
            )

    axis, shared = curves[0].axis, curves[0].where() if len(curves) == 1 else ""
    caption = f"{metric.name} against {axis}{shared and f', at {shared}'}{judges and f', judged by {judges}'}."
    caption += " Lower is better." * (not metric.higher_is_better)
    if any(trace.low for trace in traces):
        caption += f" {'Bands' if numeric else 'Bars'}: 95% intervals of the difference from the baseline."
    chart = Chart(_file_name("curve", metric.name, suffix), caption, _axis_title(axis), metric.name, traces + published)
    if not numeric:
        chart.kind = "categories"
    elif (xs := sorted({x for trace in traces for x in trace.x}))[0] > 0 and xs[-1] >= 10 * xs[0]:
        chart.log_x, chart.x_ticks = True, _log_ticks(xs)
    return chart


def _log_ticks(values: Sequence[float]) -> list[float]:
    """The values themselves, less those that would crowd."""
    ticks, gap = [values[-1]], (values[-1] / values[0]) ** (1 / _MAX_TICKS)
    for value in reversed(values):
        if value * gap <= ticks[-1]:
            ticks.append(value)
    return ticks[::-1]


def _joined(row: Row, metric: Metric, rows: Sequence[Row]) -> float:
    """The metric of this row, or of the one that has its settings under another evaluator."""
    twins = [row, *(other for other in rows if other.without("evaluator") == row.without("evaluator"))]
    return next((twin.value(metric) for twin in twins if metric in twin.point.metrics), math.nan)


def _thresholds(across: Metric, up: Metric, rows: Sequence[Row], floor: float) -> Iterator[Trace]:
    """Each ends at its first point under the `floor` of `across`. Its long tail would squeeze the knobs' curves."""
    holders = [row for row in rows if row.controls and {across.name, up.name} <= row.controls[0].metrics.keys()]
    holders = [row for row in holders if row.point.passes == max(other.point.passes for other in holders)]
    for row in holders:
        for number, controls in enumerate(grouped(row.controls, lambda control: control.key)):
            beyond = [n for n, control in enumerate(controls) if control.metrics[across.name] < floor]
            controls = controls[: beyond[0] + 1] if beyond else controls
            x, y = ([row.value(m), *(control.metrics[m.name] for control in controls)] for m in (across, up))
            names = [row.name(), *(f"{row.name()} {control.key}={control.value}" for control in controls)]
            notes = [f"{n}\n{_number(b, up)}\n{_number(a, across)}" for n, a, b in zip(names, x, y, strict=True)]
            trace = Trace(f"baseline, stricter {controls[0].key}", x, y, GREY, notes=notes, in_legend=row is holders[0])
            trace.line, trace.marker = ("dotted", "diamond") if number % 2 else ("dashed", "square")
            yield trace


def _trade_off(across: Metric, up: Metric, curves: Sequence[Series], rows: Sequence[Row]) -> Chart:
    """One metric against another, along each curve."""
    curves, traces = [series for series in curves if up in series.rows[0].point.metrics], []
    for series, shade, line in _styled(curves):
        x, y = ([_joined(row, metric, rows) for row in series.rows] for metric in (across, up))
        trace = Trace(", ".join(filter(None, [series.axis, series.where(curves)])), x, y, shade, line)
        trace.labels = [str(series.x(row)) for row in series.rows]
        names = [row.name("evaluator") for row in series.rows]
        trace.notes = [f"{n}\n{_number(b, up)}\n{_number(a, across)}" for n, a, b in zip(names, x, y, strict=True)]
        traces.append(trace)
    if published := [row.point.published for row in rows if {across.name, up.name} <= row.point.published.keys()]:
        x, y = ([values[metric.name] for values in published] for metric in (across, up))
        traces.append(Trace("published", x, y, "#000000", "none", "diamond"))
    reached = [x for trace in traces for x in trace.x if math.isfinite(x)] or [0]
    thresholds = list(_thresholds(across, up, rows, floor=min(reached) - (max(reached) - min(reached))))
    caption = f"{up.name} against {across.name}. The numbers are the values along each curve."
    caption += " To beat stricter thresholds, a knob must lie beyond the grey curves." * bool(thresholds)
    name = _file_name(up.name, across.name)
    return Chart(name, caption, across.name, up.name, traces + thresholds, wide=len(curves) > 2)


def _rankings(comparison: Comparison) -> Iterator[Chart]:
    contests = [(family, rivals) for family in comparison.families if (rivals := ranking(family))]
    for number, (family, rivals) in enumerate(contests):
        metric, where = family[0].point.metrics[0], describe(comparison.shared_by(family))
        traces = []
        for rival in rivals:
            shade = GREY if rival.row is None else colour(1) if rival.knob == "lam" else colour(0)
            trace = Trace(rival.knob, [rival.setting], [rival.gain.value], shade, in_legend=False)
            trace.low, trace.high = [rival.gain.low], [rival.gain.high]
            trace.notes = [f"{rival.setting}\n{rival.gain.text(metric.digits)}"]
            traces.append(trace)
        caption = f"Each knob's best{where and f', for {where}'}, with 95% intervals. Orange: lam. Grey: a threshold."
        name = _file_name("ranking", str(number + 1) if number else "")
        yield Chart(name, caption, "", f"change in {metric.name}", traces, "ranking", wide=True)


def _bar_charts(series: Series, suffix: str) -> Iterator[Chart]:
    """Yield the task's bar charts, for the reference, the two ends of the curve and its best point."""
    ends = [series.reference, series.rows[0], *(row for row in series.rows if row.best), series.rows[-1]]
    rows = list(dict.fromkeys([*(row for row in series.rows if row in ends), series.reference]))
    for chart in series.reference.point.task.bar_charts:
        sums = {row: np.array([row.sums(bar) for bar in chart.bars]) for row in rows}
        if not any(own[:, 1].any() for own in sums.values()):
            continue
        traces = []
        for number, row in enumerate(rows):
            values = [float(bar.ratio(own)) for bar, own in zip(chart.bars, sums[row], strict=True)]
            trace = Trace(short_name(row, rows), [bar.name for bar in chart.bars], values, colour(number))
            trace.notes = [f"{trace.name}\n{part:,.10g} of {whole:,.10g}" for part, whole in sums[row]]
            traces.append(trace)
        where = f", at {series.where()}" if series.where() else ""
        caption = f"{chart.title}{where}: {chart.explanation}." if chart.explanation else f"{chart.title}{where}."
        yield Chart(_file_name(chart.name, suffix), caption, "", chart.y_title, traces, "bars")


def _metric_curves(metrics: Sequence[Metric], curves: Sequence[Series]) -> Iterator[Chart]:
    """Every metric against the main key, and each evaluator's first against the other keys."""
    firsts = [metrics[:1], *(series.rows[0].point.metrics[:1] for series in curves)]
    derived = {name for series in curves for name in series.rows[0].point.task.derived_metrics}
    for number, along in enumerate(grouped(curves, lambda series: series.key)):
        wanted = [m for m in metrics if [m] in firsts or (number == 0 and m.name not in derived)]
        for metric in wanted:
            having = [series for series in along if any(math.isfinite(row.value(metric)) for row in series.rows)]
            if any(len(series.rows) > 1 for series in having):
                yield _curves(metric, having, along[0].axis if number else "")


def plots(comparison: Comparison) -> list[Chart]:
    """The one that answers the sweep's question comes first."""
    rows, curves = [row for row in comparison.pooled if row.finished], series_of(comparison)
    main = [series for series in curves if series.key == curves[0].key]
    asked, named = plot_of(comparison.sweeps[0]), {metric.name: metric for metric in comparison.metrics}
    metrics = sorted(comparison.metrics, key=lambda metric: metric.name != asked.get("y"))

    charts = [_trade_off(named[asked["x"]], metrics[0], curves, rows)] if asked.get("x") in named else []
    charts += [*_rankings(comparison), *_metric_curves(metrics, curves)]
    if asked and charts:
        charts[0].wide = charts[0].leading = True
    if {"precision", "recall"} <= named.keys() and any(math.isfinite(row.value(named["recall"])) for row in rows):
        knobs = [series for series in curves if series in main or series.key.startswith("schedule")]
        charts.append(_trade_off(named["recall"], named["precision"], knobs, rows))
    charts += _bar_charts(main[0], "")
    if main[-1].reference is not main[0].reference and len(main[-1].rows) > 1:
        charts += _bar_charts(main[-1], "last")
    return [same[0] for same in grouped([*charts, *schedule_charts(rows)], lambda chart: chart.name)]


_KEYS = ("name", "lam", "t_min", "t_max")  # The others leave the levels as they are.
_TIMESTEPS = np.arange(0, TRAIN_STEPS, 3)
_LOG_SNRS = np.linspace(-3, 3, 121)


def _log_snr(alpha_bar: Table) -> Table:
    with np.errstate(divide="ignore"):  # A high power leaves no signal at all.
        return np.log10(alpha_bar / (1 - alpha_bar))


def _extremes(schedules: Sequence[Schedule]) -> list[Schedule]:
    """The lowest power and the highest, each over its widest range."""
    powered = sorted((s for s in schedules if s.lam != 1), key=lambda schedule: schedule.t_min - schedule.t_max)
    return list(dict.fromkeys(pick(powered, key=lambda schedule: schedule.lam) for pick in (min, max) if powered))


def _power_name(schedule: Schedule) -> str:
    everywhere = schedule.t_min == 0 and schedule.t_max >= TRAIN_STEPS - 1
    return f"lam={schedule.lam}" + ("" if everywhere else f" on {schedule.t_min} to {schedule.t_max}")


def _tables(used: Sequence[Schedule]) -> Iterator[Chart]:
    names = list(dict.fromkeys(schedule.name for schedule in used))
    levels: list[Trace] = []
    ratios: list[Trace] = []
    for number, schedule in enumerate([*map(Schedule, dict.fromkeys([*names, *TABLES])), *_extremes(used)]):
        a, plain = schedule.x0_levels(schedule.table()[_TIMESTEPS], _TIMESTEPS), schedule.lam == 1
        name = schedule.name if plain else f"{schedule.name}, {_power_name(schedule)}"
        for traces, y in ((levels, a), (ratios, _log_snr(a))):
            trace = Trace(name, _TIMESTEPS.tolist(), y.round(4).tolist(), colour(number), marker="none")
            trace.line = "dashed" if not plain else "solid" if schedule.name in names else "dotted"
            traces.append(trace)
    caption = "The schedules as alpha_bar. Dotted ones were not used here. The power hardly moves the end points."
    yield Chart("alpha_bar", caption, "timestep", "alpha_bar", levels)
    caption = "The same schedules as signal-to-noise ratio, where the noisy end does move."
    yield Chart("snr", caption, "timestep", "log10 SNR", ratios, y_range=(-5, 4.2))


def _any_levels(used: Sequence[Schedule]) -> Chart:
    """What the power does to a level holds whatever the levels are."""
    a, x = 1 / (1 + 10**-_LOG_SNRS), _LOG_SNRS.round(2).tolist()
    traces = [Trace("lam=1.0", x, x, GREY, marker="none")]
    for number, schedule in enumerate(_extremes(used)):
        y = _log_snr(a**schedule.lam).round(4).tolist()
        traces.append(Trace(_power_name(schedule), x, y, colour(number), "dashed", "none"))
    caption = "The levels are the model's own, or a user's. Each moves like this, and the noisy ones most."
    return Chart("snr_shift", caption, "log10 SNR without the knob", "log10 SNR with it", traces)


def schedule_charts(rows: Sequence[Row]) -> Iterator[Chart]:
    used = [Schedule(**{key: row.point.setting(f"schedule.{key}") for key in _KEYS}) for row in rows]
    if known := [schedule for schedule in used if schedule.name in TABLES]:
        yield from _tables(known)
    if own := [schedule for schedule in used if schedule.name not in TABLES and schedule.lam != 1]:
        yield _any_levels(own)
