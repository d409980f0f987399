"""Applies the knobs to a diffusers scheduler.

The network gets the same timesteps as without a knob, and the scheduler's steps use the rescaled noise levels.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noiseknob.schedules.knobs import KNOBS, MODEL, Schedule, check_knob
from noiseknob.schedules.schedulers import (
    PURE_NOISE,
    SchedulerTraits,
    step_input_weights,
    traits_of,
    unsupported_reason,
)
from noiseknob.schedules.tables import TRAIN_STEPS, Table

SchedulerT = TypeVar("SchedulerT")

# Settings of flow schedulers that are set through methods, and are not in the config.
_SET_BY_METHODS = ("_shift", "_scale_factors", "_upscale_mode")
# With any of these options, a scheduler chooses its timesteps by their noise levels.
_LEVEL_SPACING_OPTIONS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas")
# The config entry for the values that `rescale` replaced. diffusers keeps private entries through `from_config` and
# `save_pretrained`.
_ORIGINAL = "_noiseknob_original"


class KnobError(ValueError):
    """A knob would have no effect on a scheduler, or the wrong effect."""


def rescale(scheduler: SchedulerT, lam: float) -> SchedulerT:
    """Return a new diffusers scheduler of the same class that uses `alpha_bar ** lam` as its noise levels.

    The network gets the same timesteps as before. For schedulers that use sigmas or flow matching, `alpha_bar` is
    SNR / (1 + SNR). Calls do not accumulate: rescaling a rescaled scheduler replaces its `lam`. See docs/rescale.md.

    Example:
        >>> pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam=1.3)

    Args:
        scheduler: A diffusers scheduler, such as `pipe.scheduler`. It is not modified.
        lam: The exponent, finite and above 0. Values above 1 lower `alpha_bar`, and 1 gives the original levels.

    Returns:
        The new scheduler. Where its config can hold the new levels as `trained_betas`, they survive `save_pretrained`
        and `from_config`. Otherwise, as with flow matching, EDM or Karras sigmas, those two raise ValueError.

    Raises:
        ValueError: If `lam` is not finite and positive, if the scheduler's class or options are not supported, or if
            `lam` is so far from 1 that float32 cannot hold the levels. The new scheduler also raises it during
            sampling, if its sigmas overflow, or if a pipeline overwrites them or passes `per_token_timesteps`.
    """
    check_knob("lam", lam)
    schedule, traits = Schedule(MODEL, lam), _supported_traits(scheduler)
    copy = _without_knob(scheduler)
    if lam == 1:
        return copy
    copy.register_to_config(**{_ORIGINAL: _values_to_restore(copy)})
    if not _config_can_hold_knob(copy, traits):
        RescaledScheduler(copy, traits, schedule)
        _forbid_rebuilding(copy)
        return copy

    table = copy.alphas_cumprod.double().numpy() ** lam
    result = rebuild_scheduler(copy, **config_for_table(table))
    if not np.allclose(result.alphas_cumprod.numpy(), table, rtol=1e-2, atol=0):
        raise ValueError(
            f"cannot rescale {type(copy).__name__}: its float32 betas cannot hold the table at lam {lam}; "
            "choose a value nearer 1"
        )
    # These schedulers look timesteps up in the table, for midpoints or for the caller's sigmas. The new table would
    # give other timesteps, so they need the original one too.
    if not traits.labelled or "sigmas" in inspect.signature(copy.set_timesteps).parameters:
        RescaledScheduler(result, traits, schedule, copy.alphas_cumprod)
    return result


def scheduler_traits(scheduler: Any) -> SchedulerTraits | None:
    """Return the traits of a diffusers scheduler, or None if it is not supported."""
    return traits_of((cls.__name__ for cls in type(scheduler).__mro__), scheduler.config)


def rebuild_scheduler(scheduler: Any, **changes: Any) -> Any:
    """Return a new scheduler of the same class, with these changes to its config."""
    config = {**scheduler.config, **changes}
    parameters = inspect.signature(type(scheduler).__init__).parameters
    # `from_config` skips the keys in `_use_default_values`, though a pipeline may have changed their values since.
    listed = [key for key in config.get("_use_default_values", ()) if key not in changes]
    still_default = [key for key in listed if key not in parameters or config[key] == parameters[key].default]
    new = type(scheduler).from_config(config | {"_use_default_values": still_default})
    vars(new).update({name: value for name, value in vars(scheduler).items() if name in _SET_BY_METHODS})
    return new


def config_for_table(table: Table) -> dict[str, Any]:
    """Return the config entries that make a scheduler use this `alpha_bar` table."""
    with np.errstate(invalid="ignore"):
        betas = 1 - table / np.concatenate([[1], table[:-1]])
    # Zero-SNR rescaling would change any table that does not already end in 0.
    return {"trained_betas": betas.tolist(), "rescale_betas_zero_snr": bool(table[-1] == 0)}


def replace_method(scheduler: Any, name: str, method: Callable[..., Any]) -> None:
    """Replace a method on one scheduler instance, and keep the old method's signature.

    Pipelines inspect these signatures to decide which arguments to pass.
    """
    replacement: Any = functools.partial(method)
    replacement.__signature__ = inspect.signature(getattr(scheduler, name))
    setattr(scheduler, name, replacement)


class RescaledScheduler:
    """Makes a diffusers scheduler follow a schedule, by replacing its `set_timesteps` and `step` in place.

    Args:
        scheduler: The scheduler to change. Callers go on using it, not this object.
        traits: Its traits.
        schedule: The knobs to apply.
        table: Its original `alpha_bar`, if its `alphas_cumprod` is already rescaled.
    """

    def __init__(
        self, scheduler: Any, traits: SchedulerTraits, schedule: Schedule, table: Tensor | None = None
    ) -> None:
        self.scheduler, self.traits, self.schedule = scheduler, traits, schedule
        self.name = type(scheduler).__name__
        self._original_table: Any = vars(scheduler).get("alphas_cumprod") if table is None else table
        self._original_sigmas: Any = None  # As the scheduler's own `set_timesteps` computed them.
        self._expected_sigmas: Tensor | None = None  # The rescaled sigmas, until the first step has checked them.
        self._original_sigma_max = scheduler.config.sigma_max if hasattr(scheduler, "precondition_noise") else None
        self._replace_table()
        replace_method(scheduler, "set_timesteps", self.set_timesteps)
        replace_method(scheduler, "step", self.step)
        if traits.can_add_noise and traits.form == "table":
            replace_method(scheduler, "_get_variance", self._clamped_variance)

    def set_timesteps(self, *arguments: Any, **options: Any) -> None:
        """Let the scheduler choose its timesteps from the original noise levels, and then rescale the levels.

        The timesteps are therefore the same as without a knob.
        """
        scheduler = self.scheduler
        if self._original_table is not None:
            scheduler.alphas_cumprod = self._original_table
        if self._original_sigma_max:
            scheduler.register_to_config(sigma_max=self._original_sigma_max)
        try:
            type(scheduler).set_timesteps(scheduler, *arguments, **options)
        finally:
            self._replace_table()
        if self.traits.form != "table":
            self._replace_sigmas()
        if self.schedule.has_range and not self.traits.can_add_noise:
            levels = self.schedule.step_levels(*self._levels_and_timesteps())
            if (np.diff(levels) < 0).any():
                raise KnobError(
                    f"{self.name} cannot step to a noisier level, as it would have to at the edge of the range "
                    "schedule.t_min to schedule.t_max; widen the range, or set sampler.solver=ddim"
                )

    def step(self, model_output: Tensor, timestep: Any, sample: Tensor, *arguments: Any, **options: Any) -> Any:
        """Take the scheduler's step under the knobs. Raise KnobError if the pipeline has set its own noise levels."""
        scheduler, schedule, expected = self.scheduler, self.schedule, self._expected_sigmas
        overwritten = expected is not None and not np.array_equal(_to_array(scheduler.sigmas), _to_array(expected))
        if overwritten or options.get("per_token_timesteps") is not None:
            raise KnobError("the pipeline sets its own noise levels, which the knob does not reach")
        self._expected_sigmas = None
        if schedule.scales_noise or schedule.changes_x0_only:
            sample, model_output = self._adjusted_inputs(timestep, sample, model_output)
        return type(scheduler).step(scheduler, model_output, timestep, sample, *arguments, **options)

    def ineffective_knob(self) -> str | None:
        """Return an active knob that changes none of the steps that `set_timesteps` chose, or None."""
        a, t = self._levels_and_timesteps()
        has_signal = a >= PURE_NOISE
        for name, value in self.schedule.active_knobs.items():
            knob = KNOBS[name]
            changes_levels = knob.levels and (self.schedule.in_range(t) & has_signal).any()
            scales_noise = knob.noise_scale and has_signal.any()
            # On pure noise, a noise scale acts only if the network predicts the noise itself.
            scales_pure_noise = (
                knob.noise_scale
                and self._prediction_type() == "epsilon"
                and not np.allclose(knob.noise_scale(a, value), 1)
            )
            if not (changes_levels or scales_noise or scales_pure_noise):
                return name
        return None

    def _replace_table(self) -> None:
        """Set the scheduler's `alphas_cumprod`, or EDM's `sigma_max`, to the rescaled values."""
        scheduler, table = self.scheduler, self._original_table
        if self._original_sigma_max:  # EDM has no table, and scales the initial noise by `sigma_max`.
            sigma_max = self._rescale_sigmas(torch.tensor([self._original_sigma_max]).double())
            scheduler.register_to_config(sigma_max=float(sigma_max))
        if table is None or self.traits.form == "flow":
            return
        levels = self.schedule.step_levels(_to_array(table), self._to_train_scale(np.arange(len(table))))
        scheduler.alphas_cumprod = self._to_tensor(levels, table)
        if getattr(scheduler, "final_alpha_cumprod", 1) != 1:
            scheduler.final_alpha_cumprod = scheduler.alphas_cumprod[0]
        if ((scheduler.alphas_cumprod == 0) & (table > 0)).any():
            raise self._out_of_range_error()

    def _replace_sigmas(self) -> None:
        """Rescale the scheduler's `sigmas`, and the values that it derives from them."""
        scheduler = self.scheduler
        self._original_sigmas = scheduler.sigmas
        if self.traits.form == "flow" and self._original_sigmas.max() > 1:
            raise KnobError(f"{self.name} is set to flow matching, but its sigmas exceed 1")
        sigmas = self._expected_sigmas = scheduler.sigmas = self._rescale_sigmas(self._original_sigmas)
        if not sigmas.isfinite().all():
            raise self._out_of_range_error()
        if "sigmas_interpol" in vars(scheduler):  # KDPM2's midpoints.
            scheduler.sigmas_interpol = self._rescale_sigmas(scheduler.sigmas_interpol)
        if "sigmas_down" in vars(scheduler):  # Ancestral KDPM2 splits each level into kept and fresh noise.
            sigmas = sigmas.to(scheduler.sigmas_down.device)
            following = torch.cat([sigmas[1:2], sigmas[3:], sigmas.new_zeros(2)])
            scheduler.sigmas_down = (following**2 / sigmas).nan_to_num()
            scheduler.sigmas_up = (following**2 - scheduler.sigmas_down**2).clamp(min=0).sqrt()

    def _rescale_sigmas(self, sigmas: Tensor) -> Tensor:
        """Return the sigmas with the knobs applied."""
        timesteps = np.zeros(len(sigmas))  # The level after the last step has no timestep.
        if self.traits.labelled:
            timesteps[: len(self.scheduler.timesteps)] = self._to_train_scale(_to_array(self.scheduler.timesteps))
        levels = self.schedule.step_levels(self.traits.alpha_bar(_to_array(sigmas)), timesteps)
        return self._to_tensor(self.traits.sigmas(levels), sigmas)

    def _levels_and_timesteps(self) -> tuple[Table, NDArray[Any]]:
        """Return the original `alpha_bar`, and the timestep on the training scale, at each call of the network."""
        timesteps = _to_array(self.scheduler.timesteps)
        if self.traits.form == "table":
            return _to_array(self._original_table)[timesteps.astype(int)], self._to_train_scale(timesteps)
        sigmas = _to_array(self._original_sigmas)[: len(timesteps)]
        return self.traits.alpha_bar(sigmas), self._to_train_scale(timesteps)

    def _adjusted_inputs(self, timestep: Any, sample: Tensor, model_output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latents and network output with which the scheduler's step applies noise scales and `apply=x0`."""
        scheduler, schedule = self.scheduler, self.schedule
        if self.traits.form == "table":
            a, t = _to_array(self._original_table[int(timestep)]), self._to_train_scale(_to_array(timestep))
        else:
            if scheduler.step_index is None:
                scheduler._init_step_index(timestep)
            a, t = (values[scheduler.step_index] for values in self._levels_and_timesteps())
        step_level, x0_level = float(schedule.step_levels(a, t)), float(schedule.x0_levels(a, t))
        noise_scale = float(schedule.noise_scale(a, t))
        weights = step_input_weights(self.traits, self._prediction_type(), step_level, x0_level, noise_scale)

        channels = sample.shape[1]  # Any further channels of the output hold a learnt variance.
        x, output = sample.float(), model_output[:, :channels].float()
        x, output = (float(x_weight) * x + float(output_weight) * output for x_weight, output_weight in weights)
        return x.to(sample.dtype), torch.cat([output.to(model_output.dtype), model_output[:, channels:]], dim=1)

    def _clamped_variance(self, timestep: Any, prev_timestep: Any) -> Tensor:
        """Return DDIM's variance for a step, but at least 0.

        On a step to a noisier level it is negative, and its square root would be NaN. As in noiseknob's own loop, no
        noise is added on such a step.
        """
        return type(self.scheduler)._get_variance(self.scheduler, timestep, prev_timestep).clamp(min=0)

    def _prediction_type(self) -> str:
        return "flow_prediction" if self.traits.form == "flow" else self.scheduler.config.prediction_type

    def _to_train_scale(self, timesteps: NDArray[Any]) -> NDArray[Any]:
        """Convert the scheduler's timesteps to the scale of `t_min` and `t_max`, which has `TRAIN_STEPS` of them."""
        return timesteps * TRAIN_STEPS / self.scheduler.config.num_train_timesteps

    def _to_tensor(self, values: Table, like: Tensor) -> Tensor:
        return torch.from_numpy(values).to(like.dtype).to(like.device)

    def _out_of_range_error(self) -> KnobError:
        knobs = " and ".join(f"{knob} {value}" for knob, value in self.schedule.active_knobs.items())
        return KnobError(f"{knobs} takes the noise levels out of range; choose a value nearer 1")


def _supported_traits(scheduler: Any) -> SchedulerTraits:
    """Return the scheduler's traits. Raise ValueError if it is not supported, or is a whole pipeline."""
    name = type(scheduler).__name__
    if hasattr(scheduler, "scheduler"):
        raise ValueError(f"cannot rescale a {name}: write pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam)")
    traits = scheduler_traits(scheduler) if hasattr(scheduler, "config") else None
    if traits is None:
        raise ValueError(f"cannot rescale {name}: {unsupported_reason(traits, Schedule(MODEL))}")
    return traits


def _own_config(scheduler: Any) -> dict[str, Any]:
    """Return the config entries that the scheduler's class reads, without those left over from another class."""
    parameters = inspect.signature(type(scheduler).__init__).parameters
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in scheduler.config.items() if key in parameters or takes_kwargs}


def _without_knob(scheduler: Any) -> Any:
    """Return a copy of the scheduler with any earlier `rescale` undone."""
    original = scheduler.config.get(_ORIGINAL)
    if original:
        return rebuild_scheduler(scheduler, **original, **{_ORIGINAL: None})
    return rebuild_scheduler(scheduler)


def _values_to_restore(scheduler: Any) -> dict[str, Any]:
    """Return the config entries that rescaling will overwrite, with their present values."""
    options = _own_config(scheduler)
    if "trained_betas" not in options:
        return {"sigma_max": options["sigma_max"]} if "sigma_max" in options else {}
    betas = None if options["trained_betas"] is None else list(map(float, options["trained_betas"]))
    return {"trained_betas": betas, "rescale_betas_zero_snr": options.get("rescale_betas_zero_snr", False)}


def _config_can_hold_knob(scheduler: Any, traits: SchedulerTraits) -> bool:
    """Return whether a new table in the config is enough to rescale the scheduler.

    It is not if the scheduler chooses its timesteps by their noise levels.
    """
    options = _own_config(scheduler)
    return (
        traits.form != "flow"
        and "trained_betas" in options
        and "snr_shift_scale" not in options  # This option rewrites the table.
        and not any(options.get(option) for option in _LEVEL_SPACING_OPTIONS)
        and not math.isfinite(options.get("lambda_min_clipped", -math.inf))
        and options.get("timestep_type") != "continuous"
        and options.get("interpolation_type") != "log_linear"
    )


def _raise_knob_lost(*arguments: Any, **options: Any) -> NoReturn:
    raise ValueError(
        "this scheduler's config cannot hold lam, so saving or rebuilding it would lose the knob; do that with "
        "noiseknob.rescale(scheduler, 1.0), and rescale afterwards"
    )


class _RaisingList(list[str]):
    """A list that raises ValueError when it is searched.

    It replaces `_use_default_values` in a config, which the `from_config` of every scheduler class searches first.
    """

    __contains__ = _raise_knob_lost


def _forbid_rebuilding(scheduler: Any) -> None:
    """Make it an error to save the scheduler or to build another from its config, since both would lose the knob."""
    scheduler.register_to_config(_use_default_values=_RaisingList(scheduler.config.get("_use_default_values", ())))
    replace_method(scheduler, "save_config", _raise_knob_lost)


def _to_array(values: Any) -> Table:
    return torch.as_tensor(values).detach().cpu().double().numpy()
