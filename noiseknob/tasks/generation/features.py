"""DINOv2's features of pictures. Each picture's are computed once, whichever evaluator or sweep asks."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.datasets.base import Picture
from noiseknob.errors import UserError
from noiseknob.files import digest, read_json
from noiseknob.hub import HubFiles, component_digest, load_component
from noiseknob.plugins.source import builtin_code
from noiseknob.tasks.evaluator import Remember

FEATURES = HubFiles(
    key="evaluator.features",
    download="features",
    default="facebook/dinov2-large",
    patterns=("config.json", "model*.safetensors", "model.safetensors.index.json"),
    required=("config.json", "*.safetensors"),
)
# As in Stein et al. (arXiv:2306.04675): resized with no crop, and scaled by ImageNet's statistics.
_SIZE = 224
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class FeatureNetwork:
    def __init__(self, name: str) -> None:
        self.name, self.device = name, "cpu"

    def check(self, fetch: bool) -> None:
        kind = read_json(FEATURES.locate(self.name, fetch) / "config.json").get("model_type")
        if not str(kind).startswith("dinov2"):
            raise UserError(f"{FEATURES.key}={self.name} is a model of the type {kind}; name a DINOv2 model")

    def fingerprint(self) -> str:
        return component_digest(FEATURES.locate(self.name))

    def prepare(self, device: str) -> None:
        self.device = device
        _ = self._loaded

    @cached_property
    def _loaded(self) -> tuple[str, Any]:
        """The weights' hash, and the network. It runs in float32 everywhere, so that all devices share features."""
        import torch
        from transformers import AutoModel

        network = load_component(AutoModel, FEATURES.locate(self.name), dtype=torch.float32)
        changes = builtin_code(__name__, "noiseknob.datasets.images").key()  # The second reads reference images.
        return digest([self.fingerprint(), changes]) if changes else self.fingerprint(), network.to(self.device)

    def of(self, pictures: Sequence[Picture], remember: Remember) -> NDArray[np.float32]:
        return self.of_each(pictures, pictures.__getitem__, remember)

    def of_each(self, keys: Sequence[Any], read: Callable[[int], Picture], remember: Remember) -> NDArray[np.float32]:
        """A row for each key. `read` gets the place of a key whose features are not stored."""

        def compute(places: list[int]) -> list[NDArray[np.float32]]:
            size = 4 if self.device == "cpu" else 32
            with ThreadPoolExecutor(4) as pool:
                squares = np.stack(list(pool.map(lambda place: _square(read(place)), places)))
            return [row for start in range(0, len(places), size) for row in self._run(squares[start : start + size])]

        return np.stack(remember.features(self._loaded[0], keys, compute))

    def _run(self, squares: Picture) -> NDArray[np.float32]:
        import torch

        pixels = torch.from_numpy((squares / np.float32(255) - _MEAN) / _DEVIATION).permute(0, 3, 1, 2)
        with torch.inference_mode():
            return self._loaded[1](pixels.to(self.device)).pooler_output.cpu().numpy().copy()


def _square(picture: Picture) -> Picture:
    return np.asarray(Image.fromarray(picture).resize((_SIZE, _SIZE), Image.Resampling.BICUBIC))
