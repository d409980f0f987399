"""Applies the knobs to a diffusers scheduler. The network keeps its timestep labels, and the steps get new levels."""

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
from noiseknob.schedules.schedulers import PURE_NOISE, SchedulerTraits, step_inputs, traits_of, unsupported_reason
from noiseknob.schedules.tables import TRAIN_STEPS, Table

_SET_BY_METHODS = ("_shift", "_scale_factors", "_upscale_mode")  # Settings of flow schedulers that no config holds.


class KnobError(ValueError):
    """A knob would do nothing to a scheduler, or something else than it should."""


def scheduler_traits(scheduler: Any) -> SchedulerTraits | None:
    return traits_of((kind.__name__ for kind in type(scheduler).__mro__), scheduler.config)


def rebuilt(scheduler: Any, **settings: Any) -> Any:
    """A new scheduler of the same class."""
    config, parameters = {**scheduler.config, **settings}, inspect.signature(type(scheduler).__init__).parameters
    # `from_config` skips what is listed as left at its default, though a pipeline may have changed it since.
    listed = [key for key in config.get("_use_default_values", ()) if key not in settings]
    defaults = [key for key in listed if key not in parameters or config[key] == parameters[key].default]
    new = type(scheduler).from_config(config | {"_use_default_values": defaults})
    vars(new).update({name: value for name, value in vars(scheduler).items() if name in _SET_BY_METHODS})
    return new


def table_settings(table: Table) -> dict[str, Any]:
    """The config for this `alpha_bar`. Zero-SNR rescaling leaves a table alone only if it already ends in 0."""
    with np.errstate(invalid="ignore"):
        betas = 1 - table / np.concatenate([[1], table[:-1]])
    return {"trained_betas": betas.tolist(), "rescale_betas_zero_snr": bool(table[-1] == 0)}


def replace_method(scheduler: Any, name: str, method: Callable[..., Any]) -> None:
    """Pipelines read these methods' signatures, to learn what to pass."""
    stand_in: Any = functools.partial(method)
    stand_in.__signature__ = inspect.signature(getattr(scheduler, name))
    setattr(scheduler, name, stand_in)


def _array(values: Any) -> Table:
    return torch.as_tensor(values).detach().cpu().double().numpy()


class RescaledScheduler:
    """Makes a scheduler follow a schedule, in place. `table` is its plain `alpha_bar`, if it now holds another."""

    def __init__(
        self, scheduler: Any, traits: SchedulerTraits, schedule: Schedule, table: Tensor | None = None
    ) -> None:
        self.scheduler, self.traits, self.schedule = scheduler, traits, schedule
        self.name = type(scheduler).__name__
        self._table: Any = vars(scheduler).get("alphas_cumprod") if table is None else table
        self._sigmas: Any = None  # The plain ones of the steps that are laid out.
        self._unchecked: Tensor | None = None  # Those that took their place, until the first step.
        self._sigma_max = scheduler.config.sigma_max if hasattr(scheduler, "precondition_noise") else None
        self._set_table()
        replace_method(scheduler, "set_timesteps", self.set_timesteps)
        replace_method(scheduler, "step", self.step)
        if traits.can_add_noise and traits.form == "table":
            replace_method(scheduler, "_get_variance", self._variance)

    def set_timesteps(self, *arguments: Any, **options: Any) -> None:
        """The scheduler lays its steps out as if there were no knob, so the labels are the plain ones."""
        scheduler = self.scheduler
        if self._table is not None:
            scheduler.alphas_cumprod = self._table
        if self._sigma_max:
            scheduler.register_to_config(sigma_max=self._sigma_max)
        try:
            type(scheduler).set_timesteps(scheduler, *arguments, **options)
        finally:
            self._set_table()
        if self.traits.form != "table":
            self._set_sigmas()
        if self.schedule.has_range and not self.traits.can_add_noise:
            levels = self.schedule.step_levels(*self._visited())
            if (np.diff(levels) < 0).any():
                raise KnobError(
                    f"{self.name} cannot step back up to more noise, as it would have to at the edge of "
                    "schedule.t_min to schedule.t_max; widen the range, or set sampler.solver=ddim"
                )

    def step(self, model_output: Tensor, timestep: Any, sample: Tensor, *arguments: Any, **options: Any) -> Any:
        scheduler, schedule = self.scheduler, self.schedule
        replaced = self._unchecked is not None and not np.array_equal(_array(scheduler.sigmas), _array(self._unchecked))
        if replaced or options.get("per_token_timesteps") is not None:
            raise KnobError("the pipeline steps along noise levels of its own, which the knob does not reach")
        self._unchecked = None
        if schedule.scales_noise or schedule.changes_x0_only:
            sample, model_output = self._step_inputs(timestep, sample, model_output)
        return type(scheduler).step(scheduler, model_output, timestep, sample, *arguments, **options)

    def idle_knob(self) -> str | None:
        """Return an active knob that changes none of the steps that `set_timesteps` laid out, if there is one."""
        a, t = self._visited()
        has_signal = a >= PURE_NOISE
        for name, value in self.schedule.active_knobs.items():
            knob = KNOBS[name]
            changes_levels = knob.levels and (self.schedule.in_range(t) & has_signal).any()
            # On pure noise a scale acts only if the network predicts the noise itself.
            scales_pure_noise = (
                knob.noise_scale and self._prediction() == "epsilon" and not np.allclose(knob.noise_scale(a, value), 1)
            )
            if not (changes_levels or scales_pure_noise or (knob.noise_scale and has_signal.any())):
                return name
        return None

    def _set_table(self) -> None:
        scheduler, table = self.scheduler, self._table
        if self._sigma_max:  # EDM has no table, and scales the first noise by this.
            scheduler.register_to_config(sigma_max=float(self._stepping(torch.tensor([self._sigma_max]).double())))
        if table is None or self.traits.form == "flow":
            return
        levels = self.schedule.step_levels(_array(table), self._on_scale(np.arange(len(table))))
        scheduler.alphas_cumprod = self._tensor(levels, table)
        if getattr(scheduler, "final_alpha_cumprod", 1) != 1:
            scheduler.final_alpha_cumprod = scheduler.alphas_cumprod[0]
        if ((scheduler.alphas_cumprod == 0) & (table > 0)).any():
            raise self._out_of_range()

    def _set_sigmas(self) -> None:
        scheduler = self.scheduler
        self._sigmas = scheduler.sigmas
        if self.traits.form == "flow" and self._sigmas.max() > 1:
            raise KnobError(f"{self.name} is set to flow matching, and yet its sigmas exceed 1")
        sigmas = self._unchecked = scheduler.sigmas = self._stepping(self._sigmas)
        if not sigmas.isfinite().all():
            raise self._out_of_range()
        if "sigmas_interpol" in vars(scheduler):  # KDPM2's midpoints.
            scheduler.sigmas_interpol = self._stepping(scheduler.sigmas_interpol)
        if "sigmas_down" in vars(scheduler):  # Its ancestral form splits each level into kept and fresh noise.
            sigmas = sigmas.to(scheduler.sigmas_down.device)
            following = torch.cat([sigmas[1:2], sigmas[3:], sigmas.new_zeros(2)])
            scheduler.sigmas_down = (following**2 / sigmas).nan_to_num()
            scheduler.sigmas_up = (following**2 - scheduler.sigmas_down**2).clamp(min=0).sqrt()

    def _stepping(self, sigmas: Tensor) -> Tensor:
        labels = np.zeros(len(sigmas))  # The level after the last step has none.
        if self.traits.labelled:
            labels[: len(self.scheduler.timesteps)] = self._on_scale(_array(self.scheduler.timesteps))
        levels = self.schedule.step_levels(self.traits.alpha_bar(_array(sigmas)), labels)
        return self._tensor(self.traits.sigmas(levels), sigmas)

    def _visited(self) -> tuple[Table, NDArray[Any]]:
        """The plain level and the label at each call of the network."""
        timesteps = _array(self.scheduler.timesteps)
        if self.traits.form == "table":
            return _array(self._table)[timesteps.astype(int)], self._on_scale(timesteps)
        return self.traits.alpha_bar(_array(self._sigmas)[: len(timesteps)]), self._on_scale(timesteps)

    def _step_inputs(self, timestep: Any, sample: Tensor, model_output: Tensor) -> tuple[Tensor, Tensor]:
        scheduler, schedule = self.scheduler, self.schedule
        if self.traits.form == "table":
            a, t = _array(self._table[int(timestep)]), self._on_scale(_array(timestep))
        else:
            if scheduler.step_index is None:
                scheduler._init_step_index(timestep)
            a, t = (values[scheduler.step_index] for values in self._visited())
        knobs = (float(knob(a, t)) for knob in (schedule.step_levels, schedule.x0_levels, schedule.noise_scale))
        weights = step_inputs(self.traits, self._prediction(), *knobs)

        channels = sample.shape[1]  # Any further ones in the output hold a learnt variance.
        x, output = sample.float(), model_output[:, :channels].float()
        x, output = (float(of_x) * x + float(of_output) * output for of_x, of_output in weights)
        return x.to(sample.dtype), torch.cat([output.to(model_output.dtype), model_output[:, channels:]], dim=1)

    def _variance(self, timestep: Any, prev_timestep: Any) -> Tensor:
        """DDIM's is negative on a step to more noise, and its root NaN. As in our own loop, no noise is added there."""
        return type(self.scheduler)._get_variance(self.scheduler, timestep, prev_timestep).clamp(min=0)

    def _prediction(self) -> str:
        return "flow_prediction" if self.traits.form == "flow" else self.scheduler.config.prediction_type

    def _on_scale(self, timesteps: NDArray[Any]) -> NDArray[Any]:
        return timesteps * TRAIN_STEPS / self.scheduler.config.num_train_timesteps

    def _tensor(self, values: Table, like: Tensor) -> Tensor:
        return torch.from_numpy(values).to(like.dtype).to(like.device)

    def _out_of_range(self) -> KnobError:
        knobs = " and ".join(f"{knob} {value}" for knob, value in self.schedule.active_knobs.items())
        return KnobError(f"{knobs} takes the noise levels out of range; choose a value nearer 1")


SchedulerT = TypeVar("SchedulerT")

_PICK_BY_LEVEL = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas")
# What the config held before the knob. diffusers carries private entries through `from_config` and `save_pretrained`.
_ORIGINAL = "_noiseknob_original"


def rescale(scheduler: SchedulerT, lam: float) -> SchedulerT:
    """A new scheduler of the same class that steps along `alpha_bar ** lam`. A second call replaces the first.

    >>> pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam=1.3)

    Raises ValueError where the knob would do nothing, or something else.
    """
    check_knob("lam", lam)
    schedule, traits = Schedule(MODEL, lam), _solver(scheduler)
    plain = _without_knob(scheduler)
    if lam == 1:
        return plain
    plain.register_to_config(**{_ORIGINAL: _changed_by_knob(plain)})
    if not _table_holds_knob(plain, traits):
        RescaledScheduler(plain, traits, schedule)
        _forbid_rebuilding(plain)
        return plain

    wanted = plain.alphas_cumprod.double().numpy() ** lam
    result = rebuilt(plain, **table_settings(wanted))
    if not np.allclose(result.alphas_cumprod.numpy(), wanted, rtol=1e-2, atol=0):
        raise ValueError(f"cannot rescale {type(plain).__name__}: its float32 betas cannot hold the table at lam {lam}")
    # These look labels up in the table, for midpoints or for the caller's sigmas, and would find others in the new one.
    if not traits.labelled or "sigmas" in inspect.signature(plain.set_timesteps).parameters:
        RescaledScheduler(result, traits, schedule, plain.alphas_cumprod)
    return result


def _solver(scheduler: Any) -> SchedulerTraits:
    name = type(scheduler).__name__
    if hasattr(scheduler, "scheduler"):
        raise ValueError(f"cannot rescale a {name}: write pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam)")
    traits = scheduler_traits(scheduler) if hasattr(scheduler, "config") else None
    if traits is None:
        raise ValueError(f"cannot rescale {name}: {unsupported_reason(traits, Schedule(MODEL))}")
    return traits


def _options(scheduler: Any) -> dict[str, Any]:
    """The part of the config that this class reads. The rest is left over from another class."""
    parameters = inspect.signature(type(scheduler).__init__).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in scheduler.config.items() if key in parameters or open_ended}


def _without_knob(scheduler: Any) -> Any:
    original = scheduler.config.get(_ORIGINAL)
    return rebuilt(scheduler, **original, **{_ORIGINAL: None}) if original else rebuilt(scheduler)


def _changed_by_knob(scheduler: Any) -> dict[str, Any]:
    options = _options(scheduler)
    if "trained_betas" not in options:
        return {"sigma_max": options["sigma_max"]} if "sigma_max" in options else {}
    betas = None if options["trained_betas"] is None else list(map(float, options["trained_betas"]))
    return {"trained_betas": betas, "rescale_betas_zero_snr": options.get("rescale_betas_zero_snr", False)}


def _table_holds_knob(scheduler: Any, traits: SchedulerTraits) -> bool:
    """Whether a new table in the config is all that it takes: the timesteps must not be picked by their levels."""
    options = _options(scheduler)
    return (
        traits.form != "flow"
        and "trained_betas" in options
        and "snr_shift_scale" not in options  # It rewrites the table.
        and not any(options.get(option) for option in _PICK_BY_LEVEL)
        and not math.isfinite(options.get("lambda_min_clipped", -math.inf))
        and options.get("timestep_type") != "continuous"
        and options.get("interpolation_type") != "log_linear"
    )


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise ValueError(
        "this scheduler's config cannot hold lam, so saving or rebuilding it would lose the knob; do that with "
        "noiseknob.rescale(scheduler, 1.0), and rescale afterwards"
    )


class _Tripwire(list[str]):
    """Takes the place of the list that `from_config`, of any class, searches first."""

    __contains__ = _refuse


def _forbid_rebuilding(scheduler: Any) -> None:
    scheduler.register_to_config(_use_default_values=_Tripwire(scheduler.config.get("_use_default_values", ())))
    replace_method(scheduler, "save_config", _refuse)
