"""Hydra's own settings. noiseknob runs the points itself, so each setting is either honoured here or refused."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from noiseknob.config.grammar import settled
from noiseknob.config.loader import PRIMARY, loader_for
from noiseknob.errors import UserError
from noiseknob.plugins.build import TARGET, unknown_key

if TYPE_CHECKING:
    from noiseknob.run.launcher import Launcher

_OUT = "paths.out"
DIRS = ("hydra.run.dir", "hydra.sweep.dir")
_HONOURED = (
    *DIRS,
    *("hydra.launcher", "hydra.sweeper.params", "hydra.mode", "hydra.searchpath"),
    *("hydra.job.name", "hydra.job.config.override_dirname"),
)
_FILLED_IN = ("hydra.overrides", "hydra.runtime", "hydra.job.override_dirname", "hydra.job.config_name")  # By Hydra.
_AS_IT_IS = {"hydra.job.chdir": False, "hydra.output_subdir": None}  # These ask for what noiseknob does anyway.
_LOGGING = ("hydra/job_logging", "hydra/hydra_logging")
_ENVIRONMENT = "set the variable in your shell, or for jobs in hydra.launcher.setup"
_HINTS = {
    "hydra.sweeper": "search with `noiseknob tune`, or call noiseknob.sweep() from Optuna (docs/python.md)",
    "hydra.callbacks": "call noiseknob.sweep() from Python, and run your code around it",
    "hydra.job.env_set": _ENVIRONMENT,
    "hydra.job.env_copy": _ENVIRONMENT,
    "hydra.sweep.subdir": "remove it: a point's folder is named after its config, as results.csv's column `point` is",
}


def _is_under(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def refusal(setting: str) -> UserError:
    key = setting.partition("=")[0].replace("/", ".")
    hint = next((hint for section, hint in _HINTS.items() if _is_under(key, [section])), "remove it")
    return UserError(f"{setting} is not supported; {hint}")


def flat(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from flat(f"{key}.{name}", item)
    else:
        yield key, value


def as_set(config: DictConfig) -> dict[str, Any]:
    """Every setting by its dotted name, with interpolations as they were written."""
    settings = flat("hydra", OmegaConf.to_container(config.hydra))
    return {key: value for key, value in settings if not _is_under(key, _FILLED_IN)}


@cache
def _defaults() -> dict[str, Any]:
    config = loader_for(None).load_configuration(PRIMARY, [], RunMode.RUN)
    return as_set(config) | {_OUT: _raw_out(config)}


def _raw_out(config: DictConfig) -> Any:
    return dict(flat("paths", OmegaConf.to_container(config.paths))).get(_OUT)


def check_typed(overrides: Mapping[str, str]) -> None:
    """What composing would hide, or would refuse for another reason."""
    for key, text in overrides.items():
        setting = text.lstrip("+").replace("'", "")
        if key == "hydra/sweeper" and setting != "hydra/sweeper=basic":
            raise refusal(setting)
        if _is_under(key, (*_FILLED_IN, *_HINTS.keys() - {"hydra.sweeper"})):
            raise refusal(key)


def check(config: DictConfig) -> None:
    """Wherever they were set: on the command line, or in a YAML file."""
    chosen, settings, defaults = config.hydra.runtime.choices, as_set(config), _defaults()
    if chosen["hydra/sweeper"] != "basic":
        raise refusal(f"hydra/sweeper={chosen['hydra/sweeper']}")
    silenced = [group.replace("/", ".") for group in _LOGGING if chosen[group] in ("none", "disabled")]
    for key in sorted((settings.keys() | defaults.keys()) - {_OUT}):
        value = settings.get(key, ...)
        usual = value in (defaults.get(key, ...), _AS_IT_IS.get(key, defaults.get(key, ...)))
        if not (usual or _is_under(key, [*_HONOURED, *silenced])):
            raise refusal(key)


def name_overrides(config: DictConfig, typed: Sequence[str]) -> None:
    """`hydra.job.override_dirname` is for the whole sweep here, and not for each point."""
    job = config.hydra.job
    form = job.config.override_dirname
    keys = {text: text.partition("=")[0].lstrip("+~") for text in typed}
    named = sorted(text for text, key in keys.items() if not key.startswith("hydra") and key not in form.exclude_keys)
    job.override_dirname = form.item_sep.join(named).replace("=", form.kv_sep)


def out_key(config: DictConfig, typed: Collection[str], sweeping: bool) -> str:
    """The key that names the sweep's folder. One that is typed wins over one in a YAML file."""
    settings = as_set(config) | {_OUT: _raw_out(config)}
    dirs = [key for key in (DIRS[::-1] if sweeping else DIRS) if settings.get(key) != f"${{{_OUT}}}"]
    if not dirs:
        return _OUT
    given = [*dirs, *([_OUT] if settings[_OUT] != _defaults()[_OUT] else [])]
    first, *others = [key for key in given if key in typed] or given
    if _OUT in others and OmegaConf.select(config, first) != config.paths.out and _OUT not in settings[first]:
        raise UserError(f"{first} and {_OUT} name different folders; keep one")
    return first


def launcher_of(config: DictConfig, out: Path) -> "Launcher | None":
    own = config.hydra
    if not OmegaConf.is_dict(own.launcher):
        raise UserError(f"hydra.launcher={own.launcher} is no choice; write hydra/launcher={own.launcher}")
    kind = str(own.launcher.get(TARGET)).rpartition(".")[2]
    if kind == "BasicLauncher":
        if others := set(own.launcher) - {TARGET}:
            raise needs_launcher(f"hydra.launcher.{min(others)}")
        return None
    if kind not in ("SlurmLauncher", "LocalLauncher"):
        raise UserError(
            f"hydra/launcher={own.runtime.choices['hydra/launcher']} ({kind}) is not supported; choose a100_node, "
            "a100_gpu or submitit_local"
        )
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf, LocalQueueConf, SlurmQueueConf

    from noiseknob.run.launcher import Launcher

    cluster, schema = ("slurm", SlurmQueueConf) if kind == "SlurmLauncher" else ("local", LocalQueueConf)
    own.sweep.dir = str(out)
    resolved = OmegaConf.to_container(own.launcher, resolve=True, throw_on_missing=True)
    settings = settled("hydra.launcher", resolved, schema)
    known, common = ([field.name for field in fields(node)] for node in (schema, BaseQueueConf))
    if unknown := settings.keys() - known:
        raise unknown_key(f"hydra.launcher.{min(unknown)}", known)
    del settings[TARGET]
    logs, requeues = settings.pop("submitit_folder"), settings.pop("max_num_timeout", 3)
    parameters = {k if k in common else f"{cluster}_{k}": v for k, v in settings.items() if v is not None}
    launcher = Launcher(cluster, logs, requeues, parameters)
    launcher.check()
    return launcher


def needs_launcher(key: str) -> UserError:
    return UserError(f"{key} needs a launcher; add hydra/launcher=a100_node, a100_gpu or submitit_local")
