"""Measures how well id maps agree with each other, for `evaluator=consistency` and `evaluator=diversity`."""

from itertools import combinations

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.base import CleanComparison, PairwiseEvaluator
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.segmentation.matching import VOID, overlaps


class SegmentConsistency(CleanComparison):
    """Measures how well the id maps for a clean and a hazy image agree, as mean IoU and Dice.

    Ids are arbitrary, so each segment of either map is paired with the other map's segment of highest IoU. The pooled
    metrics only compare which pixels are labelled and which are void, whatever their segment.
    """

    metrics = (
        Metric("miou", True, {"iou_sum": 1}, {"segments": 1}),
        Metric("dice", True, {"dice_sum": 1}, {"segments": 1}),
        Metric("pooled_iou", True, {"both": 1}, {"either": 1}),
        Metric("pooled_dice", True, {"both": 2}, {"either": 1, "both": 1}),
    )

    def score(self, case: Case) -> ItemScores:
        assert case.clean_output is not None
        pairs, clean_area, hazy_area = overlaps(case.clean_output, case.output)
        areas = clean_area, hazy_area  # Side 0 and side 1.
        best_iou = {(side, id_): 0.0 for side, area in enumerate(areas) for id_ in area if id_ != VOID}
        labelled = {pair: shared for pair, shared in pairs.items() if VOID not in pair}
        for (clean, hazy), shared in labelled.items():
            iou = shared / (clean_area[clean] + hazy_area[hazy] - shared)
            best_iou[0, clean], best_iou[1, hazy] = max(best_iou[0, clean], iou), max(best_iou[1, hazy], iou)
        return {
            "segments": len(best_iou),
            "iou_sum": sum(best_iou.values()),
            "dice_sum": sum(2 * iou / (1 + iou) for iou in best_iou.values()),
            "both": sum(labelled.values()),
            "either": case.output.size - pairs.get((VOID, VOID), 0),
        }


class SegmentDiversity(PairwiseEvaluator):
    """Measures diversity as 100 minus the PQ between pairs of an item's samples.

    Neither sample is ground truth, so a segment that lies on the other's void counts as unmatched.
    """

    # PQ's denominator, tp + fp / 2 + fn / 2, is half the number of segments in both maps. Items are pooled, as in PQ.
    metrics = (
        Metric("diversity", True, {"segments": 0.5, "iou_sum": -1}, {"segments": 0.5}, scale=100, if_empty=0, digits=2),
    )

    def score(self, case: Case) -> ItemScores:
        segments, iou_sum = 0, 0.0
        for one, other in combinations(case.outputs, 2):
            pairs, first, second = overlaps(one, other)
            segments += len(first.keys() - {VOID}) + len(second.keys() - {VOID})
            ious = [both / (first[a] + second[b] - both) for (a, b), both in pairs.items() if VOID not in (a, b)]
            iou_sum += sum(iou for iou in ious if iou > 0.5)
        return {"segments": segments, "iou_sum": iou_sum}
