"""Checks a pipeline before it is loaded: the parameters of its call, and the settings that its scheduler supports.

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

Parameters = Mapping[str, Any]  # Maps each parameter's name to its default, or to REQUIRED.
REQUIRED = inspect.Parameter.empty


def call_parameters(pipeline_class: Any) -> Parameters:
    """Return the named parameters of a pipeline class's `__call__`."""
    _self, *parameters = inspect.signature(pipeline_class.__call__).parameters.values()
    return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


@functools.cache
def _call_from_source(class_name: str) -> ast.FunctionDef | None:
    """Return a pipeline's `__call__`, by parsing the source of diffusers. Importing the class would import torch.

    Returns None if the class is not found, or inherits its `__call__`.
    """
    spec = find_spec("diffusers")
    if not (spec and spec.origin):
        return None
    for file in Path(spec.origin).parent.glob("pipelines/**/pipeline_*.py"):
        text = file.read_bytes()
        if f"\nclass {class_name}(".encode() not in text:
            continue
        classes = [node for node in ast.parse(text).body if isinstance(node, ast.ClassDef) and node.name == class_name]
        calls = [node for cls in classes for node in cls.body if getattr(node, "name", None) == "__call__"]
        return calls[0] if calls and isinstance(calls[0], ast.FunctionDef) else None
    return None


def call_parameters_from_source(class_name: str) -> Parameters | None:
    """Return the named parameters of a pipeline's `__call__` without importing it, or None if they are unknown."""
    call = _call_from_source(class_name)
    return _parse_parameters(call.args) if call else None


def check_options_act(class_name: str, options: Mapping[str, Any]) -> None:
    """Raise UserError for an option that the pipeline ignores unless another is set too."""
    scale = options.get("true_cfg_scale")
    if isinstance(scale, int | float) and scale > 1 and options.get("negative_prompt") is None:
        raise UserError(
            "model.options.true_cfg_scale acts only with a negative prompt; add model.options.negative_prompt, which "
            'may be " "'
        )
    given = [side for side in ("height", "width") if options.get(side)]
    if len(given) == 1 and (call := _call_from_source(class_name)) and "not height or not width" in ast.unparse(call):
        raise UserError(
            f"{class_name} ignores model.options.{given[0]} alone; set model.options.height and model.options.width"
        )


def _parse_parameters(arguments: ast.arguments) -> Parameters:
    """Return a method's named parameters after `self`. A default that is not a constant is given as None."""
    positional = [*arguments.posonlyargs, *arguments.args][1:]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    values = [REQUIRED if default is None else getattr(default, "value", None) for default in defaults]
    return {arg.arg: value for arg, value in zip(positional + arguments.kwonlyargs, values, strict=True)}


def choose_scheduler(name: str, config: Mapping[str, Any], sampler: Sampler) -> tuple[str, dict[str, Any]]:
    """Return the class name for `sampler.solver`, and the changes to the config of the pipeline's own scheduler."""
    if sampler.solver == AUTO:
        return name, {}
    solver, traits = SOLVERS[sampler.solver], traits_of([name], config)
    is_discrete = not name.startswith(("EDM", "CogVideoX")) and config.get("timestep_type") != "continuous"
    if traits and traits.form == "flow" and solver.supports_flow:
        shift = config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)
        changes = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
    elif traits and traits.form != "flow" and is_discrete:
        changes = {"clip_sample": config.get("clip_sample", False)}  # DDIM's default would clip latents.
    else:
        raise UserError(f"sampler.solver={sampler.solver} cannot be used with the noise levels of {name}; choose auto")
    return solver.scheduler, {**changes, **solver.scheduler_config}


def needs_rescaling(schedule: Schedule) -> bool:
    """Return whether the schedule differs from the one that the pipeline's scheduler follows by itself."""
    return schedule.name != MODEL or bool(schedule.active_knobs)


def check_settings(name: str, config: Mapping[str, Any], schedule: Schedule, sampler: Sampler) -> None:
    """Raise UserError if the scheduler with this class name and config does not support the settings.

    What the config cannot tell is checked before the first step.
    """
    name, changes = choose_scheduler(name, config, sampler)
    config = {**config, **changes}
    traits, train_steps = traits_of([name], config), config.get("num_train_timesteps", TRAIN_STEPS)
    if sampler.eta and traits and not traits.has_eta:
        raise no_eta_error(name)
    if traits and traits.form != "flow" and sampler.steps > train_steps:
        raise UserError(f"sampler.steps={sampler.steps} is more than the model's {train_steps} timesteps; lower it")
    if needs_rescaling(schedule) and (reason := unsupported_reason(traits, schedule)):
        knobs = " ".join(f"schedule.{knob}={value}" for knob, value in schedule.active_knobs.items())
        setting = knobs or f"schedule.name={schedule.name}"
        raise UserError(f"{setting} cannot be used with {name}: {reason}")
    if schedule.name != MODEL and len(schedule.table()) != train_steps:
        raise UserError(
            f"schedule.name={schedule.name} does not have the model's {train_steps} timesteps; choose model"
        )
    if traits and schedule.changes_levels and sampler.steps == 1 and _starts_in_pure_noise(traits, config, schedule):
        raise ineffective_knob_error(next(knob for knob in schedule.active_knobs if KNOBS[knob].levels))


def _starts_in_pure_noise(traits: SchedulerTraits, config: Mapping[str, Any], schedule: Schedule) -> bool:
    zero_snr = config.get("rescale_betas_zero_snr") and config.get("timestep_spacing") == "trailing"
    return traits.form == "flow" or bool(zero_snr and schedule.name == MODEL)


def no_eta_error(name: str) -> UserError:
    return UserError(f"{name} has no eta; set sampler.eta=0, or sampler.solver=ddim")


def ineffective_knob_error(knob: str) -> UserError:
    return UserError(
        f"schedule.{knob} would do nothing: it applies to no step, or only to one from pure noise (zero SNR); "
        "raise sampler.steps, or widen schedule.t_min to schedule.t_max"
    )
