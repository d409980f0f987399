"""`noiseknob.rescale`: the knob for a scheduler in the user's own pipeline."""

import inspect
import math
from typing import Any, NoReturn, TypeVar

import numpy as np

from noiseknob.schedules.knobs import MODEL, Schedule, check_knob
from noiseknob.schedules.rescaled import RescaledScheduler, rebuilt, replace_method, scheduler_traits, table_settings
from noiseknob.schedules.schedulers import SchedulerTraits, unsupported_reason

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
