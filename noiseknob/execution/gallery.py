"""Fills a sweep's gallery while its data set is at hand."""

import numpy as np
from PIL import Image

from noiseknob.execution.components import Components
from noiseknob.execution.point import Point
from noiseknob.reports.changes import items_of, worth_a_look
from noiseknob.reports.compare import Comparison
from noiseknob.reports.examples import drawing_of, drawn_series
from noiseknob.reports.rows import Row
from noiseknob.sweeps.gallery import MAX_PHOTOS, SIDE, Photo, source_of, write_gallery
from noiseknob.sweeps.sweep import Sweep


def _shows_truth(row: Row, point: Point) -> bool:
    return drawing_of(row).truth in point.evaluator.needs


def _photo(row: Row, point: Point, id_: str) -> Photo | None:
    """None where a user's classes take something else for an image than an 8-bit picture."""
    pixels = np.asarray(point.items.input(id_))
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        return None
    image = Image.fromarray(pixels).convert("RGB")
    width = image.width
    image.thumbnail((SIDE, SIDE))
    shape = image.height, image.width
    truth = drawing_of(row).thumbnail(point.items.truth(id_), shape) if _shows_truth(row, point) else None
    return Photo(source_of(row.point), id_, np.asarray(image), width / image.width, truth)


def save_gallery(sweep: Sweep, components: Components) -> None:
    """Keeps the photos that the report's orders by gain and by loss begin with."""
    curves = drawn_series(Comparison([sweep]), on_photo=True)
    points = {row: Point(row.point.config, components) for series in curves for row in series.rows}
    truth_last = sorted(points, key=lambda row: _shows_truth(row, points[row]))
    rows = {item: row for row in truth_last for item in items_of(row)}
    if chosen := worth_a_look(curves)[:MAX_PHOTOS]:
        write_gallery(sweep, filter(None, (_photo(rows[item], points[rows[item]], item.id) for item in chosen)))
