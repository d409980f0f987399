"""Matches predicted segments to true ones by the rules of panopticapi (Kirillov et al., arXiv:1801.00868)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import IdMap, Panoptic, Picture, Segment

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
    return _count_runs(one_ids, other_ids, np.diff(starts, append=len(a)))


def _changed_bytes(colours: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A bit for each byte of RGB after the first pixel: whether the pixel before has another there."""
    return np.packbits(colours[3:] != colours[:-3], bitorder="little")


def _changed_pixels(changed: NDArray[np.uint8]) -> NDArray[np.intp]:
    """The pixels with any of their three bits set. Going by blocks of eight keeps NumPy off its slow, sparse path."""
    padded = np.append(changed, np.zeros(3, np.uint8))
    blocks = np.ndarray((len(padded) - 1) // 3, "<u4", padded, strides=(3,)) & np.uint32(0xFFFFFF)
    busy = (blocks != 0).nonzero()[0]
    bits = blocks.take(busy)
    bits = (bits | bits >> 1 | bits >> 2) & 0o11111111  # Every third bit stands for its pixel.
    bits = (bits | bits >> 2) & 0o03030303  # These three steps push them together into one byte.
    bits = (bits | bits >> 4) & 0o00170017
    bits = (bits | bits >> 8).astype(np.uint8)
    found = np.unpackbits(bits, bitorder="little").view(bool).nonzero()[0]
    return busy.take(found >> 3) << 3 | found & 7


def _run_ids(colours: NDArray[np.uint8], offsets: NDArray[np.intp]) -> NDArray[np.uint64]:
    """The first pixel's id, and those in the three bytes after each offset."""
    words = np.ndarray(len(colours) - 3, "<u4", colours, strides=(1,))
    ids = np.empty(1 + len(offsets), np.uint64)
    ids[0], ids[1:] = int.from_bytes(colours[:3].tobytes(), "little"), words[offsets] >> 8
    return ids


def colour_overlaps(first: Picture, second: Picture) -> Overlaps:
    """`overlaps` of two maps in COCO's colours, without making an id of every pixel."""
    a, b = first.ravel(), second.ravel()
    changed = _changed_bytes(a) | _changed_bytes(b)
    changed[:: 3 * 2**12] |= 1  # A run's length must fit 16 bits.
    starts = _changed_pixels(changed) + 1
    offsets, lengths = 3 * starts - 1, np.diff(np.concatenate([[0], starts, [len(a) // 3]]))
    return _count_runs(_run_ids(a, offsets), _run_ids(b, offsets), lengths)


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
