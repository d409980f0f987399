"""The baselines that noiseknob is timed against, written from the published recipes. Each runs in its own process.

python -m scripts.bench.baselines FUNCTION JSON_ARGUMENTS RESULT_FILE
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler
from PIL import Image
from torch import Tensor

import noiseknob
from noiseknob.datasets.base import IdMap, unlabelled
from noiseknob.datasets.coco import coco
from noiseknob.models.ldmseg.network import LATENT_SCALE, build_decoder, build_unet, read_checkpoint
from noiseknob.models.pixels import square_pixels
from noiseknob.tasks.segmentation.matching import overlaps
from noiseknob.tasks.segmentation.panoptic import panopticapi_counts

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.float16 if DEVICE.type == "cuda" else torch.float32
BATCH = 16
Points = list[tuple[float, int]]  # Each point's `lam` and number of steps.


class Clock:
    """Times one point, and the steps of its sampling loop."""

    def __init__(self) -> None:
        self._rates: list[float] = []
        self._began = self._last = time.perf_counter()

    def step(self, images: int, is_timed: bool) -> None:
        """Record the end of a step on a batch of `images`.

        A batch's first step should not be timed, since its time includes the work before the loop.
        """
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        before, self._last = self._last, time.perf_counter()
        if is_timed:
            self._rates.append(images / (self._last - before))

    def figures(self, items: int) -> dict[str, float]:
        """Return the seconds per item and the median image-steps per second, as fields of `Baseline`."""
        return {"each": (time.perf_counter() - self._began) / items, "rate": statistics.median(self._rates)}


def stock_scheduler(lam: float, table: Any = None) -> Any:
    """Return diffusers' DDIM scheduler with this `lam`, on Stable Diffusion's `alpha_bar` table or the given one."""
    betas = None if table is None else (1 - table / np.append(1, table[:-1])).tolist()
    scheduler = DDIMScheduler(
        1000, 0.00085, 0.012, "scaled_linear", betas, clip_sample=False, timestep_spacing="trailing"
    )
    return noiseknob.rescale(scheduler, lam)


class StockLDMSeg:
    """LDMSeg with nothing tuned: eager, default layout, diffusers' scheduler, all logits at once."""

    def __init__(self, checkpoint: str, base: str, dtype: torch.dtype, side: int = 512) -> None:
        state = read_checkpoint(Path(checkpoint))
        labels = {k.removeprefix("decoder."): v for k, v in state["vae_semseg"].items() if k.startswith("decoder.")}
        with torch.device("meta"):
            self.unet = build_unet(json.loads(Path(base, "unet/config.json").read_text()))
            self.decoder = build_decoder(*(len(labels[f"{layer}.bias"]) for layer in (0, 2, 5, 10)))
        self.unet.load_state_dict(state["unet"], strict=False, assign=True)
        self.decoder.load_state_dict(labels, assign=True)
        for network in (self.unet, self.decoder):
            torch.nn.Module.to(network.eval(), DEVICE, dtype)
        self.vae_dtype = HALF if dtype == torch.float32 else dtype
        self.vae = AutoencoderKL.from_pretrained(base, subfolder="vae", torch_dtype=self.vae_dtype).to(DEVICE)
        self.dtype, self.side = dtype, side

    @torch.no_grad()
    def sample(self, images: list[Any], scheduler: Any, steps: int, clock: Clock | None = None) -> Tensor:
        """Return the final latents for a batch of input images."""
        pixels = torch.cat([square_pixels(image, self.side, DEVICE) for image in images])
        condition = (self.vae.encode(pixels.to(self.vae_dtype)).latent_dist.mean * LATENT_SCALE).to(self.dtype)
        noise = torch.randn(condition[:1].shape, generator=torch.Generator().manual_seed(42))
        x, x0 = noise.to(condition).expand_as(condition), torch.zeros_like(condition)
        scheduler.set_timesteps(steps)
        for number, t in enumerate(scheduler.timesteps):
            step = scheduler.step(self.unet(torch.cat([x, condition, x0], 1), t.to(DEVICE), None).sample, t, x)
            x, x0 = step.prev_sample, step.pred_original_sample
            if clock:
                clock.step(len(x), is_timed=number > 0 or steps == 1)
        return x0

    @torch.no_grad()
    def id_map(self, latents: Tensor, size: tuple[int, int], on_host: bool) -> IdMap:
        """Decode one item's latents to an id map. With `on_host`, the logits are post-processed on the CPU."""
        logits = F.interpolate(self.decoder(latents[None] / LATENT_SCALE), scale_factor=2, mode="bilinear")
        logits = F.interpolate(logits.float(), size, mode="bilinear")[0]
        logits = logits.cpu() if on_host else logits
        confidence, labels = logits.softmax(0).max(0)
        labels[confidence < 0.5] = 0
        claims, ids = logits.sigmoid() >= 0.5, torch.zeros_like(labels)
        for label in labels.unique().tolist():
            mask, claimed = labels == label, int(claims[label].sum())
            if label and mask.sum() >= 512 and (claimed == 0 or mask.sum() / claimed >= 0.5):
                ids[mask] = label + 1
        return ids.byte().cpu().numpy()


def ldmseg(checkpoint: str, base: str, side: int, root: str, points: Points, official: bool) -> dict[str, float]:
    """Time LDMSeg on a COCO folder.

    With `official` this is baseline (a): float32, with the logits post-processed on the host. Otherwise it is
    baseline (b): half precision, on the device.
    """
    model, data = StockLDMSeg(checkpoint, base, torch.float32 if official else HALF, side), coco(Path(root))
    for lam, steps in points:
        clock = Clock()
        for start in range(0, len(data.ids()), BATCH):
            ids = data.ids()[start : start + BATCH]
            images = [data.input(id_) for id_ in ids]
            for id_, image, latents in zip(
                ids, images, model.sample(images, stock_scheduler(lam), steps, clock), strict=True
            ):
                truth, predicted = data.truth(id_), model.id_map(latents, image.shape[:2], on_host=official)
                panopticapi_counts(truth, unlabelled(predicted), overlaps(truth.ids, predicted).first)
    return clock.figures(len(data.ids()))


def stable_diffusion(base: str, prompts: list[str], points: Points, out: str) -> dict[str, float]:
    """Time baseline (c): the stock Stable Diffusion pipeline, one prompt at a time."""
    from diffusers import StableDiffusionPipeline

    pipe = StableDiffusionPipeline.from_pretrained(base, torch_dtype=HALF).to(DEVICE)
    pipe.set_progress_bar_config(disable=True)

    def on_step(pipe: Any, number: int, t: Any, tensors: Any) -> Any:
        clock.step(1, is_timed=number > 0 or steps == 1)
        return tensors

    for lam, steps in points:
        pipe.scheduler, clock = stock_scheduler(lam), Clock()
        for number, prompt in enumerate(prompts):
            image: Image.Image = pipe(prompt, num_inference_steps=steps, callback_on_step_end=on_step).images[0]
            image.save(Path(out, f"{lam}-{number}.png"))
    return clock.figures(len(prompts))


if __name__ == "__main__":
    function, given, file = sys.argv[1:]
    Path(file).write_text(json.dumps(globals()[function](**json.loads(given))))
