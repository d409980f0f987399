"""Places the labels of a chart's points, so that no line, marker or other label touches one.

Positions are in the chart's own units. They stay clear on any plot that is at least as large as the one that they were
placed for, because a label then covers less of the chart.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from noiseknob.reports.charts import Chart, PointLabel

Position = tuple[float, float]  # In pixels.
Box = tuple[int, int, int, int]  # Left, top, right and bottom.
_LETTER_WIDTH, _TEXT_HEIGHT, _PADDING, _MARKER_RADIUS = 6.4, 13, 2, 5  # In pixels, for a font of 11 pixels.
_NEAR_GAPS = (7, 14, 24, 36)  # Between a point and its label. A label that must be shown may go further.
_DIRECTIONS = [math.radians(degrees) for degrees in (90, 270, 45, 135, 315, 225, 0, 180, 70, 110, 250, 290, 20, 160)]
_CROSSING_COST = 3  # Each drawn pixel that a label's line crosses counts like so many pixels of its length.
_MAX_LABELS = 80


@dataclass
class PlacedLabel:
    """A point's label, and the position of its centre."""

    label: PointLabel
    x: float
    y: float


def _candidates(point: Position, text: str, gaps: Sequence[float]) -> Iterator[tuple[float, Position, Box]]:
    """Yield the gap, the centre and the box of each possible place for a point's label."""
    half_width, half_height = len(text) * _LETTER_WIDTH / 2 + _PADDING, _TEXT_HEIGHT / 2 + _PADDING
    for gap in gaps:
        for angle in _DIRECTIONS:
            x, y = point[0] + (gap + half_width) * math.cos(angle), point[1] + (gap + half_height) * math.sin(angle)
            left, top, right, bottom = x - half_width, y - half_height, x + half_width, y + half_height
            yield gap, (x, y), (math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))


def _is_free(taken: Image.Image, box: Box) -> bool:
    is_inside = min(box[:2]) >= 0 and box[2] < taken.width and box[3] < taken.height
    return is_inside and taken.crop(box).getbbox() is None


def _pixels_crossed(taken: Image.Image, start: Position, end: Position) -> int:
    along = np.linspace(start, end, 1 + round(math.dist(start, end))).round().astype(int)
    return sum(bool(taken.getpixel((x, y))) for x, y in along.tolist())


def place_labels(chart: Chart, width: int, height: int) -> list[PlacedLabel]:
    """Return the chart's labels that find room on a plot of this size in pixels. Earlier labels have priority."""
    if not (chart.labels and chart.x_range and chart.y_range):
        return []
    (left, right), (bottom, top) = chart.x_range, chart.y_range
    x_scale, y_scale = (width - 1) / (right - left), (height - 1) / (top - bottom)

    def in_pixels(x: float, y: float) -> Position:
        return (x - left) * x_scale, (y - bottom) * y_scale

    taken, texts = Image.new("1", (width, height)), Image.new("1", (width, height))
    pen = ImageDraw.Draw(taken)
    for trace in chart.traces:
        points = [in_pixels(x, y) for x, y in zip(trace.x, trace.y, strict=True) if math.isfinite(x + y)]
        if trace.line != "none":
            pen.line(points, 1, width=3)
        for point in points:
            pen.circle(point, _MARKER_RADIUS, 1)

    placed = []
    for label in chart.labels[:_MAX_LABELS]:
        point = in_pixels(label.x, label.y)
        gaps = [*_NEAR_GAPS, *range(48, max(width, height) // 2, 12)] if label.is_best else _NEAR_GAPS
        costs = {
            (centre, box): gap + _CROSSING_COST * _pixels_crossed(taken, point, centre)
            for gap, centre, box in _candidates(point, label.text, gaps)
            if _is_free(taken, box) and not _pixels_crossed(texts, point, centre)
        }
        if costs:
            centre, box = min(costs, key=costs.__getitem__)
            pen.rectangle(box, 1)
            pen.line([point, centre], 1)  # The line that leads to the label.
            ImageDraw.Draw(texts).rectangle(box, 1)
            placed.append(PlacedLabel(label, left + centre[0] / x_scale, bottom + centre[1] / y_scale))
    return placed
