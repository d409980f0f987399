"""Draws depth maps and their errors in colour."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.tasks.drawing import DARK_TO_BRIGHT, ColourBar, Example, Panel, Shape, resized

_NEAR_TO_FAR = ((200, 40, 60), (250, 160, 80), (255, 250, 190), (110, 195, 165), (75, 70, 165))
_ERRORS = ColourBar(DARK_TO_BRIGHT, 0, 25, "%")  # It ends at delta1's tolerance.
_CHANGES = ColourBar(((33, 102, 172), (247, 247, 247), (178, 24, 43)), -10, 10, "% points")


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


def _has_fit(example: Example) -> bool:
    fit = example.details
    return isinstance(fit, dict) and all(isinstance(fit.get(key), int | float) for key in ("scale", "shift"))


def _fitted_depth(example: Example) -> NDArray[Any] | None:
    """Return the prediction as `resized_map` does, with the scale and shift of the evaluator's details applied."""
    depth = resized_map(example.output, example.shape)
    if depth is None or example.truth is None or not _has_fit(example):
        return depth
    fitted = depth * example.details["scale"] + example.details["shift"]
    return 1 / fitted.clip(1e-6) if example.details.get("disparity") else fitted


def _error_in_percent(depth: NDArray[Any], truth: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):  # An infinite depth is invalid too.
        return 100 * np.abs(depth - truth) / truth


def panels(example: Example) -> list[Panel]:
    """Return the panel of the prediction and, with ground truth, those of the error, its change, and the truth.

    The list is empty if the output is not a depth map.
    """
    depth = _fitted_depth(example)
    if depth is None:
        return []
    if example.truth is None:
        own = ColourBar(_NEAR_TO_FAR, *_colour_range(depth))
        return [Panel("prediction", "Depth, in the model's own units.", own.paint(depth), colour_bar=own)]
    truth = np.where(example.truth > 0, example.truth, np.nan)
    metres, error = ColourBar(_NEAR_TO_FAR, *_colour_range(truth), "m"), _error_in_percent(depth, truth)
    caption = "Depth, with the fitted scale and shift." if _has_fit(example) else "Depth."
    error_caption = f"At {example.point}, as" if example.point else "As"
    error_caption += " a share of the true depth. Grey: not scored."
    drawn = [
        Panel("prediction", caption, metres.paint(depth), colour_bar=metres),
        Panel("error", error_caption, _ERRORS.paint(error), colour_bar=_ERRORS),
    ]
    if example.baseline and (before := _fitted_depth(example.baseline)) is not None:
        caption = f"The error minus that at {example.baseline.point}. Blue: better. Red: worse."
        change = error - _error_in_percent(before, truth)
        drawn.append(Panel("change", caption, _CHANGES.paint(change), colour_bar=_CHANGES))
    return [*drawn, Panel("truth", "Grey: invalid.", metres.paint(truth), colour_bar=metres)]
