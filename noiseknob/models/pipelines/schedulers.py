"""Which scheduler a pipeline samples with, and whether it can take the settings. No torch."""

from collections.abc import Mapping
from typing import Any

from noiseknob.errors import UserError
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import KNOBS, MODEL, Schedule
from noiseknob.schedules.solvers import Solver, obstacle, solver_of
from noiseknob.schedules.tables import TRAIN_STEPS


def chosen(name: str, config: Mapping[str, Any], sampler: Sampler) -> tuple[str, dict[str, Any]]:
    """The class of `sampler.solver` for a pipeline with this scheduler, and what to change in that one's config."""
    if sampler.solver == "auto":
        return name, {}
    own = solver_of([name], config)
    if own and own.form == "flow" and sampler.solver == "dpmpp_2m":
        shift = config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)
        changes = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
    elif own and own.form != "flow" and not name.startswith(("EDM", "CogVideoX")) and not _is_continuous(config):
        changes = {"clip_sample": config.get("clip_sample", False)}  # DDIM's default would clip latents.
    else:
        raise UserError(f"sampler.solver={sampler.solver} cannot step along the levels of {name}; choose auto")
    if sampler.solver == "ddim":
        return "DDIMScheduler", changes
    return "DPMSolverMultistepScheduler", changes | {"algorithm_type": "dpmsolver++", "solver_order": 2}


def _is_continuous(config: Mapping[str, Any]) -> bool:
    return config.get("timestep_type") == "continuous"


def is_turned(schedule: Schedule) -> bool:
    return schedule.name != MODEL or not schedule.at_rest()


def check_settings(name: str, config: Mapping[str, Any], schedule: Schedule, sampler: Sampler) -> None:
    """What the scheduler's config gives away. The rest shows on the first batch, ahead of the first step."""
    name, changes = chosen(name, config, sampler)
    config = {**config, **changes}
    solver, timesteps = solver_of([name], config), config.get("num_train_timesteps", TRAIN_STEPS)
    if sampler.eta and solver and not solver.has_eta:
        raise no_eta(name)
    if solver and solver.form != "flow" and sampler.steps > timesteps:
        raise UserError(f"sampler.steps={sampler.steps} is more than the model's {timesteps} timesteps; lower it")
    if is_turned(schedule) and (reason := obstacle(solver, schedule)):
        raise UserError(f"{_off_rest(schedule)} cannot be used with {name}: {reason}")
    if schedule.name != MODEL and len(schedule.table()) != timesteps:
        raise UserError(f"schedule.name={schedule.name} does not have the model's {timesteps} timesteps; choose model")
    if solver and schedule.lam != 1 and sampler.steps == 1 and _starts_in_pure_noise(solver, config, schedule):
        raise idle("lam")


def _off_rest(schedule: Schedule) -> str:
    turned = [f"schedule.{knob}={getattr(schedule, knob)}" for knob in KNOBS if getattr(schedule, knob) != 1]
    return " ".join(turned) or f"schedule.name={schedule.name}"


def _starts_in_pure_noise(solver: Solver, config: Mapping[str, Any], schedule: Schedule) -> bool:
    zero_snr = config.get("rescale_betas_zero_snr") and config.get("timestep_spacing") == "trailing"
    return solver.form == "flow" or bool(zero_snr and schedule.name == MODEL)


def no_eta(name: str) -> UserError:
    return UserError(f"{name} has no eta; set sampler.eta=0, or sampler.solver=ddim")


def idle(knob: str) -> UserError:
    return UserError(
        f"schedule.{knob} would do nothing: it acts on no step but one from pure noise (zero SNR); "
        "raise sampler.steps, or widen schedule.t_min to schedule.t_max"
    )
