"""`evaluator=distribution`: how close a point's generated images are to real ones, and how varied they are."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray
from tqdm import tqdm

from noiseknob.datasets.base import Picture
from noiseknob.datasets.images import opened, read_photo
from noiseknob.datasets.listing import Listing
from noiseknob.errors import UserError
from noiseknob.files import changed_error, digest_path, home
from noiseknob.stats import sets
from noiseknob.stats.metrics import SetMetric, SetScore
from noiseknob.tasks.evaluator import Case, ItemScores, Remember
from noiseknob.tasks.generation.features import FEATURES, FeatureNetwork

MAX_PICTURES = 200_000


class Reference:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _paths(self) -> list[Path]:
        """As for `dataset=folder`, the pictures are those under `images/` if there is one: labels may lie beside it."""
        is_cifar = self.folder.is_relative_to(home().absolute() / "data/cifar10")
        hint = "run `noiseknob download cifar10`" if is_cifar else "name a folder of real pictures"
        if not self.folder.is_dir():
            raise UserError(f"evaluator.reference={self.folder} is not a folder; {hint}")
        images = self.folder / "images" if (self.folder / "images").is_dir() else self.folder
        paths = list(Listing(images).photos().values())
        if not paths:
            raise UserError(f"evaluator.reference={images} is empty: it holds no JPEG, PNG or other picture; {hint}")
        if len(paths) > MAX_PICTURES:
            raise UserError(
                f"evaluator.reference={images} holds {len(paths):,} pictures, over the limit of {MAX_PICTURES:,}; "
                "name a folder with a part of them"
            )
        return paths

    def check(self) -> None:
        paths = self._paths
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(_check_pictures, (paths[start : start + 256] for start in range(0, len(paths), 256))))

    @cached_property
    def _files(self) -> list[tuple[str, Path]]:
        """In the order of their hashes, so that two copies of a folder pair up whatever their files are named."""
        return sorted((digest_path(path), path) for path in self._paths)

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self._files]

    def read(self, place: int) -> Picture:
        key, path = self._files[place]
        picture = read_photo(path, upright=True)
        if digest_path(path) != key:
            raise changed_error(path)
        return picture


def _check_pictures(paths: list[Path]) -> None:
    """Every command does this, so the two common formats are checked without decoding all their pixels."""
    for path in paths:
        with opened(path) as image:
            if image.format == "PNG":
                image.verify()
            elif image.format == "JPEG":
                image.draft(None, (1, 1))
                image.load()
            else:
                read_photo(path)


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

    takes: ClassVar = "picture"
    needs: ClassVar = frozenset[str]()
    reads_truth: ClassVar = False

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

    def score(self, case: Case) -> ItemScores:
        return self.score_batch([case])[0]

    def score_batch(self, cases: Sequence[Case]) -> list[ItemScores]:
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
