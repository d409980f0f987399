"""What a comparison says in words: winners, caveats, and the checks of `experiment=verify`."""

from collections.abc import Iterator

import numpy as np

from noiseknob.reports.compare import Comparison, Row, describe
from noiseknob.stats.bootstrap import metric_interval
from noiseknob.sweeps.sweep import Sweep


def findings(comparison: Comparison) -> list[str]:
    lines = [*comparison.verdicts]
    if any(row.best for row in comparison.pooled) and len(comparison.pooled) > 2:
        lines.append(
            "The best point was picked on the items that it is scored on; the tune command keeps the two apart."
        )
    lines += _controls(comparison)
    for sweep in comparison.sweeps:
        if "verify" in sweep.experiment and not comparison.unfinished:
            lines += _verify(comparison, sweep)
        if published := [point for point in sweep.points if point.published]:
            lines += [f"Note: {guess}" for guess in sweep.experiment.get("guesses", ())]
            if published[0].items != (items := sweep.experiment["published"].get("items", published[0].items)):
                lines.append(
                    f"Note: The published figures are for {items:,} items, and these for {published[0].items:,}."
                )
        lines += [f"Note: {note}" for note in sweep.notes]
    return list(dict.fromkeys(lines))


def unfinished(comparison: Comparison) -> list[str]:
    return [
        f"{describe(row.labels)} failed: {error}"
        if (error := row.results[0].error())
        else f"{describe(row.labels)} is missing"
        for row in comparison.unfinished
    ]


def controls_of(row: Row) -> list[dict[str, float]]:
    """A baseline's metrics under stricter thresholds, averaged over its seeds."""
    return [
        same[0]
        | {metric.name: float(np.mean([control[metric.name] for control in same])) for metric in row.point.metrics}
        for same in zip(*(result.facts["controls"] for result in row.results), strict=False)
    ]


def _controls(comparison: Comparison) -> Iterator[str]:
    for row in comparison.pooled:
        if row.finished and len(comparison.pooled) > 1 and (controls := controls_of(row)):
            metric, where = row.point.metrics[0], describe(row.without("schedule", "seeds"))
            best = max(controls, key=lambda control: control[metric.name])
            yield (
                f"{where + ': ' if where else ''}Without any knob, the best stricter threshold ({best['key']}="
                f"{best['value']}) changes {metric.name} by {best[metric.name] - row.value(metric):+.{metric.digits}f}."
            )


def _verify(comparison: Comparison, sweep: Sweep) -> Iterator[str]:
    rests = {row.point.setting("runtime.precision"): row for row in comparison.rows if row.point.is_baseline}
    if not rests or not comparison.metrics:
        return
    metric, usual = comparison.metrics[0], rests.get("auto") or next(iter(rests.values()))
    if "float32" in rests and "half" in rests:
        gap = rests["half"].differences(rests["float32"], [metric])[metric.name]
        verdict = "they DIFFER beyond chance" if gap.excludes_zero() else "no difference beyond chance"
        precision = rests["half"].results[0].facts["precision"]
        yield f"Check: {metric.name} in {precision} less float32 is {gap.text(metric.digits)}: {verdict}."
    table, published = sweep.experiment["verify"], usual.point.published.get(metric.name)
    for row in comparison.rows:
        if not row.point.is_baseline and metric.name in row.deltas:
            paper = f" (the published gain is {table['gain']:+})" if metric.name in row.point.published else ""
            reading = describe({key: row.point.setting(key) for key in ("schedule.lam", "schedule.apply")})
            yield f"Check: {reading} changes {metric.name} by {row.deltas[metric.name].text(metric.digits)}{paper}."
    if published is not None:
        terms = usual.terms(metric)
        own = metric_interval(metric, terms, np.arange(len(terms)))
        verdict = "lies within" if own.low <= published <= own.high else "lies OUTSIDE"
        yield (
            f"Check: the published {published} {verdict} the sampling error of lam 1, {own.value:.1f} "
            f"[{own.low:.1f}, {own.high:.1f}]. docs/verify.md says what to look at if it does not."
        )
    facts = [row.results[0].facts for row in comparison.rows]
    precision = usual.results[0].facts["precision"]
    if timings := [fact["timing"] for fact in facts if fact["timing"] and fact["precision"] == precision]:
        timing = min(timings, key=lambda timing: timing["seconds_per_item"])  # The first point includes warming up.
        unit = "CPU" if timing["device"] == "cpu" else "GPU"
        hours = timing["seconds_per_item"] * table["points"] * table["items"] / 3600
        yield (
            f"Check: the full table ({table['points']} points of {table['items']:,} items) will take about {hours:.2f} "
            f"{unit}-hours of sampling on {timing['device']}, at {timing['seconds_per_item']:.3g} s for an item."
        )
