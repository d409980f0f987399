"""Single items across the points of a comparison, as their task draws them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from noiseknob.analysis.changes import ItemKey, item_metrics, item_scores, items_by_interest, items_of
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row
from noiseknob.analysis.series import Series, series_of
from noiseknob.datasets.base import Picture
from noiseknob.datasets.haze import add_haze
from noiseknob.sweeps.gallery import Thumbnail, read_thumbnails, read_views, source_of
from noiseknob.tasks.drawing import Example, Panel

PICTURE_SIDE = 256  # The longer side of an output that is shown without an input image.
MAX_VIEWS = 1600  # Of items with an input image, times points. It bounds the time that drawing takes.


class View(NamedTuple):
    """One item under one point. Of pooled seeds, the first is shown."""

    panels: list[Panel] | None  # None for a blanked image.
    summary: str
    scores: str
    reasoning: dict[str, str]


def drawn_series(comparison: Comparison, on_input: bool) -> list[Series]:
    """Return the curves, with only the rows that are drawn on their input image, or only those that are not."""

    def is_wanted(row: Row) -> bool:
        task = row.point.task
        return task.implements("draw") and on_input == (task.draws_on_input and row.point.takes == "image")

    curves = [replace(series, rows=list(filter(is_wanted, series.rows))) for series in series_of(comparison)]
    return [series for series in curves if series.rows]


def examples_of(
    row: Row, items: Sequence[ItemKey], thumbnails: Mapping[ItemKey, Thumbnail], side: int = PICTURE_SIDE
) -> Iterator[tuple[ItemKey, int, Example | None]]:
    """Yield each of these items that the row has, its index, and what to draw. A blanked image gives None."""
    result, wanted = row.results[0], set(items)
    found = {index: item for index, item in enumerate(items_of(row)) if item in wanted}
    details, confidences = result.details(found), result.confidences(found)
    for (index, item), output in zip(found.items(), result.predictions(found), strict=True):
        thumbnail = thumbnails.get(item)
        shape, truth = (thumbnail.shape, thumbnail.truth) if thumbnail else ((side, side), None)
        confidence = confidences.get(index, {})
        yield item, index, None if output is None else Example(output, shape, truth, details[index], confidence)


class Examples:
    """The items that can be shown, the most changed first: those drawn on their input image, or all others."""

    def __init__(self, comparison: Comparison, on_input: bool) -> None:
        self.on_input, self.curves = on_input, drawn_series(comparison, on_input)
        on_curves = {row for series in self.curves for row in (*series.rows, series.reference)}
        self.rows = [row for row in comparison.pooled if row in on_curves]
        self.items = items_by_interest(self.curves)
        self.total = len(self.items)
        self._locations = {item: (row, index) for row in self.rows for index, item in enumerate(items_of(row))}
        self.thumbnails = self._thumbnails(comparison) if on_input and self.rows else {}
        if on_input:
            self.items = [item for item in self.items if item in self.thumbnails]

    def _thumbnails(self, comparison: Comparison) -> dict[ItemKey, Thumbnail]:
        data = {source_of(row.point): items_of(row)[0].data for row in self.rows}
        saved = [found for sweep in comparison.sweeps for found in read_thumbnails(sweep) if found.source in data]
        truth_last = sorted(saved, key=lambda thumbnail: thumbnail.truth is not None)
        return {ItemKey(data[thumbnail.source], thumbnail.id): thumbnail for thumbnail in truth_last}

    def title(self, item: ItemKey) -> str:
        """Return an item's prompt, or else its id."""
        row, index = self._locations[item]
        prompt = row.results[0].scores.described["group"][index] if row.point.takes == "prompt" else None
        return str(prompt or item.id)

    def category(self, item: ItemKey) -> str:
        row, index = self._locations[item]
        return str(row.results[0].scores.described["category"][index] or "")

    def input_image(self, row: Row, item: ItemKey) -> Picture:
        """Return an item's thumbnail with the row's haze."""
        thumbnail = self.thumbnails[item]
        return add_haze(thumbnail.picture, row.point.setting("dataset.haze"), thumbnail.zoom)

    def views(self, row: Row, items: Sequence[ItemKey], side: int = PICTURE_SIDE) -> Iterator[tuple[ItemKey, View]]:
        """Yield the view of each of these items that the row has. `side` bounds outputs without an input image."""
        task, metrics = row.point.task, item_metrics(row)
        saved = read_views(row.results[0].sweep, row.point) if row.point.user_task else None
        scores = [item_scores(row, metric) for metric in metrics]
        for item, index, example in examples_of(row, items, self.thumbnails, side):
            known = [(m, values[index]) for m, values in zip(metrics, scores, strict=True)]
            text = ", ".join(f"{m.name} {value:.{m.digits}f}" for m, value in known if not math.isnan(value))
            if metrics and not text:
                text = "no score"
            if example is None:
                yield item, View(None, "", text, {})
                continue
            if saved is None:
                panels, summary = task.draw(example), task.summary(example)
            else:
                panels, summary = (saved[item.id].panels, saved[item.id].summary) if item.id in saved else ([], "")
            if not self.on_input:  # There is no image to lay regions over.
                panels = [Panel(panel.name, panel.caption, panel.picture()) for panel in panels]
            yield item, View(panels, summary, text, _reasoning(example.details))

    def pictures(self, row: Row, items: Sequence[ItemKey]) -> dict[ItemKey, Picture | str]:
        """Return each prediction as an RGB array, or a text that stands in its place."""
        pictures: dict[ItemKey, Picture | str] = {}
        for item, view in self.views(row, items):
            if view.panels is None:
                pictures[item] = "blanked"
            else:
                pictures[item] = view.panels[0].picture() if view.panels else ""
        return pictures


def _reasoning(details: object) -> dict[str, str]:
    texts = details.items() if isinstance(details, dict) else ()
    return {name: str(text) for name, text in texts}
