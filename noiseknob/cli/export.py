"""`noiseknob export`: has each point's task export its predictions, and the ground truth they were scored against."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from noiseknob.datasets.selection import SELECTION_KEYS
from noiseknob.errors import UserError, one_line
from noiseknob.files import digest
from noiseknob.plugins.build import TARGET, target_of
from noiseknob.plugins.imports import import_paths, user_modules
from noiseknob.run.point import Components, split_keys
from noiseknob.sweeps.results import Result, results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.tasks.base import ExportedItems, Task
from noiseknob.tasks.prediction import Confidence
from noiseknob.tasks.registry import task_of

# A folder may come from anyone, so no code that it names is run unless the user asks. These data sets are safe.
_SAFE_DATASETS = [
    f"noiseknob.datasets.{name}" for name in ("scenes.Scenes", "coco.coco", "ade20k.ade20k", "folder.folder")
]
_Row = tuple[Any, Confidence]  # An item's value, and the confidence in it.


class ChangedTruth(Exception):
    """The labels on disk are not those that a point was scored against."""


def exporting_task(point: PointSpec, config_dir: Path | None) -> Task:
    """Return the task that exports a point. A user's task is imported only if they gave `--config-dir`."""
    if not point.user_task:
        return point.task
    name = point.user_task["target"]
    if config_dir is None:
        raise UserError(f"exporting {point.gives} runs your class {name}; add --config-dir with the folder of its file")
    kind = target_of("the task", {TARGET: name})
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"{name} is not a subclass of Task; check --config-dir")
    return task_of(kind)


def export_predictions(task: Task, result: Result, folder: Path) -> Path:
    """Export a point's predictions into a folder, and return the path to show."""
    folder.mkdir(parents=True, exist_ok=True)
    return task.export(folder, _exported_items(result, partial(_read_predictions, result))) or folder


def scored_truth_hash(result: Result) -> str | None:
    """Return the hash of the labels that the point was scored against, if it recorded one."""
    return (result.made_from or {}).get("truth")


class TruthExport:
    """Exports ground truth into a folder. Points with the same items of the same data set share one file."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._components = folder, Components()

    def write(self, task: Task, result: Result) -> Path | None:
        """Export a point's ground truth, and return its file. Return None if it has none that can be exported.

        It raises ChangedTruth if the items or their labels have changed since the point was scored.
        """
        spec, ids = split_keys(result.point.config["dataset"], SELECTION_KEYS)[0], result.scores.ids
        is_safe = spec[TARGET] in _SAFE_DATASETS and not any(isinstance(value, dict) for value in spec.values())
        if not (is_safe and task.implements("export_truth")):
            return None
        dataset = self._components.dataset(spec)
        if task.truth not in dataset.provides:
            return None
        if missing := set(ids) - set(dataset.ids()):
            raise ChangedTruth(f"the data set no longer has {min(missing)}")

        def hash_labels() -> str:
            if dataset.check:
                dataset.check(ids)
            return digest([dataset.truth_hash(id_) for id_ in ids])

        selection = digest([spec, ids])
        labels = self._components.once(hash_labels, "labels", selection)
        if scored_truth_hash(result) not in (None, labels):
            place = spec.get("labels") or spec.get("annotations") or spec.get("root", "the data set")
            raise ChangedTruth(f"the labels in {place} have changed since they were scored")
        path = self.folder / f"truth-{digest([selection, labels])[:8]}.json"
        truth = _exported_items(result, partial(_read_truths, dataset.truth, ids))
        self._components.once(lambda: task.export_truth(path, truth), "export", str(path))
        return path


def _exported_items(result: Result, read: Callable[[range], Iterator[_Row]]) -> ExportedItems:
    return ExportedItems(result.scores.ids, result.scores.described["image_id"], read)


def _read_predictions(result: Result, rows: range) -> Iterator[_Row]:
    return zip(result.predictions(rows), result.confidences(rows), strict=True)


def _read_truths(truth: Callable[[str], Any], ids: Sequence[str], rows: range) -> Iterator[_Row]:
    return ((truth(ids[row]), {}) for row in rows)


def main(arguments: Namespace) -> int:
    """Export the finished points of a sweep folder. Return the exit status."""
    sweep, status = Sweep.open(arguments.folder), 0
    results = [result for result in results_of(sweep) if result.point.task.implements("export")]
    if not results:
        raise UserError(
            f"{sweep.folder} holds no id maps to export; its predictions are under {sweep.folder / 'points'}"
        )
    truths = TruthExport(sweep.folder / "export")
    with user_modules(import_paths(arguments.config_dir) if arguments.config_dir else []):
        for result in results:
            if problem := _export_point(exporting_task(result.point, arguments.config_dir), result, truths):
                print(f"error: {sweep.label(result.point)} {problem}", file=sys.stderr)
                status = 1
    return status


def _export_point(task: Task, result: Result, truths: TruthExport) -> str | None:
    """Export one point, and return what went wrong, if anything did."""
    if not result.finished:
        return "is not finished; run the sweep's command again"
    folder = truths.folder / result.point.name
    print(f"{result.sweep.label(result.point)}: {export_predictions(task, result, folder)}", flush=True)
    try:
        truth = truths.write(task, result)
    except ChangedTruth as error:
        return f"gets no ground truth, since {error}; restore the data, or run the sweep's command again"
    except UserError as error:
        print(f"  no ground truth: {one_line(error)}")
        return None
    if truth:
        print(f"  class-agnostic ground truth: {truth}")
    if truth and scored_truth_hash(result) is None:
        print("  These are today's labels. The point recorded none, so whether they have changed cannot be checked.")
    return None
