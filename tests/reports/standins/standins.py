"""Quick models whose outputs look like real ones, and depend on the knob."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from noiseknob.datasets.images import read_ids
from noiseknob.files import digest
from noiseknob.schedules.tables import scaled_linear
from noiseknob.stats.metrics import Metric, SetMetric


class Gaussian:
    """The exact denoiser of normal latents. The first of them holds the item's condition."""

    latent_shape = (1, 8, 8)

    def load(self, device, dtype):
        self.alpha_bar = torch.tensor(scaled_linear(), dtype=torch.float32)
        return self

    def denoise(self, x, t, condition, x0_prev):
        a, variance = self.alpha_bar[t].view(-1, 1, 1, 1), torch.ones(self.latent_shape)
        variance[0, 0, 0] = 0
        mean = 0 if condition is None else condition
        return (1 - a).sqrt() * (x - a.sqrt() * mean) / (a * variance + 1 - a)

    def _condition(self, number):
        condition = torch.zeros(self.latent_shape)
        condition[0, 0, 0] = number
        return condition


class Cheat(Gaussian):
    """Gives a COCO image's ground truth, with some segments dropped or moved."""

    takes, gives = "image", "segments"

    def __init__(self, root: str):
        self.labels = sorted(Path(root).glob("annotations/panoptic_val2017/*.png"))
        photos = sorted(Path(root).glob("val2017/*"))
        self.means = np.array([np.asarray(Image.open(path).convert("RGB")).mean() for path in photos])
        self.sizes = [Image.open(path).size[::-1] for path in photos]

    def encode(self, picture):
        return self._condition(int(np.abs(self.means - picture.mean()).argmin()))

    def decode(self, latents, size):
        first, *draws = latents.flatten().tolist()
        fitting = [number for number, own in enumerate(self.sizes) if own == tuple(size)]
        truth = read_ids(self.labels[min(fitting, key=lambda number: abs(number - first))])
        ids = np.zeros(truth.shape, np.uint8)
        for number, (id_, draw) in enumerate(zip(np.unique(truth[truth > 0]), draws, strict=False), start=1):
            if draw > -0.8:
                ids[np.roll(truth == id_, round(20 * draw**3), 1)] = number
        return ids


class Blots(Gaussian):
    """Generates images of coloured blots."""

    gives = "picture"

    def __init__(self, takes: str):
        self.takes = takes

    def encode(self, prompt):
        return self._condition(int(digest(prompt)[:2], 16) / 255)

    def decode(self, latents, size):
        values = (127 + 100 * latents.flatten()[:48]).clamp(0, 255).byte().view(4, 4, 3).numpy()
        return np.asarray(Image.fromarray(values).resize((96, 96), Image.Resampling.BICUBIC))


class Redness:
    """Scores no image whose prompt says so."""

    takes, needs = "picture", {"prompt"}
    metrics = [Metric("redness", higher_is_better=False)]

    def score(self, case):
        unscored = "unscored" in case.input
        return {"redness": None if unscored else float(case.output[..., 0].mean())}


class Blueness:
    takes, needs = "picture", {"prompt"}
    metrics = [Metric("blueness")]

    def score(self, case):
        return {"blueness": float(case.output[..., 2].mean())}


class Spread:
    takes, needs = "picture", set()
    metrics = [SetMetric("spread")]

    def score(self, case):
        return {"features": case.output.mean((0, 1))}

    def score_set(self, features, remember):
        return {"spread": float(features.std())}
