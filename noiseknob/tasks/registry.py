"""Finds the task for what a model `gives`, and records a user's task for reports."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from noiseknob.errors import UserError
from noiseknob.plugins.members import Members, dict_of, is_name, is_number, list_of
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.base import Task
from noiseknob.tasks.depth.task import Depth
from noiseknob.tasks.drawing import BarChart
from noiseknob.tasks.generation.task import Generation
from noiseknob.tasks.segmentation.task import Segmentation
from noiseknob.tasks.semantic.task import ClassMaps

BUILTIN_TASKS: Mapping[str, Task] = {task.name: task for task in (Segmentation(), ClassMaps(), Generation(), Depth())}


class PlainTask(Task):
    """An output that has a name and no task. It is only stored and scored."""

    def __init__(self, name: str) -> None:
        self.name = name


class RecordedTask(Task):
    """A user's task as `sweep.json` describes it. A report reads this in place of running the user's code."""

    def __init__(self, name: str, record: Mapping[str, Any]) -> None:
        self.name, self.methods = name, record["methods"]
        self.derived_metrics, self.truth = record["derived_metrics"], record["truth"]
        self.draws_on_input, self.loose_files = record["draws_on_input"], record["loose_files"]
        self.bar_charts = [
            BarChart(**chart | {"bars": [Metric(**bar) for bar in chart["bars"]]}) for chart in record["bar_charts"]
        ]

    def implements(self, method: str) -> bool:
        return method in self.methods


def task_of(gives: str | type[Task]) -> Task:
    """Return the task with this name, or a checked instance of this class."""
    if isinstance(gives, str):
        return BUILTIN_TASKS.get(gives) or PlainTask(gives)
    if not issubclass(gives, Task):
        raise UserError(f"the model gives {gives.__name__}, which must be a subclass of noiseknob.tasks.base.Task")
    task = gives()
    members = Members("task", task)
    members.value("name", is_name, "a name for its kind of output")
    members.value("merge_settings", dict_of(is_number), "a dict of numbers")
    members.value("dataset_members", dict_of(lambda value: True), "a dict of defaults")
    members.value("bar_charts", list_of(lambda chart: isinstance(chart, BarChart)), "a list of BarChart")
    for name in ("thresholds", "counts", "derived_metrics"):
        members.value(name, list_of(is_name), "a list of names")
    members.method("merge", "outputs", *task.merge_settings)
    members.method("distance", "first", "second")
    members.method("draw", "example")
    members.method("export", "folder", "predictions")
    return task


def record_of(task: Task) -> dict[str, Any] | None:
    """Return what `sweep.json` keeps of a user's task, or None for a task that its name identifies."""
    if type(task) is type(task_of(task.name)):
        return None
    return {
        "target": f"{type(task).__module__}.{type(task).__qualname__}",
        "methods": [method for method in ("draw", "export", "export_truth") if task.implements(method)],
        "derived_metrics": list(task.derived_metrics),
        "truth": task.truth,
        "draws_on_input": task.draws_on_input,
        "loose_files": task.loose_files,
        "bar_charts": [chart._asdict() | {"bars": list(map(asdict, chart.bars))} for chart in task.bar_charts],
    }


def postprocessing_defaults(*tasks: Task) -> dict[str, float | None]:
    """Return the thresholds and merge settings of these tasks and of the built-in ones. None takes the model's."""
    defaults: dict[str, float | None] = {}
    for task in (*BUILTIN_TASKS.values(), *tasks):
        defaults |= dict.fromkeys(task.thresholds) | dict(task.merge_settings)
    return defaults
