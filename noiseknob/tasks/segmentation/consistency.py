"""`evaluator=consistency`: how well the masks of a hazy image agree with those of the clean one."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.depth.consistency import DepthConsistency
from noiseknob.tasks.evaluator import Case, Row
from noiseknob.tasks.segmentation.matching import VOID, overlaps
from noiseknob.tasks.thresholds import Thresholds


@dataclass
class Consistency(Thresholds):
    """Ids are arbitrary, so each segment of either map is paired with the other map's segment of highest IoU.

    The pooled figures compare labelled with void pixels, whatever the segment.
    """

    takes: ClassVar = ("segments", "depth")
    needs: ClassVar = frozenset({"image"})
    needs_clean: ClassVar = True
    metrics: ClassVar = (
        Metric("miou", True, {"iou_sum": 1}, {"segments": 1}),
        Metric("dice", True, {"dice_sum": 1}, {"segments": 1}),
        Metric("pooled_iou", True, {"both": 1}, {"either": 1}),
        Metric("pooled_dice", True, {"both": 2}, {"either": 1, "both": 1}),
    )

    def for_model(self, gives: str) -> Thresholds:
        return DepthConsistency(**asdict(self)) if gives == "depth" else self

    def score(self, case: Case) -> Row:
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
