"""The checks of `experiment=verify`."""

import math
from collections.abc import Iterator
from typing import Any

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, describe
from noiseknob.stats.bootstrap import detectable, metric_interval, units_needed
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.results import COMPILES
from noiseknob.sweeps.sweep import Sweep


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
