"""The types in which a task draws an item. The page, the figures and W&B all show these."""

import colorsys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Picture
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.prediction import NO_CONFIDENCE, Confidence

Shape = tuple[int, int]  # Rows and columns.
DARK_TO_BRIGHT = ((10, 10, 40), (120, 30, 110), (235, 105, 40), (252, 255, 165))  # For errors and uncertainty.
_INVALID_GREY = 128


class Example(NamedTuple):
    """One item under one point, to be drawn.

    Attributes:
        output: The prediction.
        shape: The size to draw at: that of the input image's thumbnail, or else an upper bound.
        truth: The ground truth as `Task.thumbnail` returned it, or None.
        details: What the evaluator returned under `"details"`.
        confidence: What `Task.merge` or `Task.compact` returned as the confidence.
        classes: The names of the classes, if the evaluator has any.
        point: The point's name, such as `lam=1.3`.
        baseline: The same item under the point's baseline, if the task has `draws_changes`. A baseline has none.
    """

    output: NDArray[Any]
    shape: Shape
    truth: NDArray[Any] | None = None
    details: Any = None
    confidence: Confidence = NO_CONFIDENCE
    classes: Sequence[str] = ()
    point: str = ""
    baseline: "Example | None" = None


class Region(NamedTuple):
    """How one region of a panel is shown."""

    colour: Sequence[int]
    mark: str = "plain"  # Or matched, false, missed or ignored.
    label: str = ""  # The text that is written on it.


class ColourBar(NamedTuple):
    """A scale of colours for numbers.

    Attributes:
        colours: RGB colours, at even steps from `low` to `high`.
        low: The number of the first colour. Smaller numbers get that colour too.
        high: The number of the last colour, likewise.
        unit: The unit of the numbers, such as `m` or `%`.
    """

    colours: Sequence[Sequence[int]]
    low: float
    high: float
    unit: str = ""

    def paint(self, values: NDArray[Any]) -> Picture:
        """Return a map of numbers as an RGB image. Numbers that are not finite are grey."""
        stops, valid = np.linspace(0, 255, len(self.colours)), np.isfinite(values)
        palette = np.stack([np.interp(np.arange(256), stops, channel) for channel in np.transpose(self.colours)], 1)
        shares = (np.where(valid, values, self.low) - self.low) / (self.high - self.low or 1)
        image = palette.astype(np.uint8)[(shares.clip(0, 1) * 255).astype(np.uint8)]
        image[~valid] = _INVALID_GREY
        return image


class Panel(NamedTuple):
    """One view of an item.

    Attributes:
        name: Its heading. The first panel is the prediction.
        caption: What its colours mean.
        pixels: uint8 of the shape (rows, cols, 3). With `regions`, each pixel's region from 1 on, and 0 for void.
        regions: If given, the panel is laid over the input image.
        legend: What is shown under it: names with their colours.
        colour_bar: What is shown under it, if its colours stand for numbers.
    """

    name: str
    caption: str
    pixels: NDArray[Any]
    regions: Sequence[Region] | None = None
    legend: Sequence[tuple[str, Sequence[int]]] = ()
    colour_bar: ColourBar | None = None

    def picture(self) -> Picture:
        """Return the panel as RGB, with regions in flat colours and void in black."""
        if self.regions is None:
            return self.pixels
        return np.array([(0, 0, 0), *(region.colour for region in self.regions)], np.uint8)[self.pixels]


class BarChart(NamedTuple):
    """A chart with a group of bars for each metric, and in it a bar for each of a few points.

    Attributes:
        name: The name of its files.
        title: The start of its caption.
        y_title: The title of its vertical axis.
        bars: Ratios of sums over the evaluator's columns. Their names label the groups.
        explanation: The rest of its caption.
    """

    name: str
    title: str
    y_title: str
    bars: Sequence[Metric]
    explanation: str = ""


@cache
def distinct_colour(number: int) -> tuple[int, ...]:
    """Return an RGB colour for a number. Hues advance by the golden angle, so that close numbers look different."""
    lightness = (0.5, 0.68, 0.38)[number % 3]
    return tuple(round(255 * value) for value in colorsys.hls_to_rgb(number * 0.381966 % 1, lightness, 0.8))


def resized(values: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Resize by nearest neighbours, which creates no new id and spreads no invalid value."""
    if values.shape[:2] == tuple(shape[:2]):
        return values
    rows, cols = (((np.arange(shape[axis]) + 0.5) * values.shape[axis] / shape[axis]).astype(int) for axis in (0, 1))
    return values.take(rows, 0).take(cols, 1)


def blended(image: Picture, colours: Picture, opacity: Any) -> Picture:
    """Return `colours` laid over a grey copy of the image."""
    grey = image.mean(2, keepdims=True, dtype=np.float32)
    return (grey * (1 - opacity) + colours * opacity).astype(np.uint8)
