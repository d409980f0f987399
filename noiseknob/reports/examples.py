"""Single items across the points of a comparison, as their task draws them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from noiseknob.datasets.base import Picture
from noiseknob.datasets.haze import add_haze
from noiseknob.reports.changes import Item, item_metrics, item_scores, items_of, worth_a_look
from noiseknob.reports.compare import Comparison
from noiseknob.reports.rows import Row
from noiseknob.reports.series import Series, series_of
from noiseknob.sweeps.gallery import Photo, read_gallery, source_of
from noiseknob.tasks.drawing import Drawing, Example, Panel
from noiseknob.tasks.registry import task_of

PICTURE_SIDE = 256


class View(NamedTuple):
    """One item under one point; of pooled seeds, the first."""

    panels: list[Panel] | None  # None for a blanked picture.
    summary: str
    scores: str
    reasoning: dict[str, str]


def drawing_of(row: Row) -> Drawing:
    drawing = task_of(row.point.gives).drawing
    assert drawing
    return drawing


def drawn_series(comparison: Comparison, on_photo: bool) -> list[Series]:
    """The curves, with only the rows whose outputs are drawn with their photos; or only those drawn alone."""

    def fits(row: Row) -> bool:
        drawing = task_of(row.point.gives).drawing
        return bool(drawing and drawing.on_photo == on_photo and (row.point.takes == "image" or not on_photo))

    curves = [replace(series, rows=list(filter(fits, series.rows))) for series in series_of(comparison)]
    return [series for series in curves if series.rows]


class Examples:
    """The items that can be shown, most worth a look first: with their photos, or else the generated pictures."""

    def __init__(self, comparison: Comparison, on_photo: bool) -> None:
        self.on_photo, self.curves = on_photo, drawn_series(comparison, on_photo)
        on_curves = {row for series in self.curves for row in (*series.rows, series.reference)}
        self.rows = [row for row in comparison.pooled if row in on_curves]
        self.items = worth_a_look(self.curves)
        self.total = len(self.items)
        self.places = {item: (row, n) for row in self.rows for n, item in enumerate(items_of(row))}
        self.photos = self._photos(comparison) if on_photo and self.rows else {}
        if on_photo:
            self.items = [item for item in self.items if item in self.photos]

    def _photos(self, comparison: Comparison) -> dict[Item, Photo]:
        data = {source_of(row.point): items_of(row)[0].data for row in self.rows}
        saved = [photo for sweep in comparison.sweeps for photo in read_gallery(sweep) if photo.source in data]
        truth_last = sorted(saved, key=lambda photo: photo.truth is not None)
        return {Item(data[photo.source], photo.id): photo for photo in truth_last}

    def title(self, item: Item) -> str:
        row, number = self.places[item]
        prompt = row.results[0].scores.described["group"][number] if row.point.takes == "prompt" else None
        return str(prompt or item.id)

    def category(self, item: Item) -> str:
        row, number = self.places[item]
        return str(row.results[0].scores.described["category"][number] or "")

    def seen_by(self, row: Row, item: Item) -> Picture:
        """The photo with the row's haze."""
        photo = self.photos[item]
        return add_haze(photo.picture, row.point.setting("dataset.haze"), photo.zoom)

    def views(self, row: Row, items: Sequence[Item], side: int = PICTURE_SIDE) -> Iterator[tuple[Item, View]]:
        """Of those items that the row has. Pictures without a photo get at most this `side`."""
        result, drawing, wanted = row.results[0], drawing_of(row), set(items)
        numbers = {number: item for number, item in enumerate(items_of(row)) if item in wanted}
        details, confidences = result.details(numbers), result.confidences(numbers)
        scores = {metric.name: (item_scores(row, metric), metric.digits) for metric in item_metrics(row)}
        for (number, item), output in zip(numbers.items(), result.predictions(numbers), strict=True):
            known = [(name, own[number], digits) for name, (own, digits) in scores.items()]
            text = ", ".join(f"{name} {value:.{digits}f}" for name, value, digits in known if not math.isnan(value))
            text = text or "no score" * bool(scores)
            if output is None:
                yield item, View(None, "", text, {})
                continue
            photo = self.photos.get(item)
            shape, truth = (photo.shape, photo.truth) if photo else ((side, side), None)
            example = Example(output, shape, truth, details[number], confidences.get(number, {}))
            yield item, View(drawing.panels(example), drawing.summary(example), text, _reasoning(details[number]))

    def pictures(self, row: Row, items: Sequence[Item]) -> dict[Item, Picture | str]:
        """Each prediction as a plain picture, or in a word why there is none."""
        return {
            item: view.panels[0].picture() if view.panels else "blanked" * (view.panels is None)
            for item, view in self.views(row, items)
        }


def _reasoning(details: object) -> dict[str, str]:
    texts = details.items() if isinstance(details, dict) else ()
    return {name: str(text) for name, text in texts}
