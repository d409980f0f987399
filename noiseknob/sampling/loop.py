"""The one sampling loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from noiseknob.errors import UserError
from noiseknob.sampling.plan import Step

Denoise = Callable[[Tensor, Tensor, Any, Tensor], Tensor]  # (x, t, condition, previous x0) to the prediction.


def generators_of(seeds: Sequence[int]) -> list[torch.Generator]:
    """One for each sample, on the CPU, so that its noise depends on neither its batch nor the device."""
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def item_noise(seeds: Sequence[int], shape: Sequence[int], device: torch.device | str = "cpu") -> Callable[[], Tensor]:
    """A source of noise for a batch."""
    generators = generators_of(seeds)
    return lambda: torch.cat([torch.randn((1, *shape), generator=generator) for generator in generators]).to(device)


@torch.no_grad()
def solve(denoise: Denoise, plan: Sequence[Step], condition: Any, noise: Callable[[], Tensor]) -> Tensor:
    """The last step's `x0`. The update is float32 whatever the network's precision."""
    x = noise()
    x0 = torch.zeros_like(x)
    # One tensor for all timesteps: a Python number would recompile a compiled network, and a copy would stall it.
    timesteps = torch.tensor([step.t for step in plan], device=x.device)
    for step, t in zip(plan, timesteps, strict=True):
        output = _checked(denoise(x, t.repeat(len(x)), condition, x0), x)
        x_next = torch.add(step.x_next[0] * x, output, alpha=step.x_next[1])
        if step.previous:
            x_next.add_(x0, alpha=step.previous)
        if step.sigma:
            x_next.add_(noise(), alpha=step.sigma)
        x, x0 = x_next, torch.add(step.x0[0] * x, output, alpha=step.x0[1])
    return x0


def _checked(output: Any, x: Tensor) -> Tensor:
    """Another shape would broadcast without a word."""
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UserError(
            f"the model's denoise() returned {found}; it must return a tensor of the shape {tuple(x.shape)}"
        )
    return output.float().contiguous()
