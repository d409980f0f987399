"""Segmenters without a network: a pixel's class is its red level divided by 50, blurred by the sampler's noise."""

import torch

from noiseknob.stats.metrics import Metric


class Classy:
    takes, gives, prediction = "image", "classes", "epsilon"

    def __init__(self, form: str = "probabilities", classes: int = 4, sharpness: float = 2.0):
        self.form, self.sharpness, self.latent_shape = form, sharpness, (classes, 16, 16)

    def load(self, device, dtype):
        return self

    def encode(self, image):
        return None

    def denoise(self, x, t, condition, x0_prev):
        return x

    def decode(self, latents, size, image):
        noise = torch.nn.functional.interpolate(latents[None] / latents.std(), size)[0]
        evidence = torch.arange(len(latents))[:, None, None] == torch.tensor(image[..., 0] // 50)
        logits = self.sharpness * evidence + noise
        forms = {
            "probabilities": logits.softmax(0),
            "ids": logits.argmax(0),
            "logits": logits,
            "last": logits.softmax(0).permute(1, 2, 0),
            "foreground": logits.softmax(0)[1],
            "small": logits.argmax(0)[1:],
        }
        return forms[self.form].numpy()


class ClassyPipeline(Classy):
    is_pipeline = True

    def generate(self, inputs, generators, schedule, sampler):
        latents = [torch.randn(self.latent_shape, generator=generator) for generator in generators]
        return [self.decode(x, image.shape[:2], image) for x, image in zip(latents, inputs, strict=True)]


class Whole:
    """A user's evaluator that wants the output as the model gave it, and the labels as segments."""

    takes, needs, metrics = "classes", {"panoptic"}, [Metric("axes"), Metric("segments")]

    def score(self, case):
        return {"axes": case.output.ndim, "segments": len(case.truth.segments)}


class Members:
    """Keeps the first three samples of each item, whole."""

    takes, needs, metrics, needs_samples = "classes", set(), [], 3

    def score(self, case):
        return {"details": [output.tolist() for output in case.outputs]}
