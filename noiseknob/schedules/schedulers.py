"""Describes diffusers' schedulers: how each represents a noise level, and which knobs it supports.

This module does not import torch.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from noiseknob.schedules.knobs import KNOBS, MODEL, Schedule
from noiseknob.schedules.tables import Table

PURE_NOISE = 1e-6  # Schedulers that divide by `alpha_bar` replace 0 with a level below this.

# How a scheduler defines the latents x. A "table" scheduler reads `alphas_cumprod`, and the others read `sigmas`.
#   "table":     x = √a·x0 + √(1−a)·ε
#   "scaled":    the same x, with σ² = (1−a)/a
#   "exploding": x = x0 + σ·ε
#   "flow":      x = (1−σ)·x0 + σ·ε
Form = Literal["table", "scaled", "exploding", "flow"]


@dataclass(frozen=True)
class SchedulerTraits:
    """The properties of a scheduler class that decide how a knob is applied to it.

    Attributes:
        form: How it defines the latents.
        one_step: Whether it keeps no history from one step to the next.
        can_add_noise: Whether it can step to a noisier level.
        labelled: Whether each of its noise levels has a timestep on the training scale.
        has_eta: Whether its `step` takes `eta`.
    """

    form: Form
    one_step: bool = False
    can_add_noise: bool = False
    labelled: bool = True
    has_eta: bool = False

    def alpha_bar(self, sigmas: Table) -> Table:
        """Convert the scheduler's sigmas to `alpha_bar`, which is SNR / (1 + SNR)."""
        signal = 1 - sigmas if self.form == "flow" else 1.0
        return signal**2 / (signal**2 + sigmas**2)

    def sigmas(self, a: Table) -> Table:
        """Convert `alpha_bar` to the scheduler's sigmas."""
        signal, noise = np.sqrt(a), np.sqrt(1 - a)
        with np.errstate(divide="ignore"):
            return noise / (signal + noise if self.form == "flow" else signal)

    def latent_scale(self, a: float) -> float:
        """Return the ratio of the scheduler's latents to √a·x0 + √(1−a)·ε."""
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
    # These add midpoints between the timesteps.
    "KDPM2Discrete KDPM2AncestralDiscrete DPMSolverSDE": SchedulerTraits("exploding", labelled=False),
    # The timesteps of these are logarithms of σ.
    "EDMEuler EDMDPMSolverMultistep": SchedulerTraits("exploding", labelled=False),
    "FlowMatchEulerDiscrete FlowMatchLCM": SchedulerTraits("flow", one_step=True, can_add_noise=True),
    "FlowMatchHeunDiscrete": SchedulerTraits("flow"),
}
_TRAITS = {f"{name}Scheduler": traits for names, traits in _TRAITS_BY_NAMES.items() for name in names.split()}


def traits_of(class_names: Iterable[str], config: Mapping[str, Any]) -> SchedulerTraits | None:
    """Return a scheduler's traits, or None if its class or one of its options is not supported.

    `class_names` are the names of its class and its base classes. `config` may hold options that are left over from
    another class and have no effect, so most options count only for the schedulers that read them.
    """
    traits = next((_TRAITS[name] for name in class_names if name in _TRAITS), None)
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
        return "noiseknob cannot change the noise levels of this class with this config; use another scheduler"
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


def step_input_weights(
    traits: SchedulerTraits, prediction: str, a: float, x0_level: float, noise_scale: float
) -> tuple[Table, Table]:
    """Return how to change the inputs of a scheduler's step, so that the unchanged step applies the knobs.

    Args:
        traits: The scheduler's traits.
        prediction: What the network predicts, such as `"epsilon"`.
        a: The `alpha_bar` that the scheduler steps from.
        x0_level: The `alpha_bar` at which `x0` is to be estimated.
        noise_scale: The factor on the predicted noise.

    Returns:
        The new latents and the new network output, each as a pair of weights on the real latents and the real output.
    """
    latents, output = np.eye(2)  # Every quantity below is such a pair of weights.
    if prediction == "epsilon" and x0_level == a:
        return latents, noise_scale * output
    if a < PURE_NOISE:  # In pure noise, ε holds no information about x0.
        return latents, output
    scale, signal, noise = traits.latent_scale(a), a**0.5, (1 - a) ** 0.5
    x = latents / scale
    eps_by_prediction = {
        "epsilon": output,
        "v_prediction": signal * output + noise * x,
        "sample": (x - signal * output) / noise,
        "flow_prediction": latents + scale * signal * output,
    }
    eps = noise_scale * eps_by_prediction[prediction]
    x0 = (x - (1 - x0_level) ** 0.5 * eps) / x0_level**0.5
    output_by_prediction = {
        "epsilon": eps,
        "v_prediction": signal * eps - noise * x0,
        "sample": x0,
        "flow_prediction": eps - x0,
    }
    return scale * (signal * x0 + noise * eps), output_by_prediction[prediction]
