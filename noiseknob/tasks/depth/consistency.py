"""`evaluator=consistency` for depth: how far haze moves a map, whatever its scale and shift."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.depth.distance import mean_distance
from noiseknob.tasks.evaluator import Case, Row
from noiseknob.tasks.thresholds import Thresholds


@dataclass
class DepthConsistency(Thresholds):
    takes: ClassVar = "depth"
    needs: ClassVar = frozenset({"image"})
    needs_clean: ClassVar = True
    metrics: ClassVar = (Metric("drift", higher_is_better=False, scale=100, digits=2),)

    def score(self, case: Case) -> Row:
        assert case.clean_output is not None
        return {"drift": mean_distance(np.stack([case.clean_output, case.output]))}
