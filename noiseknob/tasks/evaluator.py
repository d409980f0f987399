"""The evaluator interface, and the case that an evaluator scores. See docs/extending.md."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from numpy.typing import NDArray

from noiseknob.errors import UserError
from noiseknob.plugins.members import Members, is_count, is_name, list_of
from noiseknob.stats.metrics import Floats, Metric, SetScore
from noiseknob.tasks.prediction import Confidence

# One item's numbers, or lists of numbers, by column, with None for a missing one. It may also hold "details", any plain
# data; "features", one vector for the metrics over sets; and "judge", the name of the model that answered.
ItemScores = dict[str, Any]
MAX_SAMPLES = 100


class Remember(Protocol):
    """Keeps an evaluator's expensive results in the store."""

    def __call__(self, key: Any, compute: Callable[[], Any], *, good: Callable[[Any], bool] | None = None) -> Any:
        """Return the plain data stored under `key`, or else compute it and store it at once.

        A stored value for which `good` returns False is computed again.
        """

    def features(
        self, network: Any, keys: Sequence[Any], compute: Callable[[list[int]], Sequence[NDArray[Any]]]
    ) -> list[NDArray[Any]]:
        """Return an array for each key, shared by all evaluators that pass the same `network`.

        `compute` gets the indices of the keys that are not stored.
        """


@dataclass
class Case:
    """One item to score.

    Attributes:
        id: The item's id.
        output: The prediction.
        clean_output: The prediction for the item without haze, if the evaluator `needs_clean`.
        remember: Keeps expensive results in the store.
        outputs: `output`, and further predictions under other noise, up to the evaluator's `needs_samples`.
        dataset_info: The members of the data set that the task asks for, such as `depth_range`.
        confidence: What the task's `merge` or `compact` returned as the confidence in `output`.
    """

    id: str
    output: NDArray[Any]
    clean_output: NDArray[Any] | None
    remember: Remember
    _read_input: Callable[[], Any]
    _read_truth: Callable[[], Any]
    outputs: Sequence[NDArray[Any]] = ()
    dataset_info: Mapping[str, Any] = field(default_factory=dict)
    confidence: Confidence = field(default_factory=dict)

    @cached_property
    def input(self) -> Any:
        """The input image as the model got it, or the prompt."""
        return self._read_input()

    @cached_property
    def truth(self) -> Any:
        """The ground truth."""
        return self._read_truth()


class Evaluator:
    """The checked members of an evaluator, with their defaults filled in. `task` is that of the model's output."""

    def __init__(self, instance: Any, task: Any) -> None:
        if for_task := Members("evaluator", instance).shortcut("for_task", "task", of="score"):
            instance = for_task(task)
        self.instance, members = instance, Members("evaluator", instance)

        takes = members.value("takes", _names_outputs, "what the model must give, or None for anything")
        self.takes: tuple[str, ...] = (takes,) if isinstance(takes, str) else tuple(takes or ())  # Empty: anything.
        self.needs: Set[str] = set(members.value("needs", list_of(is_name), 'a set of names, such as {"panoptic"}'))
        self.reads_truth = bool(members.choice("reads_truth", (True, False), True))
        self.needs_clean = bool(members.choice("needs_clean", (True, False), False))
        self.needs_full_output = bool(members.choice("needs_full_output", (True, False), True))
        self.needs_samples: int = members.value(
            "needs_samples", lambda count: is_count(count) and count <= MAX_SAMPLES, f"from 1 to {MAX_SAMPLES}", 1
        )
        metrics = list_of(lambda metric: isinstance(metric, Metric))
        self.metrics: Sequence[Metric] = members.value("metrics", metrics, 'a list such as [Metric("abs_rel")]')
        if len({metric.name for metric in self.metrics}) < len(self.metrics):
            raise UserError(f"{members.owner} has two `metrics` of one name; rename one")
        self.class_metrics: Sequence[Metric] = members.value("class_metrics", metrics, "a list of Metric", ())
        self.class_names: Callable[[Mapping[str, Any]], Sequence[str]]
        self.class_names = members.hook("class_names", "dataset_info", default=lambda dataset_info: ())
        self.convert_truth: Callable[[Any, Mapping[str, Any]], Any]
        self.convert_truth = members.hook("convert_truth", "truth", "dataset_info", default=lambda truth, info: truth)
        self.counts: Sequence[str] = members.value("counts", list_of(is_name), "a list of columns", ())
        self.judge_name: str | None = members.value("judge_name", is_name, "a name", None)
        self.scoring_threads: int = members.value("scoring_threads", is_count, "a count", 1)

        self.score: Callable[[Case], ItemScores] = members.method("score", "case")
        self.score_batch: Callable[[Sequence[Case]], Sequence[ItemScores]] | None
        self.score_batch = members.shortcut("score_batch", "cases", of="score")
        self.score_set: Callable[[NDArray[Any], Remember], Mapping[str, SetScore | float | None]] | None = None
        if any(metric.over_set for metric in self.metrics):
            self.score_set = members.method("score_set", "features", "remember")
        elif "score_set" in vars(type(instance)):
            raise UserError(f"{members.owner} has `score_set`, but no SetMetric among its `metrics`; add one")

        self.check: Callable[[bool], None] = members.method("check", "fetch", default=lambda fetch: None)
        self.prepare: Callable[[str], None] = members.method("prepare", "device", default=lambda device: None)
        self.release: Callable[[], None] | None = members.hook("release")
        self.weight_count: Callable[[], int] = members.hook("weight_count", default=lambda: 0)
        self.fingerprint: Callable[[], Any] | None = members.method("fingerprint", default=None)
        self.reference_key: Callable[[], Any] = members.hook("reference_key", default=lambda: None)
        self.still_good: Callable[[ItemScores], bool] | None = members.hook("still_good", "scores")
        self.check_scores: Callable[[Mapping[str, Floats]], None] | None = members.hook("check_scores", "columns")
        self.controls: Callable[[Mapping[str, float]], Mapping[str, Sequence[float]]]
        self.controls = members.hook("controls", "thresholds", default=lambda thresholds: {})


def _names_outputs(takes: Any) -> bool:
    return takes is None or is_name(takes) or list_of(is_name)(takes)
