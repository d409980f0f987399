"""Single items across the points of a comparison: as their task draws them, and as data for the page's viewer."""

import base64
import io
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
    items_by_interest,
    items_of,
)
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, grouped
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


MAX_BYTES = 8_500_000  # Of pictures and maps. With the plotting library, the page stays under 15 MB.
MAX_PICTURED = 256  # Prompts or seeds. DrawBench has 200.
_MAX_PICTURES = 5000  # Items times points, which bounds the time.
_BYTES_PER_PIXEL = 0.35  # Of a generated picture as JPEG and base64.
_LETTERS = {"plain": "p", "matched": "t", "false": "f", "missed": "m", "ignored": "i"}


def address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _jpeg(picture: Picture) -> str:
    """Tiny pictures are shown enlarged, where JPEG's artefacts would pass for the model's."""
    file, tiny = io.BytesIO(), max(picture.shape) <= 64
    Image.fromarray(picture).save(file, "JPEG", quality=95 if tiny else 72, subsampling=0 if tiny else 2, optimize=True)
    return address("image/jpeg", file.getvalue())


def _deflated(numbers: NDArray[Any]) -> str:
    """Each row XOR the one above, which leaves little but outlines."""
    rows = numbers.astype(numbers.dtype.newbyteorder("<"))
    rows[1:] ^= numbers[:-1]
    return base64.b64encode(zlib.compress(rows.tobytes(), 3)).decode()


class _Texts:
    """Long strings, each kept once, and the room that each item's take."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.users: dict[ItemKey, set[str]] = {}

    def add(self, item: ItemKey, text: str) -> int:
        self.users.setdefault(item, set()).add(text)
        return self.numbers.setdefault(text, len(self.numbers))

    def fitting(self, items: Sequence[ItemKey]) -> list[ItemKey]:
        sizes = np.cumsum([sum(map(len, self.users.get(item, ()))) for item in items])
        return list(items[: max(1, int((sizes <= MAX_BYTES).sum()))])

    def of(self, items: Sequence[ItemKey]) -> dict[int, str]:
        return {self.numbers[text]: text for item in items for text in self.users.get(item, ())}


def _panel(panel: Panel, item: ItemKey, texts: _Texts) -> dict[str, Any]:
    if panel.regions is None:
        parts = {"picture": _jpeg(panel.pixels)}
    else:
        parts = {
            "map": _deflated(panel.pixels),
            "colours": b"".join(bytes(region.colour) for region in panel.regions).hex(),
            "marks": "".join(_LETTERS[region.mark] for region in panel.regions),
            "labels": "\n".join(region.label for region in panel.regions).rstrip(),
        }
    parts["caption"] = panel.caption
    return {"name": panel.name} | {key: texts.add(item, text) for key, text in parts.items()}


def _view(view: View, item: ItemKey, texts: _Texts) -> dict[str, Any]:
    panels = None if view.panels is None else [_panel(panel, item, texts) for panel in view.panels]
    return {"panels": panels, "text": "; ".join(filter(None, [view.summary, view.scores]))}


def _orders(changes: Changes, items: Sequence[ItemKey]) -> dict[str, Any]:
    """For each item that is shown: its change, and its ranks among all items."""
    gains, losses = ({item: rank for rank, item in enumerate(o, start=1)} for o in (changes.by_gain, changes.by_loss))
    texts = {item: f"{changes.of[item]:+.{changes.metric.digits}f}" for item in items if item in changes.of}
    ranked = [[texts[item], gains[item], losses[item]] if item in texts else None for item in items]
    return {"metric": changes.metric.name, "changes": ranked}


def _curve(series: Series, examples: Examples, items: Sequence[ItemKey]) -> dict[str, Any]:
    along = {changes.row: changes for changes in changes_along(series)}
    stops = [
        {"value": str(series.x(row)), "row": examples.rows.index(row), "best": row.best}
        | (_orders(along[row], items) if row in along else {})
        for row in series.rows
    ]
    return {
        "name": series.name,
        "axis": series.axis,
        "stops": stops,
        "reference": examples.rows.index(series.reference),
        "featured": series.rows.index(next(iter(along))) if along else None,
    }


def _row(row: Row) -> dict[str, Any]:
    seeds = len(row.results)
    seed = f"Seed {row.point.setting('sampler.seed')} is shown, the first of {seeds}." if seeds > 1 else ""
    return {"name": row.name(), "judge": row.judge or "the evaluator", "seed": seed}


def _chosen(examples: Examples) -> tuple[list[ItemKey], int]:
    """Photos give way to the bound on size by their number, and generated pictures by their side."""
    rows = len(examples.rows)
    if examples.on_input:
        return examples.items[: max(1, MAX_VIEWS // rows)], 0
    items = examples.items[: min(MAX_PICTURED, max(1, _MAX_PICTURES // rows))]
    pictures = len(items) * len(grouped(examples.rows, lambda row: row.without("evaluator")))  # Equal ones are shared.
    return items, min(PICTURE_SIDE, math.isqrt(int(MAX_BYTES / _BYTES_PER_PIXEL / pictures)))


def viewer(examples: Examples) -> dict[str, Any] | None:
    if not examples.items:
        return None
    items, side = _chosen(examples)
    texts = _Texts()
    views: dict[ItemKey, dict[int, dict[str, Any]]] = {item: {} for item in items}
    photos: dict[tuple[ItemKey, float], int] = {}
    for number, row in enumerate(examples.rows):
        haze = row.point.setting("dataset.haze")
        for item, view in examples.views(row, items, side):
            if view.panels == []:
                continue
            if examples.on_input and (item, haze) not in photos:
                photos[item, haze] = texts.add(item, _jpeg(examples.input_image(row, item)))
            extra = {"photo": photos[item, haze]} if examples.on_input else {"reasoning": list(view.reasoning.items())}
            views[item][number] = _view(view, item, texts) | extra
    items = [item for item in items if views[item]]
    if not items:
        return None
    items = sorted(texts.fitting(items) if examples.on_input else items)
    return {
        "noun": {"image": "photos", "prompt": "prompts"}.get(examples.rows[0].point.takes, "seeds"),
        "total": examples.total,
        "items": [{"title": examples.title(i), "category": examples.category(i), "views": views[i]} for i in items],
        "rows": [_row(row) for row in examples.rows],
        "curves": [_curve(series, examples, items) for series in examples.curves],
        "texts": texts.of(items),
    }
