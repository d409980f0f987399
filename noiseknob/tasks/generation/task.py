"""The generation task, in which the model returns an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.base import PairwiseEvaluator, Task
from noiseknob.tasks.drawing import Example, Panel
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.generation.features import FeatureNetwork


class Generation(Task):
    """Outputs are uint8 RGB images. There is none for an item that a safety checker has blanked."""

    name = "picture"
    evaluators = "xiqe, vqascore, distribution, diversity or none"
    counts = ("blanked",)
    draws_on_input = False
    loose_files = True

    def check_output(self, output: NDArray[Any]) -> None:
        if output.dtype != np.uint8 or output.shape[2:] != (3,):
            raise ValueError("uint8 of the shape (rows, cols, 3)")

    def diversity_evaluator(self, samples: int, features: str) -> object:
        return FeatureDiversity(samples, FeatureNetwork(features))

    def draw(self, example: Example) -> list[Panel]:
        image = Image.fromarray(example.output)
        image.thumbnail(example.shape[::-1], reducing_gap=1)
        return [Panel("prediction", "", np.asarray(image))]


class FeatureDiversity(PairwiseEvaluator):
    """Measures diversity as the mean cosine distance between the features of an item's samples."""

    metrics = (Metric("diversity"),)

    def __init__(self, samples: int, network: FeatureNetwork) -> None:
        super().__init__(samples)
        self.network = network

    def check(self, fetch: bool) -> None:
        self.network.check(fetch)

    def fingerprint(self) -> Any:
        return [self.needs_samples, self.network.fingerprint()]

    def prepare(self, device: str) -> None:
        self.network.prepare(device)

    def score(self, case: Case) -> ItemScores:
        return self.score_batch([case])[0]

    def score_batch(self, cases: Sequence[Case]) -> list[ItemScores]:
        images = [image for case in cases for image in case.outputs]
        features = self.network.features(images, cases[0].remember).astype(np.float64)
        unit_vectors = features / np.linalg.norm(features, axis=1, keepdims=True)
        # Over all pairs of unit vectors, the mean of 1 - cosine is their total variance.
        return [{"diversity": float(vectors.var(0, ddof=1).sum())} for vectors in np.split(unit_vectors, len(cases))]
