"""The solvers: the update rule of each in noiseknob's loop, and its scheduler in diffusers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Update(NamedTuple):
    """The weights whose sum gives the next latents."""

    x0: float
    eps: float  # Of the predicted noise.
    previous_x0: float = 0.0
    fresh_noise: float = 0.0


@dataclass(frozen=True)
class Solver:
    """A rule that steps from one noise level to the next.

    Attributes:
        update: Maps the previous, current and next `alpha_bar`, and `eta`, to an `Update`. The previous level is None
            where the step must not use its history: at both ends, and at the edges of a knob's range.
        scheduler: The name of the diffusers class that does the same in a pipeline.
        scheduler_config: What to change in the pipeline's scheduler config for that class.
        has_eta: Whether it can add fresh noise.
        multistep: Whether it uses the previous step's `x0`.
        supports_flow: Whether the diffusers class can sample flow-matching models.
    """

    update: Callable[[float | None, float, float, float], Update]
    scheduler: str
    scheduler_config: Mapping[str, Any] = field(default_factory=dict)
    has_eta: bool = False
    multistep: bool = False
    supports_flow: bool = False


def ddim_update(a_before: float | None, a: float, a_next: float, eta: float) -> Update:
    """DDIM (Song et al., arXiv:2010.02502, eq. 12)."""
    # Levels that are changed on a range only can get noisier at its edge. No fresh noise is added there.
    sigma = eta * math.sqrt(max(0.0, (1 - a_next) / (1 - a) * (1 - a / a_next)))
    return Update(math.sqrt(a_next), math.sqrt(max(0.0, 1 - a_next - sigma**2)), fresh_noise=sigma)


def dpmpp_2m_update(a_before: float | None, a: float, a_next: float, eta: float) -> Update:
    """DPM-Solver++(2M) (Lu et al., arXiv:2211.01095, algorithm 2): DDIM plus a multiple of the change in `x0`."""
    first_order = ddim_update(a_before, a, a_next, 0.0)
    if a_before is None:
        return first_order
    before, now, after = (math.log(level / (1 - level)) / 2 for level in (a_before, a, a_next))
    if now <= before:  # A flat stretch of the table gives no slope.
        return first_order
    weight = -math.sqrt(a_next) * math.expm1(now - after) * (after - now) / (now - before) / 2
    return first_order._replace(x0=first_order.x0 + weight, previous_x0=-weight)


# An entry here is a value of `sampler.solver`, both in noiseknob's loop and in diffusers pipelines.
SOLVERS = {
    "ddim": Solver(ddim_update, "DDIMScheduler", has_eta=True),
    "dpmpp_2m": Solver(
        dpmpp_2m_update,
        "DPMSolverMultistepScheduler",
        {"algorithm_type": "dpmsolver++", "solver_order": 2},
        multistep=True,
        supports_flow=True,
    ),
}
AUTO = "auto"  # As a solver's name: DDIM in noiseknob's loop, and a pipeline's own scheduler.
