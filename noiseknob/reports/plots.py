"""Builds the charts of a comparison as plain data."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from noiseknob.analysis.budget import PASSES
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rivals import rank_knobs
from noiseknob.analysis.rows import Row, describe, grouped, label_text
from noiseknob.analysis.series import LAM, Series, series_of
from noiseknob.analysis.verdicts import short_name, sign_of
from noiseknob.reports.charts import GREY, Chart, Line, PointLabel, Trace, colour
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TABLES, TRAIN_STEPS, Table
from noiseknob.stats.bootstrap import NO_INTERVAL, Interval
from noiseknob.stats.metrics import Metric

_MAX_TICKS = 10
_NO_DIFFERENCE = Interval(0, 0, 0, 0)  # Between a baseline and itself.
_LEVEL_KEYS = ("name", "lam", "t_min", "t_max")  # The other schedule keys leave the plotted levels as they are.
_TIMESTEPS = np.arange(0, TRAIN_STEPS, 3)
_LOG_SNRS = np.linspace(-3, 3, 121)


def _file_name(*words: str) -> str:
    """Join the non-empty words with underscores, which also replace anything but letters and digits."""
    return re.sub(r"[^A-Za-z0-9]", "_", "_".join(filter(None, words)))


def _axis_title(axis: str) -> str:
    return {"lam": "λ", PASSES: "network passes for one item"}.get(axis, axis)


def _value_text(value: float, metric: Metric) -> str:
    """Return a value after its metric's name, such as `pq 52.70`."""
    return f"{metric.name} {value:.{metric.digits}f}"


def _styled(curves: Sequence[Series]) -> Iterator[tuple[Series, str, Line]]:
    """Yield each curve with its colour and line style.

    If the curves are at two values of `lam`, a pair that differs only in `lam` shares a colour, and one is dashed.
    """
    paired = len({series.fixed.get(LAM) for series in curves} - {None}) == 2
    by_colour = grouped(curves, lambda series: (series.kind, series.fixed | {LAM: None}) if paired else id(series))
    for number, same_colour in enumerate(by_colour):
        for series in same_colour:
            line: Line = "solid" if series is same_colour[0] else "dashed"
            yield series, colour(number), line if series.is_numeric else "none"


def _values(series: Series, metric: Metric) -> list[float]:
    return [row.value(metric) for row in series.rows]


def _with_intervals(trace: Trace, series: Series, metric: Metric) -> Trace:
    """Add hover texts to the trace, and around each value the interval of its difference from the baseline."""
    y = trace.y
    deltas = [
        _NO_DIFFERENCE if row.baseline is row else row.deltas.get(metric.name, NO_INTERVAL) for row in series.rows
    ]
    if any(delta.low < delta.high for delta in deltas):
        trace.low = [value + delta.low - delta.value for value, delta in zip(y, deltas, strict=True)]
        trace.high = [value + delta.high - delta.value for value, delta in zip(y, deltas, strict=True)]
    notes = []
    for row, value, delta in zip(series.rows, y, deltas, strict=True):
        note = f"{row.name()}\n{_value_text(value, metric)}"
        if row.deltas and row.baseline is not row:
            note += f"\n{delta.text(metric.digits)} against the baseline"
        notes.append(note)
    trace.notes = notes
    return trace


def _metric_chart(metric: Metric, curves: Sequence[Series], suffix: str) -> Chart:
    """Return a chart of one metric along curves that share a key, with any published values.

    `suffix` ends the chart's file name.
    """
    numeric = all(series.is_numeric for series in curves)
    traces: list[Trace] = []
    published: list[Trace] = []
    judges = ", ".join(dict.fromkeys(row.judge for series in curves for row in series.rows if row.judge))
    for series, shade, line in _styled(curves):
        x = [series.x(row) if numeric else label_text(series.x(row)) for row in series.rows]
        name = series.fixed_text(curves) or (series.axis if len(curves) > 1 else "measured")
        traces.append(_with_intervals(Trace(name, x, _values(series, metric), shade, line), series, metric))
        if any(metric.name in row.point.published for row in series.rows):
            y = [row.point.published.get(metric.name, math.nan) for row in series.rows]
            sweep = series.rows[0].results[0].sweep
            name = "published (another judge)" if sweep.has_other_judge_than_published else "published"
            published.append(
                Trace(name, x, y, shade, "dotted" if numeric else "none", "diamond", in_legend=not published)
            )

    axis = curves[0].axis
    caption = f"{metric.name} against {axis}"
    if len(curves) == 1 and (fixed := curves[0].fixed_text()):
        caption += f", at {fixed}"
    if judges:
        caption += f", judged by {judges}"
    caption += "."
    if not metric.higher_is_better:
        caption += " Lower is better."
    if any(trace.low for trace in traces):
        caption += f" {'Bands' if numeric else 'Bars'}: 95% intervals of the difference from the baseline."
    chart = Chart(_file_name("curve", metric.name, suffix), caption, _axis_title(axis), metric.name, traces + published)
    if numeric:
        xs = sorted({x for trace in traces for x in trace.x})
        if xs[0] > 0 and xs[-1] >= 10 * xs[0]:
            chart.log_x, chart.x_ticks = True, _log_ticks(xs)
    else:
        chart.kind = "categories"
    return chart


def _log_ticks(values: Sequence[float]) -> list[float]:
    """Return the sorted values as ticks for a log axis, without those that lie too close to the next."""
    ticks, gap = [values[-1]], (values[-1] / values[0]) ** (1 / _MAX_TICKS)
    for value in reversed(values):
        if value * gap <= ticks[-1]:
            ticks.append(value)
    return ticks[::-1]


def _value_under_any_evaluator(row: Row, metric: Metric, rows: Sequence[Row]) -> float:
    """Return the metric of this row, or else of a row that differs from it only by evaluator, or else NaN."""
    labels = row.labels_without("evaluator")
    candidates = [row, *(other for other in rows if other.labels_without("evaluator") == labels)]
    return next((other.value(metric) for other in candidates if metric in other.point.metrics), math.nan)


def _hover_texts(
    names: Sequence[str], x: Sequence[float], y: Sequence[float], x_metric: Metric, y_metric: Metric
) -> list[str]:
    """Return each point's name with its values of both metrics, on three lines."""
    return [
        f"{name}\n{_value_text(y_value, y_metric)}\n{_value_text(x_value, x_metric)}"
        for name, x_value, y_value in zip(names, x, y, strict=True)
    ]


def _threshold_traces(
    x_metric: Metric, y_metric: Metric, rows: Sequence[Row], colours: Mapping[Row, str], floor: float
) -> Iterator[Trace]:
    """Yield a trace for each threshold of the baselines with the most passes, as it gets stricter.

    One baseline's traces are grey. If there are several, each one's have its name, and its colour in `colours`. A trace
    ends at its first point with an x under `floor`, since its long tail would squeeze the knobs' curves.
    """
    both = {x_metric.name, y_metric.name}
    baselines = [row for row in rows if row.controls and both <= row.controls[0].metrics.keys()]
    baselines = [row for row in baselines if row.point.passes == max(other.point.passes for other in baselines)]
    for row in baselines:
        owner = row.name_beside(*baselines) if len(baselines) > 1 else "baseline"
        shade = colours.get(row, GREY) if len(baselines) > 1 else GREY
        for number, controls in enumerate(grouped(row.controls, lambda control: control.key)):
            under_floor = [n for n, control in enumerate(controls) if control.metrics[x_metric.name] < floor]
            if under_floor:
                controls = controls[: under_floor[0] + 1]
            x, y = ([row.value(m), *(control.metrics[m.name] for control in controls)] for m in (x_metric, y_metric))
            names = [row.name(), *(f"{row.name()} {control.key}={control.value}" for control in controls)]
            trace = Trace(f"{owner}, stricter {controls[0].key}", x, y, shade, minor=True)
            trace.notes = _hover_texts(names, x, y, x_metric, y_metric)
            trace.line, trace.marker = ("dotted", "diamond") if number % 2 else ("dashed", "square")
            yield trace


def _best_rows(curves: Sequence[Series]) -> dict[Row, str]:
    """Return the best row of each set of curves that share a reference, with what to call it.

    That is `best` if it is marked so. Without a winner, it is the row with the top value of the first metric.
    """
    found: dict[Row, str] = {}
    for together in grouped(curves, lambda series: id(series.reference)):
        metric = together[0].reference.point.metrics[0]
        rows = [row for series in together for row in series.rows if math.isfinite(row.value(metric))]
        if winners := [series.winner for series in together if series.winner]:
            found |= {row: "best" if row.best else f"top {metric.name}" for row in winners}
        elif len(rows) > 1:
            found[max(rows, key=lambda row: sign_of(metric) * row.value(metric))] = f"top {metric.name}"
    return found


def _point_labels(traces: Mapping[Series, Trace]) -> list[PointLabel]:
    """Return a label for each point of the curves: the best points first, then the curves' ends, then the rest."""
    best, ranked = _best_rows(list(traces)), {}
    for series, trace in traces.items():
        for n, row in enumerate(series.rows):
            if row not in ranked and math.isfinite(trace.x[n] + trace.y[n]):
                text = label_text(series.x(row)) + (f" ({best[row]})" if row in best else "")
                label = PointLabel(text, trace.x[n], trace.y[n], trace.colour, trace.name, row in best)
                ranked[row] = (row not in best, 0 < n < len(series.rows) - 1), label
    return [label for _, label in sorted(ranked.values(), key=lambda entry: entry[0])]


def _padded_range(values: Iterable[float]) -> tuple[float, float]:
    """Return the range of the finite values, with room for labels at both ends."""
    finite = [value for value in values if math.isfinite(value)] or [0]
    margin = 0.12 * (max(finite) - min(finite)) or 1
    return min(finite) - margin, max(finite) + margin


def _trade_off_chart(x_metric: Metric, y_metric: Metric, curves: Sequence[Series], rows: Sequence[Row]) -> Chart:
    """Return a chart of one metric against another along each curve, with published values and thresholds."""
    curves = [series for series in curves if y_metric in series.rows[0].point.metrics]
    by_series = {}
    for series, shade, line in _styled(curves):
        x = [_value_under_any_evaluator(row, x_metric, rows) for row in series.rows]
        y = [_value_under_any_evaluator(row, y_metric, rows) for row in series.rows]
        by_series[series] = Trace(", ".join(filter(None, [series.axis, series.fixed_text(curves)])), x, y, shade, line)
        by_series[series].notes = _hover_texts([row.name("evaluator") for row in series.rows], x, y, x_metric, y_metric)
    traces, both = list(by_series.values()), {x_metric.name, y_metric.name}
    if published := [row.point.published for row in rows if both <= row.point.published.keys()]:
        x, y = ([values[metric.name] for values in published] for metric in (x_metric, y_metric))
        traces.append(Trace("published", x, y, "#000000", "none", "diamond"))
    xs = [x for trace in traces for x in trace.x if math.isfinite(x)] or [0]
    colours = {row: trace.colour for series, trace in reversed(by_series.items()) for row in series.rows}
    floor = min(xs) - (max(xs) - min(xs))
    thresholds = list(_threshold_traces(x_metric, y_metric, rows, colours, floor))
    traces += thresholds
    caption = f"{y_metric.name} against {x_metric.name}. The labels are the values along each curve."
    if thresholds:
        caption += " The thin curves show a baseline under stricter thresholds. A setting beats the thresholds only if "
        caption += "it lies above and to the right of its baseline's thin curves."
    chart = Chart(_file_name(y_metric.name, x_metric.name), caption, x_metric.name, y_metric.name, traces)
    # A threshold's first step is always in sight, and a later one only above the floor.
    in_sight = [(x, y) for t in traces for n, (x, y) in enumerate(zip(t.x, t.y, strict=True)) if n < 2 or x >= floor]
    chart.x_range, chart.y_range = _padded_range(x for x, _ in in_sight), _padded_range(y for _, y in in_sight)
    chart.labels, chart.wide = _point_labels(by_series), len(curves) > 2
    return chart


def _ranking_charts(comparison: Comparison) -> Iterator[Chart]:
    """Yield a bar chart of each knob's best gain, for each family that compares several knobs."""
    contests = [(family, rivals) for family in comparison.families if (rivals := rank_knobs(family))]
    for number, (family, rivals) in enumerate(contests):
        metric, where = family[0].point.metrics[0], describe(comparison.distinguishing_labels(family))
        traces = []
        for rival in rivals:
            knob_colour = colour(1) if rival.is_lam else colour(0)
            shade = GREY if rival.control else knob_colour
            trace = Trace(rival.knob, [rival.setting], [rival.gain.value], shade, in_legend=False)
            trace.low, trace.high = [rival.gain.low], [rival.gain.high]
            trace.notes = [f"{rival.setting}\n{rival.gain.text(metric.digits)}"]
            traces.append(trace)
        scope = f", for {where}" if where else ""
        caption = f"Each knob's best{scope}, with 95% intervals. Orange: lam. Grey: a threshold."
        name = _file_name("ranking", str(number + 1) if number else "")
        yield Chart(name, caption, "", f"change in {metric.name}", traces, "ranking", wide=True)


def _bar_charts(series: Series, suffix: str) -> Iterator[Chart]:
    """Yield the task's bar charts, for the reference, the two ends of the curve and its best point."""
    ends = [series.reference, series.rows[0], series.winner, series.rows[-1]]
    rows = list(dict.fromkeys([*(row for row in series.rows if row in ends), series.reference]))
    for chart in series.reference.point.task.bar_charts:
        sums = {row: np.array([row.sums(bar) for bar in chart.bars]) for row in rows}
        if not any(own[:, 1].any() for own in sums.values()):
            continue
        occurs = np.sum([own[:, 1] for own in sums.values()], 0)
        names = [bar.name if total else f"{bar.name} (none)" for bar, total in zip(chart.bars, occurs, strict=True)]
        traces = []
        for number, row in enumerate(rows):
            values = [float(bar.ratio(own)) for bar, own in zip(chart.bars, sums[row], strict=True)]
            trace = Trace(short_name(row, rows), names, values, colour(number))
            trace.notes = [f"{trace.name}\n{part:,.10g} of {whole:,.10g}" for part, whole in sums[row]]
            traces.append(trace)
        where = f", at {series.fixed_text()}" if series.fixed_text() else ""
        caption = f"{chart.title}{where}: {chart.explanation}." if chart.explanation else f"{chart.title}{where}."
        yield Chart(_file_name(chart.name, suffix), caption, "", chart.y_title, traces, "bars")


def _metric_charts(metrics: Sequence[Metric], curves: Sequence[Series]) -> Iterator[Chart]:
    """Yield a chart of every metric against the main key, and of each evaluator's first against the other keys."""
    first_metrics = [metrics[:1], *(series.rows[0].point.metrics[:1] for series in curves)]
    derived = {name for series in curves for name in series.rows[0].point.task.derived_metrics}
    for number, along in enumerate(grouped(curves, lambda series: series.key)):
        wanted = [m for m in metrics if [m] in first_metrics or (number == 0 and m.name not in derived)]
        for metric in wanted:
            with_values = [series for series in along if any(math.isfinite(row.value(metric)) for row in series.rows)]
            if any(len(series.rows) > 1 for series in with_values):
                yield _metric_chart(metric, with_values, along[0].axis if number else "")


def plots(comparison: Comparison) -> list[Chart]:
    """Return all charts of a comparison. The one that answers the sweep's question comes first."""
    rows, curves = [row for row in comparison.pooled if row.finished], series_of(comparison)
    main = [series for series in curves if series.key == curves[0].key]
    requested = comparison.sweeps[0].plot
    by_name = {metric.name: metric for metric in comparison.metrics}
    metrics = sorted(comparison.metrics, key=lambda metric: metric.name != requested.get("y"))

    charts = []
    if requested.get("x") in by_name:
        charts.append(_trade_off_chart(by_name[requested["x"]], metrics[0], curves, rows))
    charts += [*_ranking_charts(comparison), *_metric_charts(metrics, curves)]
    if requested and charts:
        charts[0].wide = charts[0].leading = True
    if {"precision", "recall"} <= by_name.keys() and any(math.isfinite(row.value(by_name["recall"])) for row in rows):
        knobs = [series for series in curves if series in main or series.key.startswith("schedule")]
        charts.append(_trade_off_chart(by_name["recall"], by_name["precision"], knobs, rows))
    charts += _bar_charts(main[0], "")
    if main[-1].reference is not main[0].reference and len(main[-1].rows) > 1:
        charts += _bar_charts(main[-1], "last")
    charts += _schedule_charts(rows)
    return [same_name[0] for same_name in grouped(charts, lambda chart: chart.name)]


def _log_snr(alpha_bar: Table) -> Table:
    """Return the base-10 logarithm of the signal-to-noise ratio."""
    with np.errstate(divide="ignore"):  # A high power leaves no signal at all.
        return np.log10(alpha_bar / (1 - alpha_bar))


def _extremes(schedules: Sequence[Schedule]) -> list[Schedule]:
    """Return the schedules with the lowest and the highest `lam` other than 1, each with its widest range."""
    powered = sorted((s for s in schedules if s.lam != 1), key=lambda schedule: schedule.t_min - schedule.t_max)
    return list(dict.fromkeys(pick(powered, key=lambda schedule: schedule.lam) for pick in (min, max) if powered))


def _power_name(schedule: Schedule) -> str:
    """Return `lam` as text, with its range of timesteps if that leaves any out."""
    everywhere = schedule.t_min == 0 and schedule.t_max >= TRAIN_STEPS - 1
    return f"lam={schedule.lam}" + ("" if everywhere else f" on {schedule.t_min} to {schedule.t_max}")


def _builtin_table_charts(used: Sequence[Schedule]) -> Iterator[Chart]:
    """Yield charts of `alpha_bar` and the SNR by timestep, for every built-in table and the extreme `lam`s used."""
    names = list(dict.fromkeys(schedule.name for schedule in used))
    levels: list[Trace] = []
    ratios: list[Trace] = []
    for number, schedule in enumerate([*map(Schedule, dict.fromkeys([*names, *TABLES])), *_extremes(used)]):
        a = schedule.x0_levels(schedule.table()[_TIMESTEPS], _TIMESTEPS)
        line: Line
        if schedule.lam == 1:
            name, line = schedule.name, "solid" if schedule.name in names else "dotted"
        else:
            name, line = f"{schedule.name}, {_power_name(schedule)}", "dashed"
        for traces, y in ((levels, a), (ratios, _log_snr(a))):
            traces.append(Trace(name, _TIMESTEPS.tolist(), y.round(4).tolist(), colour(number), line, "none"))
    caption = "The schedules as alpha_bar. Dotted ones were not used here. This linear axis hides changes near 0 and 1."
    yield Chart("alpha_bar", caption, "timestep", "alpha_bar", levels)
    caption = "The same schedules as signal-to-noise ratio. This logarithmic axis shows the change at the noisy end."
    yield Chart("snr", caption, "timestep", "log10 SNR", ratios, y_range=(-5, 4.2))


def _snr_shift_chart(used: Sequence[Schedule]) -> Chart:
    """Return a chart of the SNR with `lam` against the SNR without it, which holds for any table of levels."""
    a, x = 1 / (1 + 10**-_LOG_SNRS), _LOG_SNRS.round(2).tolist()
    traces = [Trace("lam=1.0", x, x, GREY, marker="none")]
    for number, schedule in enumerate(_extremes(used)):
        y = _log_snr(a**schedule.lam).round(4).tolist()
        traces.append(Trace(_power_name(schedule), x, y, colour(number), "dashed", "none"))
    caption = "The levels are the model's own, or a user's. Each moves like this, and the noisy ones most."
    return Chart("snr_shift", caption, "log10 SNR without the knob", "log10 SNR with it", traces)


def _schedule_charts(rows: Sequence[Row]) -> Iterator[Chart]:
    """Yield charts of the rows' noise levels. A model's or a user's table is never loaded, and gets a general chart."""
    used = [Schedule(**{key: row.point.setting(f"schedule.{key}") for key in _LEVEL_KEYS}) for row in rows]
    if builtin := [schedule for schedule in used if schedule.name in TABLES]:
        yield from _builtin_table_charts(builtin)
    if custom := [schedule for schedule in used if schedule.name not in TABLES and schedule.lam != 1]:
        yield _snr_shift_chart(custom)
