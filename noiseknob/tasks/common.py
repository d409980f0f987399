"""The evaluators that work for every task: `none`, `consistency` and `diversity`."""

from dataclasses import dataclass

from noiseknob.tasks.base import Task
from noiseknob.tasks.evaluator import MAX_SAMPLES, Case, ItemScores
from noiseknob.tasks.generation.features import FEATURES


@dataclass
class NoEvaluator:
    """Saves the predictions, and scores nothing."""

    takes = None
    needs = frozenset[str]()
    reads_truth = needs_full_output = False
    metrics = ()

    def score(self, case: Case) -> ItemScores:
        return {}


@dataclass
class Consistency:
    """Measures how well the output for a hazy image agrees with that for the clean one."""

    def for_task(self, task: Task) -> object:
        return task.consistency_evaluator()


@dataclass
class Diversity:
    """Measures how much an item's samples differ from each other."""

    samples: int = 4
    features: str = FEATURES.default  # The network that compares generated images.

    def __post_init__(self) -> None:
        if not 2 <= self.samples <= MAX_SAMPLES:
            raise ValueError(f"evaluator.samples must lie between 2 and {MAX_SAMPLES}, not {self.samples}")

    def for_task(self, task: Task) -> object:
        return task.diversity_evaluator(self.samples, self.features)
