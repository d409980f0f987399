"""How well id maps agree with each other, for `evaluator=consistency` and `evaluator=diversity`."""

from itertools import combinations

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.base import CleanComparison, PairwiseEvaluator
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.segmentation.matching import VOID, overlaps


class SegmentConsistency(CleanComparison):
    """Pairs each segment of either map with the other map's segment of highest IoU, since ids are arbitrary.

    The pooled figures compare labelled with void pixels, whatever their segment.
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
        best = {(side, id_): 0.0 for side, area in enumerate((clean_area, hazy_area)) for id_ in area if id_ != VOID}
        labelled = {pair: shared for pair, shared in pairs.items() if VOID not in pair}
        for (clean, hazy), shared in labelled.items():
            iou = shared / (clean_area[clean] + hazy_area[hazy] - shared)
            best[0, clean], best[1, hazy] = max(best[0, clean], iou), max(best[1, hazy], iou)
        return {
            "segments": len(best),
            "iou_sum": sum(best.values()),
            "dice_sum": sum(2 * iou / (1 + iou) for iou in best.values()),
            "both": sum(labelled.values()),
            "either": case.output.size - pairs.get((VOID, VOID), 0),
        }


class SegmentDiversity(PairwiseEvaluator):
    """100 minus the PQ between an item's samples. Neither is the truth, so a segment on void counts as unmatched."""

    # PQ's denominator, tp + fp / 2 + fn / 2, is half the segments of both maps. As for PQ, items are pooled.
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
