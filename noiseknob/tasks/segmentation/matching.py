"""Matches predicted segments to true ones by the rules of panopticapi (Kirillov et al., arXiv:1801.00868)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from noiseknob.datasets.base import IdMap, Panoptic, Segment

VOID = 0
MAX_ID = 2**24 - 1  # As in COCO's PNGs.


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
    lengths = np.diff(starts, append=len(a))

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
