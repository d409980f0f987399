"""The solvers' arithmetic, worked out on the host in float64. Each step is linear in what the loop holds."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from noiseknob.files import digest
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TRAIN_STEPS, Table

MAX_STEPS = 1000
MAX_ENSEMBLE = 100

Prediction = Literal["epsilon", "v_prediction", "sample"]
PREDICTIONS = get_args(Prediction)


@dataclass(frozen=True)
class Step:
    t: int
    x0: tuple[float, float]  # The weights of the latents and of the network's output.
    x_next: tuple[float, float]  # Likewise.
    previous: float  # The weight in `x_next` of the previous step's `x0`.
    sigma: float  # The scale of the fresh noise in `x_next`.


@dataclass(frozen=True)
class Sampler:
    steps: int = 50
    eta: float = 0.0
    seed: int = 42
    noise: Literal["per_item", "shared"] = "per_item"
    solver: Literal["auto", "ddim", "dpmpp_2m"] = "auto"
    ensemble: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_STEPS:
            raise ValueError(f"sampler.steps must lie between 1 and {MAX_STEPS}, not {self.steps}")
        if not 0 <= self.eta <= 1:
            raise ValueError(f"sampler.eta must lie between 0 and 1, not {self.eta}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"sampler.seed must lie between 0 and 2**63 - 1, not {self.seed}")
        if not 1 <= self.ensemble <= MAX_ENSEMBLE:
            raise ValueError(f"sampler.ensemble must lie between 1 and {MAX_ENSEMBLE}, not {self.ensemble}")
        if self.solver == "dpmpp_2m" and self.eta:
            raise ValueError("sampler.eta has no meaning for sampler.solver=dpmpp_2m; set it to 0, or choose ddim")

    def seed_of(self, id_: str, number: int = 0) -> int:
        """What seeds the noise of an item's first sample, or of a later one."""
        if number == 0 and self.noise == "shared":
            return self.seed
        return int(digest([self.seed, id_, number] if number else [self.seed, id_])[:15], 16)

    def timesteps(self, count: int = TRAIN_STEPS) -> range:
        """Of a model that was trained on `count` of them."""
        if self.steps > count:
            raise ValueError(f"sampler.steps={self.steps} is more than the schedule's {count} levels; lower it")
        stride = count // self.steps
        return range(self.steps * stride - 1, -1, -stride)

    def plan(self, schedule: Schedule, prediction: Prediction = "epsilon", own: Table | None = None) -> list[Step]:
        """`own` is the model's table, if it has no name."""
        if self.solver == "dpmpp_2m" and schedule.apply == "x0":
            raise ValueError("schedule.apply=x0 has no meaning for sampler.solver=dpmpp_2m; choose table, or ddim")
        table = schedule.table(own)
        timesteps = self.timesteps(len(table))
        levels, labels = table[timesteps], np.array(timesteps) * TRAIN_STEPS / len(table)
        powered, gains = schedule.powered(levels, labels).tolist(), schedule.eps_gain(levels, labels).tolist()
        if not all(1e-60 < a < 1 for a in powered):
            raise ValueError(f"schedule.lam={schedule.lam} takes alpha_bar out of range; choose a value nearer 1")
        stepping = [*schedule.stepping(levels, labels).tolist(), 1.0]
        changed = (schedule.acts(labels) & (schedule.lam != 1)).tolist()

        plan = []
        for n, t in enumerate(timesteps):
            a, a_next = stepping[n : n + 2]
            eps = [gains[n] * weight for weight in _noise_weights(prediction, a)]
            signal, noise = math.sqrt(powered[n]), math.sqrt(1 - powered[n])
            x0 = ((1 - noise * eps[0]) / signal, -noise * eps[1] / signal)  # The paper's eq. 6.
            # A table that is powered on a range only can rise at the range's edge; no noise is added there.
            sigma = self.eta * math.sqrt(max(0.0, (1 - a_next) / (1 - a) * (1 - a / a_next)))
            # The levels jump at such an edge, so a second-order step must not reach across it.
            smooth = 0 < n < self.steps - 1 and len(set(changed[n - 1 : n + 2])) == 1
            trend = _trend_weight(*stepping[n - 1 : n + 2]) if self.solver == "dpmpp_2m" and smooth else 0.0
            keep, back = math.sqrt(a_next) + trend, math.sqrt(max(0.0, 1 - a_next - sigma**2))
            plan.append(Step(t, x0, (keep * x0[0] + back * eps[0], keep * x0[1] + back * eps[1]), -trend, sigma))
        return plan


def _noise_weights(prediction: Prediction, a: float) -> tuple[float, float]:
    """The predicted noise, as the weights of the latents and of the network's output."""
    signal, noise = math.sqrt(a), math.sqrt(1 - a)
    return {"epsilon": (0.0, 1.0), "v_prediction": (noise, signal), "sample": (1 / noise, -signal / noise)}[prediction]


def _trend_weight(a_before: float, a: float, a_next: float) -> float:
    """DPM-Solver++(2M) is DDIM's step plus this times the change in `x0` (Lu et al., arXiv:2211.01095, algorithm 2)."""
    before, now, after = (math.log(level / (1 - level)) / 2 for level in (a_before, a, a_next))
    if now <= before:  # A table with a flat stretch shows no trend.
        return 0.0
    return -math.sqrt(a_next) * math.expm1(now - after) * (after - now) / (now - before) / 2
