"""Generation: a model gives a picture, or nothing where a safety checker blanks it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.tasks.base import Task
from noiseknob.tasks.generation.drawing import DRAWING


def _misfit(picture: NDArray[Any]) -> str | None:
    return None if picture.dtype == np.uint8 and picture.shape[2:] == (3,) else "uint8 of the shape (rows, cols, 3)"


GENERATION = Task(
    "xiqe, vqascore, distribution, diversity or none",
    loose_files=True,
    dear_outputs=True,
    counts=("blanked",),
    misfit=_misfit,
    drawing=DRAWING,
)
