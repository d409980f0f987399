"""Chooses `lam` on one half of the items, so that its gain can be reported on the other."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from noiseknob.errors import UserError
from noiseknob.execution.planning import Paths, SweepConfig, check_sweep, execute
from noiseknob.execution.point import with_setting
from noiseknob.execution.runner import Runner
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep

GRID = (0.8, 1.0, 1.2, 1.4, 1.6)
REFINEMENTS = 2  # Each tries the midpoints on both sides of the best value so far.


def _sweep_of(request: SweepConfig, lams: Iterable[float], part: str, out: Path, runner: Runner) -> Sweep:
    config = with_setting(request.points[0], "dataset.part", part)
    points = [with_setting(config, "schedule.lam", lam) for lam in lams]
    paths = Paths(out, request.paths.cache)
    return check_sweep(replace(request, points=points, paths=paths, controls=part == "report"), runner.components)


def tune(request: SweepConfig, metric_name: str | None, runner: Runner) -> tuple[Sweep, dict[float, float]]:
    """The finished sweep of `lam` 1 and the chosen `lam` on the reporting half, and the search half's scores."""
    whole = check_sweep(request, runner.components)
    if others := whole.swept[1:]:
        raise UserError(f"tune searches schedule.lam alone; give {others[0]} one value")
    metrics = {metric.name: metric for metric in whole.points[0].metrics}
    metric = metrics.get(metric_name or next(iter(metrics), ""))
    if metric is None:
        raise UserError(
            f"--metric must be one of the evaluator's: {', '.join(metrics) or 'choose one that has metrics'}"
        )
    _sweep_of(request, [1.0], "report", whole.folder, runner)  # Fails now if there are too few items to split.

    typed = [point.setting("schedule.lam") for point in whole.points]
    wanted, tried = sorted({1.0, *(typed if len(typed) > 1 else (*GRID, *typed))}), set()
    sign, scores = 1 if metric.higher_is_better else -1, {}
    for number in range(1, REFINEMENTS + 2):
        search = _sweep_of(request, wanted, "search", whole.folder / "search" / f"round-{number}", runner)
        execute(search, request.launcher, runner)
        for lam, result in zip(wanted, results_of(search), strict=True):
            if not result.finished:
                raise UserError(f"the search failed at schedule.lam={lam}: {result.error()}")
            if math.isfinite(value := metric.value(result.scores.columns)):
                scores[lam] = value
        if not scores:
            raise UserError(f"no item of the search half has a {metric.name}; check the evaluator")
        tried |= set(wanted)
        best = max(scores, key=lambda lam: (sign * scores[lam], -abs(lam - 1)))
        order = sorted(tried)
        beside = order[max(order.index(best) - 1, 0) : order.index(best) + 2]
        wanted = sorted({round((best + lam) / 2, 4) for lam in beside} - tried)
        if not wanted:
            break

    final = _sweep_of(request, dict.fromkeys([1.0, best]), "report", whole.folder, runner)
    for point in final.points:
        point.metrics.sort(key=lambda other: other.name != metric.name)
    edge = " It lies at the edge of the search; widen that with schedule.lam=A,B,C." * (best in (order[0], order[-1]))
    final.notes.append(
        f"lam {best} was chosen for {metric.name} on {search.points[0].items} items, and is reported on "
        f"{final.points[0].items} others.{edge}"
    )
    execute(final, request.launcher, runner)
    return final, dict(sorted(scores.items()))
