"""Depth maps to look at, and where they are wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Picture
from noiseknob.tasks.drawing import Example, Panel, Shape, resized

_NEAR_TO_FAR = ((200, 40, 60), (250, 160, 80), (255, 250, 190), (110, 195, 165), (75, 70, 165))
_RIGHT_TO_WRONG = ((10, 10, 40), (120, 30, 110), (235, 105, 40), (252, 255, 165))
_INVALID = 128
_WORST_ERROR = 0.25  # Where delta1 ends.


def resized_map(values: Any, shape: Shape) -> NDArray[np.float32] | None:
    """None unless it is one map of numbers: a user's classes may mean anything by depth."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiu" or values.squeeze().ndim != 2:
        return None
    return resized(values.squeeze(), shape).astype(np.float32)


def _coloured(values: NDArray[Any], low: float, high: float, colours: Sequence[Sequence[int]]) -> Picture:
    stops, valid = np.linspace(0, 255, len(colours)), np.isfinite(values)
    palette = np.stack([np.interp(np.arange(256), stops, channel) for channel in np.transpose(colours)], 1)
    shares = (np.where(valid, values, low) - low) / (high - low or 1)
    picture = palette.astype(np.uint8)[(shares.clip(0, 1) * 255).astype(np.uint8)]
    picture[~valid] = _INVALID
    return picture


def _range(depth: NDArray[Any]) -> tuple[float, float]:
    """Without the outliers, which would take all of the colours."""
    valid = depth[np.isfinite(depth)]
    low, high = np.percentile(valid, [1, 99]) if valid.size else (0, 1)
    return float(low), float(high)


def panels(example: Example) -> list[Panel]:
    depth = resized_map(example.output, example.shape)
    if depth is None:
        return []
    if example.truth is None:
        return [Panel("prediction", "Red: near. Blue: far.", _coloured(depth, *_range(depth), _NEAR_TO_FAR))]
    truth = np.where(example.truth > 0, example.truth, np.nan)
    fit, caption = example.details, "In the colours of the ground truth."
    if isinstance(fit, dict) and all(isinstance(fit.get(key), int | float) for key in ("scale", "shift")):
        depth, caption = depth * fit["scale"] + fit["shift"], f"With the fitted scale and shift. {caption}"
    low, high = _range(truth)
    with np.errstate(invalid="ignore"):  # An infinite depth is invalid too.
        error = np.abs(depth - truth) / truth
    return [
        Panel("prediction", caption, _coloured(depth, low, high, _NEAR_TO_FAR)),
        Panel(
            "error",
            f"Relative to the true depth. Black: none. Yellow: {_WORST_ERROR:.0%} or more. Grey: not scored.",
            _coloured(error, 0, _WORST_ERROR, _RIGHT_TO_WRONG),
        ),
        Panel("truth", f"Red: {low:.3g}. Blue: {high:.3g}. Grey: invalid.", _coloured(truth, low, high, _NEAR_TO_FAR)),
    ]
