"""What an evaluator is, and what it is given."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from numpy.typing import NDArray

from noiseknob.datasets.selection import Items
from noiseknob.stats.metrics import Metric

Row = dict[str, Any]  # Numbers by column, None for a missing one, and any plain data under "details".
Remember = Callable[[Any, Callable[[], Any]], Any]


@dataclass
class Case:
    """One item to score."""

    id: str
    output: NDArray[Any]
    clean_output: NDArray[Any] | None  # The output for the item without haze, if the evaluator `needs_clean`.
    remember: Remember  # remember(key, compute) keeps a dear result in the store as soon as it exists.
    items: Items
    haze: float

    @cached_property
    def input(self) -> Any:
        return self.items.input(self.id, self.haze)

    @cached_property
    def truth(self) -> Any:
        return self.items.dataset.truth(self.id)


class Evaluator(Protocol):
    """docs/extending.md lists the optional members."""

    @property
    def takes(self) -> str | None:
        """What the model must give, or None for anything."""

    @property
    def needs(self) -> Set[str]:
        """What the data set must provide."""

    @property
    def metrics(self) -> Sequence[Metric]:
        """The first one decides which point is best."""

    def score(self, case: Case, /) -> Row: ...


class NoEvaluator:
    """`evaluator=none`: predictions alone."""

    takes = None
    needs: frozenset[str] = frozenset()
    metrics = ()

    def score(self, case: Case) -> Row:
        return {}
