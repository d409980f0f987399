"""Merges an ensemble's depth maps by their median, once they share a scale and a shift."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.tasks.base import Merged


def merge(members: Sequence[NDArray[Any]], vote_th: float) -> Merged:
    """Each member is given the members' median mean and deviation, so the result stays in the model's units."""
    maps = np.stack(members).reshape(len(members), -1).astype(np.result_type(members[0], np.float32))
    finite = np.isfinite(maps).all(0)
    if finite.any():
        means = maps.mean(1, np.float64, keepdims=True, where=finite)
        deviations = np.sqrt(np.square(maps - means).mean(1, keepdims=True, where=finite))
        scales = np.divide(np.median(deviations), deviations, out=np.ones_like(deviations), where=deviations > 0)
        maps *= scales
        maps += np.median(means) - scales * means
    return Merged(np.median(maps, 0).reshape(members[0].shape))
