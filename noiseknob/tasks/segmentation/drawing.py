"""Draws id maps, with each segment marked as matched, false, missed or ignored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import IdMap, Picture, present
from noiseknob.tasks.drawing import Example, Panel, Region, blended, distinct_colour, resized
from noiseknob.tasks.segmentation.matching import VOID, Matching, overlaps


def _colour_numbers(ids: IdMap, truth: IdMap | None) -> dict[int, int]:
    """Return a colour number for each predicted id: that of the true segment which it overlaps most.

    So an object has the same colour at every point of a sweep. Without ground truth, the number is the id.
    """
    if truth is None:
        return {id_: id_ for id_ in present(ids)}
    counts = overlaps(truth, ids)
    numbers = {id_: number for number, id_ in enumerate(sorted(counts.first.keys() - {VOID}), start=1)}
    largest_last = sorted(counts.pairs, key=lambda pair: (pair[0] != VOID, counts.pairs[pair]))
    return {id_: numbers.get(true_id, len(numbers) + id_) for true_id, id_ in largest_last if id_ != VOID}


def _region_panel(name: str, caption: str, ids: IdMap, regions: Mapping[int, Region]) -> Panel:
    """Return the panel of an id map, given how each id is to be shown."""
    sorted_ids, flat = sorted(regions), ids.ravel()
    # Look up runs of equal pixels, which are far fewer than the pixels.
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    numbers = np.searchsorted([VOID, *sorted_ids], flat[starts]).astype(np.min_scalar_type(len(sorted_ids)))
    pixels = np.repeat(numbers, np.diff(starts, append=len(flat))).reshape(ids.shape)
    return Panel(name, caption, pixels, [regions[id_] for id_ in sorted_ids])


def _parse_matching(details: Any) -> Matching | None:
    """Return the matching in an evaluator's details, or None if they hold something else."""
    is_matching = isinstance(details, dict) and details.keys() == {"matched", "missed", "false", "ignored"}
    return Matching(**details) if is_matching else None


def _prediction_panel(example: Example, matching: Matching | None) -> Panel:
    """Return the panel of the predicted segments, marked by their matching if there is one."""
    ids, marks, caption = resized(example.output, example.shape), {}, "Grey: void."
    if ids.dtype == bool:
        ids = ids.astype(np.uint8)
    if matching:
        marks = {id_: "matched" for _, id_, _ in matching.matched}
        marks |= dict.fromkeys(matching.false, "false") | dict.fromkeys(matching.ignored, "ignored")
        caption = f"Solid: matched. Red and white stripes: false. Faint: not scored. {caption}"
    assert isinstance(example.confidence, Mapping)
    labels = {id_: f"{share:.0%}" for id_, share in example.confidence.items()}
    if labels:
        caption += " Numbers: each segment's share of the votes."
    regions = {
        id_: Region(distinct_colour(number), marks.get(id_, "plain"), labels.get(id_, ""))
        for id_, number in _colour_numbers(ids, example.truth).items()
    }
    return _region_panel("prediction", caption, ids, regions)


def _truth_panel(ids: IdMap, matching: Matching | None) -> Panel:
    """Return the panel of the true segments, marked by their matching if there is one."""
    marks, default_mark, caption = {}, "plain", ""
    if matching:
        marks = {id_: "matched" for id_, _, _ in matching.matched} | dict.fromkeys(matching.missed, "missed")
        default_mark, caption = "ignored", "Solid: matched. Yellow and black checks: missed. Faint: crowd."
    regions = {
        id_: Region(distinct_colour(number), marks.get(id_, default_mark))
        for number, id_ in enumerate(present(ids), start=1)
    }
    return _region_panel("truth", caption, ids, regions)


def panels(example: Example) -> list[Panel]:
    """Return the panel of the prediction, followed by that of the ground truth if there is one."""
    matching = _parse_matching(example.details)
    prediction = _prediction_panel(example, matching)
    return [prediction] if example.truth is None else [prediction, _truth_panel(example.truth, matching)]


def summary(example: Example) -> str:
    """Return the numbers of matched, false and missed segments as text, or an empty string without a matching."""
    if not (matching := _parse_matching(example.details)):
        return ""
    return f"{len(matching.matched)} matched, {len(matching.false)} false, {len(matching.missed)} missed"


def overlay(image: Picture, output: NDArray[Any]) -> Picture:
    """Return the input image with each segment drawn over it in colour, with white outlines."""
    panel = _prediction_panel(Example(output, (image.shape[0], image.shape[1])), None)
    numbers = panel.pixels
    opacity = np.where(numbers == VOID, np.float32(0), np.float32(0.6))[..., None]
    result = blended(image, panel.picture(), opacity)
    result[:-1][numbers[:-1] != numbers[1:]] = 255
    result[:, :-1][numbers[:, :-1] != numbers[:, 1:]] = 255
    return result
