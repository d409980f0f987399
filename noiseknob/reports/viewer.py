"""Encodes single items, and their changes along each curve, for `templates/viewer.js`."""

import base64
import io
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.analysis.changes import Changes, ItemKey
from noiseknob.analysis.rows import Row, grouped, label_text
from noiseknob.analysis.series import Series
from noiseknob.datasets.base import Picture
from noiseknob.files import digest
from noiseknob.reports.examples import GENERATED_SIDE, MAX_VIEWS, Examples, View
from noiseknob.tasks.drawing import Panel

MAX_BYTES = 8_500_000  # For all images and region maps. With the plotting library, the page stays under 15 MB.
_MAX_GENERATED_VIEWS = 5000  # Like `MAX_VIEWS`, for outputs without an input image.
_MAX_GENERATED_ENTRIES = 256  # Prompts or seeds. DrawBench has 200.
_MAX_IMAGES_OF_A_PROMPT = 8
_BYTES_PER_PIXEL = 0.35  # The size of a generated image as JPEG in base64.
_MARK_LETTERS = {"plain": "p", "matched": "t", "false": "f", "missed": "m", "ignored": "i"}
Entries = Mapping[ItemKey, Sequence[ItemKey]]  # The items of each input image or prompt.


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
        ticks = [f"{bar.low:.3g}", f"{(bar.low + bar.high) / 2:.3g}", f"{bar.high:.3g} {bar.unit}".strip()]
        parts["bar"] = json.dumps({"colours": list(map(_css_colour, bar.colours)), "ticks": ticks})
    return {"name": panel.name} | {key: texts.add(item, text) for key, text in parts.items()}


def _view_data(view: View, item: ItemKey, texts: _StringTable) -> dict[str, Any]:
    """Return a view for the viewer: its panels, which are None for a blanked image, and a line of text."""
    panels = None if view.panels is None else [_panel_data(panel, item, texts) for panel in view.panels]
    return {"panels": panels, "text": "; ".join(filter(None, [view.summary, view.scores]))}


def _change_data(changes: Changes, entries: Sequence[ItemKey]) -> dict[str, Any]:
    """Return how many of all entries were helped and hurt, and each shown entry's change and rank.

    The rank is positive among the helped, negative among the hurt, and otherwise 0. An entry without a change has None.
    """
    ranks = {entry: rank for rank, entry in enumerate(changes.helped, start=1)}
    ranks |= {entry: -rank for rank, entry in enumerate(changes.hurt, start=1)}
    shown = [[changes.text(entry), ranks.get(entry, 0)] if entry in changes.by_entry else None for entry in entries]
    return {"helped": len(changes.helped), "hurt": len(changes.hurt), "entries": shown}


def _curve_data(series: Series, examples: Examples, entries: Sequence[ItemKey]) -> dict[str, Any]:
    """Return a curve for the viewer. Each of its rows is a stop of the slider."""
    changes, reference = examples.ranking.changes[series], series.reference

    def point(row: Row) -> dict[str, Any]:
        return {
            "row": examples.rows.index(row),
            "name": row.name_beside(reference, *series.rows),
            "changes": {own.metric.name: _change_data(own, entries) for own in changes if own.row is row},
        }

    featured = changes[0].row if changes else series.winner or series.rows[-1]
    return {
        "name": series.name,
        "axis": series.axis,
        "stops": [point(row) | {"value": label_text(series.x(row))} for row in series.rows],
        "reference": point(reference),
        "featured": series.rows.index(featured),
        "metrics": list(dict.fromkeys(own.metric.name for own in changes)),
    }


def _row_data(row: Row) -> dict[str, Any]:
    """Return a row for the viewer: its judge, and a note on which of several seeds is shown."""
    seeds = len(row.results)
    seed = f"Seed {row.point.setting('sampler.seed')} is shown, the first of {seeds}." if seeds > 1 else ""
    return {"judge": row.judge or "the evaluator", "seed": seed}


def _entries_and_side(examples: Examples) -> tuple[Entries, int]:
    """Return the entries to draw, and the longer side at which generated images keep the page under `MAX_BYTES`.

    Outputs on an input image keep their thumbnail's size, and the side is 0. `viewer` drops those that do not fit.
    """
    rows, ranked = len(examples.rows), list(examples.entries.items())
    if examples.on_input:
        return dict(ranked[: max(1, MAX_VIEWS // rows)]), 0
    candidates = [(entry, items[:_MAX_IMAGES_OF_A_PROMPT]) for entry, items in ranked[:_MAX_GENERATED_ENTRIES]]
    # Further images of a prompt stop at `MAX_VIEWS`, since they would make all thumbnails too small to judge.
    most_items = min(_MAX_GENERATED_VIEWS // rows, max(_MAX_GENERATED_ENTRIES, MAX_VIEWS // rows))
    totals = np.cumsum([len(items) for _, items in candidates])
    count = max(1, int((totals <= most_items).sum()))
    # Rows that differ only by evaluator have equal images, which are stored once.
    images = totals[count - 1] * len(grouped(examples.rows, lambda row: row.labels_without("evaluator")))
    return dict(candidates[:count]), min(GENERATED_SIDE, math.isqrt(int(MAX_BYTES / _BYTES_PER_PIXEL / images)))


def _views_by_item(
    examples: Examples, items: Sequence[ItemKey], side: int, texts: _StringTable
) -> dict[ItemKey, dict[int, dict[str, Any]]]:
    """Return each item's view under each row that has it, by the row's number."""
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
    return views


def viewer(examples: Examples) -> dict[str, Any] | None:
    """Return the data that `templates/viewer.js` shows, or None if there is nothing to show."""
    if not examples.entries:
        return None
    entries, side = _entries_and_side(examples)
    texts = _StringTable()
    views = _views_by_item(examples, [item for items in entries.values() for item in items], side, texts)
    shown = [entry for entry, items in entries.items() if views[items[0]]]
    if not shown:
        return None
    shown = sorted(texts.items_that_fit(shown) if examples.on_input else shown)
    several_data_sets = len({entry.data for entry in examples.ranking.entries}) > 1

    def entry_data(entry: ItemKey) -> dict[str, Any]:
        return {
            "id": f"{digest(entry.data)[:6]}/{entry.id}" if several_data_sets else entry.id,
            "title": entry.id,
            "category": examples.category(entry),
            "images": len(examples.entries[entry]),
            "items": [views[item] for item in entries[entry]],
        }

    featured = examples.ranking.featured
    opening = [n for n, series in enumerate(examples.curves) if featured in examples.ranking.changes[series]]
    return {
        "noun": {"image": "photos", "prompt": "prompts"}.get(examples.rows[0].point.takes, "seeds"),
        "total": len(examples.ranking.entries),
        "entries": list(map(entry_data, shown)),
        "rows": [_row_data(row) for row in examples.rows],
        "curves": [_curve_data(series, examples, shown) for series in examples.curves],
        "opening": opening[0] if opening else 0,
        "texts": texts.used_by([item for entry in shown for item in entries[entry]]),
    }
