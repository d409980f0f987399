"""Converts segments with categories into class maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Labels
from noiseknob.errors import UserError
from noiseknob.files import digest

TruthKind = Literal["panoptic", "classes", "none"]  # What the evaluator needs. See `truth_kind` in docs/extending.md.
BACKGROUND = "background"
VOID_CLASS = -1


class Classes(NamedTuple):
    """How a data set's categories are numbered as classes.

    Attributes:
        ids: The class id of each category. With None, categories are numbers from 0, and come after the background.
        names: The name of each class, if they are known.
        elsewhere: The class of the pixels that belong to no segment.
    """

    ids: Mapping[str, int] | None
    names: Sequence[str] | None
    elsewhere: int = VOID_CLASS

    def id_of(self, category: str) -> int:
        return int(category) + 1 if self.ids is None else self.ids[category]


class ClassLabels:
    """The class maps of labels whose segments have categories. A crowd has its category like any other segment."""

    def __init__(self, segments: Labels, classes: Classes) -> None:
        self.segments, self.classes = segments, classes
        self._numbering = digest([classes.ids, classes.elsewhere])

    def files(self, id_: str) -> Sequence[Path]:
        return self.segments.files(id_)

    def record(self, id_: str) -> Any:
        return [type(self.segments).__name__, self.segments.record(id_), self._numbering]

    def read(self, id_: str) -> NDArray[np.int32]:
        truth = self.segments.read(id_)
        segment_ids = sorted(truth.segments)
        try:
            classes = [self.classes.id_of(truth.segments[segment].category) for segment in segment_ids]
        except KeyError as error:
            raise UserError(f"the labels of {id_} use the category {error}, which `categories` lacks; add it") from None
        positions = np.searchsorted([0, *segment_ids], truth.ids)
        return np.array([self.classes.elsewhere, *classes], np.int32)[positions]
