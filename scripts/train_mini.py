"""Trains `model=mini` on generated scenes, under the training schedule (`lam` 1) alone.

python -m scripts.train_mini noiseknob/models/mini/weights.safetensors
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from noiseknob.datasets.scenes import SIZE, TRAIN_STREAM, draw_scene
from noiseknob.models.mini.network import BITS, LATENT_SCALE, LATENT_SIZE, MiniNetwork, affinity
from scripts.training import fit, noised_example

BATCH = 16
LABELS = 2**BITS
CODES = LATENT_SCALE * (2.0 * (torch.arange(LABELS)[:, None] >> torch.arange(BITS) & 1) - 1)
Batches = Iterator[tuple[Tensor, Tensor]]


def batches() -> Batches:
    """Yield batches of new scenes forever, as pixels and one-hot labels. Labels are assigned at random; 0 is void."""
    for start in range(0, 2**62, BATCH):
        images, maps = zip(*(draw_scene(start + n, TRAIN_STREAM) for n in range(BATCH)), strict=True)
        labels = torch.stack([1 + torch.randperm(LABELS - 1)[torch.from_numpy(ids).long()] for ids in maps])
        pixels = torch.from_numpy(np.stack(images)) / 127.5 - 1
        yield pixels.permute(0, 3, 1, 2), torch.eye(LABELS)[labels].permute(0, 3, 1, 2)


def label_latents(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the latents of one-hot labels, and the share of each cell that each label covers."""
    cover = F.avg_pool2d(masks, SIZE // LATENT_SIZE)
    return torch.einsum("blhw,lc->bchw", cover, CODES), cover


def decoder_loss(net: MiniNetwork, masks: Tensor) -> Tensor:
    """Return the label decoder's loss on noisy latents."""
    latents, _ = label_latents(masks)
    noise = 0.3 * LATENT_SCALE * torch.rand(BATCH, 1, 1, 1) * torch.randn_like(latents)
    logits = F.interpolate(net.decoder(latents + noise), scale_factor=2, mode="bilinear")
    # Post-processing reads both the softmax and each label's own sigmoid.
    return F.cross_entropy(logits, masks) + 4 * F.binary_cross_entropy_with_logits(logits, masks)


def diffusion_loss(net: MiniNetwork, pixels: Tensor, masks: Tensor) -> Tensor:
    """Return the denoiser's loss, plus the encoder's loss for grouping the cells of a segment."""
    x0, cover = label_latents(masks)
    encoding = net.encoder(pixels)

    cover = cover.flatten(2)
    together = cover.mT @ cover
    weight = together.sum(-1, keepdim=True).rsqrt()  # Small segments count as much as large ones in PQ.
    weight = weight * weight.mT
    log_p = affinity(encoding).clamp(-30, 0) - 1e-2
    grouping = -(together * log_p + (1 - together) * torch.log1p(-log_p.exp()))

    x, t, a, noise, x0_prev = noised_example(
        x0, net.denoiser.alpha_bar, 0.7, lambda x, t, x0_prev: net.denoiser(x, t, encoding[: len(x)], x0_prev)
    )
    signal = a * LATENT_SCALE**2
    denoising = (net.denoiser(x, t, encoding, x0_prev) - noise).square() * (signal + 1 - a) / signal
    return denoising.mean() + 0.5 * (grouping * weight).sum() / weight.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--decoder-steps", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=10000)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    net = MiniNetwork()
    net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    losses = (decoder_loss(net, masks) for _, masks in batches())
    fit("decoder", net, net.decoder.parameters(), losses, args.decoder_steps, args.out)
    losses = (diffusion_loss(net, pixels, masks) for pixels, masks in batches())
    fit("diffusion", net, [*net.encoder.parameters(), *net.denoiser.parameters()], losses, args.steps, args.out)


if __name__ == "__main__":
    main()
