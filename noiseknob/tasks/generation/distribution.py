"""`evaluator=distribution`: how close a point's generated images are to real ones, and how varied they are."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray
from tqdm import tqdm

from noiseknob.datasets.arrays import is_tiff
from noiseknob.datasets.base import Picture
from noiseknob.datasets.finding import find_images
from noiseknob.datasets.images import open_image
from noiseknob.datasets.inputs import InputReader
from noiseknob.datasets.listing import Pattern
from noiseknob.errors import UserError
from noiseknob.files import changed_error, digest, digest_path, home
from noiseknob.stats import sets
from noiseknob.stats.metrics import SetMetric, SetScore
from noiseknob.tasks.evaluator import Case, ItemScores, Remember
from noiseknob.tasks.generation.features import FEATURES, FeatureNetwork

MAX_REFERENCE_IMAGES = 200_000
MAX_K = 100
_REFERENCE_METRICS = (
    SetMetric("kid", higher_is_better=False),
    SetMetric("fd", higher_is_better=False, digits=1),
    SetMetric("precision", digits=1),
    SetMetric("recall", digits=1),
    SetMetric("density"),
    SetMetric("coverage", digits=1),
)
_VENDI = SetMetric("vendi", digits=2)


class ReferenceFolder:
    """The folder of real images that generated images are compared with."""

    def __init__(self, folder: Path, white: float | None) -> None:
        self.folder, self._white = folder, white

    @cached_property
    def _reader(self) -> InputReader:
        return InputReader(self._paths, self._white, "evaluator.white")

    @cached_property
    def _paths(self) -> list[Path]:
        """The image files. Raises UserError if there are none, or too many.

        As for `dataset=folder`, only `images/` is searched if it exists, since labels may be stored beside it.
        """
        is_cifar = self.folder.is_relative_to(home().absolute() / "data/cifar10")
        hint = "run `noiseknob download cifar10`" if is_cifar else "set evaluator.reference to a folder of real images"
        if not Pattern(self.folder).folder.is_dir():
            raise UserError(f"evaluator.reference={self.folder} is not a folder; {hint}")
        images = self.folder / "images" if (self.folder / "images").is_dir() else self.folder
        paths = list(find_images(images, "evaluator.reference", hint=hint)[0].values())
        if len(paths) > MAX_REFERENCE_IMAGES:
            raise UserError(
                f"evaluator.reference={images} holds {len(paths):,} images, over the limit of "
                f"{MAX_REFERENCE_IMAGES:,}; name a folder with a subset of them"
            )
        return paths

    def check(self) -> None:
        """Raise UserError if the folder is unusable, or if any image in it is damaged."""
        paths = self._paths
        self._reader.check()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._check_images, (paths[start : start + 256] for start in range(0, len(paths), 256))))

    @cached_property
    def _files(self) -> list[tuple[str, Path]]:
        """The hash and path of each image, sorted by hash.

        So two copies of a folder list their images in the same order, whatever the files are named.
        """
        return sorted((self._hash(path), path) for path in self._paths)

    def _hash(self, path: Path) -> str:
        content = digest_path(path)
        return digest([content, *parts]) if (parts := self._reader.key_parts(path, content)) else content

    @property
    def hashes(self) -> list[str]:
        return [file_hash for file_hash, _ in self._files]

    def read(self, index: int) -> Picture:
        """Return the image at this index of `hashes`. Raise an error if its file has changed since it was hashed."""
        file_hash, path = self._files[index]
        image = self._reader.read(path, upright=True)
        if self._hash(path) != file_hash:
            raise changed_error(path)
        return image

    def _check_images(self, paths: list[Path]) -> None:
        """Raise UserError if any of these images is damaged.

        This runs on every command, so PNG and JPEG files are checked without decoding all their pixels.
        """
        for path in paths:
            if not is_tiff(path):
                with open_image(path) as image:
                    if image.format == "PNG":
                        image.verify()
                        continue
                    if image.format == "JPEG":
                        image.draft(None, (1, 1))
                        image.load()
                        continue
            self._reader.read(path, upright=False)


@dataclass
class Distribution:
    """Scores a point's generated images as a set, by their features.

    Attributes:
        reference: A folder of real images, or a pattern. Without one, the only metric is the Vendi score.
        features: The folder or Hub id of the DINOv2 model that computes the features.
        k: The number of nearest neighbours for precision, recall, density and coverage.
        white: The value that is white in reference images of more than 8 bits.
    """

    reference: Path | None = None
    features: str = FEATURES.default
    k: int = 5
    white: float | None = None

    takes: ClassVar = "picture"
    needs: ClassVar = frozenset[str]()
    reads_truth: ClassVar = False

    def __post_init__(self) -> None:
        if not 1 <= self.k <= MAX_K:
            raise ValueError(f"evaluator.k must be a number of neighbours from 1 to {MAX_K}, not {self.k}")
        self.metrics = (*_REFERENCE_METRICS, _VENDI) if self.reference else (_VENDI,)
        self._network = FeatureNetwork(self.features)
        self._folder = ReferenceFolder(self.reference, self.white) if self.reference else None
        self._reference_set: sets.FeatureSet | None = None

    def check(self, fetch: bool) -> None:
        if self._folder:
            self._folder.check()
        self._network.check(fetch)

    def fingerprint(self) -> Any:
        return [self._network.fingerprint(), self.k]

    def reference_key(self) -> Any:
        return self._folder.hashes if self._folder else None

    def prepare(self, device: str) -> None:
        self._network.prepare(device)

    def score(self, case: Case) -> ItemScores:
        return self.score_batch([case])[0]

    def score_batch(self, cases: Sequence[Case]) -> list[ItemScores]:
        features = self._network.features([case.output for case in cases], cases[0].remember)
        return [{"features": row} for row in features]

    def score_set(self, features: NDArray[Any], remember: Remember) -> dict[str, SetScore]:
        samples = sets.FeatureSet(features, self.k)
        scores = {"vendi": sets.vendi(samples)}
        if self._folder is None:
            return scores
        real = self._reference_set or sets.FeatureSet(self._reference_features(self._folder, remember), self.k)
        self._reference_set = real
        return scores | sets.reference_metrics(samples, real) | {"fd": sets.frechet(samples, real)}

    def _reference_features(self, folder: ReferenceFolder, remember: Remember) -> NDArray[Any]:
        hashes = folder.hashes
        with tqdm(desc="reference", total=len(hashes), unit="image", delay=5, mininterval=5, leave=False) as bar:

            def read(index: int) -> Picture:
                bar.update()
                return folder.read(index)

            return self._network.features_by_key(hashes, read, remember)
