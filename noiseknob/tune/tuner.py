"""Chooses settings on one half of the items, so that their gain can be reported on the other. See docs/tuning.md."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from noiseknob.analysis.rows import Row, describe
from noiseknob.errors import UserError
from noiseknob.run.planning import SweepConfig, check_sweep
from noiseknob.run.runner import Runner
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.folder import claim, set_aside
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.tune.grid import LAM, Config, Grid, config_of
from noiseknob.tune.race import Search, on_half

REFINEMENTS = 2  # Where `lam` alone is searched. Each tries the midpoints on both sides of the best value so far.


@dataclass
class Tuning:
    sweep: Sweep  # On the reporting half: the baseline, the best setting with `lam` at 1, and the winner.
    search: Search
    winner: str
    without_lam: str | None

    def settings(self, name: str) -> dict[str, Any]:
        return _settings(self.search.points[name], self.sweep.swept)

    def failures(self) -> list[str]:
        errors = self.search.errors.items()
        return [f"{describe(self.settings(name))} failed, and was left out: {error}" for name, error in errors]

    def record(self) -> dict[str, Any]:
        """The content of tune.json."""
        search = self.search
        sound = [name for name in search.points if name not in search.errors]
        standings = {name: value for name in sound if not math.isnan(value := search.standing(name))}
        worst_first = sorted(standings, key=standings.__getitem__, reverse=not search.metric.higher_is_better)
        by_lam = {search.points[name].setting(LAM): standings[name] for name in worst_first}
        return {
            "metric": search.metric.name,
            "lam": search.points[self.winner].setting(LAM),
            "search": sorted(by_lam.items()),
            "winner": self.settings(self.winner),
            "without_lam": self.without_lam and self.settings(self.without_lam),
            "baseline": self.sweep.baseline,
            "tried": [
                {"settings": self.settings(name), **search.reached(name), "error": search.errors.get(name)}
                for name in search.points
            ],
        }


def _settings(point: PointSpec, keys: list[str]) -> dict[str, Any]:
    return {key: point.setting(key) for key in keys}


def _metric(point: PointSpec, name: str | None) -> Metric:
    metrics = {metric.name: metric for metric in point.metrics}
    if metric := metrics.get(name or next(iter(metrics), "")):
        return metric
    raise UserError(f"--metric must be one of the evaluator's: {', '.join(metrics) or 'choose one that has metrics'}")


def _refined(search: Search, grid: Grid, winner: str) -> str:
    """Midpoints are too near the best to drop out early, so they start on the whole half."""
    for _ in range(REFINEMENTS):
        best = search.points[winner]
        lam, tried = best.setting(LAM), sorted(point.setting(LAM) for point in search.points.values())
        beside = tried[max(tried.index(lam) - 1, 0) : tried.index(lam) + 2]
        midpoints = sorted({round((lam + other) / 2, 4) for other in beside} - set(tried))
        if midpoints:
            entrants = search.enter(grid.with_lam(best, midpoint) for midpoint in midpoints)
            winner = search.best([winner, *entrants], search.sizes[-1:]).winner or winner
    return winner


def _choose(search: Search, grid: Grid) -> tuple[str, str | None]:
    """The winner, and the best setting with `lam` at 1."""
    winner = search.best(search.points, search.sizes).winner
    if winner is None and search.errors:
        name, error = next(iter(search.errors.items()))
        raise UserError(f"the search failed at {describe(_settings(search.points[name], grid.keys))}: {error}")
    if winner is None:
        raise UserError(f"the search half gives no {search.metric.name}; check the evaluator, or raise dataset.limit")
    if grid.keys == [LAM]:
        winner = _refined(search, grid, winner)
    at_1 = [name for name, point in search.points.items() if point.setting(LAM) == 1]
    return winner, winner if winner in at_1 else search.best(at_1, search.sizes).winner


def _report_sweep(request: SweepConfig, settings: list[Config], grid: Grid, runner: Runner) -> Sweep:
    """The first setting is the baseline."""
    experiment = {key: value for key, value in request.experiment.items() if key not in ("verify", "plot")}
    points = [on_half(config, "report") for config in settings]
    sweep = check_sweep(replace(request, points=points, experiment=experiment), runner.components)
    return replace(sweep, swept=grid.keys, baseline=_settings(sweep.points[0], grid.keys))


def _choice_note(tuning: Tuning) -> str:
    search, chosen = tuning.search, tuning.settings(tuning.winner)
    note = (
        f"{describe(chosen)} was chosen for {search.metric.name} on {search.items} items, and is reported on "
        f"{tuning.sweep.points[0].items} others."
    )
    lams = {point.setting(LAM) for point in search.points.values()}
    if len(lams) > 1 and chosen[LAM] in (min(lams), max(lams)):
        note += " Its lam lies at the edge of the search; widen that with schedule.lam=A,B,C."
    return note


def _share_of_lam(tuning: Tuning) -> list[str]:
    """A note, unless the table's differences from the baseline say as much."""
    rows = {repr(_settings(r.point, tuning.sweep.swept)): Row([r], {}) for r in results_of(tuning.sweep)}
    if tuning.without_lam in (None, tuning.winner) or tuning.settings(tuning.without_lam) == tuning.sweep.baseline:
        return []
    metric, other = tuning.search.metric, tuning.settings(tuning.without_lam)
    gain = rows[repr(tuning.settings(tuning.winner))].differences(rows[repr(other)], [metric]).get(metric.name)
    if not (gain and gain.text(metric.digits)):
        return []
    return [
        f"lam changes {metric.name} by {gain.text(metric.digits)} from the best setting without it, {describe(other)}."
    ]


@contextlib.contextmanager
def tune(request: SweepConfig, metric_name: str | None, passes: int | None, runner: Runner) -> Iterator[Tuning]:
    """Gives the finished tuning while its folder is still claimed."""
    if passes is not None and passes < 1:
        raise UserError(f"--passes must be at least 1, not {passes}")
    asked = check_sweep(request, runner.components)
    grid, metric = Grid(asked, passes), _metric(asked.points[0], metric_name)
    search = Search(request, grid.settings(), metric, runner)
    _report_sweep(request, [grid.baseline()], grid, runner)  # Fails now if there are too few items to split.

    with claim(asked):
        set_aside(asked.folder)
        winner, without_lam = _choose(search, grid)
        chosen = [config_of(search.points[name]) for name in (without_lam, winner) if name]
        sweep = _report_sweep(request, [grid.baseline(), *chosen], grid, runner)
        for point in sweep.points:
            point.metrics.sort(key=lambda other: other.name != metric.name)
        tuning = Tuning(sweep, search, winner, without_lam)
        sweep.notes += [_choice_note(tuning), *tuning.failures()]
        runner.execute(sweep, request.launcher)
        sweep.notes += _share_of_lam(tuning)
        sweep.save()
        yield tuning
