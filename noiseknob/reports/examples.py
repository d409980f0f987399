"""Draws single items under the points of a comparison."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

from noiseknob.analysis.changes import (
    ItemKey,
    Ranking,
    entries_of,
    item_metrics,
    item_scores,
    items_of,
)
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row
from noiseknob.analysis.series import Series, series_of
from noiseknob.datasets.base import Picture
from noiseknob.datasets.haze import add_haze
from noiseknob.sweeps.gallery import Thumbnail, dataset_hash, read_thumbnails, read_views
from noiseknob.tasks.base import Task
from noiseknob.tasks.drawing import Example, Panel

GENERATED_SIDE = 256  # The longer side of an output that is shown without an input image.
MAX_VIEWS = 1600  # Items times points, for outputs drawn on an input image. It bounds the time that drawing takes.


class View(NamedTuple):
    """One item under one point, as drawn panels and text. A row of several seeds shows the first."""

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
    row: Row, task: Task, items: Sequence[ItemKey], thumbnails: Mapping[ItemKey, Thumbnail], side: int = GENERATED_SIDE
) -> Iterator[tuple[ItemKey, int, Example | None]]:
    """Yield each of these items that the row has, its index, and what to draw. A blanked image gives None."""
    result, wanted, baseline = row.results[0], set(items), row.baseline
    found = {index: item for index, item in enumerate(items_of(row)) if item in wanted}
    details, classes, name = result.details(found), row.point.classes, row.name_beside(baseline or row)
    before: Iterator[Example | None] = repeat(None)
    if task.draws_changes and baseline and baseline is not row and row.deltas:  # Such rows have the same items.
        under_same_keys = Row(baseline.results, row.labels)
        before = (example for _, _, example in examples_of(under_same_keys, task, items, thumbnails, side))
    predictions = zip(result.predictions(found), result.confidences(list(found)), before, strict=False)
    for (index, item), (output, confidence, earlier) in zip(found.items(), predictions, strict=True):
        if output is None:
            yield item, index, None
            continue
        thumbnail = thumbnails.get(item)
        shape, truth = (thumbnail.shape, thumbnail.truth) if thumbnail else ((side, side), None)
        earlier = earlier._replace(point=baseline.name_beside(row)) if earlier and baseline else None
        yield item, index, Example(output, shape, truth, details[index], confidence, classes, name, earlier)


class Examples:
    """The items of a comparison that can be shown, and their views.

    Attributes:
        on_input: Whether these are the outputs that are drawn on their input image, or all other outputs.
        curves: The curves of such rows.
        rows: The rows on those curves and their references, in the order of the curves.
        ranking: How much each input image or prompt changes along those curves.
        entries: The items of each input image or prompt that can be shown, the most changed first.
        thumbnails: The saved thumbnail of each input image.
    """

    def __init__(self, comparison: Comparison, on_input: bool) -> None:
        self.on_input, self.curves = on_input, drawn_series(comparison, on_input)
        on_curves = [row for series in self.curves for row in series.rows]
        references = [series.reference for series in self.curves if series.reference not in on_curves]
        self.rows = list(dict.fromkeys([*references, *on_curves]))
        self.ranking = Ranking(self.curves)
        self._locations: dict[ItemKey, tuple[Row, int]] = {}
        for row in self.rows:
            for index, entry in enumerate(entries_of(row)):
                self._locations.setdefault(entry, (row, index))
        self.thumbnails = self._read_thumbnails(comparison) if on_input and self.rows else {}
        self.entries = self.ranking.entries
        if on_input:
            self.entries = {entry: items for entry, items in self.entries.items() if entry in self.thumbnails}

    def _read_thumbnails(self, comparison: Comparison) -> dict[ItemKey, Thumbnail]:
        """Read the sweeps' thumbnails. Of two for the same item, the one with ground truth is kept."""
        data = {dataset_hash(row.point): items_of(row)[0].data for row in self.rows}
        saved = [found for sweep in comparison.sweeps for found in read_thumbnails(sweep) if found.source in data]
        truth_last = sorted(saved, key=lambda thumbnail: thumbnail.truth is not None)
        return {ItemKey(data[thumbnail.source], thumbnail.id): thumbnail for thumbnail in truth_last}

    def category(self, entry: ItemKey) -> str:
        row, index = self._locations[entry]
        return str(row.results[0].scores.described["category"][index] or "")

    def number(self, entry: ItemKey) -> int:
        """Return the number of an entry's first item, by which its generated image's file is named."""
        return self._locations[entry][1]

    def input_image(self, row: Row, item: ItemKey) -> Picture:
        """Return an item's thumbnail with the row's haze."""
        thumbnail = self.thumbnails[item]
        return add_haze(thumbnail.picture, row.point.setting("dataset.haze"), thumbnail.zoom)

    def views(self, row: Row, items: Sequence[ItemKey], side: int = GENERATED_SIDE) -> Iterator[tuple[ItemKey, View]]:
        """Yield the view of each of these items that the row has. `side` bounds outputs without an input image."""
        task, metrics = row.point.task, item_metrics(row)
        saved = read_views(row.results[0].sweep, row.point) if row.point.user_task else None
        scores = [item_scores(row, metric) for metric in metrics]
        for item, index, example in examples_of(row, task, items, self.thumbnails, side):
            measured = [(m, values[index]) for m, values in zip(metrics, scores, strict=True)]
            text = ", ".join(f"{m.name} {value:.{m.digits}f}" for m, value in measured if not math.isnan(value))
            if metrics and not text:
                text = "no score"
            if example is None:
                yield item, View(None, "", text, {})
                continue
            if saved is None:
                panels, summary = task.draw(example), task.summary(example)
            elif item.id in saved:
                panels, summary = saved[item.id].panels, saved[item.id].summary
            else:
                panels, summary = [], ""
            if not self.on_input:  # There is no image to lay regions over.
                panels = [panel._replace(pixels=panel.picture(), regions=None) for panel in panels]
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
    """Return an item's details as texts by name, such as a judge's replies. Details that are no dict give none."""
    if not isinstance(details, dict):
        return {}
    return {name: str(text) for name, text in details.items()}
