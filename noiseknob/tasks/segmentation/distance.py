"""How far apart id maps are: 100 less their PQ against each other."""

from collections.abc import Sequence
from itertools import combinations
from typing import ClassVar

from noiseknob.datasets.base import IdMap
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, Row
from noiseknob.tasks.segmentation.matching import VOID, overlaps


class SegmentDistance:
    """Neither map is the truth, so void excuses nothing: a segment that one of them lacks is a difference."""

    # PQ's denominator, tp + fp / 2 + fn / 2, is half the segments of both maps. As for PQ, items are pooled.
    metric: ClassVar = Metric(
        "diversity", True, {"segments": 0.5, "iou_sum": -1}, {"segments": 0.5}, scale=100, if_empty=0, digits=2
    )

    def rows(self, cases: Sequence[Case]) -> list[Row]:
        return [_over_pairs(case.outputs) for case in cases]


def _over_pairs(maps: Sequence[IdMap]) -> Row:
    segments, iou_sum = 0, 0.0
    for one, other in combinations(maps, 2):
        pairs, first, second = overlaps(one, other)
        segments += len(first.keys() - {VOID}) + len(second.keys() - {VOID})
        ious = [both / (first[a] + second[b] - both) for (a, b), both in pairs.items() if VOID not in (a, b)]
        iou_sum += sum(iou for iou in ious if iou > 0.5)
    return {"segments": segments, "iou_sum": iou_sum}
