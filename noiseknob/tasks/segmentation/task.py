"""Segmentation: a model gives an id map."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from noiseknob.tasks.base import Merged, Task
from noiseknob.tasks.segmentation.drawing import DRAWING, overlay
from noiseknob.tasks.segmentation.export import COCO


def _misfit(ids: NDArray[Any]) -> str | None:
    return None if ids.ndim == 2 and ids.dtype.kind in "uib" else "integer ids of the shape (rows, cols)"


def _merge(members: Sequence[NDArray[Any]], vote_th: float) -> Merged:
    from noiseknob.tasks.segmentation.merge import merge  # SciPy's import would slow every command's start.

    return merge(members, vote_th)


SEGMENTATION = Task(
    "panoptic (with labels), consistency, diversity or none",
    misfit=_misfit,
    merge=_merge,
    drawing=DRAWING,
    overlay=overlay,
    exporter=COCO,
)
