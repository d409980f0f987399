"""Trains a small diffusion model that segments the foreground. See docs/tutorial-segmenter.md.

DATA holds images/ and labels/, with a PNG in labels/ for each image. Every label other than 0 is foreground.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate
from tqdm import trange

SIDE, CROP, BATCH = 128, 48, 8


def read_pair(image: Path, labels: Path) -> Tensor:
    """Return the mask and the image's three colours, from -1 to 1, with the shape (4, SIDE, SIDE)."""
    mask = np.atleast_3d(np.asarray(Image.open(labels / f"{image.stem}.png"))).any(2)
    channels = np.dstack([255 * mask, np.asarray(Image.open(image).convert("RGB"))])
    return interpolate(torch.tensor(channels).permute(2, 0, 1)[None] / 127.5 - 1, SIDE, mode="area")[0]


def random_crops(pairs: Tensor) -> Tensor:
    corners = torch.randint(SIDE - CROP + 1, (BATCH, 2))
    chosen = pairs[torch.randint(len(pairs), (BATCH,))]
    return torch.stack([pair[:, y : y + CROP, x : x + CROP] for pair, (y, x) in zip(chosen, corners, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT", help="gets early/, final/ and test.txt")
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()

    images = sorted((arguments.data / "images").glob("[!.]*.*"))
    test = images[::3]
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "test.txt").write_text("".join(f"{image.name}\n" for image in test), "utf-8")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pairs = torch.stack([read_pair(image, arguments.data / "labels") for n, image in enumerate(images) if n % 3])
    unet = UNet2DModel(
        in_channels=4,
        out_channels=1,
        block_out_channels=(16, 32, 32),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        layers_per_block=1,
        norm_num_groups=4,
        add_attention=False,
    ).to(device)
    scheduler = DDPMScheduler(beta_schedule="linear")
    optimizer = torch.optim.AdamW(unet.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=arguments.steps, pct_start=0.1)

    for step in trange(1, arguments.steps + 1):
        mask, image = random_crops(pairs).to(device).split([1, 3], 1)
        t = torch.randint(1000, (BATCH,), device=device)
        noisy = scheduler.add_noise(mask, torch.randn_like(mask), t)
        # The tanh of the network's output is its estimate of the clean mask, and tanh(x) = 2 sigmoid(2x) - 1.
        logits = 2 * unet(torch.cat([noisy, image], 1), t).sample
        binary_cross_entropy_with_logits(logits, (mask + 1) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
        if step == arguments.steps // 4:
            unet.save_pretrained(arguments.out / "early")
    unet.save_pretrained(arguments.out / "final")


if __name__ == "__main__":
    main()
