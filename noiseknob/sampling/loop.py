"""The one sampling loop."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from noiseknob.files import digest
from noiseknob.sampling.plan import Sampler, Step

Denoise = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (x, t, condition, previous x0) to noise or v.


def item_noise(sampler: Sampler, ids: Sequence[str], shape: Sequence[int]) -> Callable[[], Tensor]:
    """A source of noise for a batch. What an item gets depends on the seed and its id alone."""
    seeds = [sampler.seed if sampler.noise == "shared" else int(digest([sampler.seed, id_])[:15], 16) for id_ in ids]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return lambda: torch.cat([torch.randn((1, *shape), generator=generator) for generator in generators])


@torch.no_grad()
def ddim(denoise: Denoise, plan: Sequence[Step], condition: Tensor, noise: Callable[[], Tensor]) -> Tensor:
    """The last step's `x0`. The update is float32 whatever the network's precision."""
    device = condition.device
    x = noise().to(device)
    x0 = torch.zeros_like(x)
    # One tensor for all timesteps: a Python number would recompile a compiled network, and a copy would stall it.
    timesteps = torch.tensor([step.t for step in plan], device=device)
    for step, t in zip(plan, timesteps, strict=True):
        output = denoise(x, t.repeat(len(x)), condition, x0).float().contiguous()
        x0 = torch.add(step.x0[0] * x, output, alpha=step.x0[1])
        x = torch.add(step.x_next[0] * x, output, alpha=step.x_next[1])
        if step.sigma:
            x.add_(noise().to(device), alpha=step.sigma)
    return x0
