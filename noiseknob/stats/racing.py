"""Racing: all entrants start on a few items, the items double, and those that are clearly behind drop out."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from noiseknob.stats.bootstrap import Interval

T = TypeVar("T")
FIRST_SIZE = 24  # No round is smaller: on fewer units, an interval is too unsure to drop anyone by.
MAX_ROUNDS = 6  # On a cluster, each round waits in the queue.


class Loss(NamedTuple, Generic[T]):
    leader: T
    size: int  # Of the round in which the entrant was last seen.


class Outcome(NamedTuple, Generic[T]):
    winner: T | None  # None if no entrant that was left had a score.
    losses: dict[T, Loss[T]]  # For each other entrant that had a score.


def round_sizes(units: int) -> list[int]:
    sizes = [units]
    while len(sizes) < MAX_ROUNDS and sizes[0] >= 2 * FIRST_SIZE:
        sizes.insert(0, math.ceil(sizes[0] / 2))
    return sizes


def race(
    entrants: Sequence[T],
    sizes: Sequence[int],
    scores: Callable[[Sequence[T], int], Mapping[T, float]],
    difference: Callable[[T, T, int], Interval],
    higher_is_better: bool,
) -> Outcome[T]:
    """Of equal entrants, the earlier wins.

    `scores` measures entrants on the first so many units. It leaves out those that fail, and gives NaN for those that
    need more units. `difference` is one entrant's score less another's on those units, paired.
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
        leader = max(scored, key=lambda entrant: sign * measured[entrant])
        for entrant in scored:
            if entrant != leader and (size == sizes[-1] or difference(entrant, leader, size).excludes_zero()):
                losses[entrant] = Loss(leader, size)
                running.remove(entrant)
        if running == [leader] or size == sizes[-1]:
            return Outcome(leader, losses)
    # Those that were ahead have failed since, so the others get their turn.
    return race(list(losses), sizes, scores, difference, higher_is_better) if losses else Outcome(None, {})
