"""A task: all that is particular to one kind of output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from noiseknob.datasets.base import Picture
from noiseknob.tasks.drawing import Drawing
from noiseknob.tasks.exporter import Exporter


class Merged(NamedTuple):
    """An ensemble's prediction."""

    output: NDArray[Any]
    confidence: Mapping[int, float] | None = None  # For each segment, its share of the votes.


@dataclass(frozen=True)
class Task:
    """The defaults serve a kind of output that only a user's classes know."""

    evaluators: str = "none, or one for that model"  # What to suggest.
    loose_files: bool = False  # Predictions are files to look at, rather than members of an archive.
    dear_outputs: bool = False  # Stored outputs outlive a change of code, as samples do.
    counts: tuple[str, ...] = ()  # Columns to total in every table.
    misfit: Callable[[NDArray[Any]], str | None] = lambda output: None  # What an output must be, if it is not.
    merge: Callable[[Sequence[NDArray[Any]], float], Merged] | None = None  # From the members and `vote_th`.
    drawing: Drawing | None = None  # How reports show an item.
    overlay: Callable[[Picture, NDArray[Any]], Picture | None] | None = None  # An output on its photo, if it fits.
    exporter: Exporter | None = None  # How `noiseknob export` writes its predictions for other tools.
