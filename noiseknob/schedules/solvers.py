"""What is known of diffusers' schedulers: how each writes a noise level, and which knobs it can take. No torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from noiseknob.schedules.knobs import MODEL, Schedule
from noiseknob.schedules.tables import TRAIN_STEPS, Table

PURE_NOISE = 1e-6  # Schedulers that divide by `alpha_bar` put a level under this in the place of 0.

# What the latents are, and what a step reads. "table": x = √a·x0 + √(1−a)·ε, from `alphas_cumprod`. The others read
# `sigmas`. "scaled": the same x, with σ² = (1−a)/a. "exploding": x = x0 + σ·ε. "flow": x = (1−σ)·x0 + σ·ε.
Form = Literal["table", "scaled", "exploding", "flow"]


@dataclass(frozen=True)
class Solver:
    form: Form
    one_step: bool = False  # It keeps nothing from one step to the next.
    climbs: bool = False  # It can step to a noisier level.
    labelled: bool = True  # Each level that it steps along has a timestep label on the training scale.
    has_eta: bool = False

    def alpha_bar(self, sigmas: Table) -> Table:
        """SNR / (1 + SNR)."""
        signal = 1 - sigmas if self.form == "flow" else 1.0
        return signal**2 / (signal**2 + sigmas**2)

    def sigmas(self, a: Table) -> Table:
        signal, noise = np.sqrt(a), np.sqrt(1 - a)
        with np.errstate(divide="ignore"):
            return noise / (signal + noise if self.form == "flow" else signal)

    def scale(self, a: float) -> float:
        """The latents over √a·x0 + √(1−a)·ε."""
        if self.form == "flow":
            return 1 / (a**0.5 + (1 - a) ** 0.5)
        return a**-0.5 if self.form == "exploding" else 1.0


_SOLVERS = {
    "DDIM": Solver("table", one_step=True, climbs=True, has_eta=True),
    "DDIMParallel DDIMInverse CogVideoXDDIM PNDM": Solver("table"),
    "DDPM DDPMParallel LCM": Solver("table", one_step=True),
    "TCD": Solver("table", one_step=True, has_eta=True),
    "DPMSolverMultistep DPMSolverMultistepInverse DPMSolverSinglestep DEISMultistep": Solver("scaled"),
    "UniPCMultistep SASolver": Solver("scaled"),
    "EulerDiscrete": Solver("exploding", one_step=True, climbs=True),
    "EulerAncestralDiscrete": Solver("exploding", one_step=True),
    "HeunDiscrete LMSDiscrete": Solver("exploding"),
    "KDPM2Discrete KDPM2AncestralDiscrete DPMSolverSDE": Solver("exploding", labelled=False),  # They add midpoints.
    "EDMEuler EDMDPMSolverMultistep": Solver("exploding", labelled=False),  # Their labels are logarithms of σ.
    "FlowMatchEulerDiscrete FlowMatchLCM": Solver("flow", one_step=True, climbs=True),
    "FlowMatchHeunDiscrete": Solver("flow"),
}
SOLVERS = {f"{name}Scheduler": solver for names, solver in _SOLVERS.items() for name in names.split()}


def solver_of(names: Iterable[str], config: Mapping[str, Any]) -> Solver | None:
    """`names` are those of a scheduler's class and its bases. A config keeps other classes' options, which are idle."""
    solver = next((SOLVERS[name] for name in names if name in SOLVERS), None)
    if solver is None or config.get("solver_p") or (solver.form == "flow" and config.get("invert_sigmas")):
        return None
    if solver.form == "scaled" and config.get("use_flow_sigmas"):
        return Solver("flow")
    if solver == SOLVERS["EulerDiscreteScheduler"] and config.get("timestep_type") == "continuous":
        return Solver("exploding", labelled=False)
    return solver


def obstacle(solver: Solver | None, schedule: Schedule) -> str | None:
    """Why a scheduler cannot follow a schedule that is off rest."""
    if solver is None:
        return "it is not known to step along noise levels that a knob could change"
    if schedule.name != MODEL and (solver.form == "flow" or not solver.labelled):
        return f"its timesteps are no places in a table such as {schedule.name}; set schedule=model"
    if not solver.labelled and (schedule.eps_scale != 1 or schedule.tsr_k != 1):
        return "it takes schedule.lam, but neither schedule.eps_scale nor schedule.tsr_k"
    if not solver.labelled and schedule.lam != 1 and is_ranged(schedule):
        return "it takes schedule.lam on all steps only; leave out schedule.t_min and schedule.t_max"
    if not solver.one_step and schedule.lam != 1 and schedule.apply == "x0":
        return "schedule.apply=x0 has no meaning for it; choose table"
    return None


def is_ranged(schedule: Schedule) -> bool:
    return schedule.t_min > 0 or schedule.t_max < TRAIN_STEPS - 1


def step_inputs(solver: Solver, prediction: str, a: float, powered: float, gain: float) -> tuple[Table, Table]:
    """What to hand a step at the level `a`, so that ε is scaled by `gain`, and x0 is that of the level `powered`.

    The latents and the network's output, each as the weights of the real latents and of the real output.
    """
    latents, output = np.eye(2)
    if prediction == "epsilon" and powered == a:
        return latents, gain * output
    if a < PURE_NOISE:  # ε says nothing of x0 here.
        return latents, output
    scale, signal, noise = solver.scale(a), a**0.5, (1 - a) ** 0.5
    x = latents / scale
    eps_of = {
        "epsilon": output,
        "v_prediction": signal * output + noise * x,
        "sample": (x - signal * output) / noise,
        "flow_prediction": latents + scale * signal * output,
    }
    eps = gain * eps_of[prediction]
    x0 = (x - (1 - powered) ** 0.5 * eps) / powered**0.5
    output_of = {"epsilon": eps, "v_prediction": signal * eps - noise * x0, "sample": x0, "flow_prediction": eps - x0}
    return scale * (signal * x0 + noise * eps), output_of[prediction]
