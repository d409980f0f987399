"""Single items across the points of a comparison: masks on photos, and generated pictures by prompt."""

import colorsys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.datasets.base import Picture, present
from noiseknob.datasets.haze import add_haze
from noiseknob.execution.gallery import MAX_PHOTOS, Photo, load_gallery, most_changed, shrink, source_of
from noiseknob.reports.compare import Comparison, Row
from noiseknob.tasks.segmentation.matching import overlaps

_PICTURE_SIDE = 256
_MAX_VIEWS = 1200  # Items times points, which bounds the report's size.


@dataclass
class View:
    """One item under one point; of pooled seeds, the first."""

    prediction: NDArray[Any] | None
    scores: dict[str, float]
    details: Any


def _views(row: Row, ids: Sequence[str]) -> Iterator[tuple[str, View]]:
    result, wanted = row.results[0], set(ids)
    rows = {id_: number for number, id_ in enumerate(result.scores.ids) if id_ in wanted}
    details, columns = result.details(rows.values()), result.scores.columns
    values = {metric.name: metric.ratio(metric.terms(columns)) for metric in row.point.metrics}
    for (id_, number), prediction in zip(rows.items(), result.predictions(rows.values()), strict=True):
        yield id_, View(prediction, {name: float(value[number]) for name, value in values.items()}, details[number])


def _chosen(rows: Sequence[Row], limit: int) -> int:
    return max(1, min(limit, _MAX_VIEWS // max(len(rows), 1)))


def photo_views(
    comparison: Comparison, limit: int = MAX_PHOTOS, rows: Sequence[Row] = ()
) -> list[tuple[Photo, dict[Row, View]]]:
    """The saved photos, most changed first, with each row's id map at the thumbnail's size."""
    rows = [row for row in rows or comparison.pooled if row.finished and row.point.gives == "segments"]
    photos = {(photo.source, photo.id): photo for sweep in comparison.sweeps for photo in load_gallery(sweep)}
    rank = {id_: number for number, id_ in enumerate(most_changed([row.results[0] for row in rows]))}
    keys = sorted((key for key in photos if key[1] in rank), key=lambda key: rank[key[1]])[: _chosen(rows, limit)]
    views: dict[tuple[str, str], dict[Row, View]] = {key: {} for key in keys}
    for row in rows:
        source = source_of(row.point)
        for id_, view in _views(row, [id_ for owner, id_ in keys if owner == source]):
            assert view.prediction is not None
            view.prediction = shrink(view.prediction, photos[source, id_].picture.shape)
            views[source, id_][row] = view
    return [(photos[key], views[key]) for key in keys if views[key]]


def prompt_views(
    comparison: Comparison, limit: int = MAX_PHOTOS, rows: Sequence[Row] = ()
) -> list[tuple[str, dict[Row, View]]]:
    """Prompts, most changed first, with each row's picture as a thumbnail."""
    rows = [row for row in rows or comparison.pooled if row.finished and row.point.gives == "picture"]
    ids = most_changed([row.results[0] for row in rows])[: _chosen(rows * 2, limit)]
    prompts = {
        i: g for row in rows for i, g in zip(row.results[0].scores.ids, row.results[0].scores.groups, strict=True)
    }
    views: dict[str, dict[Row, View]] = {id_: {} for id_ in ids}
    for row in rows:
        for id_, view in _views(row, ids):
            if view.prediction is not None:
                image = Image.fromarray(view.prediction)
                image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
                view.prediction = np.asarray(image)
            views[id_][row] = view
    return [(prompts[id_], views[id_]) for id_ in ids]


def seen_by(row: Row, photo: Photo) -> Picture:
    """The thumbnail with the row's haze."""
    return add_haze(photo.picture, row.point.setting("dataset.haze"), photo.zoom)


def anchors(prediction: NDArray[Any], truth: NDArray[Any] | None) -> dict[int, int]:
    """A colour number for each predicted id that stays put across points: that of the true segment it covers most."""
    if truth is None:
        return {id_: id_ for id_ in present(prediction)}
    numbers = {id_: number for number, id_ in enumerate(present(truth), start=1)}
    pairs = sorted(overlaps(truth, prediction).pairs.items(), key=lambda pair: (pair[0][0] != 0, pair[1]))
    return {predicted: numbers.get(true, len(numbers) + predicted) for (true, predicted), _ in pairs if predicted}


def colour(number: int) -> list[int]:
    """Steps of the golden angle keep neighbouring numbers apart."""
    return [
        round(255 * value) for value in colorsys.hls_to_rgb(number * 0.381966 % 1, (0.5, 0.68, 0.38)[number % 3], 0.8)
    ]


def painted(ids: NDArray[Any], numbers: dict[int, int]) -> Picture:
    """An id map in colours, with void in black."""
    values, index = np.unique(ids, return_inverse=True)
    return np.array([colour(numbers[id_]) if id_ else [0, 0, 0] for id_ in values.tolist()], np.uint8)[index]
