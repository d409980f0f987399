"""Training examples for `model=dinoseg`: augmented views of COCO images, with their DINOv2 features."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageEnhance
from safetensors.torch import load_file, save
from torch import Tensor

from noiseknob.datasets.base import Picture
from noiseknob.datasets.photos import ImageDataset
from noiseknob.files import digest, write
from noiseknob.models.dinoseg import encoder
from noiseknob.models.dinoseg.decoder import GUIDE_SIZE
from noiseknob.models.pixels import square_pixels

UNLABELLED, CROWD = 0, 255  # The labels between these are segments.
_CPU = torch.device("cpu")


class Source(NamedTuple):
    """One training image. Without `has_stuff`, its background is unlabelled."""

    dataset: ImageDataset
    id: str
    has_stuff: bool


class Views(NamedTuple):
    """A batch of views.

    Attributes:
        features: Their `PatchFeatures`, in float16.
        pixels: The images, as `square_pixels` of `GUIDE_SIZE`.
        labels: Integers of the shape (batch, GUIDE_SIZE, GUIDE_SIZE).
        has_stuff: Whether each view's background is labelled.
    """

    features: Tensor
    pixels: Tensor
    labels: Tensor
    has_stuff: Tensor


def augmented(source: Source, seed: int) -> tuple[Picture, NDArray[np.uint8]]:
    """Return a random crop of an image, perhaps mirrored and with other colours, and its labels at `GUIDE_SIZE`."""
    rng, truth = np.random.default_rng(seed), source.dataset.truth(source.id)
    numbers = np.full(truth.ids.shape, UNLABELLED, np.uint8)
    for number, (id_, segment) in enumerate(truth.segments.items(), start=1):
        numbers[truth.ids == id_] = CROWD if segment.crowd else min(number, CROWD)
    image, labels = Image.fromarray(source.dataset.input(source.id)), Image.fromarray(numbers)

    zoom, stretch = rng.uniform(0.55, 1.25), np.exp(rng.uniform(-0.15, 0.15))
    width, height = round(image.width * min(zoom * stretch, 1)), round(image.height * min(zoom / stretch, 1))
    left, top = rng.integers([image.width - width + 1, image.height - height + 1]).tolist()
    image, labels = (part.crop((left, top, left + width, top + height)) for part in (image, labels))
    if rng.random() < 0.5:
        image, labels = (part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for part in (image, labels))
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.7, 1.3))
    return np.asarray(image), np.array(labels.resize((GUIDE_SIZE, GUIDE_SIZE), Image.Resampling.NEAREST))


class ViewMaker:
    """Makes views by number. View `n` shows image `n % len(sources)`, and is the same each time.

    Args:
        sources: The training images.
        features: The frozen DINOv2.
        cache: A folder that keeps the views for these features, or None to compute each one anew.
    """

    def __init__(self, sources: Sequence[Source], features: encoder.PatchFeatures, cache: Path | None) -> None:
        self.sources, self.features, self.cache = sources, features, cache

    def __call__(self, numbers: Sequence[int]) -> Views:
        """Return these views, on the device of the features."""
        with ThreadPoolExecutor(len(numbers)) as pool:
            views = list(pool.map(self._read, numbers))
        if missing := [index for index, view in enumerate(views) if "features" not in view]:
            features = self.features([views[index].pop("image").numpy() for index in missing]).half()
            for index, rows in zip(missing, features, strict=True):
                views[index]["features"] = rows
                if self.cache:
                    write(self._file(self.cache, numbers[index]), save(views[index]))
        stacked = {key: torch.stack([view[key].to(self.features.device) for view in views]) for key in Views._fields}
        return Views(**stacked | {"labels": stacked["labels"].long(), "pixels": stacked["pixels"].float()})

    def _read(self, number: int) -> dict[str, Tensor]:
        """Return a view from the cache, or else make it with `image` in place of `features`."""
        if self.cache and (file := self._file(self.cache, number)).exists():
            return load_file(file)
        source = self.sources[number % len(self.sources)]
        image, labels = augmented(source, number)
        return {
            "image": torch.tensor(image),
            "pixels": square_pixels(image, GUIDE_SIZE, _CPU)[0].half().contiguous(),
            "labels": torch.from_numpy(labels),
            "has_stuff": torch.tensor(source.has_stuff),
        }

    def _file(self, cache: Path, number: int) -> Path:
        dataset, id_, has_stuff = self.sources[number % len(self.sources)]
        return cache / f"{digest([number, dataset.input_key(id_), dataset.truth_key(id_), has_stuff])}.safetensors"
