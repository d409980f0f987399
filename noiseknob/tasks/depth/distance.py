"""How far apart depth maps are, whatever their scale and shift."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, Row


class DepthDistance:
    """The mean difference of two maps, in percent of a map's mean distance from its median."""

    metric: ClassVar = Metric("diversity", scale=100, digits=2)

    def rows(self, cases: Sequence[Case]) -> list[Row]:
        return [{"diversity": mean_distance(np.stack(case.outputs))} for case in cases]


def mean_distance(maps: NDArray[Any]) -> float | None:
    depths = maps[:, np.isfinite(maps).all(0)].astype(np.float64)
    if not depths.size:
        return None
    depths -= np.median(depths, 1, keepdims=True)
    spreads = np.abs(depths).mean(1, keepdims=True)
    depths /= np.where(spreads > 0, spreads, 1)
    return float(np.mean([np.abs(one - other).mean() for one, other in combinations(depths, 2)]))
