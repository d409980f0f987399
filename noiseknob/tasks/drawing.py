"""The types in which a task draws an item. The page, the figures and W&B all show these."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Picture
from noiseknob.stats.metrics import Metric

Shape = tuple[int, int]  # Rows and columns.


class Example(NamedTuple):
    """One item under one point, to be drawn.

    Attributes:
        output: The prediction.
        shape: The size to draw at: that of the input image's thumbnail, or else an upper bound.
        truth: The ground truth as `Task.thumbnail` returned it, or None.
        details: What the evaluator returned under `"details"`.
        confidence: What `Task.merge` returned as the confidence of each label.
    """

    output: NDArray[Any]
    shape: Shape
    truth: NDArray[Any] | None = None
    details: Any = None
    confidence: Mapping[int, float] = {}


class Region(NamedTuple):
    """How one region of a panel is shown."""

    colour: Sequence[int]
    mark: str = "plain"  # Or matched, false, missed or ignored.
    label: str = ""  # The text that is written on it.


class Panel(NamedTuple):
    """One view of an item.

    Attributes:
        name: Its heading. The first panel is the prediction.
        caption: What its colours mean.
        pixels: uint8 of the shape (rows, cols, 3). With `regions`, each pixel's region from 1 on, and 0 for void.
        regions: If given, the panel is laid over the input image.
    """

    name: str
    caption: str
    pixels: NDArray[Any]
    regions: Sequence[Region] | None = None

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
