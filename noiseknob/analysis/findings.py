"""States the results of a comparison in words: winners, the best use of a budget, checks and caveats."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from noiseknob.analysis.budget import Budget
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rivals import best_thresholds, lam_verdict, rank_knobs
from noiseknob.analysis.rows import Row, can_be_checked, describe, grouped, has_exact_record
from noiseknob.analysis.verdicts import short_name
from noiseknob.stats import sets
from noiseknob.stats.bootstrap import detectable_gain, units_needed
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.results import COMPILE_WORKS
from noiseknob.sweeps.sweep import Sweep


class Finding(NamedTuple):
    """A line of the report's summary.

    Attributes:
        text: The line.
        kind: An `answer` leads, and a `note` is a fact about the data or the points that a reader must not miss. The
            terminal shows those two. A `detail` is on the page alone.
    """

    text: str
    kind: Literal["answer", "detail", "note"]


_PICKED = Finding(
    "The best settings were selected and scored on the same items, so their gain may be overestimated. "
    "noiseknob tune uses separate items for each.",
    "detail",
)


def findings(comparison: Comparison) -> list[Finding]:
    """Return the checks of `experiment=verify`, then the winners, and then the notes."""
    finished = [row for row in comparison.pooled if row.finished]
    verified = [sweep for sweep in comparison.sweeps if "verify" in sweep.experiment and not comparison.unfinished]
    checks = [Finding(f"Check: {check}", "answer") for sweep in verified for check in _verify_checks(comparison, sweep)]
    results = list(_budget_findings(comparison.budget) if comparison.budget else _winner_findings(comparison))
    if checks:
        results = [result._replace(kind="detail") for result in results]
    notes = [*_provenance_notes(finished), *_precision_notes(finished), *_missing_score_notes(comparison, finished)]
    details = list(_missing_interval_notes(comparison, finished))
    for sweep in comparison.sweeps:
        if published := [point for point in sweep.points if point.published]:
            details += sweep.experiment.get("guesses", ())
            if published[0].items != (items := sweep.experiment["published"].get("items", published[0].items)):
                notes.append(f"The published scores are for {items:,} items, and these for {published[0].items:,}.")
        notes += sweep.notes
    caveats = [*(Finding(f"Note: {n}", "note") for n in notes), *(Finding(f"Note: {d}", "detail") for d in details)]
    return list(dict.fromkeys([*checks, *results, *caveats]))


def failure_lines(comparison: Comparison) -> list[str]:
    """Return a line for each point that failed or is missing, even if an earlier run had finished it."""
    lines = []
    for row in comparison.rows:
        if error := row.results[0].error():
            lines.append(f"{describe(row.labels)} failed: {error}. Details: {row.results[0].folder / 'error.txt'}")
        elif not row.finished:
            lines.append(f"{describe(row.labels)} is missing")
    return lines


def _tally(comparison: Comparison) -> str:
    """Return a sentence on which settings win how many of the families."""
    keys = " and ".join(comparison.distinguishing_labels(comparison.families[0]))
    wins = Counter(short_name(row, family) for family in comparison.families for row in family if row.best)
    names = ", ".join(f"{name} in {count}" if len(wins) > 1 else name for name, count in wins.most_common())
    if wins.total() == 1:
        (family,) = (family for family in comparison.families if any(row.best for row in family))
        names += f", at {describe(comparison.distinguishing_labels(family))}"
    outcome = f"{wins.total() or 'none'} {'have' if wins.total() > 1 else 'has'} a winner{names and ': '}{names}"
    return f"Points are compared separately for each {keys}. Of those {len(comparison.verdicts)} groups, {outcome}."


def _winner_findings(comparison: Comparison) -> Iterator[Finding]:
    """Yield how `lam` ranks, which row wins, and what stricter thresholds gain.

    Where several families have such a line each, those lines are details.
    """

    def as_findings(lines: Sequence[str], is_answer: bool = True) -> list[Finding]:
        return [Finding(line, "answer" if is_answer and len(lines) == 1 else "detail") for line in lines]

    rows, verdicts = comparison.pooled, comparison.verdicts
    rankings = [] if comparison.choice else list(_ranking_lines(comparison))
    if len(verdicts) > 1:
        yield Finding(_tally(comparison), "answer")
    yield from as_findings(rankings)
    yield from as_findings(verdicts)
    if not rankings:
        yield from as_findings(list(_threshold_lines(comparison)), is_answer=len(verdicts) == 1)
    if not comparison.choice:
        yield from as_findings(list(_saved_lines(comparison)))
        if rankings or (any(row.best for row in rows) and len(rows) > 2):
            yield _PICKED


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
            yield _with_family_name(comparison, family, f"Control: on the baseline's samples, {text}.")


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


def _missing_interval_notes(comparison: Comparison, rows: list[Row]) -> Iterator[str]:
    """Yield a note for each reason why metrics have a value but no interval."""
    reasons: dict[str, dict[str, None]] = {}
    for row, metric in product(rows, comparison.metrics):
        own = row.intervals.get(metric.name)
        if own is None or math.isnan(own.value) or not math.isnan(own.low):
            continue
        if not metric.over_set:
            reason = "an interval needs at least 2 independent items"
        elif (score := row.set_score(metric)).by_item is None:
            reason = "such a metric is computed from the whole set at once, and resampling the items would bias it"
        elif np.nanmin(score.by_item) == np.nanmax(score.by_item):
            reason = "every item has the same score"
        else:
            reason = f"an interval needs at least {sets.MIN_UNITS} independent items, and as many reference images"
        reasons.setdefault(reason, {})[metric.name] = None
    for reason, names in reasons.items():
        yield f"There is no interval for {', '.join(names)}, because {reason}."


def _budget_findings(budget: Budget) -> Iterator[Finding]:
    """Yield the best row within the budget, the knob's part in its gain, and the cheapest row that is as good."""
    reference, best, cheapest, without_knob, beyond_chance = budget
    metric, passes = reference.point.metrics[0], reference.point.passes
    one_sample = f"one sample of {passes} steps"
    if best is reference:
        yield Finding(f"Within {passes} passes, nothing beats {one_sample} at lam=1.0.", "answer")
        return
    gain = best.difference(reference, metric).text(metric.digits)
    text = f"Within {passes} passes the best {metric.name} is at {best.name()}: {gain} against {one_sample} at lam=1.0"
    text += "." if beyond_chance else ", which may be chance."
    if best.point.is_baseline:
        text += " None of that gain is the knob's."
    elif without_knob:
        text += f" Of that gain, {best.difference(without_knob, metric).text(metric.digits)} is the knob's."
    yield Finding(text, "answer")
    if cheapest.point.passes < passes:
        where = f"{cheapest.point.passes} passes, at {cheapest.name()}"
        yield Finding(f"The {metric.name} of {one_sample} is reached in {where}.", "answer")
    yield _PICKED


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
        verdict = "they DIFFER significantly" if gap.excludes_zero() else "no significant difference"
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
