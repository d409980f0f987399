"""What the training scripts of the embedded models share: the noising of examples, and the training loop."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from noiseknob.files import write

_REPORT_EVERY = 250  # Steps.


class NoisedExample(NamedTuple):
    """A batch of noisy latents `x` at the timesteps `t`, whose `alpha_bar` is `a`."""

    x: Tensor
    t: Tensor
    a: Tensor
    noise: Tensor
    x0_prev: Tensor


def noised_example(
    x0: Tensor, alpha_bar: Tensor, power: float, denoise: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> NoisedExample:
    """Add noise to clean latents, and estimate `x0_prev` for self-conditioning in the first half of the batch.

    Args:
        x0: The clean latents.
        alpha_bar: The training schedule.
        power: The timesteps are drawn as `u ** power` for a uniform `u`. A power below 1 favours noisy ones.
        denoise: Predicts the noise from `x`, `t` and `x0_prev`, for the first half of the batch.
    """
    t = (len(alpha_bar) * torch.rand(len(x0), device=x0.device) ** power).long().clamp(max=len(alpha_bar) - 1)
    a, noise = alpha_bar[t].view(-1, *[1] * (x0.dim() - 1)), torch.randn_like(x0)
    x = a.sqrt() * x0 + (1 - a).sqrt() * noise
    x0_prev, half = torch.zeros_like(x0), slice(len(x0) // 2)
    with torch.no_grad():
        eps = denoise(x[half], t[half], x0_prev[half])
        x0_prev[half] = (x[half] - (1 - a[half]).sqrt() * eps) / a[half].sqrt()
    return NoisedExample(x, t, a, noise, x0_prev)


def fit(
    name: str,
    net: nn.Module,
    parameters: Iterable[nn.Parameter],
    losses: Iterable[Tensor],
    steps: int,
    out: Path,
    weight_decay: float = 0.01,
    metadata: dict[str, str] | None = None,
) -> None:
    """Train some of a network's parameters, save its moving average to `out`, and load that average into `net`.

    `losses` yields the loss of one batch for each step. `name` labels the progress that is printed.
    """
    optimizer = torch.optim.AdamW(parameters, weight_decay=weight_decay, betas=(0.9, 0.99), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.05)
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    history, start = [], time.monotonic()
    for step, loss in zip(range(1, steps + 1), losses, strict=False):
        net.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        rates.step()
        average.update_parameters(net)
        history.append(loss.item())
        if step % _REPORT_EVERY == 0 or step == steps:
            mean = np.mean(history[-_REPORT_EVERY:])
            print(f"{name} {step}/{steps}: {mean:.4f}, {time.monotonic() - start:.0f} s", flush=True)
            write(out, save({key: value.contiguous() for key, value in average.module.state_dict().items()}, metadata))
    net.load_state_dict(average.module.state_dict())
