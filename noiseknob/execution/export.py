"""Hands a finished point, and the ground truth that it was scored against, to its task's exporter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from noiseknob.execution.components import Components
from noiseknob.execution.point import split_dataset, truth_digest
from noiseknob.files import digest
from noiseknob.plugins.build import TARGET
from noiseknob.sweeps.results import Result
from noiseknob.tasks.exporter import Exporter, Named, Prediction

_LABELLED = [f"noiseknob.datasets.{name}" for name in ("scenes.Scenes", "coco.coco", "ade20k.ade20k", "folder.folder")]


class ChangedTruth(Exception):
    """The labels on disk are not those that a point was scored against."""


def _named(result: Result) -> list[Named]:
    return list(map(Named, result.scores.ids, result.scores.described["image_id"]))


def _predictions(result: Result, confidences: Mapping[int, Mapping[int, float]], rows: range) -> Iterator[Prediction]:
    return zip(result.predictions(rows), (confidences.get(row, {}) for row in rows), strict=True)


def _truths(truth: Callable[[str], Any], ids: Sequence[str], rows: range) -> Iterator[Any]:
    return (truth(ids[row]) for row in rows)


def export_predictions(exporter: Exporter, result: Result, folder: Path) -> Path:
    confidences = result.confidences(range(result.point.items))
    return exporter.write_predictions(folder, _named(result), partial(_predictions, result, confidences))


def scored_truth(result: Result) -> str | None:
    """The hash of the labels that the point was scored against, if it recorded one."""
    return (result.made_from or {}).get("truth")


class TruthExport:
    """Points with the same items of the same data set share one file."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._components = folder, Components()
        self._digests: dict[str, str] = {}

    def write(self, exporter: Exporter, result: Result) -> Path | None:
        spec, ids = split_dataset(result.point.config["dataset"])[0], result.scores.ids
        # A folder may come from anyone, so it cannot name code to run: only the built-in data sets are opened.
        if spec[TARGET] not in _LABELLED or any(isinstance(value, dict) for value in spec.values()):
            return None
        dataset = self._components.dataset(spec).dataset
        if exporter.truth not in dataset.provides:
            return None
        if lacking := set(ids) - set(dataset.ids()):
            raise ChangedTruth(f"the data set no longer has {min(lacking)}")
        if (selection := digest([spec, ids])) not in self._digests:
            if dataset.check:
                dataset.check(ids)
            self._digests[selection] = truth_digest(dataset.key("truth", id_) for id_ in ids)
        if scored_truth(result) not in (None, self._digests[selection]):
            place = spec.get("labels") or spec.get("annotations") or spec.get("root", "the data set")
            raise ChangedTruth(f"the labels in {place} have changed since they were scored")
        path = self.folder / f"truth-{digest([selection, self._digests[selection]])[:8]}.json"
        if self._components.first_time("export", str(path)):
            exporter.write_truth(path, _named(result), partial(_truths, dataset.truth, ids))
        return path
