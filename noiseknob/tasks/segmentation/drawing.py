"""Id maps to look at, with each segment marked as the evaluator judged it."""

import colorsys
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import IdMap, Picture, present
from noiseknob.tasks.drawing import Example, Panel, Region, blended, resized
from noiseknob.tasks.segmentation.matching import VOID, Matching, overlaps


@cache
def colour(number: int) -> tuple[int, ...]:
    """Steps of the golden angle keep neighbouring numbers apart."""
    lightness = (0.5, 0.68, 0.38)[number % 3]
    return tuple(round(255 * value) for value in colorsys.hls_to_rgb(number * 0.381966 % 1, lightness, 0.8))


def _colour_numbers(ids: IdMap, truth: IdMap | None) -> dict[int, int]:
    """For each id a number that stays put across points: that of the true segment which it covers most."""
    if truth is None:
        return {id_: id_ for id_ in present(ids)}
    counts = overlaps(truth, ids)
    numbers = {id_: number for number, id_ in enumerate(sorted(counts.first.keys() - {VOID}), start=1)}
    largest_last = sorted(counts.pairs, key=lambda pair: (pair[0] != VOID, counts.pairs[pair]))
    return {id_: numbers.get(true, len(numbers) + id_) for true, id_ in largest_last if id_ != VOID}


def _panel(name: str, caption: str, ids: IdMap, regions: Mapping[int, Region]) -> Panel:
    """Looks up runs of equal pixels, which are far fewer than the pixels."""
    listed, flat = sorted(regions), ids.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    numbers = np.searchsorted([VOID, *listed], flat[starts]).astype(np.min_scalar_type(len(listed)))
    pixels = np.repeat(numbers, np.diff(starts, append=len(flat))).reshape(ids.shape)
    return Panel(name, caption, pixels, [regions[id_] for id_ in listed])


def _matching(details: Any) -> Matching | None:
    is_matching = isinstance(details, dict) and details.keys() == {"matched", "missed", "false", "ignored"}
    return Matching(**details) if is_matching else None


def _prediction(example: Example, matching: Matching | None) -> Panel:
    ids, marks, caption = resized(example.output, example.shape), {}, "Grey: void."
    if ids.dtype == bool:
        ids = ids.astype(np.uint8)
    if matching:
        marks = {id_: "matched" for _, id_, _ in matching.matched}
        marks |= dict.fromkeys(matching.false, "false") | dict.fromkeys(matching.ignored, "ignored")
        caption = f"Solid: matched. Red and white stripes: false. Faint: not scored. {caption}"
    labels = {id_: f"{share:.0%}" for id_, share in example.confidence.items()}
    if labels:
        caption += " Numbers: each segment's share of the votes."
    regions = {
        id_: Region(colour(number), marks.get(id_, "plain"), labels.get(id_, ""))
        for id_, number in _colour_numbers(ids, example.truth).items()
    }
    return _panel("prediction", caption, ids, regions)


def _truth(ids: IdMap, matching: Matching | None) -> Panel:
    marks, other, caption = {}, "plain", ""
    if matching:
        marks = {id_: "matched" for id_, _, _ in matching.matched} | dict.fromkeys(matching.missed, "missed")
        other, caption = "ignored", "Solid: matched. Yellow and black checks: missed. Faint: crowd."
    regions = {id_: Region(colour(number), marks.get(id_, other)) for number, id_ in enumerate(present(ids), start=1)}
    return _panel("truth", caption, ids, regions)


def panels(example: Example) -> list[Panel]:
    matching = _matching(example.details)
    prediction = _prediction(example, matching)
    return [prediction] if example.truth is None else [prediction, _truth(example.truth, matching)]


def summary(example: Example) -> str:
    if not (matching := _matching(example.details)):
        return ""
    return f"{len(matching.matched)} matched, {len(matching.false)} false, {len(matching.missed)} missed"


def overlay(photo: Picture, output: NDArray[Any]) -> Picture:
    """Each segment in a colour over the photo, with white outlines."""
    panel = _prediction(Example(output, (photo.shape[0], photo.shape[1])), None)
    numbers = panel.pixels
    picture = blended(photo, panel.picture(), np.where(numbers == VOID, np.float32(0), np.float32(0.6))[..., None])
    picture[:-1][numbers[:-1] != numbers[1:]] = 255
    picture[:, :-1][numbers[:, :-1] != numbers[:, 1:]] = 255
    return picture
