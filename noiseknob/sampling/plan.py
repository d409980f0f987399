"""DDIM's arithmetic, worked out on the host in float64. Each step is linear in the latents and the network's output."""

import math
from dataclasses import dataclass
from typing import Literal

from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TRAIN_STEPS

SAMPLING_VERSION = 1  # Part of every sample's key. Raise it with any change that moves samples beyond rounding.

Prediction = Literal["epsilon", "v_prediction"]


@dataclass(frozen=True)
class Step:
    """`x0` and `x_next` as (weight of the latents, weight of the network's output), and the fresh noise's scale."""

    t: int
    x0: tuple[float, float]
    x_next: tuple[float, float]
    sigma: float


@dataclass(frozen=True)
class Sampler:
    steps: int = 50
    eta: float = 0.0
    seed: int = 42
    noise: Literal["per_item", "shared"] = "per_item"

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= TRAIN_STEPS:
            raise ValueError(f"sampler.steps must lie between 1 and {TRAIN_STEPS}, not {self.steps}")
        if not 0 <= self.eta <= 1:
            raise ValueError(f"sampler.eta must lie between 0 and 1, not {self.eta}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"sampler.seed must lie between 0 and 2**63 - 1, not {self.seed}")

    def timesteps(self) -> range:
        stride = TRAIN_STEPS // self.steps
        return range(self.steps * stride - 1, -1, -stride)

    def plan(self, schedule: Schedule, prediction: Prediction = "epsilon") -> list[Step]:
        powered, stepping, gain = schedule.powered().tolist(), schedule.stepping().tolist(), schedule.eps_gain()
        timesteps, plan = self.timesteps(), []
        if not all(1e-60 < powered[t] < 1 for t in timesteps):
            raise ValueError(f"schedule.lam={schedule.lam} takes alpha_bar out of range; choose a value nearer 1")
        for t in timesteps:
            a, a_next = stepping[t], stepping[t + timesteps.step] if t != timesteps[-1] else 1.0
            from_x, from_output = (0.0, 1.0) if prediction == "epsilon" else (math.sqrt(1 - a), math.sqrt(a))
            eps = (float(gain[t]) * from_x, float(gain[t]) * from_output)
            signal, noise = math.sqrt(powered[t]), math.sqrt(1 - powered[t])
            x0 = ((1 - noise * eps[0]) / signal, -noise * eps[1] / signal)  # The paper's eq. 6.
            # A table that is powered on a range only can rise at the range's edge; no noise is added there.
            sigma = self.eta * math.sqrt(max(0.0, (1 - a_next) / (1 - a) * (1 - a / a_next)))
            keep, back = math.sqrt(a_next), math.sqrt(max(0.0, 1 - a_next - sigma**2))
            plan.append(Step(t, x0, (keep * x0[0] + back * eps[0], keep * x0[1] + back * eps[1]), sigma))
        return plan
