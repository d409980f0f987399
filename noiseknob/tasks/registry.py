"""The tasks, by what a model `gives`."""

from noiseknob.tasks.base import Task
from noiseknob.tasks.depth.task import DEPTH
from noiseknob.tasks.generation.task import GENERATION
from noiseknob.tasks.segmentation.task import SEGMENTATION

_TASKS = {"segments": SEGMENTATION, "picture": GENERATION, "depth": DEPTH}


def task_of(gives: str) -> Task:
    return _TASKS.get(gives, Task())
