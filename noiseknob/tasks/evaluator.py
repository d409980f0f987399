"""What an evaluator is, and what it is given. See docs/extending.md."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from numpy.typing import NDArray

from noiseknob.datasets.selection import Items
from noiseknob.errors import UserError
from noiseknob.plugins.members import Members, is_count, is_name, is_own, several
from noiseknob.stats.metrics import Metric, SetScore
from noiseknob.tasks.thresholds import VOTE_TH

# Numbers by column, and None for a missing one. Also: "details", any plain data; "features", one vector for the
# metrics over sets; and "judge", the name of the model that answered.
Row = dict[str, Any]
MAX_SAMPLES = 100


class Remember(Protocol):
    def __call__(
        self, key: Any, compute: Callable[[], Any], *, good: Callable[[Any], bool] | None = None, recheck: bool = True
    ) -> Any:
        """Plain data from the store, or computed and stored at once. A stored value that is not `good` is passed over.

        When noiseknob's code has changed, one value is computed again and compared, unless `recheck` is off.
        """

    def features(
        self, network: Any, keys: Sequence[Any], compute: Callable[[list[int]], Sequence[NDArray[Any]]]
    ) -> list[NDArray[Any]]:
        """An array for each key, shared by all evaluators that name this network. `compute` gets places in `keys`."""


@dataclass
class Case:
    """One item to score."""

    id: str
    output: NDArray[Any]
    clean_output: NDArray[Any] | None  # The output for the item without haze, if the evaluator `needs_clean`.
    remember: Remember
    items: Items
    haze: float
    outputs: Sequence[NDArray[Any]] = ()  # `output`, and as many more under other noise as `needs_samples` asks for.
    gives: str = ""  # The model's kind of output.

    @cached_property
    def input(self) -> Any:
        return self.items.input(self.id, self.haze)

    @cached_property
    def truth(self) -> Any:
        return self.items.truth(self.id)


class Evaluator:
    """The members of an evaluator's class, checked, with their defaults filled in."""

    def __init__(self, instance: Any, gives: str) -> None:
        # One choice may stand for an evaluator for each kind of output.
        instance = Members("evaluator", instance).built_in("for_model", lambda gives: instance)(gives)
        members = Members("evaluator", instance)
        self.is_own = is_own(type(instance).__module__)
        takes = members.value("takes", _names_outputs, "what the model must give, or None for anything")
        self.takes: tuple[str, ...] = (takes,) if isinstance(takes, str) else tuple(takes or ())  # Empty: anything.
        self.needs: Set[str] = set(members.value("needs", several(is_name), 'a set of names, such as {"panoptic"}'))
        metrics = several(lambda metric: isinstance(metric, Metric))
        self.metrics: Sequence[Metric] = members.value("metrics", metrics, 'a list such as [Metric("abs_rel")]')
        if len({metric.name for metric in self.metrics}) < len(self.metrics):
            raise UserError(f"{members.owner} has two `metrics` of one name; rename one")
        self.score: Callable[[Case], Row] = members.method("score", "case")
        self.counts: Sequence[str] = members.value("counts", several(is_name), "a list of columns", ())
        self.needs_clean = bool(members.choice("needs_clean", (True, False), False))
        self.needs_samples: int = members.value(
            "needs_samples", lambda count: is_count(count) and count <= MAX_SAMPLES, f"from 1 to {MAX_SAMPLES}", 1
        )
        self.check: Callable[[bool], None] = members.method("check", "fetch", default=lambda fetch: None)
        self.prepare: Callable[[str], None] = members.method("prepare", "device", default=lambda device: None)
        self.fingerprint: Callable[[], Any] | None = members.method("fingerprint", default=None)
        self.score_set: Callable[[NDArray[Any], Remember], Mapping[str, SetScore | float | None]] | None = None
        if any(metric.over_set for metric in self.metrics):
            self.score_set = members.method("score_set", "features", "remember")

        self.thresholds: Mapping[str, float] = members.built_in("thresholds", {})
        self.vote_th: float = members.built_in("vote_th", VOTE_TH)
        # From the thresholds in force to ever stricter values of each, under which a baseline is scored too.
        self.controls: Callable[[Mapping[str, float]], dict[str, list[float]]]
        self.controls = members.built_in("controls", lambda thresholds: {})
        self.judge: str | None = members.built_in("judge", None)
        self.threads: int = members.built_in("threads", 1)
        # Scores a batch at once, in place of `score`.
        self.score_batch: Callable[[Sequence[Case]], Sequence[Row]] | None = members.built_in("score_batch", None)
        # Whether a stored row may be served. It is also called where `prepare` has not been.
        self.still_good: Callable[[Row], bool] | None = members.built_in("still_good", None)
        # Hashes what `score_set` reads besides the features, such as a folder of reference pictures.
        self.reference_key: Callable[[], Any] = members.built_in("reference_key", lambda: None)


def _names_outputs(takes: Any) -> bool:
    return takes is None or is_name(takes) or several(is_name)(takes)
