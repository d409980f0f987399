"""How far apart pictures are: 1 less the cosine of their features."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, Row
from noiseknob.tasks.generation.features import FeatureNetwork


class PictureDistance:
    metric: ClassVar = Metric("diversity")

    def __init__(self, network: FeatureNetwork) -> None:
        self.network = network

    def rows(self, cases: Sequence[Case]) -> list[Row]:
        pictures = [picture for case in cases for picture in case.outputs]
        features = self.network.of(pictures, cases[0].remember).astype(np.float64)
        units = features / np.linalg.norm(features, axis=1, keepdims=True)
        # Over all pairs of unit vectors, the mean of 1 - cosine is their total variance.
        return [{"diversity": float(own.var(0, ddof=1).sum())} for own in np.split(units, len(cases))]
