"""How a task shows one item. The page, the paper's figures and W&B all take their pictures from here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Picture

Shape = tuple[int, int]  # Rows and columns.


class Example(NamedTuple):
    """One item under one point."""

    output: NDArray[Any]
    shape: Shape  # The size to draw at. Pictures that are not of a photo fit inside it.
    truth: NDArray[Any] | None  # As `Drawing.thumbnail` made it.
    details: Any  # The evaluator's, which may be a user's.
    confidence: Mapping[int, float]


class Region(NamedTuple):
    colour: Sequence[int]
    mark: str = "plain"  # Or matched, false, missed, ignored.
    label: str = ""  # Written on it.


class Panel(NamedTuple):
    """A picture; or, with `regions`, a map of their numbers from 1, which is laid over the photo."""

    name: str
    caption: str
    pixels: NDArray[Any]
    regions: Sequence[Region] | None = None

    def picture(self) -> Picture:
        """Regions in flat colours, with void in black."""
        if self.regions is None:
            return self.pixels
        return np.array([(0, 0, 0), *(region.colour for region in self.regions)], np.uint8)[self.pixels]


@dataclass(frozen=True)
class Drawing:
    panels: Callable[[Example], list[Panel]]  # The prediction's first. None at all for what cannot be drawn.
    summary: Callable[[Example], str] = lambda example: ""
    on_photo: bool = True  # Whether it is shown with the model's input, which the gallery then keeps.
    truth: str | None = None  # The kind of ground truth that it shows, if the evaluator `needs` that.
    thumbnail: Callable[[Any, Shape], NDArray[Any] | None] = lambda truth, shape: None  # Of that truth.


def resized(values: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """By nearest neighbours, which invents no id and spreads no invalid depth."""
    if values.shape[:2] == tuple(shape[:2]):
        return values
    rows, cols = (((np.arange(shape[axis]) + 0.5) * values.shape[axis] / shape[axis]).astype(int) for axis in (0, 1))
    return values.take(rows, 0).take(cols, 1)


def blended(photo: Picture, colours: Picture, opacity: Any) -> Picture:
    """Colours over the photo in grey."""
    grey = photo.mean(2, keepdims=True, dtype=np.float32)
    return (grey * (1 - opacity) + colours * opacity).astype(np.uint8)
