"""Computes DINOv2 features of images. They are stored, and shared by all evaluators and sweeps."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Picture
from noiseknob.files import digest
from noiseknob.hub import component_digest
from noiseknob.models.dinov2 import dinov2_files, dinov2_input, load_dinov2, read_dinov2_config
from noiseknob.models.pixels import resize_square
from noiseknob.plugins.source import builtin_code
from noiseknob.tasks.evaluator import Remember

FEATURES = dinov2_files("evaluator.features", download="features", default="facebook/dinov2-large")
_SIZE = 224  # As in Stein et al. (arXiv:2306.04675), images are resized without cropping.


class FeatureNetwork:
    """The DINOv2 model with this folder or Hub id. It is loaded on first use."""

    def __init__(self, name: str) -> None:
        self.name, self.device = name, "cpu"

    def check(self, fetch: bool) -> None:
        """Raise UserError unless the model is on disk and is a DINOv2. With `fetch`, download it if necessary."""
        read_dinov2_config(FEATURES, self.name, fetch)

    def fingerprint(self) -> str:
        """Return the hash of the model's config and weights."""
        return component_digest(FEATURES.locate(self.name))

    def prepare(self, device: str) -> None:
        """Load the model onto the device."""
        self.device = device
        _ = self._loaded

    @cached_property
    def _loaded(self) -> tuple[str, Any]:
        """The key under which the features are stored, and the network."""
        network = load_dinov2(FEATURES.locate(self.name), self.device)
        changes = builtin_code(__name__, "noiseknob.datasets.images").key()  # The second reads reference images.
        key = digest([self.fingerprint(), changes]) if changes else self.fingerprint()
        return key, network

    def features(self, images: Sequence[Picture], remember: Remember) -> NDArray[np.float32]:
        """Return a row of features for each image. They are stored under the image's content."""
        return self.features_by_key(images, images.__getitem__, remember)

    def features_by_key(
        self, keys: Sequence[Any], read: Callable[[int], Picture], remember: Remember
    ) -> NDArray[np.float32]:
        """Return a row of features for each key. If a key's features are not stored, `read(index)` gives its image."""

        def compute(indices: list[int]) -> list[NDArray[np.float32]]:
            batch_size = 4 if self.device == "cpu" else 32
            with ThreadPoolExecutor(4) as pool:
                images = np.stack(list(pool.map(lambda index: resize_square(read(index), _SIZE), indices)))
            batches = (images[start : start + batch_size] for start in range(0, len(indices), batch_size))
            return [row for batch in batches for row in self._forward(batch)]

        return np.stack(remember.features(self._loaded[0], keys, compute))

    def _forward(self, images: Picture) -> NDArray[np.float32]:
        """Return the features of a batch of resized images, given as uint8 (batch, rows, cols, 3)."""
        import torch

        with torch.inference_mode():
            return self._loaded[1](dinov2_input(images).to(self.device)).pooler_output.cpu().numpy().copy()
