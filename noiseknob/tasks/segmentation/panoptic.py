"""`evaluator=panoptic`: class-agnostic panoptic quality."""

import contextlib
import io
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from noiseknob.datasets.base import Panoptic, Segment
from noiseknob.datasets.images import ids_to_image
from noiseknob.errors import require_package
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.segmentation.matching import VOID, Matching, Overlaps, match, overlaps

COUNTS = ("tp", "fp", "fn")
_PQ_DENOMINATOR = {"tp": 1, "fp": 0.5, "fn": 0.5}
METRICS = (
    Metric("pq", True, {"iou_sum": 1}, _PQ_DENOMINATOR, scale=100, digits=2),
    Metric("sq", True, {"iou_sum": 1}, {"tp": 1}, scale=100, if_empty=0, digits=2),
    Metric("rq", True, {"tp": 1}, _PQ_DENOMINATOR, scale=100, digits=2),
    Metric("precision", True, {"tp": 1}, {"tp": 1, "fp": 1}, scale=100, if_empty=0, digits=2),
    Metric("recall", True, {"tp": 1}, {"tp": 1, "fn": 1}, scale=100, if_empty=0, digits=2),
)
# The largest area of each size class, as a share of the image. At 640×480 these are COCO's 32² and 96² pixels.
SIZES = {"small": 1 / 300, "medium": 0.03, "large": 1.0}
KINDS = {True: "things", False: "stuff"}


def _counts_by_size_and_kind(truth: Panoptic, counts: Overlaps, matching: Matching) -> dict[str, int]:
    """Return `tp`, `fp` and `fn` for each size and kind of segment, under names such as `fp_small` and `tp_things`.

    A false positive has the kind of the true segment that it overlaps most.
    """
    smallest_first = sorted(counts.pairs.items(), key=lambda item: item[1])
    most_overlapped = {predicted_id: true_id for (true_id, predicted_id), _ in smallest_first if true_id != VOID}
    outcomes = [  # What each segment counts as, its area, and the true segment that gives its kind.
        *(("tp", counts.first[true_id], true_id) for true_id, _, _ in matching.matched),
        *(("fn", counts.first.get(true_id, 0), true_id) for true_id in matching.missed),
        *(("fp", counts.second[predicted_id], most_overlapped[predicted_id]) for predicted_id in matching.false),
    ]
    tally = Counter({f"{outcome}_{part}": 0 for outcome in COUNTS for part in (*SIZES, *KINDS.values())})
    for outcome, area, true_id in outcomes:
        size = next(size for size, bound in SIZES.items() if area <= bound * truth.ids.size)
        tally[f"{outcome}_{size}"] += 1
        if (thing := truth.segments[true_id].thing) is not None:
            tally[f"{outcome}_{KINDS[thing]}"] += 1
    return tally


@dataclass
class PanopticQuality:
    """Scores id maps by class-agnostic PQ, SQ, RQ, precision and recall.

    With `backend="panopticapi"` the totals come from the official code. The counts by size and kind are always
    noiseknob's own.
    """

    backend: Literal["builtin", "panopticapi"] = "builtin"

    takes: ClassVar = "segments"
    needs: ClassVar = frozenset({"panoptic"})
    metrics: ClassVar = METRICS
    counts: ClassVar = COUNTS

    def check(self, fetch: bool) -> None:
        if self.backend == "panopticapi":
            require_package("panopticapi", "panopticapi", "evaluator.backend=panopticapi")

    def controls(self, thresholds: Mapping[str, float]) -> dict[str, list[float]]:
        """Return increasingly strict values for each threshold. They trade recall for precision without any knob."""
        if not {"mask_th", "count_th"} <= thresholds.keys():
            return {}
        mask_values = (0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999)
        count_factors = [1.375, *(factor * 2**doubling for doubling in range(16) for factor in (2, 3))]
        return {
            "mask_th": [value for value in mask_values if value > thresholds["mask_th"]],
            "count_th": [round(max(thresholds["count_th"], 8) * factor) for factor in count_factors],
        }

    def score(self, case: Case) -> ItemScores:
        """Return the item's counts of matched, false and missed segments, and the sum of the matches' IoUs."""
        truth: Panoptic = case.truth
        if case.output.shape != truth.ids.shape:
            raise ValueError(f"the id map of {case.id} is {case.output.shape}, its ground truth {truth.ids.shape}")
        counts = overlaps(truth.ids, case.output)
        prediction = Panoptic(case.output, {id_: Segment() for id_ in sorted(counts.second) if id_ != VOID})
        matching = match(truth, prediction, counts)
        totals = {
            "tp": len(matching.matched),
            "fp": len(matching.false),
            "fn": len(matching.missed),
            "iou_sum": sum(iou for _, _, iou in matching.matched),
        }
        if self.backend == "panopticapi":
            totals = panopticapi_counts(truth, prediction, counts.first)
        return totals | _counts_by_size_and_kind(truth, counts, matching) | {"details": vars(matching)}


def panopticapi_counts(truth: Panoptic, prediction: Panoptic, true_area: Mapping[int, int]) -> dict[str, float]:
    """Return one image's class-agnostic `tp`, `fp`, `fn` and `iou_sum`, as panopticapi computes them.

    panopticapi reads PNGs from disk, so the maps are written to a temporary folder. It trusts the areas that it is
    given, so `true_area` must be counted from the pixels, and not taken from the annotation.
    """
    from panopticapi.evaluation import pq_compute_single_core

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):

        def annotation(name: str, segmentation: Panoptic, area: Mapping[int, int]) -> dict[str, Any]:
            ids_to_image(segmentation.ids).save(Path(folder, name), compress_level=1)
            segments = [
                {"id": id_, "category_id": 1, "iscrowd": int(segment.crowd), "area": area.get(id_, 0)}
                for id_, segment in segmentation.segments.items()
            ]
            return {"image_id": 0, "file_name": name, "segments_info": segments}

        pair = annotation("truth.png", truth, true_area), annotation("prediction.png", prediction, {})
        result = pq_compute_single_core(0, [pair], folder, folder, {1: {"id": 1, "isthing": 1}})[1]
    return {"tp": result.tp, "fp": result.fp, "fn": result.fn, "iou_sum": float(result.iou)}
