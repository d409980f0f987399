"""`evaluator=distribution`: how close all of a point's pictures come to real ones, and how varied they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray
from tqdm import tqdm

from noiseknob.datasets.base import Picture
from noiseknob.stats import sets
from noiseknob.stats.metrics import SetMetric, SetScore
from noiseknob.tasks.evaluator import Case, Remember, Row
from noiseknob.tasks.generation.features import FEATURES, FeatureNetwork
from noiseknob.tasks.generation.reference import Reference

MAX_K = 100
_AGAINST_REFERENCE = (
    SetMetric("kid", higher_is_better=False),
    SetMetric("fd", higher_is_better=False, digits=1),
    SetMetric("precision", digits=1),
    SetMetric("recall", digits=1),
    SetMetric("density"),
    SetMetric("coverage", digits=1),
)
_VENDI = SetMetric("vendi", digits=2)


@dataclass
class Distribution:
    reference: Path | None = None
    features: str = FEATURES.default
    k: int = 5

    stored_as: ClassVar = "Distribution"
    takes: ClassVar = "picture"
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        if not 1 <= self.k <= MAX_K:
            raise ValueError(f"evaluator.k must be a number of neighbours from 1 to {MAX_K}, not {self.k}")
        self.metrics = (*_AGAINST_REFERENCE, _VENDI) if self.reference else (_VENDI,)
        self._network = FeatureNetwork(self.features)
        self._folder = Reference(self.reference) if self.reference else None
        self._real: sets.FeatureSet | None = None

    def check(self, fetch: bool) -> None:
        if self._folder:
            self._folder.check()
        self._network.check(fetch)

    def fingerprint(self) -> Any:
        return [self._network.fingerprint(), self.k]

    def reference_key(self) -> Any:
        return self._folder.keys if self._folder else None

    def prepare(self, device: str) -> None:
        self._network.prepare(device)

    def score(self, case: Case) -> Row:
        return self.score_batch([case])[0]

    def score_batch(self, cases: Sequence[Case]) -> list[Row]:
        return [{"features": row} for row in self._network.of([case.output for case in cases], cases[0].remember)]

    def score_set(self, features: NDArray[Any], remember: Remember) -> dict[str, SetScore]:
        samples = sets.FeatureSet(features, self.k)
        scores = {"vendi": sets.vendi(samples)}
        if self._folder is None:
            return scores
        self._real = self._real or sets.FeatureSet(self._features_of(self._folder, remember), self.k)
        return scores | sets.against_reference(samples, self._real) | {"fd": sets.frechet(samples, self._real)}

    def _features_of(self, folder: Reference, remember: Remember) -> NDArray[Any]:
        keys = folder.keys
        with tqdm(desc="reference", total=len(keys), unit="picture", delay=5, mininterval=5, leave=False) as bar:

            def read(place: int) -> Picture:
                bar.update()
                return folder.read(place)

            return self._network.of_each(keys, read, remember)
