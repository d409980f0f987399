"""Draws depth maps and their errors in colour."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.tasks.drawing import DARK_TO_BRIGHT, ColourBar, Example, Panel, Shape, resized

_NEAR_TO_FAR = ((200, 40, 60), (250, 160, 80), (255, 250, 190), (110, 195, 165), (75, 70, 165))
_ERRORS = ColourBar(DARK_TO_BRIGHT, 0, 25, "%")  # It ends at delta1's tolerance.


def resized_map(values: Any, shape: Shape) -> NDArray[np.float32] | None:
    """Return a depth map resized to `shape`, as float32, or None if `values` is not a 2-D array of numbers.

    A user's model or data set may use another format for depth.
    """
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiu" or values.squeeze().ndim != 2:
        return None
    return resized(values.squeeze(), shape).astype(np.float32)


def _colour_range(depth: NDArray[Any]) -> tuple[float, float]:
    """Return the 1st and 99th percentile of the finite depths. Outliers would take up most of the colour scale."""
    valid = depth[np.isfinite(depth)]
    low, high = np.percentile(valid, [1, 99]) if valid.size else (0, 1)
    return float(low), float(high)


def panels(example: Example) -> list[Panel]:
    """Return the panel of the prediction and, if there is ground truth, those of the error and the ground truth.

    The list is empty if the output is not a depth map.
    """
    depth = resized_map(example.output, example.shape)
    if depth is None:
        return []
    if example.truth is None:
        own = ColourBar(_NEAR_TO_FAR, *_colour_range(depth))
        return [Panel("prediction", "In the model's own units.", own.paint(depth), colour_bar=own)]
    truth = np.where(example.truth > 0, example.truth, np.nan)
    fit, caption = example.details, "In the colours of the ground truth."
    if isinstance(fit, dict) and all(isinstance(fit.get(key), int | float) for key in ("scale", "shift")):
        depth, caption = depth * fit["scale"] + fit["shift"], f"With the fitted scale and shift. {caption}"
        if fit.get("disparity"):
            depth = 1 / depth.clip(1e-6)
    metres = ColourBar(_NEAR_TO_FAR, *_colour_range(truth), "m")
    with np.errstate(invalid="ignore"):  # An infinite depth is invalid too.
        error = 100 * np.abs(depth - truth) / truth
    return [
        Panel("prediction", caption, metres.paint(depth), colour_bar=metres),
        Panel("error", "Relative to the true depth. Grey: not scored.", _ERRORS.paint(error), colour_bar=_ERRORS),
        Panel("truth", "Grey: invalid.", metres.paint(truth), colour_bar=metres),
    ]
