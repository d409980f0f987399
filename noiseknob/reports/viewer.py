"""What the page's script needs to show single items, within a bound on the page's size."""

import base64
import io
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.analysis.changes import Changes, ItemKey, changes_along
from noiseknob.analysis.rows import Row, grouped
from noiseknob.analysis.series import Series
from noiseknob.datasets.base import Picture
from noiseknob.reports.examples import MAX_VIEWS, PICTURE_SIDE, Examples, View
from noiseknob.tasks.drawing import Panel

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
