"""The sampler's settings, and the plan: the weights of every step, computed on the host in float64."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from noiseknob.files import digest
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.solvers import AUTO, SOLVERS
from noiseknob.schedules.tables import TRAIN_STEPS, Table

MAX_STEPS = 1000
MAX_ENSEMBLE = 100
_MIN_START_PERCENT = 98  # Sampling starts from pure noise, which a network expects only in its last timesteps.

PredictionType = Literal["epsilon", "v_prediction", "sample"]
PREDICTION_TYPES = get_args(PredictionType)


@dataclass(frozen=True)
class Step:
    """One step of the loop, which is linear in the latents and the network's output."""

    t: int
    x0: tuple[float, float]  # The weights of the latents and of the network's output in `x0`.
    x_next: tuple[float, float]  # Their weights in the next latents.
    previous: float  # The weight of the previous step's `x0` in the next latents.
    sigma: float  # The scale of the fresh noise in the next latents.


@dataclass(frozen=True)
class Sampler:
    """The keys under `sampler`."""

    steps: int = 50
    eta: float = 0.0
    seed: int = 42
    noise: Literal["per_item", "shared"] = "per_item"
    solver: str = AUTO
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
        if self.solver not in (AUTO, *SOLVERS):
            raise ValueError(f"sampler.solver={self.solver} is not known; choose among {AUTO}, {', '.join(SOLVERS)}")
        if self.eta and self.solver != AUTO and not SOLVERS[self.solver].has_eta:
            raise ValueError(
                f"sampler.eta has no meaning for sampler.solver={self.solver}; set it to 0, or choose ddim"
            )

    def seed_of(self, id_: str, number: int = 0) -> int:
        """Return the seed of an item's sample with this number."""
        if number == 0 and self.noise == "shared":
            return self.seed
        return int(digest([self.seed, id_, number] if number else [self.seed, id_])[:15], 16)

    def has_even_stride(self, count: int = TRAIN_STEPS) -> bool:
        """Return whether LDMSeg's whole-number stride starts close enough to the noisiest of `count` timesteps."""
        return 100 * self.steps * (count // self.steps) >= _MIN_START_PERCENT * count

    def timesteps(self, count: int = TRAIN_STEPS) -> list[int]:
        """Return the timesteps to visit, for a model that was trained on `count` of them.

        They are LDMSeg's if `has_even_stride`, and otherwise those of diffusers' trailing spacing.
        """
        if self.steps > count:
            raise ValueError(f"sampler.steps={self.steps} is more than the schedule's {count} levels; lower it")
        if self.has_even_stride(count):
            stride = count // self.steps
            return list(range(self.steps * stride - 1, -1, -stride))
        return (np.arange(count, 0, -count / self.steps)[: self.steps].round().astype(int) - 1).tolist()

    def plan(
        self, schedule: Schedule, prediction: PredictionType = "epsilon", model_levels: Table | None = None
    ) -> list[Step]:
        """Return the steps of noiseknob's loop. `model_levels` is the table of a schedule named `"model"`."""
        solver = SOLVERS["ddim" if self.solver == AUTO else self.solver]
        if solver.multistep and schedule.apply == "x0":
            raise ValueError(
                f"schedule.apply=x0 has no meaning for sampler.solver={self.solver}; choose table, or ddim"
            )
        table = schedule.table(model_levels)
        timesteps = self.timesteps(len(table))
        levels, labels = table[timesteps], np.array(timesteps) * TRAIN_STEPS / len(table)
        x0_levels = schedule.x0_levels(levels, labels).tolist()
        if not all(1e-60 < a < 1 for a in x0_levels):
            knobs = " ".join(f"schedule.{knob}={value}" for knob, value in schedule.active_knobs.items())
            raise ValueError(f"{knobs or 'the schedule'} takes alpha_bar out of range; choose a value nearer 1")
        step_levels = [*schedule.step_levels(levels, labels).tolist(), 1.0]
        noise_scales = schedule.noise_scale(levels, labels).tolist()
        changed = (schedule.in_range(labels) & schedule.changes_levels).tolist()

        plan = []
        for n, t in enumerate(timesteps):
            a, a_next = step_levels[n : n + 2]
            eps = [noise_scales[n] * weight for weight in _noise_weights(prediction, a)]
            signal, noise = math.sqrt(x0_levels[n]), math.sqrt(1 - x0_levels[n])
            x0 = ((1 - noise * eps[0]) / signal, -noise * eps[1] / signal)  # The paper's eq. 6.
            # The levels jump at the edge of a knob's range, so a multistep solver must not reach across it.
            has_history = 0 < n < self.steps - 1 and len(set(changed[n - 1 : n + 2])) == 1
            update = solver.update(step_levels[n - 1] if has_history else None, a, a_next, self.eta)
            x_next = (update.x0 * x0[0] + update.eps * eps[0], update.x0 * x0[1] + update.eps * eps[1])
            plan.append(Step(t, x0, x_next, update.previous_x0, update.fresh_noise))
        return plan


def _noise_weights(prediction: PredictionType, a: float) -> tuple[float, float]:
    """Return the weights of the latents and of the network's output in the predicted noise, at `alpha_bar` `a`."""
    signal, noise = math.sqrt(a), math.sqrt(1 - a)
    return {"epsilon": (0.0, 1.0), "v_prediction": (noise, signal), "sample": (1 / noise, -signal / noise)}[prediction]
