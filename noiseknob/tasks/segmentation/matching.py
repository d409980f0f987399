"""Matches predicted segments to true ones by the rules of panopticapi (Kirillov et al., arXiv:1801.00868)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from noiseknob.datasets.base import MAX_ID, IdMap, Panoptic, Segment

VOID = 0


class Overlaps(NamedTuple):
    """The pixel counts of two id maps.

    Attributes:
        pairs: The size of the intersection, for each pair of ids that overlap.
        first: The area of each id in the first map.
        second: The area of each id in the second map.
    """

    pairs: dict[tuple[int, int], int]
    first: dict[int, int]
    second: dict[int, int]


def overlaps(first: IdMap, second: IdMap) -> Overlaps:
    """Return the intersections and areas of the ids in two maps of one shape, void included.

    It counts runs of equal pixels, which in a segmentation are about a hundred times fewer than the pixels.
    """
    a, b = first.ravel(), second.ravel()
    changes = np.empty(len(a), bool)
    np.not_equal(a[1:], a[:-1], out=changes[1:])
    changes[1:] |= b[1:] != b[:-1]
    changes[::0xFFFF] = True  # Split long runs, so that each length fits in 16 bits.
    starts = np.flatnonzero(changes)
    first_ids, second_ids = a.take(starts).astype(np.uint64), b.take(starts).astype(np.uint64)
    if (first_ids | second_ids).max() > MAX_ID:
        raise ValueError(f"segment ids must lie between 0 and {MAX_ID}")
    lengths = np.diff(starts, append=len(a))

    # Pack each run's two ids and its length into 24 + 24 + 16 bits. Sorting those is five times as fast as an argsort.
    runs = np.sort(first_ids << 40 | second_ids << 16 | lengths.view(np.uint64))
    pairs = runs >> 16
    pair_starts = np.flatnonzero(np.append(True, pairs[1:] != pairs[:-1]))
    pixel_counts = np.add.reduceat(runs & 0xFFFF, pair_starts)

    result = Overlaps({}, {}, {})
    for pair, count in zip(pairs[pair_starts].tolist(), pixel_counts.tolist(), strict=True):
        first_id, second_id = pair >> 24, pair & MAX_ID
        result.pairs[first_id, second_id] = count
        result.first[first_id] = result.first.get(first_id, 0) + count
        result.second[second_id] = result.second.get(second_id, 0) + count
    return result


@dataclass
class Matching:
    """The outcome of matching one image's predicted segments to its true ones.

    Attributes:
        matched: The true id, the predicted id and the IoU of each true positive.
        missed: The true ids of the false negatives.
        false: The predicted ids of the false positives.
        ignored: The ids of unmatched predictions that lie mostly on void or on a crowd.
    """

    matched: list[tuple[int, int, float]]
    missed: list[int]
    false: list[int]
    ignored: list[int]


def match(truth: Panoptic, prediction: Panoptic, counts: Overlaps, class_agnostic: bool = True) -> Matching:
    """Match the segments of a prediction to the true ones. `counts` is `overlaps(truth.ids, prediction.ids)`."""
    return match_segments(truth.segments, prediction.segments, counts, class_agnostic)


def match_segments(
    truth: Mapping[int, Segment], prediction: Mapping[int, Segment], counts: Overlaps, class_agnostic: bool
) -> Matching:
    """Match predicted segments to true ones at an IoU above 0.5, given the overlaps of their id maps.

    Pixels that are void in the ground truth are left out of the union, and crowds are never matched. Unless
    `class_agnostic` is set, matching segments must have the same category.
    """
    pairs, true_area, predicted_area = counts
    matched = []
    for (true_id, predicted_id), shared in pairs.items():
        if 2 * shared <= true_area[true_id] or VOID in (true_id, predicted_id) or truth[true_id].crowd:
            continue
        if class_agnostic or truth[true_id].category == prediction[predicted_id].category:
            union = true_area[true_id] + predicted_area[predicted_id] - shared - pairs.get((VOID, predicted_id), 0)
            if 2 * shared > union:
                matched.append((true_id, predicted_id, shared / union))

    matched_true, matched_predicted = {pair[0] for pair in matched}, {pair[1] for pair in matched}
    missed = [id_ for id_, segment in truth.items() if not segment.crowd and id_ not in matched_true]
    # Only the last-listed crowd of a category can make a prediction ignored. This quirk of panopticapi is in every
    # published number. With `class_agnostic`, all segments share the key True.
    crowds = {class_agnostic or segment.category: id_ for id_, segment in truth.items() if segment.crowd}
    result = Matching(matched, missed, [], [])
    for id_, segment in prediction.items():
        if id_ not in matched_predicted:
            crowd = crowds.get(class_agnostic or segment.category, -1)
            on_void_or_crowd = pairs.get((VOID, id_), 0) + pairs.get((crowd, id_), 0)
            if 2 * on_void_or_crowd > predicted_area[id_]:
                result.ignored.append(id_)
            else:
                result.false.append(id_)
    return result
