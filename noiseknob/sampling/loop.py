"""The sampling loop for every model that is not a pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from noiseknob.errors import UserError
from noiseknob.sampling.plan import Step

Denoise = Callable[[Tensor, Tensor, Any, Tensor], Tensor]  # Takes x, t, the condition and the previous x0.


def make_generators(seeds: Sequence[int]) -> list[torch.Generator]:
    """Return a random generator for each seed.

    They are on the CPU, so that a sample's noise depends on neither its batch nor the device.
    """
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def make_noise_source(
    seeds: Sequence[int], shape: Sequence[int], device: torch.device | str = "cpu"
) -> Callable[[], Tensor]:
    """Return a function that draws Gaussian noise of the shape (len(seeds), *shape), each row from its own seed."""
    generators = make_generators(seeds)
    return lambda: torch.cat([torch.randn((1, *shape), generator=generator) for generator in generators]).to(device)


@torch.no_grad()
def solve(denoise: Denoise, plan: Sequence[Step], condition: Any, noise: Callable[[], Tensor]) -> Tensor:
    """Run the steps of `plan` from pure noise, and return the last step's estimate of `x0`.

    The update is computed in float32, whatever the network's precision.

    Args:
        denoise: The network. It returns its prediction, in the shape of the latents.
        plan: The steps, from `Sampler.plan`.
        condition: What `denoise` gets as its third argument.
        noise: Draws a batch of noise: the initial latents, and the fresh noise of each stochastic step.
    """
    x = noise()
    x0 = torch.zeros_like(x)
    # All timesteps are in one tensor. A Python number would recompile a compiled network, and a copy to the device
    # at each step would stall it.
    timesteps = torch.tensor([step.t for step in plan], device=x.device)
    for step, t in zip(plan, timesteps, strict=True):
        output = _checked_output(denoise(x, t.repeat(len(x)), condition, x0), x)
        x_next = torch.add(step.x_next[0] * x, output, alpha=step.x_next[1])
        if step.previous:
            x_next.add_(x0, alpha=step.previous)
        if step.sigma:
            x_next.add_(noise(), alpha=step.sigma)
        x, x0 = x_next, torch.add(step.x0[0] * x, output, alpha=step.x0[1])
    return x0


def _checked_output(output: Any, x: Tensor) -> Tensor:
    """Return the network's output as contiguous float32. Raise UserError unless it is a tensor of the shape of `x`.

    Another shape could broadcast silently.
    """
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UserError(
            f"the model's denoise() returned {found}; it must return a tensor of the shape {tuple(x.shape)}"
        )
    return output.float().contiguous()
