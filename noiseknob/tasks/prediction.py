"""A prediction, with the confidence that a model or an ensemble has in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CERTAIN = 65535  # The level of a confidence of 1.


class PixelConfidence(NamedTuple):
    """The confidence in each pixel's class.

    Attributes:
        levels: The confidence times `CERTAIN`, as uint16 of the shape (rows, cols).
        classes: The number of classes that the model gave probabilities for, or None for a share of votes.
    """

    levels: NDArray[np.uint16]
    classes: int | None = None

    @classmethod
    def of(cls, shares: NDArray[Any], classes: int | None = None) -> "PixelConfidence":
        """Return the confidence for numbers from 0 to 1."""
        return cls(np.rint(np.asarray(shares, np.float32).clip(0, 1) * CERTAIN).astype(np.uint16), classes)


Confidence = Mapping[int, float] | PixelConfidence  # By label, or by pixel.
NO_CONFIDENCE: Mapping[int, float] = {}


class Prediction(NamedTuple):
    """An output with its confidence, as `Task.merge` and `Task.compact` may return it."""

    output: NDArray[Any]
    confidence: Confidence = NO_CONFIDENCE
