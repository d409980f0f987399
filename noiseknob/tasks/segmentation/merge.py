"""Merges an ensemble's id maps into one, by voting on which pixels belong together. See docs/ensembles.md.

Terms:
    member: One id map of the ensemble.
    segment: The pixels with one non-void id in one member.
    piece: All pixels that have the same combination of ids across the members. No member separates them, so the
        merge works on pieces instead of pixels.
    region: A group of pieces, and a candidate for a segment of the merged map.

All counts are integers, and ties go to the larger piece, and then to the one that starts higher in the image. So
neither the order of the members nor their ids can change a merged segment.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from noiseknob.datasets.base import IdMap
from noiseknob.tasks.prediction import Prediction
from noiseknob.tasks.segmentation.matching import VOID

Integers = NDArray[np.int64]
_PIECES_AT_ONCE = 2**14  # Bounds the memory for maps that are mostly noise.


def merge(members: Sequence[IdMap], vote_th: float) -> Prediction:
    """Return the merged id map, and the confidence of each of its segments.

    Args:
        members: The id maps, all of one shape, with 0 for void.
        vote_th: The lowest confidence at which a region is kept. Its confidence is the share of members that have a
            segment that matches it. A higher threshold only removes segments, and moves no border.
    """
    pieces = Pieces(members)
    labelled = np.flatnonzero(pieces.ids.any(0))
    if not len(labelled):
        return Prediction(members[0], {})
    segments = MemberSegments(pieces.ids[:, labelled], pieces.area[labelled])

    # `region` holds the index of each labelled piece's region.
    region = _initial_regions(segments)
    region = _join_regions(segments, region)
    region = segments.assign_pieces(*segments.region_overlaps(region))
    region = np.where(_is_fringe(segments, region), 0, region + 1)  # Region 0 becomes void.

    votes = _matching_segment_ids(segments, region)[1:]
    region_ids = _choose_region_ids(votes, segments.ids)
    shares = {id_: len(voters) / len(members) for id_, voters in zip(region_ids, votes, strict=True)}
    confidence = {id_: share for id_, share in shares.items() if share >= vote_th}

    id_of_region = np.array([VOID, *(id_ if id_ in confidence else VOID for id_ in region_ids)])
    dtype = np.promote_types(members[0].dtype, np.min_scalar_type(max(confidence, default=0)))
    id_of_piece = np.zeros(len(pieces.area), dtype)
    id_of_piece[labelled] = id_of_region[region]
    return Prediction(pieces.to_id_map(id_of_piece), confidence)


class Pieces:
    """The pieces into which the members cut the image, the largest first.

    Attributes:
        shape: The shape of the id maps.
        area: The number of pixels in each piece.
        ids: The id that each member gives each piece, of the shape (members, pieces).
    """

    def __init__(self, members: Sequence[IdMap]) -> None:
        # Find the runs of consecutive pixels in which no member's id changes.
        self.shape = members[0].shape
        flat = [member.ravel() for member in members]
        changes = np.zeros(len(flat[0]), bool)
        changes[0] = True
        for ids in flat:
            changes[1:] |= ids[1:] != ids[:-1]
        starts = np.flatnonzero(changes)
        self._run_lengths = np.diff(starts, append=len(changes))

        # Runs with the same ids form a piece. They are grouped by a 64-bit hash of those ids.
        run_ids = np.stack([ids.take(starts) for ids in flat])
        multipliers = np.random.default_rng(0).integers(2**64, size=len(members), dtype=np.uint64)
        hashes = multipliers @ run_ids.astype(np.uint64)
        _, first_run, piece = np.unique(hashes, return_index=True, return_inverse=True)
        area = np.bincount(piece, self._run_lengths).astype(np.int64)
        order = np.lexsort([first_run, -area])
        self._piece_of_run = np.argsort(order)[piece]
        self.area: Integers = area[order]
        self.ids = run_ids[:, first_run[order]]

    def to_id_map(self, id_of_piece: NDArray[Any]) -> IdMap:
        """Return the id map in which each piece has the given id."""
        return np.repeat(id_of_piece[self._piece_of_run], self._run_lengths).reshape(self.shape)


class MemberSegments:
    """The segments of all members, numbered consecutively, each as a set of pieces.

    Args:
        ids: The id that each member gives each piece, of the shape (members, pieces). Every piece must be labelled,
            that is non-void, in at least one member.
        piece_area: The number of pixels in each piece.

    Attributes:
        ids: Each segment's id in its own member.
        label_count: For each piece, the number of members that label it.
        incidence: A sparse matrix (pieces, segments), with a 1 where the piece is part of the segment.
    """

    def __init__(self, ids: NDArray[Any], piece_area: Integers) -> None:
        self.piece_area, self.label_count = piece_area, np.count_nonzero(ids, axis=0)
        self.ids: list[int] = []
        segment_index = np.empty(ids.shape, np.int64)
        for member, row in enumerate(ids):
            member_ids = np.unique(row[row != VOID])
            segment_index[member] = len(self.ids) + np.searchsorted(member_ids, row)
            self.ids += member_ids.tolist()
        columns, row_starts = segment_index.T[ids.T != VOID], np.append(0, np.cumsum(self.label_count))
        self.incidence = csr_array((np.ones_like(columns), columns, row_starts), (len(piece_area), len(self.ids)))

    def region_overlaps(self, region: Integers) -> tuple[csr_array, Integers]:
        """Return the number of pixels that each region shares with each segment, and each region's area.

        `region` is each piece's region. The first result is a sparse matrix (regions, segments).
        """
        pixels = csr_array((self.piece_area, region, np.arange(len(region) + 1)), (len(region), region.max() + 1))
        return pixels.T.tocsr() @ self.incidence, pixels.sum(0)

    def assign_pieces(self, overlaps: csr_array, region_area: Integers) -> Integers:
        """Return for each piece the region that shares its segment in the most members.

        The number of members is averaged over the region's pixels, and a tie goes to the first region. Regions that
        get no piece are dropped, and the others are renumbered. The arguments are as `region_overlaps` returns them.
        """
        best_regions, by_segment = [], overlaps.T.tocsr()
        for start in range(0, len(self.piece_area), _PIECES_AT_ONCE):
            together = self.incidence[start : start + _PIECES_AT_ONCE] @ by_segment  # (pieces, regions).
            # The argmax of each row of that sparse matrix, after dividing by the regions' areas.
            votes, row_starts = together.data / region_area[together.indices], together.indptr
            most_votes = np.repeat(np.maximum.reduceat(votes, row_starts[:-1]), np.diff(row_starts))
            candidates = np.where(votes == most_votes, together.indices, len(region_area))
            best_regions.append(np.minimum.reduceat(candidates, row_starts[:-1]))
        return _renumber(np.concatenate(best_regions))


def _initial_regions(segments: MemberSegments) -> Integers:
    """Return each piece's region, with one region for each seed. The largest piece of each segment is a seed.

    Each piece is assigned to the seed that shares its segment in the most members.
    """
    by_segment = segments.incidence.tocsc()
    seeds = np.unique(by_segment.indices[by_segment.indptr[:-1]])  # A segment's first piece is its largest.
    return segments.assign_pieces(segments.incidence[seeds], np.ones_like(seeds))


def _join_regions(segments: MemberSegments, region: Integers) -> Integers:
    """Join pairs of regions that most members put in one segment, until none is left. Return each piece's region.

    "Most" means more than half of the members that label a region, for whichever of the two regions more members
    label. Numbers of members are averaged over the regions' pixels.
    """
    while True:
        overlaps, area = segments.region_overlaps(region)
        voters = overlaps.sum(1) / area
        pairs = (overlaps @ overlaps.T).tocoo()
        first, second = pairs.coords
        members_together = pairs.data / (area[first] * area[second])
        share = members_together / np.maximum(voters[first], voters[second])
        to_join = np.flatnonzero((first < second) & (share > 0.5))
        if not len(to_join):
            return region

        # Join the pairs with the highest share first, and each region at most once in a round.
        new_index = np.arange(len(area))
        joined: set[int] = set()
        for pair in sorted(to_join, key=lambda pair: (-share[pair], first[pair], second[pair])):
            if joined.isdisjoint(both := (first[pair], second[pair])):
                joined.update(both)
                new_index[second[pair]] = first[pair]
        region = _renumber(new_index[region])


def _is_fringe(segments: MemberSegments, region: Integers) -> NDArray[np.bool_]:
    """Return for each piece whether its `label_count` is less than half of the highest one in its region.

    Such pieces become void. Otherwise a segment on a void background would be the union of the members' masks.
    """
    highest_count = np.zeros(region.max() + 1, np.int64)
    np.maximum.at(highest_count, region, segments.label_count)
    return 2 * segments.label_count < highest_count[region]


def _matching_segment_ids(segments: MemberSegments, region: Integers) -> list[list[int]]:
    """Return for each region the ids of the members' segments that match it, with an IoU above 0.5.

    Each is one member's vote for the region, since at most one segment of a member can match.
    """
    overlaps, area = segments.region_overlaps(region)
    pairs, segment_area = overlaps.tocoo(), overlaps.sum(0)
    region_index, segment_index = pairs.coords
    matched = 3 * pairs.data > area[region_index] + segment_area[segment_index]  # IoU > 0.5, in integers.
    votes: list[list[int]] = [[] for _ in area]
    for index, segment in zip(region_index[matched].tolist(), segment_index[matched].tolist(), strict=True):
        votes[index].append(segments.ids[segment])
    return votes


def _choose_region_ids(votes: Sequence[Sequence[int]], member_ids: Sequence[int]) -> list[int]:
    """Return a distinct id for each region: the most common id among its votes that is still free.

    Regions with more votes choose first. A region with no free id among its votes gets one that no member uses.
    """
    chosen: dict[int, int] = {}
    taken: set[int] = set()
    unused_ids = itertools.filterfalse(set(member_ids).__contains__, itertools.count(1))
    for index in sorted(range(len(votes)), key=lambda index: -len(votes[index])):
        free_ids = Counter(id_ for id_ in sorted(votes[index]) if id_ not in taken)
        chosen[index] = int(free_ids.most_common(1)[0][0]) if free_ids else next(unused_ids)
        taken.add(chosen[index])
    return [chosen[index] for index in range(len(votes))]


def _renumber(region: Integers) -> Integers:
    """Return the region indices renumbered from 0 without gaps, in the same order."""
    return (np.cumsum(np.bincount(region) > 0) - 1)[region]
