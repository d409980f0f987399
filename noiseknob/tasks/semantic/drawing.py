"""Draws class maps, their errors, and the uncertainty in them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.tasks.drawing import DARK_TO_BRIGHT, ColourBar, Example, Panel, Region, distinct_colour, resized
from noiseknob.tasks.prediction import CERTAIN, PixelConfidence
from noiseknob.tasks.semantic import maps

_MAX_LEGEND = 24
_BACKGROUND, _WRONG, _MISSED = (30, 30, 30), (210, 0, 0), (255, 225, 0)


def _class_panel(name: str, ids: NDArray[Any], names: Sequence[str], void: Any = False) -> Panel:
    """Return the panel of a class map, with a legend of its largest classes. `void` marks pixels to leave blank."""
    shown = ~np.broadcast_to(void, ids.shape)
    present, index, areas = np.unique(ids[shown], return_inverse=True, return_counts=True)
    numbers = np.zeros(ids.shape, np.min_scalar_type(len(present)))
    numbers[shown] = index + 1
    entries = [
        (
            names[id_] if 0 <= id_ < len(names) else str(id_),
            _BACKGROUND if id_ == 0 and len(names) == 2 else distinct_colour(id_ + 1),
        )
        for id_ in present.tolist()
    ]
    legend = [entries[position] for position in np.argsort(-areas, kind="stable")[:_MAX_LEGEND]]
    caption = "" if shown.all() else "Grey: void."
    if len(entries) > len(legend):
        caption += f" The legend has the largest {len(legend)} of {len(entries)} classes."
    return Panel(name, caption.strip(), numbers, [Region(colour) for _, colour in entries], legend)


def _error_panel(ids: NDArray[Any], truth: NDArray[Any], classes: int) -> Panel:
    """Return the panel of the wrong pixels. With two classes, false and missed foreground have a colour each."""
    numbers = ((ids != truth) & (truth != classes)).astype(np.uint8)
    legend = [("wrong class", _WRONG)]
    if classes == 2:
        numbers[(numbers == 1) & (truth == 1)] = 2
        legend = [("false", _WRONG), ("missed", _MISSED)]
    return Panel("error", "Grey: right, or void.", numbers, [Region(colour) for _, colour in legend], legend)


def _uncertainty_panel(confidence: PixelConfidence, example: Example) -> Panel:
    bar = ColourBar(DARK_TO_BRIGHT, 0, 50 if len(example.classes) == 2 else 100, "%")
    doubt = 100 - resized(confidence.levels, example.shape) * (100 / CERTAIN)
    what = "probability of" if confidence.classes else "share of the ensemble's votes for"
    return Panel("uncertainty", f"The {what} all other classes.", bar.paint(doubt), colour_bar=bar)


def panels(example: Example) -> list[Panel]:
    """Return the panel of the prediction, followed by those of its errors, its uncertainty and the ground truth.

    The list is empty if the output is no class map, which a user's own evaluator may allow.
    """
    try:
        ids, own_confidence = maps.compact(example.output)
    except ValueError:
        return []
    names, confidence = example.classes, example.confidence or own_confidence
    ids = resized(ids, example.shape)
    if len(names) == 2:
        ids = (ids != 0).astype(np.uint8)
    uncertainty = [_uncertainty_panel(confidence, example)] if isinstance(confidence, PixelConfidence) else []
    prediction, truth = _class_panel("prediction", ids, names), example.truth
    if truth is None or not names:  # Without the classes, it is not known what the labels mean.
        return [prediction, *uncertainty]
    true_panel = _class_panel("truth", truth, names, void=truth == len(names))
    return [prediction, _error_panel(ids, truth, len(names)), *uncertainty, true_panel]
