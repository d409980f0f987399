"""Draws single items under the points of a comparison, and encodes them for the page's viewer."""

import base64
import io
import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.analysis.changes import (
    Changes,
    ItemKey,
    changes_along,
    item_metrics,
    item_scores,
    items_by_change,
    items_of,
)
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, grouped
from noiseknob.analysis.series import Series, series_of
from noiseknob.datasets.base import Picture
from noiseknob.datasets.haze import add_haze
from noiseknob.sweeps.gallery import Thumbnail, dataset_hash, read_thumbnails, read_views
from noiseknob.tasks.drawing import Example, Panel

GENERATED_SIDE = 256  # The longer side of an output that is shown without an input image.
MAX_BYTES = 8_500_000  # For all images and region maps. With the plotting library, the page stays under 15 MB.
MAX_VIEWS = 1600  # Items times points, for outputs drawn on an input image. It bounds the time that drawing takes.
_MAX_GENERATED_VIEWS = 5000  # The same bound for outputs without an input image.
_MAX_GENERATED_ITEMS = 256  # Prompts or seeds. DrawBench has 200.
_BYTES_PER_PIXEL = 0.35  # The size of a generated image as JPEG in base64.
_MARK_LETTERS = {"plain": "p", "matched": "t", "false": "f", "missed": "m", "ignored": "i"}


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
    row: Row, items: Sequence[ItemKey], thumbnails: Mapping[ItemKey, Thumbnail], side: int = GENERATED_SIDE
) -> Iterator[tuple[ItemKey, int, Example | None]]:
    """Yield each of these items that the row has, its index, and what to draw. A blanked image gives None."""
    result, wanted = row.results[0], set(items)
    found = {index: item for index, item in enumerate(items_of(row)) if item in wanted}
    details, classes = result.details(found), row.point.classes
    predictions = zip(result.predictions(found), result.confidences(list(found)), strict=True)
    for (index, item), (output, confidence) in zip(found.items(), predictions, strict=True):
        thumbnail = thumbnails.get(item)
        shape, truth = (thumbnail.shape, thumbnail.truth) if thumbnail else ((side, side), None)
        yield (
            item,
            index,
            None if output is None else Example(output, shape, truth, details[index], confidence, classes),
        )


class Examples:
    """The items of a comparison that can be shown, and their views.

    Attributes:
        on_input: Whether these are the outputs that are drawn on their input image, or all other outputs.
        curves: The curves of such rows.
        rows: The rows on those curves, and their references.
        items: The items that can be shown, the most changed first.
        total: The number of items, including those that have no thumbnail.
        thumbnails: The saved thumbnail of each input image.
    """

    def __init__(self, comparison: Comparison, on_input: bool) -> None:
        self.on_input, self.curves = on_input, drawn_series(comparison, on_input)
        on_curves = {row for series in self.curves for row in (*series.rows, series.reference)}
        self.rows = [row for row in comparison.pooled if row in on_curves]
        self.items = items_by_change(self.curves)
        self.total = len(self.items)
        self._locations = {item: (row, index) for row in self.rows for index, item in enumerate(items_of(row))}
        self.thumbnails = self._read_thumbnails(comparison) if on_input and self.rows else {}
        if on_input:
            self.items = [item for item in self.items if item in self.thumbnails]

    def _read_thumbnails(self, comparison: Comparison) -> dict[ItemKey, Thumbnail]:
        """Read the sweeps' thumbnails. Of two for the same item, the one with ground truth is kept."""
        data = {dataset_hash(row.point): items_of(row)[0].data for row in self.rows}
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

    def views(self, row: Row, items: Sequence[ItemKey], side: int = GENERATED_SIDE) -> Iterator[tuple[ItemKey, View]]:
        """Yield the view of each of these items that the row has. `side` bounds outputs without an input image."""
        task, metrics = row.point.task, item_metrics(row)
        saved = read_views(row.results[0].sweep, row.point) if row.point.user_task else None
        scores = [item_scores(row, metric) for metric in metrics]
        for item, index, example in examples_of(row, items, self.thumbnails, side):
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


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _jpeg_url(image: Picture) -> str:
    """Return the image as a JPEG data URL.

    Tiny images get a higher quality, because they are shown enlarged, where JPEG artefacts would look like the model's.
    """
    file, tiny = io.BytesIO(), max(image.shape) <= 64
    Image.fromarray(image).save(file, "JPEG", quality=95 if tiny else 72, subsampling=0 if tiny else 2, optimize=True)
    return data_url("image/jpeg", file.getvalue())


def _compressed_map(numbers: NDArray[Any]) -> str:
    """Return a map of region numbers, compressed with zlib, in base64.

    Each row is first XORed with the one above. That leaves little but the outlines, which compress well.
    """
    rows = numbers.astype(numbers.dtype.newbyteorder("<"))
    rows[1:] ^= numbers[:-1]
    return base64.b64encode(zlib.compress(rows.tobytes(), 3)).decode()


class _StringTable:
    """The viewer's long strings, such as encoded images. Each is stored once, and referred to by its number."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._by_item: dict[ItemKey, set[str]] = {}

    def add(self, item: ItemKey, text: str) -> int:
        """Record that an item uses a string, and return the string's number."""
        self._by_item.setdefault(item, set()).add(text)
        return self._numbers.setdefault(text, len(self._numbers))

    def items_that_fit(self, items: Sequence[ItemKey]) -> list[ItemKey]:
        """Return the leading items whose strings fit in `MAX_BYTES`, and at least one."""
        sizes = np.cumsum([sum(map(len, self._by_item.get(item, ()))) for item in items])
        return list(items[: max(1, int((sizes <= MAX_BYTES).sum()))])

    def used_by(self, items: Sequence[ItemKey]) -> dict[int, str]:
        """Return the strings that these items use, by number."""
        return {self._numbers[text]: text for item in items for text in sorted(self._by_item.get(item, ()))}


def _css_colour(colour: Sequence[int]) -> str:
    return f"#{bytes(map(int, colour)).hex()}"


def _panel_data(panel: Panel, item: ItemKey, texts: _StringTable) -> dict[str, Any]:
    """Return a panel for the viewer. Its image or region map, and its caption, are numbers in `texts`."""
    if panel.regions is None:
        parts = {"picture": _jpeg_url(panel.pixels)}
    else:
        parts = {
            "map": _compressed_map(panel.pixels),
            "colours": b"".join(bytes(region.colour) for region in panel.regions).hex(),
            "marks": "".join(_MARK_LETTERS[region.mark] for region in panel.regions),
            "labels": "\n".join(region.label for region in panel.regions).rstrip(),
        }
    parts["caption"] = panel.caption
    if panel.legend:
        parts["legend"] = json.dumps([[name, _css_colour(colour)] for name, colour in panel.legend])
    if bar := panel.colour_bar:
        ticks = [f"{value:.3g} {bar.unit}".strip() for value in (bar.low, (bar.low + bar.high) / 2, bar.high)]
        parts["bar"] = json.dumps({"colours": list(map(_css_colour, bar.colours)), "ticks": ticks})
    return {"name": panel.name} | {key: texts.add(item, text) for key, text in parts.items()}


def _view_data(view: View, item: ItemKey, texts: _StringTable) -> dict[str, Any]:
    """Return a view for the viewer: its panels, which are None for a blanked image, and a line of text."""
    panels = None if view.panels is None else [_panel_data(panel, item, texts) for panel in view.panels]
    return {"panels": panels, "text": "; ".join(filter(None, [view.summary, view.scores]))}


def _change_data(changes: Changes, items: Sequence[ItemKey]) -> dict[str, Any]:
    """Return each shown item's change, with its rank by gain and by loss among all items, or None if it has none."""
    gain_ranks = {item: rank for rank, item in enumerate(changes.by_gain, start=1)}
    loss_ranks = {item: rank for rank, item in enumerate(changes.by_loss, start=1)}
    texts = {item: f"{changes.by_item[item]:+.{changes.metric.digits}f}" for item in items if item in changes.by_item}
    ranked = [[texts[item], gain_ranks[item], loss_ranks[item]] if item in texts else None for item in items]
    return {"metric": changes.metric.name, "changes": ranked}


def _curve_data(series: Series, examples: Examples, items: Sequence[ItemKey]) -> dict[str, Any]:
    """Return a curve for the viewer. Each of its rows is a stop of the slider."""
    changes_by_row = {changes.row: changes for changes in changes_along(series)}
    stops = []
    for row in series.rows:
        stop = {"value": str(series.x(row)), "row": examples.rows.index(row), "best": row.best}
        if row in changes_by_row:
            stop |= _change_data(changes_by_row[row], items)
        stops.append(stop)
    return {
        "name": series.name,
        "axis": series.axis,
        "stops": stops,
        "reference": examples.rows.index(series.reference),
        "featured": series.rows.index(next(iter(changes_by_row))) if changes_by_row else None,
    }


def _row_data(row: Row) -> dict[str, Any]:
    """Return a row for the viewer: its name, its judge, and a note on which of several seeds is shown."""
    seeds = len(row.results)
    seed = f"Seed {row.point.setting('sampler.seed')} is shown, the first of {seeds}." if seeds > 1 else ""
    return {"name": row.name(), "judge": row.judge or "the evaluator", "seed": seed}


def _items_and_side(examples: Examples) -> tuple[list[ItemKey], int]:
    """Return the items to draw, and the longer side at which generated images keep the page under `MAX_BYTES`.

    Outputs on an input image keep their thumbnail's size, and the side is 0. `viewer` drops those that do not fit.
    """
    rows = len(examples.rows)
    if examples.on_input:
        return examples.items[: max(1, MAX_VIEWS // rows)], 0
    items = examples.items[: min(_MAX_GENERATED_ITEMS, max(1, _MAX_GENERATED_VIEWS // rows))]
    # Rows that differ only by evaluator have equal images, which are stored once.
    images = len(items) * len(grouped(examples.rows, lambda row: row.labels_without("evaluator")))
    return items, min(GENERATED_SIDE, math.isqrt(int(MAX_BYTES / _BYTES_PER_PIXEL / images)))


def viewer(examples: Examples) -> dict[str, Any] | None:
    """Return the data that `templates/viewer.js` shows, or None if there is nothing to show."""
    if not examples.items:
        return None
    items, side = _items_and_side(examples)
    texts = _StringTable()
    views: dict[ItemKey, dict[int, dict[str, Any]]] = {item: {} for item in items}
    inputs: dict[tuple[ItemKey, float], int] = {}  # The number in `texts` of each input image, by item and haze.
    for number, row in enumerate(examples.rows):
        haze = row.point.setting("dataset.haze")
        for item, view in examples.views(row, items, side):
            if view.panels == []:
                continue
            if examples.on_input and (item, haze) not in inputs:
                inputs[item, haze] = texts.add(item, _jpeg_url(examples.input_image(row, item)))
            extra = {"photo": inputs[item, haze]} if examples.on_input else {"reasoning": list(view.reasoning.items())}
            views[item][number] = _view_data(view, item, texts) | extra
    items = [item for item in items if views[item]]
    if not items:
        return None
    items = sorted(texts.items_that_fit(items) if examples.on_input else items)
    return {
        "noun": {"image": "photos", "prompt": "prompts"}.get(examples.rows[0].point.takes, "seeds"),
        "total": examples.total,
        "items": [{"title": examples.title(i), "category": examples.category(i), "views": views[i]} for i in items],
        "rows": [_row_data(row) for row in examples.rows],
        "curves": [_curve_data(series, examples, items) for series in examples.curves],
        "texts": texts.used_by(items),
    }
