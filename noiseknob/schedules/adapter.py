"""The knob for diffusers' schedulers."""

import math
from typing import Any, TypeVar

import numpy as np

from noiseknob.schedules.knobs import power

SchedulerT = TypeVar("SchedulerT")

# Schedulers whose steps read nothing but the `alpha_bar` table, at timesteps that do not depend on it.
_FAMILIES = "DDIM DDPM PNDM Euler Heun LMS KDPM2 DPMSolver DEIS UniPC SASolver LCM TCD"
_MOVE_TIMESTEPS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas")
# diffusers carries a config's private entries through `from_config` and `save_pretrained`.
_ORIGINAL = "_noiseknob_original"


def rescale(scheduler: SchedulerT, lam: float) -> SchedulerT:
    """A new scheduler of the same class whose table is `alpha_bar ** lam`. A second call replaces the first.

    >>> pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam=1.3)

    Raises ValueError where the knob would do nothing, or something else.
    """
    given: Any = scheduler
    kind = type(given)
    if reason := _obstacle(given):
        raise ValueError(f"cannot rescale {kind.__name__}: {reason}")
    original = given.config.get(_ORIGINAL) or {
        "trained_betas": None if given.config.trained_betas is None else list(map(float, given.config.trained_betas)),
        "rescale_betas_zero_snr": given.config.get("rescale_betas_zero_snr", False),
    }

    def rebuilt(settings: dict[str, Any]) -> Any:
        defaults = [key for key in given.config.get("_use_default_values", ()) if key not in settings]
        new = kind.from_config({**given.config, **settings, "_use_default_values": defaults})
        new.register_to_config(**{_ORIGINAL: original})
        return new

    plain = rebuilt(original)
    wanted = power(plain.alphas_cumprod.double().numpy(), lam)
    if lam == 1:
        return plain
    # Zero-SNR rescaling leaves a table alone only if it already ends in 0.
    betas = 1 - wanted / np.concatenate([[1], wanted[:-1]])
    result = rebuilt({"trained_betas": betas.tolist(), "rescale_betas_zero_snr": bool(wanted[-1] == 0)})
    if not np.allclose(result.alphas_cumprod.numpy(), wanted, rtol=1e-2, atol=0):
        raise ValueError(f"cannot rescale {kind.__name__}: its float32 betas cannot hold the table at lam {lam}")
    return result


def _obstacle(scheduler: Any) -> str | None:
    config = getattr(scheduler, "config", {})
    if config.get("use_flow_sigmas") or "trained_betas" not in config or not hasattr(scheduler, "alphas_cumprod"):
        return "it does not step along an alpha_bar table (flow matching, EDM and the like), so lam would do nothing"
    if not any(kind.__name__.startswith(tuple(_FAMILIES.split())) for kind in type(scheduler).__mro__):
        return f"lam is known to act as intended only on these families: {_FAMILIES.replace(' ', ', ')}"
    moving = [option for option in _MOVE_TIMESTEPS if config.get(option)]
    if math.isfinite(config.get("lambda_min_clipped", -math.inf)):
        moving.append("lambda_min_clipped")
    if config.get("timestep_type") == "continuous":
        moving.append("timestep_type='continuous'")
    if config.get("interpolation_type") == "log_linear":
        moving.append("interpolation_type='log_linear'")
    if moving:
        return f"with {moving[0]} the timesteps or sigmas do not follow the table as lam needs; turn it off"
    return None
