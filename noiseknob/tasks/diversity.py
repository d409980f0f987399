"""`evaluator=diversity`: how much one item's samples differ under other noise. Each task has its own distance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.depth.distance import DepthDistance
from noiseknob.tasks.evaluator import MAX_SAMPLES, Case, Row
from noiseknob.tasks.generation.distance import PictureDistance
from noiseknob.tasks.generation.features import FEATURES, FeatureNetwork
from noiseknob.tasks.segmentation.distance import SegmentDistance
from noiseknob.tasks.thresholds import Thresholds


class Distance(Protocol):
    metric: ClassVar[Metric]

    def rows(self, cases: Sequence[Case]) -> list[Row]:
        """For each item, over all pairs of its outputs."""


@dataclass
class Diversity(Thresholds):
    samples: int = 4
    features: str = FEATURES.default  # For pictures alone.

    stored_as: ClassVar = "Diversity"
    takes: ClassVar = ("segments", "picture", "depth")
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.samples <= MAX_SAMPLES:
            raise ValueError(f"evaluator.samples must lie between 2 and {MAX_SAMPLES}, not {self.samples}")

    def for_model(self, gives: str) -> Self:
        self._network = FeatureNetwork(self.features) if gives == "picture" else None
        plain: Distance = DepthDistance() if gives == "depth" else SegmentDistance()
        self._distance = PictureDistance(self._network) if self._network else plain
        self.metrics = (self._distance.metric,)
        return self

    @property
    def needs_samples(self) -> int:
        return self.samples

    def check(self, fetch: bool) -> None:
        if self._network:
            self._network.check(fetch)

    def fingerprint(self) -> Any:
        return [self.samples, self._network and self._network.fingerprint()]

    def prepare(self, device: str) -> None:
        if self._network:
            self._network.prepare(device)

    def score(self, case: Case) -> Row:
        return self.score_batch([case])[0]

    def score_batch(self, cases: Sequence[Case]) -> list[Row]:
        return self._distance.rows(cases)
