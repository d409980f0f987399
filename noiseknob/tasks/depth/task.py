"""The depth task, in which the model returns a depth map."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from noiseknob.tasks.base import Task
from noiseknob.tasks.depth import drawing
from noiseknob.tasks.drawing import Example, Panel, Shape
from noiseknob.tasks.prediction import Prediction


class Depth(Task):
    """Outputs are maps of numbers that give the depth up to an unknown scale and shift."""

    name = "depth"
    evaluators = "depth (with ground truth), consistency, diversity or none"
    dataset_members: ClassVar = {"depth_range": (0.0, math.inf)}  # Predictions are clipped to it before scoring.
    truth = "depth"
    draws_changes = distance_in_percent = True

    def merge(self, outputs: Sequence[NDArray[Any]]) -> Prediction:
        """Return the pixel-wise median of the maps, after aligning them.

        Each map is scaled and shifted to the median of the maps' means and of their standard deviations. So the result
        keeps the model's units.
        """
        maps = np.stack(outputs).reshape(len(outputs), -1).astype(np.result_type(outputs[0], np.float32))
        finite = np.isfinite(maps).all(0)
        if finite.any():
            means = maps.mean(1, np.float64, keepdims=True, where=finite)
            deviations = np.sqrt(np.square(maps - means).mean(1, keepdims=True, where=finite))
            scales = np.divide(np.median(deviations), deviations, out=np.ones_like(deviations), where=deviations > 0)
            maps *= scales
            maps += np.median(means) - scales * means
        return Prediction(np.median(maps, 0).reshape(outputs[0].shape))

    def mean_distance(self, outputs: Sequence[NDArray[Any]]) -> float | None:
        """Return the mean absolute difference between pairs of maps, over the pixels that are finite in all of them.

        Each map is first normalised to a median of 0 and a mean absolute value of 1.
        """
        maps = np.stack(outputs)
        depths = maps[:, np.isfinite(maps).all(0)].astype(np.float64)
        if not depths.size:
            return None
        depths -= np.median(depths, 1, keepdims=True)
        spreads = np.abs(depths).mean(1, keepdims=True)
        depths /= np.where(spreads > 0, spreads, 1)
        return float(np.mean([np.abs(one - other).mean() for one, other in combinations(depths, 2)]))

    def draw(self, example: Example) -> list[Panel]:
        return drawing.panels(example)

    def thumbnail(self, truth: Any, shape: Shape) -> NDArray[Any] | None:
        return drawing.resized_map(truth, shape)
