"""States the results of a comparison in words: winners, the best use of a budget, checks and caveats."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, can_be_checked, describe, grouped, has_exact_record
from noiseknob.analysis.series import PASSES, requested_plot
from noiseknob.analysis.verdicts import best_thresholds, lam_verdict, rank_knobs, sign_of
from noiseknob.stats.bootstrap import detectable_gain, units_needed
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.results import COMPILE_WORKS
from noiseknob.sweeps.sweep import Sweep


def findings(comparison: Comparison) -> list[str]:
    """Return the lines that follow the tables: the checks of `experiment=verify`, the winners, and then notes."""
    finished = [row for row in comparison.pooled if row.finished]
    verified = [sweep for sweep in comparison.sweeps if "verify" in sweep.experiment and not comparison.unfinished]
    lines = [f"Check: {check}" for sweep in verified for check in _verify_checks(comparison, sweep)]
    lines += _budget_lines(comparison) or _winner_lines(comparison)
    notes = [*_provenance_notes(finished), *_precision_notes(finished), *_missing_score_notes(comparison, finished)]
    for sweep in comparison.sweeps:
        if published := [point for point in sweep.points if point.published]:
            notes += sweep.experiment.get("guesses", ())
            if published[0].items != (items := sweep.experiment["published"].get("items", published[0].items)):
                notes.append(f"The published figures are for {items:,} items, and these for {published[0].items:,}.")
        notes += sweep.notes
    return list(dict.fromkeys([*lines, *(f"Note: {note}" for note in notes)]))


def failure_lines(comparison: Comparison) -> list[str]:
    """Return a line for each point that failed or is missing, even if an earlier run had finished it."""
    lines = []
    for row in comparison.rows:
        if error := row.results[0].error():
            lines.append(f"{describe(row.labels)} failed: {error}. Details: {row.results[0].folder / 'error.txt'}")
        elif not row.finished:
            lines.append(f"{describe(row.labels)} is missing")
    return lines


def _winner_lines(comparison: Comparison) -> list[str]:
    """Return the lines on how `lam` ranks, which row wins, and what stricter thresholds gain."""
    if comparison.choice:
        return [*comparison.verdicts, *_threshold_lines(comparison)]
    lines = [*_ranking_lines(comparison), *comparison.verdicts]
    rows = comparison.pooled
    if any(row.best for row in rows) and len(rows) > 2:
        lines.append(
            "The best point was picked on the items that it is scored on; the tune command keeps the two apart."
        )
    return [*lines, *_threshold_lines(comparison), *_saved_lines(comparison)]


def _saved_lines(comparison: Comparison) -> Iterator[str]:
    """Yield how each model's best point differs from saved predictions, where the tables do not compare them."""
    rows = [row for row in comparison.pooled if row.finished and row.point.metrics]
    for alike in grouped(rows, lambda row: row.labels_without("model", "schedule", "sampler", "evaluator", "seeds")):
        by_model = grouped(alike, lambda row: row.point.config["model"])
        for saved, own in product(by_model, by_model):
            if not saved[0].point.is_saved or own[0].point.is_saved or comparison.chosen_baseline:
                continue
            row, metric = next((row for row in own if row.best), own[0].baseline or own[0]), own[0].point.metrics[0]
            other = Row(saved[0].results[:1] * len(row.results), saved[0].labels)
            if not any(same.baseline in own or row.baseline is same for same in saved) and (
                gain := row.differences(other, [metric]).get(metric.name)
            ):
                name = other.name("schedule", "sampler")
                yield f"Against {name}, {row.name()} changes {metric.name} by {gain.text(metric.digits)}."


def _with_family_name(comparison: Comparison, family: list[Row], text: str) -> str:
    """Return the text after the family's name, if there are several families."""
    where = describe(comparison.distinguishing_labels(family))
    return f"{where}: {text}" if where else text


def _ranking_lines(comparison: Comparison) -> Iterator[str]:
    """Yield how `lam` ranks among the knobs, for each family that compares it with others."""
    for family in comparison.families:
        if text := lam_verdict(rank_knobs(family)):
            yield _with_family_name(comparison, family, text)


def _threshold_lines(comparison: Comparison) -> Iterator[str]:
    """Yield what the best stricter threshold gains without any knob, for each family that sweeps a knob."""
    for family in comparison.families:
        row = next((row for row in family if row.controls), None)
        if row and len(family) > 1 and comparison.sweeps_knob:
            metric = row.point.metrics[0]
            best = best_thresholds(row, metric)[0]
            text = (
                f"the best stricter threshold ({best.setting}) changes {metric.name} by {best.gain.text(metric.digits)}"
            )
            yield _with_family_name(comparison, family, f"Without any knob, {text}.")


def _provenance_notes(rows: list[Row]) -> Iterator[str]:
    """Yield a note where the points cannot be shown to come from the same files and code."""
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


def _precision_notes(rows: list[Row]) -> Iterator[str]:
    """Yield a note for each row that ran in another dtype than its baseline, under the same `runtime.precision`."""
    for row in rows:
        base = row.baseline
        same_setting = base and base.point.setting("runtime.precision") == row.point.setting("runtime.precision")
        if base and base.finished and same_setting and row.dtype != base.dtype:
            yield (
                f"{row.name()} ran in {row.dtype} and its baseline in {base.dtype}, so their difference includes "
                "rounding. Name one runtime.precision to compare like with like."
            )


def _missing_score_notes(comparison: Comparison, rows: list[Row]) -> Iterator[str]:
    """Yield notes on truncated prompts, on metrics over sets without a value, and on why an item has no score."""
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
            if isinstance(details, dict) and (reason := details.get("reason")):
                yield f"Among the items without a score is {result.scores.ids[first][:80]}: {str(reason).rstrip('.')}."
                return


def _budget_lines(comparison: Comparison) -> list[str]:
    """Return the lines on the best row within the passes of the baseline's longest single sample.

    The list is empty unless the sweep plots against passes, and its rows differ only by schedule and sampler.
    """
    rows = comparison.pooled
    singles = [row for row in rows if row.point.is_baseline and row.point.setting("sampler.ensemble") == 1]
    if requested_plot(comparison.sweeps[0]).get("x") != PASSES or not (singles and comparison.metrics):
        return []
    metric, reference = comparison.metrics[0], max(singles, key=lambda row: row.point.passes)
    alike = all(
        row.labels_without("schedule", "sampler") == reference.labels_without("schedule", "sampler") for row in rows
    )
    if not alike or any(math.isnan(row.value(metric)) for row in rows):
        return []

    passes = reference.point.passes
    affordable = [row for row in rows if row.point.passes <= passes and row.pairs_with(reference)]
    gains = {row: sign_of(metric) * row.difference(reference, metric).value for row in affordable}
    as_good = [row for row in affordable if gains[row] >= 0]
    best = max(as_good, key=lambda row: (gains[row], row is reference), default=reference)
    reference_name = f"one sample of {passes} steps"
    if best is reference:
        return [f"Within {passes} passes, nothing beats {reference_name} at lam=1.0."]
    gain = best.difference(reference, metric).text(metric.digits)
    lines = [
        f"Within {passes} passes the best {metric.name} is at {best.name()}: "
        f"{gain} against {reference_name} at lam=1.0."
    ]
    same_sampler = [row for row in affordable if row.labels_without("schedule") == best.labels_without("schedule")]
    if best.point.is_baseline:
        lines.append("None of that gain is the knob's.")
    elif without_knob := next((row for row in same_sampler if row.point.is_baseline), None):
        lines.append(f"Of that gain, {best.difference(without_knob, metric).text(metric.digits)} is the knob's.")
    cheapest = min(as_good, key=lambda row: (row.point.passes, -gains[row]))
    if cheapest.point.passes < passes:
        lines.append(
            f"The {metric.name} of {reference_name} is reached in {cheapest.point.passes} passes, at {cheapest.name()}."
        )
    return [
        *lines,
        "These points were picked on the items that they are scored on; the tune command keeps the two apart.",
    ]


def _verify_checks(comparison: Comparison, sweep: Sweep) -> Iterator[str]:
    """Yield the checks of `experiment=verify`.

    They cover half precision, the paper's two readings, an ensemble, the published figure, `torch.compile`, and the
    cost of the full table.
    """
    singles = [row for row in comparison.rows if row.point.setting("sampler.ensemble") == 1]
    baselines = {row.point.setting("runtime.precision"): row for row in singles if row.point.is_baseline}
    if not baselines or not comparison.metrics or comparison.metrics[0].over_set:
        return
    metric, table = comparison.metrics[0], sweep.experiment["verify"]
    reference = baselines.get("auto") or next(iter(baselines.values()))
    if "float32" in baselines and "half" in baselines:
        gap = baselines["half"].difference(baselines["float32"], metric)
        verdict = "they DIFFER beyond chance" if gap.excludes_zero() else "no difference beyond chance"
        yield f"{metric.name} in {baselines['half'].dtype} minus float32 is {gap.text(metric.digits)}: {verdict}."
    yield from _reading_checks([row for row in singles if not row.point.is_baseline and row.deltas], metric, table)
    for row in comparison.rows:
        if row not in singles:
            ensemble = describe({key: row.point.setting(key) for key in ("sampler.ensemble", "sampler.steps")})
            yield (
                f"{ensemble} ({row.point.passes} passes, against {reference.point.passes}) changes {metric.name} by "
                f"{row.difference(reference, metric).text(metric.digits)}."
            )
    if (published := reference.point.published.get(metric.name)) is not None:
        own = reference.intervals[metric.name]
        verdict = "lies within" if own.low <= published <= own.high else "lies OUTSIDE"
        yield (
            f"the published {published} {verdict} the sampling error of lam 1, {own.value:.1f} "
            f"{own.bounds_text(1)}. docs/verify.md says what to look at if it does not."
        )
    if outcome := next(filter(None, (row.results[0].facts.get("compile") for row in comparison.rows)), None):
        failure = f"FAILED ({outcome}); the full table will run without it, and slower"
        yield f"torch.compile {'works here' if outcome == COMPILE_WORKS else failure}."
    yield from _cost_estimate([row for row in singles if row.dtype == reference.dtype], table)


def _reading_checks(rows: list[Row], metric: Metric, table: dict[str, Any]) -> Iterator[str]:
    """Yield the gain under each reading of the paper, and how many items the published gain needs to show.

    `table` is the experiment's `verify` entry, which describes the full table.
    """
    for row in rows:
        paper = f" (the published gain is {table['gain']:+})" if metric.name in row.point.published else ""
        reading = describe({key: row.point.setting(key) for key in ("schedule.lam", "schedule.apply")})
        yield f"{reading} changes {metric.name} by {row.deltas[metric.name].text(metric.digits)}{paper}."
    if rows and (smallest := detectable_gain(rows[0].deltas[metric.name])) > 0:
        items = rows[0].items()
        in_full = smallest * math.sqrt(items / table["items"])
        yield (
            f"these {items:,} items could show a gain of {smallest:.{metric.digits}f}, and Table 1's "
            f"{table['items']:,} one of {in_full:.{metric.digits}f}; a gain of {table['gain']} would need about "
            f"{units_needed(items, smallest, table['gain']):,} items."
        )


def _cost_estimate(rows: list[Row], table: dict[str, Any]) -> Iterator[str]:
    """Yield an estimate of the hours that sampling the full table will take."""
    if timings := [timing for row in rows if (timing := row.results[0].facts["timing"])]:
        timing = min(timings, key=lambda timing: timing["seconds_per_item"])  # The first point includes warming up.
        unit = "CPU" if timing["device"] == "cpu" else "GPU"
        hours = timing["seconds_per_item"] * table["points"] * table["items"] / 3600
        yield (
            f"the full table ({table['points']} points of {table['items']:,} items) will take about {hours:.2f} "
            f"{unit}-hours of sampling on {timing['device']}, at {timing['seconds_per_item']:.3g} s for an item."
        )
