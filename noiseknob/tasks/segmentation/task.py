"""Segmentation: a model gives an id map."""

from typing import Any

from numpy.typing import NDArray

from noiseknob.tasks.base import Task
from noiseknob.tasks.segmentation.drawing import DRAWING, overlay
from noiseknob.tasks.segmentation.merge import merge


def _misfit(ids: NDArray[Any]) -> str | None:
    return None if ids.ndim == 2 and ids.dtype.kind in "uib" else "integer ids of the shape (rows, cols)"


SEGMENTATION = Task(
    "panoptic (with labels), consistency, diversity or none",
    misfit=_misfit,
    merge=merge,
    drawing=DRAWING,
    overlay=overlay,
)
