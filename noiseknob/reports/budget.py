"""What `experiment=budget` says in words: the best use of the passes, and how much of its gain is `lam`'s."""

import math

from noiseknob.reports.compare import Comparison
from noiseknob.reports.series import PASSES, plot_of
from noiseknob.reports.verdicts import sign_of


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
