"""States the results of a comparison in words: winners, the best use of a budget, checks and caveats."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, can_be_checked, describe, has_exact_record
from noiseknob.analysis.series import PASSES, plot_of
from noiseknob.analysis.verdicts import best_thresholds, does_lam_win, ranking, sign_of
from noiseknob.stats.bootstrap import detectable, metric_interval, units_needed
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.results import COMPILES
from noiseknob.sweeps.sweep import Sweep


def findings(comparison: Comparison) -> list[str]:
    finished = [row for row in comparison.pooled if row.finished]
    verified = [sweep for sweep in comparison.sweeps if "verify" in sweep.experiment and not comparison.unfinished]
    lines = [f"Check: {check}" for sweep in verified for check in checks(comparison, sweep)]
    lines += best_use(comparison) or _winners(comparison)
    notes = [*_provenance(finished), *_precisions(finished), *_gaps(comparison, finished)]
    for sweep in comparison.sweeps:
        if published := [point for point in sweep.points if point.published]:
            notes += sweep.experiment.get("guesses", ())
            if published[0].items != (items := sweep.experiment["published"].get("items", published[0].items)):
                notes.append(f"The published figures are for {items:,} items, and these for {published[0].items:,}.")
        notes += sweep.notes
    return list(dict.fromkeys([*lines, *(f"Note: {note}" for note in notes)]))


def unfinished(comparison: Comparison) -> list[str]:
    """Also a point that failed where an earlier run had finished it."""
    errors = {row: row.results[0].error() for row in comparison.rows}
    return [
        f"{describe(row.labels)} failed: {error}" if error else f"{describe(row.labels)} is missing"
        for row, error in errors.items()
        if error or not row.finished
    ]


def _winners(comparison: Comparison) -> list[str]:
    lines = [*_rankings(comparison), *comparison.verdicts]
    rows = comparison.pooled
    if any(row.best for row in rows) and len(rows) > 2 and not comparison.sweeps[0].baseline:
        lines.append(
            "The best point was picked on the items that it is scored on; the tune command keeps the two apart."
        )
    return [*lines, *_controls(comparison)]


def _of(comparison: Comparison, family: list[Row], text: str) -> str:
    where = describe(comparison.shared_by(family))
    return f"{where}: {text}" if where else text


def _rankings(comparison: Comparison) -> Iterator[str]:
    for family in comparison.families:
        if text := does_lam_win(ranking(family)):
            yield _of(comparison, family, text)


def _controls(comparison: Comparison) -> Iterator[str]:
    for family in comparison.families:
        row = next((row for row in family if row.controls), None)
        if row and len(family) > 1:
            metric = row.point.metrics[0]
            best = best_thresholds(row, metric)[0]
            text = (
                f"the best stricter threshold ({best.setting}) changes {metric.name} by {best.gain.text(metric.digits)}"
            )
            yield _of(comparison, family, f"Without any knob, {text}.")


def _provenance(rows: list[Row]) -> Iterator[str]:
    results = [result for row in rows for result in row.results]
    for result in results:
        if not result.made_from and not all(can_be_checked(result, other) for other in results):
            yield (
                f"{result.sweep.folder} never recorded its inputs, labels, weights and scorer, so that they are those "
                "of the other folders cannot be checked. Run its command again to record them."
            )
    codes = {result.made_from["code"] for result in results if result.made_from}
    if len(codes) > 1 and not all(map(has_exact_record, results)):
        yield "Different versions of noiseknob's code made these points. Run the older command again to be sure."


def _precisions(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        base = row.baseline
        same_setting = base and base.point.setting("runtime.precision") == row.point.setting("runtime.precision")
        if base and base.finished and same_setting and row.dtype != base.dtype:
            yield (
                f"{row.name()} ran in {row.dtype} and its baseline in {base.dtype}, so their difference includes "
                "rounding. Name one runtime.precision to compare like with like."
            )


def _gaps(comparison: Comparison, rows: list[Row]) -> Iterator[str]:
    if cut := max((row.total("cut_short") // len(row.results) for row in rows), default=0):
        yield f"The text encoder cuts the prompts of {cut:,} items short (cut_short), but they are scored whole."
    for row in rows:
        for metric in row.point.metrics:
            if metric.over_set and (score := row.set_score(metric)).value is None:
                yield f"{metric.name} is empty: {score.reason.rstrip('.')}."
    for result in (result for row in rows for result in row.results):
        if "missing" in result.scores.columns:
            first = int(np.nanargmax(result.scores.columns["missing"]))
            details = result.details([first])[first]
            if reason := isinstance(details, dict) and details.get("reason"):
                yield f"Among the items without a score is {result.scores.ids[first][:80]}: {str(reason).rstrip('.')}."
                return


def best_use(comparison: Comparison) -> list[str]:
    """Nothing unless the sweep plots against passes, and its rows differ by schedule and sampler alone."""
    rows = comparison.pooled
    singles = [row for row in rows if row.point.is_baseline and row.point.setting("sampler.ensemble") == 1]
    if plot_of(comparison.sweeps[0]).get("x") != PASSES or not (singles and comparison.metrics):
        return []
    metric, usual = comparison.metrics[0], max(singles, key=lambda row: row.point.passes)
    alike = all(row.without("schedule", "sampler") == usual.without("schedule", "sampler") for row in rows)
    if not alike or any(math.isnan(row.value(metric)) for row in rows):
        return []

    scores = {row: sign_of(metric) * row.value(metric) for row in rows if row.point.passes <= usual.point.passes}
    best = max(scores, key=lambda row: (scores[row], row is usual))
    passes, plain = usual.point.passes, f"one sample of {usual.point.passes} steps"
    if best is usual:
        return [f"Within {passes} passes, nothing beats {plain} at lam=1.0."]
    gain = best.difference(usual, metric).text(metric.digits)
    lines = [f"Within {passes} passes the best {metric.name} is at {best.name()}: {gain} against {plain} at lam=1.0."]
    if best.baseline is not best and metric.name in best.deltas:
        lines.append(f"Of that gain, {best.deltas[metric.name].text(metric.digits)} is the knob's.")
    else:
        lines.append("None of that gain is the knob's.")
    cheapest = min((row for row in scores if scores[row] >= scores[usual]), key=lambda row: row.point.passes)
    if cheapest.point.passes < passes:
        lines.append(
            f"The {metric.name} of {plain} is reached in {cheapest.point.passes} passes, at {cheapest.name()}."
        )
    return [
        *lines,
        "These points were picked on the items that they are scored on; the tune command keeps the two apart.",
    ]


def checks(comparison: Comparison, sweep: Sweep) -> Iterator[str]:
    singles = [row for row in comparison.rows if row.point.setting("sampler.ensemble") == 1]
    rests = {row.point.setting("runtime.precision"): row for row in singles if row.point.is_baseline}
    if not rests or not comparison.metrics or comparison.metrics[0].over_set:
        return
    metric, table = comparison.metrics[0], sweep.experiment["verify"]
    usual = rests.get("auto") or next(iter(rests.values()))
    if "float32" in rests and "half" in rests:
        gap = rests["half"].difference(rests["float32"], metric)
        verdict = "they DIFFER beyond chance" if gap.excludes_zero() else "no difference beyond chance"
        yield f"{metric.name} in {rests['half'].dtype} less float32 is {gap.text(metric.digits)}: {verdict}."
    yield from _readings([row for row in singles if not row.point.is_baseline and row.deltas], metric, table)
    for row in comparison.rows:
        if row not in singles:
            ensemble = describe({key: row.point.setting(key) for key in ("sampler.ensemble", "sampler.steps")})
            yield (
                f"{ensemble} ({row.point.passes} passes, against {usual.point.passes}) changes {metric.name} by "
                f"{row.difference(usual, metric).text(metric.digits)}."
            )
    if (published := usual.point.published.get(metric.name)) is not None:
        own = metric_interval(metric, usual.terms(metric), usual.groups)
        verdict = "lies within" if own.low <= published <= own.high else "lies OUTSIDE"
        yield (
            f"the published {published} {verdict} the sampling error of lam 1, {own.value:.1f} "
            f"[{own.low:.1f}, {own.high:.1f}]. docs/verify.md says what to look at if it does not."
        )
    if outcome := next(filter(None, (row.results[0].facts.get("compile") for row in comparison.rows)), None):
        failure = f"FAILED ({outcome}); the full table will run without it, and slower"
        yield f"torch.compile {'works here' if outcome == COMPILES else failure}."
    yield from _cost([row for row in singles if row.dtype == usual.dtype], table)


def _readings(rows: list[Row], metric: Metric, table: dict[str, Any]) -> Iterator[str]:
    for row in rows:
        paper = f" (the published gain is {table['gain']:+})" if metric.name in row.point.published else ""
        reading = describe({key: row.point.setting(key) for key in ("schedule.lam", "schedule.apply")})
        yield f"{reading} changes {metric.name} by {row.deltas[metric.name].text(metric.digits)}{paper}."
    if rows and (smallest := detectable(rows[0].deltas[metric.name])) > 0:
        items = rows[0].items()
        in_full = smallest * math.sqrt(items / table["items"])
        yield (
            f"these {items:,} items could show a gain of {smallest:.{metric.digits}f}, and Table 1's "
            f"{table['items']:,} one of {in_full:.{metric.digits}f}; a gain of {table['gain']} would need about "
            f"{units_needed(items, smallest, table['gain']):,} items."
        )


def _cost(rows: list[Row], table: dict[str, Any]) -> Iterator[str]:
    if timings := [timing for row in rows if (timing := row.results[0].facts["timing"])]:
        timing = min(timings, key=lambda timing: timing["seconds_per_item"])  # The first point includes warming up.
        unit = "CPU" if timing["device"] == "cpu" else "GPU"
        hours = timing["seconds_per_item"] * table["points"] * table["items"] / 3600
        yield (
            f"the full table ({table['points']} points of {table['items']:,} items) will take about {hours:.2f} "
            f"{unit}-hours of sampling on {timing['device']}, at {timing['seconds_per_item']:.3g} s for an item."
        )
