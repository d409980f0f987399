"""What is known of a pipeline before it is loaded: the arguments of its call, and what its scheduler supports.

This module does not import torch, so a sweep is checked before its jobs are queued.
"""

import ast
import functools
import inspect
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from noiseknob.errors import UserError
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import KNOBS, MODEL, Schedule
from noiseknob.schedules.schedulers import SchedulerTraits, traits_of, unsupported_reason
from noiseknob.schedules.solvers import AUTO, SOLVERS
from noiseknob.schedules.tables import TRAIN_STEPS

Parameters = Mapping[str, Any]  # Each name's default.
REQUIRED = inspect.Parameter.empty


def parameters_of(kind: Any) -> Parameters:
    _self, *parameters = inspect.signature(kind.__call__).parameters.values()
    return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


@functools.cache
def parameters_in_source(name: str) -> Parameters | None:
    """None if only importing the class can tell, which imports torch."""
    spec = find_spec("diffusers")
    files = Path(spec.origin).parent.glob("pipelines/**/pipeline_*.py") if spec and spec.origin else ()
    for text in (file.read_bytes() for file in files):
        if f"\nclass {name}(".encode() in text:
            classes = [node for node in ast.parse(text).body if isinstance(node, ast.ClassDef) and node.name == name]
            calls = [node for kind in classes for node in kind.body if getattr(node, "name", None) == "__call__"]
            return _parameters(calls[0].args) if calls and isinstance(calls[0], ast.FunctionDef) else None
    return None


def _parameters(arguments: ast.arguments) -> Parameters:
    positional = [*arguments.posonlyargs, *arguments.args][1:]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    values = [REQUIRED if default is None else getattr(default, "value", None) for default in defaults]
    return {arg.arg: value for arg, value in zip(positional + arguments.kwonlyargs, values, strict=True)}


def choose_scheduler(name: str, config: Mapping[str, Any], sampler: Sampler) -> tuple[str, dict[str, Any]]:
    """Return the class name for `sampler.solver`, and the changes to the config of the pipeline's own scheduler."""
    if sampler.solver == AUTO:
        return name, {}
    solver, own = SOLVERS[sampler.solver], traits_of([name], config)
    is_discrete = not name.startswith(("EDM", "CogVideoX")) and config.get("timestep_type") != "continuous"
    if own and own.form == "flow" and solver.supports_flow:
        shift = config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)
        changes = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
    elif own and own.form != "flow" and is_discrete:
        changes = {"clip_sample": config.get("clip_sample", False)}  # DDIM's default would clip latents.
    else:
        raise UserError(f"sampler.solver={sampler.solver} cannot step along the levels of {name}; choose auto")
    return solver.scheduler, {**changes, **solver.scheduler_config}


def needs_rescaling(schedule: Schedule) -> bool:
    """Return whether the schedule differs from the one that the pipeline's scheduler follows by itself."""
    return schedule.name != MODEL or bool(schedule.active_knobs)


def check_settings(name: str, config: Mapping[str, Any], schedule: Schedule, sampler: Sampler) -> None:
    """Refuse settings that the scheduler's config rules out. The rest is checked before the first step."""
    name, changes = choose_scheduler(name, config, sampler)
    config = {**config, **changes}
    traits, timesteps = traits_of([name], config), config.get("num_train_timesteps", TRAIN_STEPS)
    if sampler.eta and traits and not traits.has_eta:
        raise no_eta_error(name)
    if traits and traits.form != "flow" and sampler.steps > timesteps:
        raise UserError(f"sampler.steps={sampler.steps} is more than the model's {timesteps} timesteps; lower it")
    if needs_rescaling(schedule) and (reason := unsupported_reason(traits, schedule)):
        knobs = " ".join(f"schedule.{knob}={value}" for knob, value in schedule.active_knobs.items())
        raise UserError(f"{knobs or f'schedule.name={schedule.name}'} cannot be used with {name}: {reason}")
    if schedule.name != MODEL and len(schedule.table()) != timesteps:
        raise UserError(f"schedule.name={schedule.name} does not have the model's {timesteps} timesteps; choose model")
    if traits and schedule.changes_levels and sampler.steps == 1 and _starts_in_pure_noise(traits, config, schedule):
        raise idle_knob_error(next(knob for knob in schedule.active_knobs if KNOBS[knob].levels))


def _starts_in_pure_noise(traits: SchedulerTraits, config: Mapping[str, Any], schedule: Schedule) -> bool:
    zero_snr = config.get("rescale_betas_zero_snr") and config.get("timestep_spacing") == "trailing"
    return traits.form == "flow" or bool(zero_snr and schedule.name == MODEL)


def no_eta_error(name: str) -> UserError:
    return UserError(f"{name} has no eta; set sampler.eta=0, or sampler.solver=ddim")


def idle_knob_error(knob: str) -> UserError:
    return UserError(
        f"schedule.{knob} would do nothing: it acts on no step but one from pure noise (zero SNR); "
        "raise sampler.steps, or widen schedule.t_min to schedule.t_max"
    )
