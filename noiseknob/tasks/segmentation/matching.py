"""Matches predicted segments to true ones by the rules of panopticapi (Kirillov et al., arXiv:1801.00868)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import IdMap, Panoptic, Picture, Segment

VOID = 0
MAX_ID = 2**24 - 1  # As in COCO's PNGs.
_IS_RED = np.tile([True, False, False], 2**15)  # For a strip of pixels that stays in the CPU's cache.


class Overlaps(NamedTuple):
    """Pixel counts: for each pair of ids that meet, and for each id of either map."""

    pairs: dict[tuple[int, int], int]
    first: dict[int, int]
    second: dict[int, int]


def overlaps(first: IdMap, second: IdMap) -> Overlaps:
    """Counts runs of equal pixels, of which a segmentation has about a hundred times fewer than pixels."""
    a, b = first.ravel(), second.ravel()
    changes = np.empty(len(a), bool)
    np.not_equal(a[1:], a[:-1], out=changes[1:])
    changes[1:] |= b[1:] != b[:-1]
    changes[::0xFFFF] = True
    starts = np.flatnonzero(changes)
    one_ids, other_ids = a.take(starts).astype(np.uint64), b.take(starts).astype(np.uint64)
    if (one_ids | other_ids).max() > MAX_ID:
        raise ValueError(f"segment ids must lie between 0 and {MAX_ID}")
    return _count_runs(one_ids, other_ids, np.diff(starts, append=len(a)))


def _run_starts(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> NDArray[np.intp]:
    """In two strips of RGB bytes, where a pixel begins that is the first, or differs from the last in either."""
    differs = a[3:] != a[:-3]
    differs |= b[3:] != b[:-3]
    starts = np.empty(len(a) - 2, bool)
    np.bitwise_or(differs[:-2], differs[1:-1], out=starts[3:])
    starts[3:] |= differs[2:]
    starts[0] = True
    starts &= _IS_RED[: len(starts)]
    return starts.nonzero()[0]


def _ids_at(colours: NDArray[np.uint8], offsets: NDArray[np.intp]) -> NDArray[np.uint64]:
    """The ids whose three bytes begin at these offsets, of which the first is 0."""
    words = np.ndarray(len(colours) - 3, "<u4", colours, strides=(1,))
    ids = np.empty(len(offsets), np.uint64)
    ids[0], ids[1:] = int.from_bytes(colours[:3].tobytes(), "little"), words[offsets[1:] - 1] >> 8
    return ids


def colour_overlaps(first: Picture, second: Picture) -> Overlaps:
    """`overlaps` of two maps in COCO's colours, without making an id of every pixel."""
    a, b = first.ravel(), second.ravel()
    strips = (slice(start, start + len(_IS_RED)) for start in range(0, len(a), len(_IS_RED)))
    offsets = np.concatenate([strip.start + _run_starts(a[strip], b[strip]) for strip in strips])
    return _count_runs(_ids_at(a, offsets), _ids_at(b, offsets), np.diff(offsets, append=len(a)) // 3)


def _count_runs(one_ids: NDArray[np.uint64], other_ids: NDArray[np.uint64], lengths: NDArray[np.intp]) -> Overlaps:
    # A run as 24 + 24 + 16 bits, both ids and the length: sorting numbers is five times as fast as an argsort.
    runs = np.sort(one_ids << 40 | other_ids << 16 | lengths.view(np.uint64))
    pairs = runs >> 16
    firsts = np.flatnonzero(np.append(True, pairs[1:] != pairs[:-1]))

    result = Overlaps({}, {}, {})
    for pair, count in zip(pairs[firsts].tolist(), np.add.reduceat(runs & 0xFFFF, firsts).tolist(), strict=True):
        one, other = pair >> 24, pair & MAX_ID
        result.pairs[one, other] = count
        result.first[one] = result.first.get(one, 0) + count
        result.second[other] = result.second.get(other, 0) + count
    return result


@dataclass
class Matching:
    matched: list[tuple[int, int, float]]  # True id, predicted id, IoU.
    missed: list[int]
    false: list[int]
    ignored: list[int]  # Predictions that lie mostly on void or on a crowd.


def match(truth: Panoptic, prediction: Panoptic, counts: Overlaps, class_agnostic: bool = True) -> Matching:
    """`counts` is `overlaps(truth.ids, prediction.ids)`."""
    return match_segments(truth.segments, prediction.segments, counts, class_agnostic)


def match_segments(
    truth: Mapping[int, Segment], prediction: Mapping[int, Segment], counts: Overlaps, class_agnostic: bool
) -> Matching:
    pairs, true_area, predicted_area = counts
    matched = []
    for (true_id, predicted_id), shared in pairs.items():
        if 2 * shared <= true_area[true_id] or VOID in (true_id, predicted_id) or truth[true_id].crowd:
            continue
        if class_agnostic or truth[true_id].category == prediction[predicted_id].category:
            union = true_area[true_id] + predicted_area[predicted_id] - shared - pairs.get((VOID, predicted_id), 0)
            if 2 * shared > union:
                matched.append((true_id, predicted_id, shared / union))

    found, used = {pair[0] for pair in matched}, {pair[1] for pair in matched}
    missed = [id_ for id_, segment in truth.items() if not segment.crowd and id_ not in found]
    # Only a category's last-listed crowd excuses a prediction. It is a quirk, but every published number has it.
    crowds = {class_agnostic or segment.category: id_ for id_, segment in truth.items() if segment.crowd}
    result = Matching(matched, missed, [], [])
    for id_, segment in prediction.items():
        if id_ not in used:
            crowd = crowds.get(class_agnostic or segment.category, -1)
            excused = pairs.get((VOID, id_), 0) + pairs.get((crowd, id_), 0)
            (result.ignored if 2 * excused > predicted_area[id_] else result.false).append(id_)
    return result
