"""Trains `model=mini` on generated scenes, under the training schedule (`lam` 1) alone.

python scripts/train_mini.py noiseknob/models/mini/weights.safetensors
"""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from noiseknob.datasets.scenes import SIZE, TRAIN_STREAM, draw_scene
from noiseknob.models.mini.network import BITS, LATENT_SCALE, LATENT_SIZE, MiniNetwork, affinity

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


def decoder_loss(net: MiniNetwork, _pixels: Tensor, masks: Tensor) -> Tensor:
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

    t = (1000 * torch.rand(BATCH) ** 0.7).long().clamp(max=999)
    a = net.denoiser.alpha_bar[t].view(-1, 1, 1, 1)
    noise = torch.randn_like(x0)
    x = a.sqrt() * x0 + (1 - a).sqrt() * noise
    x0_prev, half = torch.zeros_like(x0), slice(BATCH // 2)
    with torch.no_grad():
        eps = net.denoiser(x[half], t[half], encoding[half], x0_prev[half])
        x0_prev[half] = (x[half] - (1 - a[half]).sqrt() * eps) / a[half].sqrt()
    signal = a * LATENT_SCALE**2
    denoising = (net.denoiser(x, t, encoding, x0_prev) - noise).square() * (signal + 1 - a) / signal
    return denoising.mean() + 0.5 * (grouping * weight).sum() / weight.sum()


def fit(
    net: MiniNetwork,
    parameters: Iterable[nn.Parameter],
    loss_of: Callable[[MiniNetwork, Tensor, Tensor], Tensor],
    steps: int,
    out: Path,
) -> None:
    """Train these parameters, save their moving average to `out`, and load that average into `net`."""
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.01, betas=(0.9, 0.99), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.05)
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    losses, start = [], time.monotonic()
    for step, (pixels, masks) in zip(range(1, steps + 1), batches(), strict=False):
        loss = loss_of(net, pixels, masks)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        rates.step()
        average.update_parameters(net)
        losses.append(loss.item())
        if step % 250 == 0 or step == steps:
            print(f"{loss_of.__name__} {step}/{steps}: {np.mean(losses[-250:]):.4f}, {time.monotonic() - start:.0f} s")
            save_file({key: value.contiguous() for key, value in average.module.state_dict().items()}, out)
    net.load_state_dict(average.module.state_dict())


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
    fit(net, net.decoder.parameters(), decoder_loss, args.decoder_steps, args.out)
    fit(net, [*net.encoder.parameters(), *net.denoiser.parameters()], diffusion_loss, args.steps, args.out)


if __name__ == "__main__":
    main()
