"""Chooses settings on one half of the items, so that their gain can be reported on the other. See docs/tuning.md."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from noiseknob.analysis.rows import Row, describe
from noiseknob.errors import UserError
from noiseknob.files import write_json
from noiseknob.run.planning import SweepConfig, check_sweep
from noiseknob.run.runner import Runner
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.folder import lock_folder, move_sweep_to_replaced
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import TUNE_FILE, PointSpec, Sweep
from noiseknob.tune.grid import LAM, Config, Grid, config_of
from noiseknob.tune.race import Search, restrict_to_half

AsOverrides = Callable[[Mapping[str, Any]], list[str]]
REFINEMENTS = 2  # If only `lam` is searched: how often the midpoints on both sides of the best value are tried.


@dataclass
class Tuning:
    """The result of `tune`.

    Attributes:
        sweep: The sweep on the reporting half: the baseline, the best setting with `lam` at 1, and the winner.
        search: Every setting that was tried, with its scores on the search half.
        winner: The name of the chosen setting.
        without_lam: The name of the best setting with `lam` at 1, or None if none of those has a score.
        as_overrides: Converts settings to the overrides that a user would type.
    """

    sweep: Sweep
    search: Search
    winner: str
    without_lam: str | None
    as_overrides: AsOverrides

    def settings(self, name: str) -> dict[str, Any]:
        """Return the value of each searched key in the setting of this name."""
        return _settings(self.search.points[name], self.sweep.swept)

    def overrides(self) -> list[str]:
        """Return the chosen setting as overrides."""
        return self.as_overrides(self.settings(self.winner))

    def failures(self) -> list[str]:
        """Return a line for each setting that failed during the search."""
        errors = self.search.errors.items()
        return [f"{describe(self.settings(name))} failed, and was left out: {error}" for name, error in errors]

    def record(self) -> dict[str, Any]:
        """Return the content of `tune.json`."""
        search = self.search
        succeeded = [name for name in search.points if name not in search.errors]
        scores = {name: value for name in succeeded if math.isfinite(value := search.comparable_score(name))}
        worst_first = sorted(scores, key=scores.__getitem__, reverse=not search.metric.higher_is_better)
        best_by_lam = {search.points[name].setting(LAM): scores[name] for name in worst_first}
        return {
            "metric": search.metric.name,
            "lam": search.points[self.winner].setting(LAM),
            "search": sorted(best_by_lam.items()),
            "winner": self.settings(self.winner),
            "without_lam": self.without_lam and self.settings(self.without_lam),
            "baseline": self.sweep.baseline,
            "tried": [
                {"settings": self.settings(name), **search.last_result(name), "error": search.errors.get(name)}
                for name in search.points
            ],
            "overrides": self.overrides(),
        }


def _settings(point: PointSpec, keys: list[str]) -> dict[str, Any]:
    """Return the point's value of each of these keys."""
    return {key: point.setting(key) for key in keys}


def _metric(point: PointSpec, name: str | None) -> Metric:
    """Return the point's metric of this name, or its first for None. Raise UserError if there is no such metric."""
    metrics = {metric.name: metric for metric in point.metrics}
    if metric := metrics.get(name or next(iter(metrics), "")):
        return metric
    raise UserError(f"--metric must be one of the evaluator's: {', '.join(metrics) or 'choose one that has metrics'}")


def _refine_lam(search: Search, grid: Grid, winner: str) -> str:
    """Try the midpoints between the winner's `lam` and its neighbours, and return the name of the best setting.

    Midpoints are too close to the winner to drop out early, so they are scored on the whole search half at once.
    """
    for _ in range(REFINEMENTS):
        best = search.points[winner]
        lam, tried = best.setting(LAM), sorted(point.setting(LAM) for point in search.points.values())
        neighbours = tried[max(tried.index(lam) - 1, 0) : tried.index(lam) + 2]
        midpoints = sorted({round((lam + other) / 2, 4) for other in neighbours} - set(tried))
        if midpoints:
            entrants = search.add(grid.with_lam(best, midpoint) for midpoint in midpoints)
            winner = search.best([winner, *entrants], search.sizes[-1:]).winner or winner
    return winner


def _choose(search: Search, grid: Grid) -> tuple[str, str | None, list[str]]:
    """Run the search. Return the names of the winner and of the best setting with `lam` at 1, and any notes.

    The winner has `lam` at 1, unless another `lam` is significantly better.
    """
    winner = search.best(search.points, search.sizes).winner
    if winner is None and search.errors:
        name, error = next(iter(search.errors.items()))
        raise UserError(f"the search failed at {describe(_settings(search.points[name], grid.keys))}: {error}")
    if winner is None:
        raise UserError(f"the search half gives no {search.metric.name}; check the evaluator, or raise dataset.limit")
    if grid.keys == [LAM]:
        winner = _refine_lam(search, grid, winner)
    with_lam_1 = [name for name, point in search.points.items() if point.setting(LAM) == 1]
    if winner in with_lam_1:
        return winner, winner, []
    without_lam = search.best(with_lam_1, search.sizes).winner
    other_lams = {point.setting(LAM) for point in search.points.values()} - {1}
    lead = None if without_lam is None else search.doubtful_lead(winner, without_lam, len(other_lams))
    if winner in search.errors or without_lam in search.errors:  # It failed on items that only this test ran.
        return _choose(search, grid)
    if without_lam is None or lead is None:
        return winner, without_lam, []
    leader, metric = describe(_settings(search.points[winner], grid.keys)), search.metric
    note = (
        f"lam stays at 1. On the search half, {leader} changes {metric.name} by {lead.text(metric.digits)} from the "
        "best setting without it, which may be chance."
    )
    return without_lam, without_lam, [note]


def _report_sweep(request: SweepConfig, settings: list[Config], grid: Grid, runner: Runner) -> Sweep:
    """Return a checked sweep of these settings on the reporting half. The first setting is its baseline."""
    experiment = {key: value for key, value in request.experiment.items() if key not in ("verify", "plot")}
    points = [restrict_to_half(config, "report") for config in settings]
    sweep = check_sweep(replace(request, points=points, experiment=experiment), runner.components)
    return replace(sweep, swept=grid.keys, baseline=_settings(sweep.points[0], grid.keys))


def _choice_note(tuning: Tuning) -> str:
    """Return a note on what was chosen and on how many items, with a warning if its `lam` is at the edge."""
    search, chosen = tuning.search, tuning.settings(tuning.winner)
    note = (
        f"{describe(chosen)} was chosen for {search.metric.name} on {search.items} items, and is reported on "
        f"{tuning.sweep.points[0].items} others."
    )
    lams = {point.setting(LAM) for point in search.points.values()}
    if chosen[LAM] != 1 and chosen[LAM] in (min(lams), max(lams)):
        note += " Its lam lies at the edge of the search; widen that with schedule.lam=A,B,C."
    return note


def _lam_gain_note(tuning: Tuning) -> list[str]:
    """Return a note on what the winner gains over the best setting with `lam` at 1.

    The list is empty if there is no such gain to state, or if that setting is the baseline, so the table shows it.
    """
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
def tune(
    request: SweepConfig, metric_name: str | None, passes: int | None, as_overrides: AsOverrides, runner: Runner
) -> Iterator[Tuning]:
    """Choose the best setting on the search half, run it on the reporting half, and yield the result.

    The sweep's folder stays locked until the block ends.

    Args:
        request: The sweep whose points are the settings to search.
        metric_name: The metric to optimise, or None for the evaluator's first.
        passes: The most network passes that one item may take, or None for no limit.
        as_overrides: Converts settings to the overrides that a user would type.
        runner: Runs each round.
    """
    if passes is not None and passes < 1:
        raise UserError(f"--passes must be at least 1, not {passes}")
    requested = check_sweep(request, runner.components)
    grid, metric = Grid(requested, passes), _metric(requested.points[0], metric_name)
    search = Search(request, grid.settings(), metric, runner)
    _report_sweep(request, [grid.baseline()], grid, runner)  # Fails now if there are too few items to split.

    with lock_folder(requested):
        move_sweep_to_replaced(requested.folder)
        winner, without_lam, notes = _choose(search, grid)
        chosen = [config_of(search.points[name]) for name in (without_lam, winner) if name]
        sweep = _report_sweep(request, [grid.baseline(), *chosen], grid, runner)
        for point in sweep.points:
            point.metrics.sort(key=lambda other: other.name != metric.name)
        tuning = Tuning(sweep, search, winner, without_lam, as_overrides)
        sweep.notes += [_choice_note(tuning), *notes, *tuning.failures()]
        write_json(sweep.folder / TUNE_FILE, tuning.record())  # Jobs may outlive this command, and `report` needs it.
        runner.execute(sweep, request.launcher)
        sweep.notes += _lam_gain_note(tuning)
        sweep.save()
        yield tuning
