"""How a task hands its predictions to other tools."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Named(NamedTuple):
    id: str
    image_id: Any  # What the data set's own JSON calls the item, or None.


Prediction = tuple[NDArray[Any] | None, Mapping[int, float]]  # With the confidence of each segment, if any.


class Exporter(NamedTuple):
    """The functions are given the items, and a picklable reader for any stretch of their rows."""

    truth: str  # The kind of ground truth that goes with the predictions.
    write_predictions: Callable[
        [Path, Sequence[Named], Callable[[range], Iterable[Prediction]]], Path
    ]  # Into a folder.
    write_truth: Callable[[Path, Sequence[Named], Callable[[range], Iterable[Any]]], None]
