"""What is known of diffusers' schedulers: how each writes a noise level, and which knobs it can take. No torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from noiseknob.schedules.knobs import KNOBS, MODEL, Schedule
from noiseknob.schedules.tables import Table

PURE_NOISE = 1e-6  # Schedulers that divide by `alpha_bar` put a level under this in the place of 0.

# What the latents are, and what a step reads. "table": x = √a·x0 + √(1−a)·ε, from `alphas_cumprod`. The others read
# `sigmas`. "scaled": the same x, with σ² = (1−a)/a. "exploding": x = x0 + σ·ε. "flow": x = (1−σ)·x0 + σ·ε.
Form = Literal["table", "scaled", "exploding", "flow"]


@dataclass(frozen=True)
class SchedulerTraits:
    form: Form
    one_step: bool = False  # It keeps nothing from one step to the next.
    can_add_noise: bool = False  # It can step to a noisier level.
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


_TRAITS_BY_NAMES = {
    "DDIM": SchedulerTraits("table", one_step=True, can_add_noise=True, has_eta=True),
    "DDIMParallel DDIMInverse CogVideoXDDIM PNDM": SchedulerTraits("table"),
    "DDPM DDPMParallel LCM": SchedulerTraits("table", one_step=True),
    "TCD": SchedulerTraits("table", one_step=True, has_eta=True),
    "DPMSolverMultistep DPMSolverMultistepInverse DPMSolverSinglestep DEISMultistep": SchedulerTraits("scaled"),
    "UniPCMultistep SASolver": SchedulerTraits("scaled"),
    "EulerDiscrete": SchedulerTraits("exploding", one_step=True, can_add_noise=True),
    "EulerAncestralDiscrete": SchedulerTraits("exploding", one_step=True),
    "HeunDiscrete LMSDiscrete": SchedulerTraits("exploding"),
    "KDPM2Discrete KDPM2AncestralDiscrete DPMSolverSDE": SchedulerTraits(
        "exploding", labelled=False
    ),  # They add midpoints.
    "EDMEuler EDMDPMSolverMultistep": SchedulerTraits("exploding", labelled=False),  # Their labels are logarithms of σ.
    "FlowMatchEulerDiscrete FlowMatchLCM": SchedulerTraits("flow", one_step=True, can_add_noise=True),
    "FlowMatchHeunDiscrete": SchedulerTraits("flow"),
}
_TRAITS = {f"{name}Scheduler": traits for names, traits in _TRAITS_BY_NAMES.items() for name in names.split()}


def traits_of(names: Iterable[str], config: Mapping[str, Any]) -> SchedulerTraits | None:
    """`names` are those of a scheduler's class and its bases. A config keeps other classes' options, which are idle."""
    traits = next((_TRAITS[name] for name in names if name in _TRAITS), None)
    if traits is None or config.get("solver_p") or (traits.form == "flow" and config.get("invert_sigmas")):
        return None
    if traits.form == "scaled" and config.get("use_flow_sigmas"):
        return SchedulerTraits("flow")
    if traits == _TRAITS["EulerDiscreteScheduler"] and config.get("timestep_type") == "continuous":
        return SchedulerTraits("exploding", labelled=False)
    return traits


def unsupported_reason(traits: SchedulerTraits | None, schedule: Schedule) -> str | None:
    """Return why a scheduler cannot follow a schedule that differs from the model's own, or None if it can."""
    if traits is None:
        return "it is not known to step along noise levels that a knob could change"
    if schedule.name != MODEL and (traits.form == "flow" or not traits.labelled):
        return f"its timesteps are not indices into a table such as {schedule.name}; set schedule=model"
    if not traits.labelled and schedule.scales_noise:
        scaling = " nor ".join(f"schedule.{name}" for name, knob in KNOBS.items() if knob.noise_scale)
        return f"it takes schedule.lam, but neither {scaling}"
    if not traits.labelled and schedule.changes_levels and schedule.has_range:
        return "it takes schedule.lam on all steps only; leave out schedule.t_min and schedule.t_max"
    if not traits.one_step and schedule.changes_x0_only:
        return "schedule.apply=x0 has no meaning for it; choose table"
    return None


def step_inputs(traits: SchedulerTraits, prediction: str, a: float, powered: float, gain: float) -> tuple[Table, Table]:
    """What to hand a step at the level `a`, so that ε is scaled by `gain`, and x0 is that of the level `powered`.

    The latents and the network's output, each as the weights of the real latents and of the real output.
    """
    latents, output = np.eye(2)
    if prediction == "epsilon" and powered == a:
        return latents, gain * output
    if a < PURE_NOISE:  # ε says nothing of x0 here.
        return latents, output
    scale, signal, noise = traits.scale(a), a**0.5, (1 - a) ** 0.5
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
