"""The task of semantic and binary segmentation, in which the model gives each pixel a class."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from noiseknob.tasks.base import ExportedItems, Task
from noiseknob.tasks.drawing import Example, Panel, Shape, resized
from noiseknob.tasks.prediction import Prediction
from noiseknob.tasks.semantic import drawing, export, maps
from noiseknob.tasks.semantic.counts import class_areas


class ClassMaps(Task):
    """Outputs are integer class ids of the shape (rows, cols), or probabilities of the shape (classes, rows, cols)."""

    name = "classes"
    evaluators = "semantic (with labels), consistency, diversity or none"
    dataset_members: ClassVar = {"class_names": None, "ignore": None}
    truth = "classes"
    holds_ids = True
    distance_in_percent = True

    def compact(self, output: NDArray[Any]) -> Prediction:
        return maps.compact(output)

    def merge(self, outputs: Iterable[NDArray[Any]]) -> NDArray[Any] | Prediction:
        return maps.merge(outputs)

    def distance(self, first: NDArray[Any], second: NDArray[Any]) -> float:
        """Return 1 minus the mean IoU of two maps, over the classes that occur in either."""
        lowest = min(int(first.min()), int(second.min()), 0)
        if lowest:
            first, second = first.astype(np.int64) - lowest, second.astype(np.int64) - lowest
        both, in_first, in_second = class_areas(first, second, max(int(first.max()), int(second.max())) + 1)
        unions = in_first + in_second - both
        return 1 - float(np.mean(both[unions > 0] / unions[unions > 0]))

    def draw(self, example: Example) -> list[Panel]:
        return drawing.panels(example)

    def thumbnail(self, truth: Any, shape: Shape) -> NDArray[Any] | None:
        return resized(truth, shape) if isinstance(truth, np.ndarray) and maps.holds_ids(truth) else None

    def export(self, folder: Path, predictions: ExportedItems) -> None:
        export.write_predictions(folder, predictions)
