"""Merges an ensemble's id maps: pixels that most members keep together are a segment. See docs/ensembles.md.

All counts are integers, and ties go to the larger and then the upper piece. So neither the order of the members nor
their ids can change a segment.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from noiseknob.datasets.base import IdMap
from noiseknob.tasks.base import Merged
from noiseknob.tasks.segmentation.matching import VOID

Integers = NDArray[np.int64]
_PIECES_AT_ONCE = 2**14  # Bounds the memory for maps that are mostly noise.


class Pieces:
    """The members laid over one another. A piece is the pixels to which each member gives one id, the largest first."""

    def __init__(self, members: Sequence[IdMap]) -> None:
        self.shape = members[0].shape
        flat = [member.ravel() for member in members]
        changes = np.zeros(len(flat[0]), bool)
        changes[0] = True
        for ids in flat:
            changes[1:] |= ids[1:] != ids[:-1]
        starts = np.flatnonzero(changes)
        self._run_lengths = np.diff(starts, append=len(changes))

        runs = np.stack([ids.take(starts) for ids in flat])
        salt = np.random.default_rng(0).integers(2**64, size=len(members), dtype=np.uint64)
        _, first_run, piece = np.unique(salt @ runs.astype(np.uint64), return_index=True, return_inverse=True)
        area = np.bincount(piece, self._run_lengths).astype(np.int64)
        order = np.lexsort([first_run, -area])
        self._piece_of_run = np.argsort(order)[piece]
        self.area: Integers = area[order]
        self.ids = runs[:, first_run[order]]  # (members, pieces).

    def painted(self, ids: NDArray[Any]) -> IdMap:
        """The map in which each piece has the given id."""
        return np.repeat(ids[self._piece_of_run], self._run_lengths).reshape(self.shape)


class Ballots:
    """The segments of all members, numbered through, as sets of pieces."""

    def __init__(self, ids: NDArray[Any], area: Integers) -> None:
        """`ids` is (members, pieces), and each piece is in some segment."""
        self.area, self.labelled_by = area, np.count_nonzero(ids, axis=0)
        self.ids: list[int] = []  # Each segment's id in its own member.
        numbers = np.empty(ids.shape, np.int64)
        for member, row in enumerate(ids):
            own = np.unique(row[row != VOID])
            numbers[member] = len(self.ids) + np.searchsorted(own, row)
            self.ids += own.tolist()
        segments, ends = numbers.T[ids.T != VOID], np.append(0, np.cumsum(self.labelled_by))
        self.within = csr_array((np.ones_like(segments), segments, ends), (len(area), len(self.ids)))

    def overlaps(self, region: Integers) -> tuple[csr_array, Integers]:
        """Given each piece's region: the pixels that each region shares with each segment, and each region's area."""
        pixels = csr_array((self.area, region, np.arange(len(region) + 1)), (len(region), region.max() + 1))
        return pixels.T.tocsr() @ self.within, pixels.sum(0)

    def closest(self, overlaps: csr_array, area: Integers) -> Integers:
        """For each piece, the region whose pixels are in one segment with it most often. Empty regions drop out."""
        best, by_segment = [], overlaps.T.tocsr()
        for start in range(0, len(self.area), _PIECES_AT_ONCE):
            together = self.within[start : start + _PIECES_AT_ONCE] @ by_segment
            votes, rows = together.data / area[together.indices], together.indptr
            most = np.repeat(np.maximum.reduceat(votes, rows[:-1]), np.diff(rows))
            best.append(np.minimum.reduceat(np.where(votes == most, together.indices, len(area)), rows[:-1]))
        return _renumbered(np.concatenate(best))


def _renumbered(region: Integers) -> Integers:
    return (np.cumsum(np.bincount(region) > 0) - 1)[region]


def _first_regions(ballots: Ballots) -> Integers:
    """One grows from the largest piece of each segment."""
    by_segment = ballots.within.tocsc()
    cores = np.unique(by_segment.indices[by_segment.indptr[:-1]])
    return ballots.closest(ballots.within[cores], np.ones_like(cores))


def _joined(ballots: Ballots, region: Integers) -> Integers:
    """Joins regions while they are together in over half of the members that label the better labelled one."""
    while True:
        overlaps, area = ballots.overlaps(region)
        voters = overlaps.sum(1) / area
        pairs = (overlaps @ overlaps.T).tocoo()
        one, other = pairs.coords
        share = pairs.data / (area[one] * area[other]) / np.maximum(voters[one], voters[other])
        majorities = np.flatnonzero((one < other) & (share > 0.5))
        if not len(majorities):
            return region
        becomes = np.arange(len(area))
        busy: set[int] = set()
        for pair in sorted(majorities, key=lambda pair: (-share[pair], one[pair], other[pair])):
            if busy.isdisjoint(both := (one[pair], other[pair])):
                busy.update(both)
                becomes[other[pair]] = one[pair]
        region = _renumbered(becomes[region])


def _is_fringe(ballots: Ballots, region: Integers) -> NDArray[np.bool_]:
    """Whether a piece is labelled by under half as many members as the best labelled one of its region.

    With such pieces, a segment on a void background would be the union of the members' masks.
    """
    most = np.zeros(region.max() + 1, np.int64)
    np.maximum.at(most, region, ballots.labelled_by)
    return 2 * ballots.labelled_by < most[region]


def _votes(ballots: Ballots, region: Integers) -> list[list[int]]:
    """For each region, the ids of the members' segments that match it, by an IoU over 0.5."""
    overlaps, area = ballots.overlaps(region)
    pairs, segment_area = overlaps.tocoo(), overlaps.sum(0)
    regions, segments = pairs.coords
    matched = 3 * pairs.data > area[regions] + segment_area[segments]
    votes: list[list[int]] = [[] for _ in area]
    for number, segment in zip(regions[matched].tolist(), segments[matched].tolist(), strict=True):
        votes[number].append(ballots.ids[segment])
    return votes


def _names(votes: Sequence[Sequence[int]], members_ids: Sequence[int]) -> list[int]:
    """A region keeps the id that its voters mostly give it, unless one with more votes has taken that."""
    names: dict[int, int] = {}
    taken: set[int] = set()
    spare = itertools.filterfalse(set(members_ids).__contains__, itertools.count(1))
    for number in sorted(range(len(votes)), key=lambda number: -len(votes[number])):
        wishes = Counter(id_ for id_ in sorted(votes[number]) if id_ not in taken)
        names[number] = int(wishes.most_common(1)[0][0]) if wishes else next(spare)
        taken.add(names[number])
    return [names[number] for number in range(len(votes))]


def merge(members: Sequence[IdMap], vote_th: float) -> Merged:
    """`vote_th` only takes segments away: it moves no border."""
    pieces = Pieces(members)
    labelled = np.flatnonzero(pieces.ids.any(0))
    if not len(labelled):
        return Merged(members[0], {})
    ballots = Ballots(pieces.ids[:, labelled], pieces.area[labelled])
    region = _joined(ballots, _first_regions(ballots))
    region = ballots.closest(*ballots.overlaps(region))
    region = np.where(_is_fringe(ballots, region), 0, region + 1)

    votes = _votes(ballots, region)[1:]
    names = _names(votes, ballots.ids)
    shares = {name: len(voters) / len(members) for name, voters in zip(names, votes, strict=True)}
    confidence = {name: share for name, share in shares.items() if share >= vote_th}
    ids = np.zeros(len(pieces.area), np.promote_types(members[0].dtype, np.min_scalar_type(max(confidence, default=0))))
    ids[labelled] = np.array([VOID, *(name if name in confidence else VOID for name in names)])[region]
    return Merged(pieces.painted(ids), confidence)
