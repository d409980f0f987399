"""The segmentation task, in which the model returns an id map."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

from noiseknob.datasets.base import Panoptic, Picture
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.base import ExportedItems, Task
from noiseknob.tasks.drawing import BarChart, Example, Panel, Shape, resized
from noiseknob.tasks.prediction import Prediction
from noiseknob.tasks.segmentation import drawing, export
from noiseknob.tasks.segmentation.agreement import SegmentConsistency, SegmentDiversity
from noiseknob.tasks.segmentation.panoptic import KINDS, SIZES


def _error_chart(by: str, parts: Sequence[str]) -> BarChart:
    """Return a chart of the shares of missed and of false segments, for each size or kind of segment."""
    bars = [
        Metric(f"{part} {error}", False, {f"{count}_{part}": 1}, {f"{count}_{part}": 1, f"tp_{part}": 1}, 100)
        for part in parts
        for count, error in (("fn", "missed"), ("fp", "false"))
    ]
    explanation = "true segments that were missed, and predicted ones that were false"
    return BarChart(f"errors_by_{by}", f"Errors by segment {by}", "share of segments (%)", bars, explanation)


class Segmentation(Task):
    """Outputs are integer id maps of the shape (rows, cols), with 0 for void."""

    name = "segments"
    file_label = "ids"
    evaluators = "panoptic (with labels), consistency, diversity or none"
    thresholds = ("mask_th", "count_th", "overlap_th")
    merge_settings: ClassVar = {"vote_th": 0.5}  # The share of an ensemble's members that must have a segment.
    derived_metrics = ("sq", "rq")  # The factors of PQ.
    bar_charts = (_error_chart("size", list(SIZES)), _error_chart("kind", list(KINDS.values())))
    truth = "panoptic"
    holds_ids = True

    def check_output(self, output: NDArray[Any]) -> None:
        if output.ndim != 2 or output.dtype.kind not in "uib":
            raise ValueError("integer ids of the shape (rows, cols)")

    def check_settings(self, settings: Mapping[str, float]) -> None:
        for name in ("mask_th", "overlap_th", "vote_th"):
            if not 0 <= settings.get(name, 0) <= 1:
                raise ValueError(f"evaluator.{name} must lie between 0 and 1, not {settings[name]}")
        if (count := settings.get("count_th", 0)) < 0 or count % 1:
            raise ValueError(f"evaluator.count_th must be a whole number of pixels, 0 or more, not {count}")

    def merge(self, outputs: Sequence[NDArray[Any]], vote_th: float) -> Prediction:
        from noiseknob.tasks.segmentation.merge import merge  # Importing SciPy would slow every command's start.

        return merge(outputs, vote_th)

    def diversity_evaluator(self, samples: int, features: str) -> object:
        return SegmentDiversity(samples)

    def consistency_evaluator(self) -> object:
        return SegmentConsistency()

    def draw(self, example: Example) -> list[Panel]:
        return drawing.panels(example)

    def summary(self, example: Example) -> str:
        return drawing.summary(example)

    def thumbnail(self, truth: Panoptic, shape: Shape) -> NDArray[Any]:
        return resized(truth.ids, shape)

    def overlay(self, image: Picture, output: NDArray[Any]) -> Picture:
        return drawing.overlay(image, output)

    def export(self, folder: Path, predictions: ExportedItems) -> Path:
        return export.write_predictions(folder, predictions)

    def export_truth(self, path: Path, truth: ExportedItems) -> None:
        export.write_truth(path, truth)
