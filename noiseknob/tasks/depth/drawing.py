"""Draws depth maps and their errors in colour."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Picture
from noiseknob.tasks.drawing import Example, Panel, Shape, resized

_NEAR_TO_FAR = ((200, 40, 60), (250, 160, 80), (255, 250, 190), (110, 195, 165), (75, 70, 165))
_RIGHT_TO_WRONG = ((10, 10, 40), (120, 30, 110), (235, 105, 40), (252, 255, 165))
_INVALID_GREY = 128
_WORST_ERROR = 0.25  # The end of the error's colour scale. It is delta1's tolerance.


def resized_map(values: Any, shape: Shape) -> NDArray[np.float32] | None:
    """Return a depth map resized to `shape`, as float32, or None if `values` is not a 2-D array of numbers.

    A user's model or data set may use another format for depth.
    """
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiu" or values.squeeze().ndim != 2:
        return None
    return resized(values.squeeze(), shape).astype(np.float32)


def _apply_colour_map(values: NDArray[Any], low: float, high: float, colours: Sequence[Sequence[int]]) -> Picture:
    """Return an RGB image in which values from `low` to `high` run through `colours`. Non-finite ones are grey."""
    stops, valid = np.linspace(0, 255, len(colours)), np.isfinite(values)
    palette = np.stack([np.interp(np.arange(256), stops, channel) for channel in np.transpose(colours)], 1)
    shares = (np.where(valid, values, low) - low) / (high - low or 1)
    image = palette.astype(np.uint8)[(shares.clip(0, 1) * 255).astype(np.uint8)]
    image[~valid] = _INVALID_GREY
    return image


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
        pixels = _apply_colour_map(depth, *_colour_range(depth), _NEAR_TO_FAR)
        return [Panel("prediction", "Red: near. Blue: far.", pixels)]
    truth = np.where(example.truth > 0, example.truth, np.nan)
    fit, caption = example.details, "In the colours of the ground truth."
    if isinstance(fit, dict) and all(isinstance(fit.get(key), int | float) for key in ("scale", "shift")):
        depth, caption = depth * fit["scale"] + fit["shift"], f"With the fitted scale and shift. {caption}"
    low, high = _colour_range(truth)
    with np.errstate(invalid="ignore"):  # An infinite depth is invalid too.
        error = np.abs(depth - truth) / truth
    return [
        Panel("prediction", caption, _apply_colour_map(depth, low, high, _NEAR_TO_FAR)),
        Panel(
            "error",
            f"Relative to the true depth. Black: none. Yellow: {_WORST_ERROR:.0%} or more. Grey: not scored.",
            _apply_colour_map(error, 0, _WORST_ERROR, _RIGHT_TO_WRONG),
        ),
        Panel(
            "truth",
            f"Red: {low:.3g}. Blue: {high:.3g}. Grey: invalid.",
            _apply_colour_map(truth, low, high, _NEAR_TO_FAR),
        ),
    ]
