"""Fills a sweep's gallery, while its data set and the user's code are at hand."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from PIL import Image

from noiseknob.analysis.changes import ItemKey, Ranking, items_of
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row
from noiseknob.errors import UserError, one_line
from noiseknob.reports.examples import MAX_VIEWS, drawn_series, examples_of
from noiseknob.run.point import Components, Point
from noiseknob.sweeps.gallery import MAX_THUMBNAILS, SIDE, SavedView, Thumbnail, dataset_hash, write_gallery
from noiseknob.sweeps.sweep import Sweep
from noiseknob.tasks.base import Task
from noiseknob.tasks.drawing import Example, Panel, resized


def save_gallery(sweep: Sweep, components: Components) -> None:
    """Save thumbnails of the items that changed most, and the views of them that a user's task draws."""
    comparison = Comparison([sweep])
    thumbnails: dict[ItemKey, Thumbnail] = {}
    views: list[SavedView] = []
    for on_input in (True, False):
        curves = drawn_series(comparison, on_input)
        points = {row: components.point(row.point.config) for series in curves for row in series.rows}
        items = Ranking(curves).items[:MAX_THUMBNAILS]
        if on_input:
            thumbnails = _thumbnails(points, items)
            items = list(thumbnails)
        for row, point in points.items():
            if row.point.user_task:
                views += _views(row, point.task, items[: max(1, MAX_VIEWS // len(points))], thumbnails)
    if thumbnails or views:
        write_gallery(sweep, thumbnails.values(), views)


def _shows_truth(point: Point) -> bool:
    return point.task.truth in point.evaluator.needs


def _thumbnails(points: Mapping[Row, Point], items: Sequence[ItemKey]) -> dict[ItemKey, Thumbnail]:
    truth_last = sorted(points, key=lambda row: _shows_truth(points[row]))
    rows = {item: row for row in truth_last for item in items_of(row)}
    made = {item: _thumbnail(rows[item], points[rows[item]], item.id) for item in items}
    return {item: thumbnail for item, thumbnail in made.items() if thumbnail}


def _thumbnail(row: Row, point: Point, id_: str) -> Thumbnail | None:
    """Return an item's thumbnail, or None if a user's data set gives something other than an 8-bit image."""
    pixels = np.asarray(point.dataset.input(id_))
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        return None
    image = Image.fromarray(pixels).convert("RGB")
    width = image.width
    image.thumbnail((SIDE, SIDE))
    shape = image.height, image.width
    truth = point.task.thumbnail(point.truth(id_), shape) if _shows_truth(point) else None
    return Thumbnail(dataset_hash(row.point), id_, np.asarray(image), width / image.width, truth)


def _views(
    row: Row, task: Task, items: Sequence[ItemKey], thumbnails: Mapping[ItemKey, Thumbnail]
) -> Iterator[SavedView]:
    """Yield the task's drawing of a row's prediction for each of these items."""
    for item, _, example in examples_of(row, task, items, thumbnails):
        if example is None:
            continue
        try:
            panels = [_fitted(panel, example, item in thumbnails) for panel in task.draw(example)]
            yield SavedView(row.point.name, item.id, panels, str(task.summary(example)))
        except Exception as error:  # The user's code may raise anything, and the results must still be written.
            raise UserError(
                f"the task {type(task).__name__} could not draw {item.id} ({type(error).__name__}: {one_line(error)}); "
                "correct its draw(), and run the command again"
            ) from error


def _fitted(panel: Panel, example: Example, on_input: bool) -> Panel:
    """Check a panel, and bring it to the size of the input's thumbnail, or else within `example.shape`."""
    picture = panel.picture()
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
        raise ValueError("a Panel's pixels must be uint8 of the shape (rows, cols, 3)")
    scale = min(1, example.shape[0] / max(picture.shape[:2]))
    shape = example.shape if on_input else [max(1, round(side * scale)) for side in picture.shape[:2]]
    return panel._replace(pixels=resized(panel.pixels, shape))
