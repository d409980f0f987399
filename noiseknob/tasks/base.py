"""A task: all that is particular to one kind of output. See docs/extending.md."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Picture
from noiseknob.errors import UserError
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.drawing import BarChart, Example, Panel, Shape, blended, resized
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.prediction import Confidence, Prediction


@dataclass(frozen=True)
class ExportedItems:
    """A point's predictions, or its ground truth. Iterating gives each item's id and value.

    Attributes:
        ids: The items' ids.
        image_ids: What the data set's own JSON calls each item, or None.
        read: Maps a range of rows to each one's value and confidence. It can be pickled.
    """

    ids: Sequence[str]
    image_ids: Sequence[Any]
    read: Callable[[range], Iterable[tuple[Any, Confidence]]]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return zip(self.ids, (value for value, _ in self.read(range(len(self.ids)))), strict=True)


class Task:
    """Says how one kind of output is checked, merged, compared, drawn and exported.

    Subclass it, set `name`, and override what applies. A model names the subclass as its `gives`.

    Attributes:
        name: What an evaluator's `takes` calls this kind of output.
        evaluators: The evaluators to suggest when one does not fit.
        thresholds: The names of the thresholds that its models usually have.
        merge_settings: The keyword arguments of `merge`, with their defaults. Each is a key under `evaluator`.
        dataset_members: Members of the data set that `case.dataset_info` holds, with their defaults.
        counts: Columns to total in every table.
        derived_metrics: Metrics that get no curve of their own.
        bar_charts: Further charts for the report.
        truth: The kind of ground truth that is drawn and exported with the predictions.
        draws_on_input: Whether an output is shown with its input image.
        draws_changes: Whether `draw` gets the baseline's prediction too, as `example.baseline`.
        holds_ids: Whether outputs are maps of ids, which are saved as PNGs whatever their integer type.
        loose_files: Whether predictions are saved as single files, and not in an archive.
        distance_in_percent: Whether tables show distances multiplied by 100.
    """

    name: str
    evaluators: ClassVar[str] = "none, or one for that model"
    thresholds: ClassVar[Sequence[str]] = ()
    merge_settings: ClassVar[Mapping[str, float]] = {}
    dataset_members: ClassVar[Mapping[str, Any]] = {}
    counts: ClassVar[Sequence[str]] = ()
    derived_metrics: Sequence[str] = ()
    bar_charts: Sequence[BarChart] = ()
    truth: str | None = None
    draws_on_input: bool = True
    draws_changes: ClassVar[bool] = False
    holds_ids: ClassVar[bool] = False
    loose_files: bool = False
    distance_in_percent: ClassVar[bool] = False

    @property
    def file_label(self) -> str:
        """What `noiseknob predict` calls an output in its file's name."""
        return self.name

    def implements(self, method: str) -> bool:
        """Return whether a subclass overrides the method of this name."""
        return getattr(type(self), method) is not getattr(Task, method)

    def check_output(self, output: NDArray[Any]) -> None:
        """Raise ValueError, with a description of a valid output, if `decode` returned another array."""

    def check_settings(self, settings: Mapping[str, float]) -> None:
        """Raise ValueError if a threshold or merge setting is out of range."""

    def merge(self, outputs: Any, *args: Any, **settings: Any) -> NDArray[Any] | Prediction:
        """Return one prediction for the list of an ensemble's outputs. It gets `merge_settings` as keywords."""
        raise NotImplementedError

    def compact(self, output: NDArray[Any]) -> Prediction:
        """Return the part of a large output that is stored and scored. Raise ValueError as `check_output` does.

        An evaluator that has `needs_full_output` gets the output as it is. `merge` always gets the full outputs, as an
        iterator that decodes them one by one.
        """
        raise NotImplementedError

    def distance(self, first: NDArray[Any], second: NDArray[Any]) -> float:
        """Return how far apart two outputs are, for `evaluator=diversity` and `evaluator=consistency`."""
        raise NotImplementedError

    def mean_distance(self, outputs: Sequence[NDArray[Any]]) -> float | None:
        """Return the mean `distance` over all pairs of outputs, or None if there is nothing to compare."""
        return float(np.mean([self.distance(*pair) for pair in combinations(outputs, 2)]))

    def diversity_evaluator(self, samples: int, features: str) -> object:
        """Return what `evaluator=diversity` runs for this task, given that evaluator's keys."""
        self._require_distance("diversity")
        return MeanDistance(self, samples)

    def consistency_evaluator(self) -> object:
        """Return what `evaluator=consistency` runs for this task."""
        self._require_distance("consistency")
        return Drift(self)

    def draw(self, example: Example) -> list[Panel]:
        """Return the views of one item for the report, the prediction first. Return none if it cannot be drawn."""
        raise NotImplementedError

    def summary(self, example: Example) -> str:
        """Return a line of text to show under an item's panels."""
        return ""

    def thumbnail(self, truth: Any, shape: Shape) -> NDArray[Any] | None:
        """Return the ground truth as a small array, which `draw` gets as `example.truth`."""
        return None

    def overlay(self, image: Picture, output: NDArray[Any]) -> Picture | None:
        """Return the output drawn over its input image, for `noiseknob predict`. By default it uses `draw`."""
        shape = image.shape[0], image.shape[1]
        panels = self.draw(Example(output, shape)) if self.implements("draw") and self.draws_on_input else []
        return blended(image, resized(panels[0].picture(), shape), 0.8) if panels else None

    def export(self, folder: Path, predictions: ExportedItems) -> Path | None:
        """Write a point's predictions into a folder for other tools, and optionally return the main file."""
        raise NotImplementedError

    def export_truth(self, path: Path, truth: ExportedItems) -> None:
        """Write the ground truth of a built-in data set to the JSON file `path`."""
        raise NotImplementedError

    def _require_distance(self, evaluator: str) -> None:
        if not (self.implements("distance") or self.implements("mean_distance")):
            raise UserError(
                f"evaluator={evaluator} needs a distance between outputs, but the model gives {self.name}, which has "
                f"none; choose evaluator={self.evaluators}"
            )


class PairwiseEvaluator:
    """The base of the evaluators that compare an item's samples with each other."""

    takes = None
    needs = frozenset[str]()
    reads_truth = needs_full_output = False

    def __init__(self, samples: int) -> None:
        self.needs_samples = samples

    def fingerprint(self) -> Any:
        return [self.needs_samples, None]  # The second place is for a feature network.


class MeanDistance(PairwiseEvaluator):
    """`diversity` as the task's mean distance between an item's samples."""

    def __init__(self, task: Task, samples: int) -> None:
        super().__init__(samples)
        self.task, self.metrics = task, [_distance_metric("diversity", task, higher_is_better=True)]

    def score(self, case: Case) -> ItemScores:
        return {"diversity": self.task.mean_distance(case.outputs)}


class CleanComparison:
    """The base of the evaluators that compare the output for a hazy image with that for the clean one."""

    takes = None
    needs = frozenset({"image"})
    reads_truth = needs_full_output = False
    needs_clean = True


class Drift(CleanComparison):
    """`drift` as the task's distance between the clean and the hazy output."""

    def __init__(self, task: Task) -> None:
        self.task, self.metrics = task, [_distance_metric("drift", task, higher_is_better=False)]

    def score(self, case: Case) -> ItemScores:
        assert case.clean_output is not None
        return {"drift": self.task.mean_distance([case.clean_output, case.output])}


def _distance_metric(name: str, task: Task, higher_is_better: bool) -> Metric:
    if task.distance_in_percent:
        return Metric(name, higher_is_better, scale=100, digits=2)
    return Metric(name, higher_is_better)
