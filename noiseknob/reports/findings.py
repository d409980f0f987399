"""What a comparison says in words: winners and caveats."""

from collections.abc import Iterator

import numpy as np

from noiseknob.reports.budget import best_use
from noiseknob.reports.comparable import can_be_checked
from noiseknob.reports.compare import Comparison
from noiseknob.reports.rivals import best_thresholds, does_lam_win, ranking
from noiseknob.reports.rows import Row, describe
from noiseknob.reports.verify import checks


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
    if len({result.made_from["code"] for result in results if result.made_from}) > 1:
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
