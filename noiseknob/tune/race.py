"""Races settings on the search half of the items: the items double each round, and clear losers drop out.

Sizes count units. A unit is an item, or a group of items that are resampled together, such as a prompt's images.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from noiseknob.analysis.rows import Row
from noiseknob.analysis.verdicts import MIN_UNITS, sign_of
from noiseknob.run.planning import SweepConfig, check_sweep
from noiseknob.run.point import with_setting
from noiseknob.run.runner import Runner
from noiseknob.stats.bootstrap import NO_INTERVAL, Interval
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.tune.grid import LAM, Config, config_of
from noiseknob.tune.leads import paired_lead

T = TypeVar("T")
FIRST_SIZE = 24  # The smallest round, if there are several. On fewer units, intervals are too unreliable.
MAX_ROUNDS = 6  # On a cluster, each round waits in the queue.


class Loss(NamedTuple, Generic[T]):
    """The leader that an entrant lost to, and the size of the round in which it dropped out."""

    leader: T
    size: int


class Outcome(NamedTuple, Generic[T]):
    """The result of a race."""

    winner: T | None  # None if no remaining entrant had a score.
    losses: dict[T, Loss[T]]  # For each other entrant that had a score.


def round_sizes(units: int) -> list[int]:
    """Return the number of units in each round. It about doubles from round to round, and ends at `units`."""
    sizes = [units]
    while len(sizes) < MAX_ROUNDS and sizes[0] >= 2 * FIRST_SIZE:
        sizes.insert(0, math.ceil(sizes[0] / 2))
    return sizes


def is_ahead(lead: Interval, sign: int) -> bool:
    """Return whether a difference is a significant gain. `sign` is 1 if higher is better, and otherwise -1."""
    return lead.excludes_zero() and sign * lead.value > 0


def race(
    entrants: Sequence[T],
    sizes: Sequence[int],
    scores: Callable[[Sequence[T], int], Mapping[T, float]],
    difference: Callable[[T, T, int], Interval],
    higher_is_better: bool,
) -> Outcome[T]:
    """Find the best entrant, dropping after each round those that are significantly behind the leader.

    Args:
        entrants: The candidates. A tie goes to the earlier one.
        sizes: The number of units in each round.
        scores: Scores entrants on the first `size` units. It leaves out those that fail, and gives NaN for those that
            need more units.
        difference: Returns the first entrant's score minus the second's on `size` units, with a paired interval.
        higher_is_better: The direction of the score.
    """
    running, sign = list(entrants), 1 if higher_is_better else -1
    losses: dict[T, Loss[T]] = {}
    for size in sizes:
        measured = scores(running, size)
        running = [entrant for entrant in running if entrant in measured]
        scored = [entrant for entrant in running if not math.isnan(measured[entrant])]
        if not running:
            break
        if not scored:
            continue
        leader = scored[0]
        for entrant in scored[1:]:  # Their own scores cannot be ranked, since they may be over different items.
            if sign * difference(entrant, leader, size).value > 0:
                leader = entrant
        for entrant in scored:
            if entrant != leader and (size == sizes[-1] or is_ahead(difference(leader, entrant, size), sign)):
                losses[entrant] = Loss(leader, size)
                running.remove(entrant)
        if running == [leader] or size == sizes[-1]:
            return Outcome(leader, losses)
    # The entrants that were ahead have since failed, so race those that dropped out again.
    return race(list(losses), sizes, scores, difference, higher_is_better) if losses else Outcome(None, {})


def doubtful_lead(
    lead: Callable[[int, int], Interval], sizes: Sequence[int], start: int, candidates: int, sign: int
) -> Interval | None:
    """Return a lead on all the units if it may be chance, or else None.

    A lead that is clear on fewer units, by a stricter test, needs no more of them.

    Args:
        lead: Maps a size and a number of comparisons to the lead, with an interval that holds for all of those.
        sizes: The number of units in each round.
        start: The size to try first.
        candidates: How many entrants the leader was picked from.
        sign: 1 if higher is better, and otherwise -1.
    """
    for size in sizes[sizes.index(start) :]:
        found = lead(size, candidates * (1 if size == sizes[-1] else len(sizes)))
        if is_ahead(found, sign) and found.units >= MIN_UNITS:
            return None
    return found


def restrict_to_half(config: Config, part: str, size: int | None = None) -> Config:
    """Return the config restricted to the `"search"` or `"report"` half, or to the first `size` units of it."""
    return with_setting(with_setting(config, "dataset.part", part), "dataset.part_size", size)


class Search:
    """Races settings by running each round as a sweep under `search/`, and keeps their scores.

    A setting is identified by the name of its point on the whole search half.

    Attributes:
        points: The point of each setting, by name.
        errors: Why each failed setting failed, by name.
        rounds: The number of sweeps run so far.
        items: The number of items in the search half.
        sizes: The number of units in each round.
    """

    def __init__(self, request: SweepConfig, settings: Iterable[Config], metric: Metric, runner: Runner) -> None:
        self.request, self.metric, self.runner = replace(request, controls=False, experiment={}), metric, runner
        self.points: dict[str, PointSpec] = {}
        self.errors: dict[str, str] = {}
        self.rounds = 0
        self._rows: dict[str, dict[int, Row]] = {}  # For each setting, by the size of the round.
        self._losses: dict[str, Loss[str]] = {}
        first = self.points[self.add(settings)[0]]
        items = runner.components.point(first.config).items
        self.items = len(items.ids)
        self.sizes = round_sizes(len({items.group(id_) for id_ in items.ids}))

    def add(self, settings: Iterable[Config]) -> list[str]:
        """Check the settings, add them to `points`, and return their names."""
        points = self._sweep(settings, None, self.request.paths.out).points
        self.points |= {point.name: point for point in points}
        return [point.name for point in points]

    def best(self, names: Iterable[str], sizes: Sequence[int]) -> Outcome[str]:
        """Race these settings over rounds of these sizes. A tie goes to fewer passes, then to the `lam` nearer 1."""
        entrants = sorted(names, key=lambda name: (self.points[name].passes, abs(self.points[name].setting(LAM) - 1)))
        outcome = race(entrants, sizes, self._scores, self._difference, self.metric.higher_is_better)
        self._losses = outcome.losses | self._losses
        return outcome

    def last_result(self, name: str) -> dict[str, Any]:
        """Return the `items` and the `score` of the largest round that a setting finished."""
        if not (rows := self._rows.get(name)):
            return {"items": 0, "score": None}
        score = rows[max(rows)].value(self.metric)
        return {"items": rows[max(rows)].point.items, "score": None if math.isnan(score) else score}

    def comparable_score(self, name: str) -> float:
        """Return a setting's score on a scale shared with the winner, or NaN if it has none.

        A setting that dropped out was scored on fewer items. It gets the comparable score of the setting that beat it,
        plus their difference in that round.
        """
        loss = self._losses.get(name)
        if loss is None or loss.leader in self.errors:
            return math.nan if (score := self.last_result(name)["score"]) is None else score
        return self.comparable_score(loss.leader) + self._difference(name, loss.leader, loss.size).value

    def doubtful_lead(self, name: str, other: str, candidates: int) -> Interval | None:
        """Return a setting's lead over another on the search half if that may be chance, or else None.

        The setting was picked from so many `candidates`. A metric that never has an interval gives None too.
        """

        def lead(size: int, comparisons: int) -> Interval:
            both_finished = len(self._scores([name, other], size)) == 2
            return self._difference(name, other, size, comparisons) if both_finished else NO_INTERVAL

        start = max(self._rows[name].keys() & self._rows[other].keys(), default=self.sizes[0])
        found = doubtful_lead(lead, self.sizes, start, candidates, sign_of(self.metric))
        last_row = self._rows[name][max(self._rows[name])]
        return None if self.metric.over_set and last_row.set_score(self.metric).by_item is None else found

    def _sweep(self, settings: Iterable[Config], size: int | None, folder: Path) -> Sweep:
        """Return a checked sweep of the settings on `size` units of the search half, or on all of it for None."""
        points = [restrict_to_half(config, "search", size) for config in settings]
        paths = replace(self.request.paths, out=folder)
        return check_sweep(replace(self.request, points=points, paths=paths), self.runner.components)

    def _scores(self, names: Sequence[str], size: int) -> dict[str, float]:
        """Return the score of each setting that has not failed, first running those not yet run at this size."""
        if new := [name for name in names if name not in self.errors and size not in self._rows.get(name, ())]:
            self.rounds += 1
            folder = self.request.paths.out / "search" / f"round-{self.rounds}"
            settings = [config_of(self.points[name]) for name in new]
            sweep = self._sweep(settings, None if size == self.sizes[-1] else size, folder)
            self.runner.execute(sweep, self.request.launcher)
            for name, result in zip(new, results_of(sweep), strict=True):
                if result.finished:
                    self._rows.setdefault(name, {})[size] = Row([result], {})
                else:
                    self.errors[name] = result.error() or "its job left no result"
        return {name: self._rows[name][size].value(self.metric) for name in names if name not in self.errors}

    def _difference(self, name: str, other: str, size: int, comparisons: int = 1) -> Interval:
        return paired_lead(self._rows[name][size], self._rows[other][size], self.metric, comparisons)
