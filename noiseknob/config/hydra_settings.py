"""Hydra's own settings. noiseknob runs the points itself, so each setting is either supported here or refused."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from noiseknob.config.grammar import restore_numbers
from noiseknob.config.loader import PRIMARY, loader_for
from noiseknob.errors import UserError
from noiseknob.plugins.build import TARGET, unknown_key
from noiseknob.plugins.secrets import without_secrets

if TYPE_CHECKING:
    from noiseknob.run.launcher import Launcher

_OUT = "paths.out"
OUTPUT_DIR_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
_SUPPORTED = (
    *OUTPUT_DIR_KEYS,
    *("hydra.launcher", "hydra.sweeper.params", "hydra.mode", "hydra.searchpath"),
    *("hydra.job.name", "hydra.job.config.override_dirname"),
)
_SET_BY_HYDRA = ("hydra.overrides", "hydra.runtime", "hydra.job.override_dirname", "hydra.job.config_name")
_HARMLESS_VALUES = {"hydra.job.chdir": False, "hydra.output_subdir": None}  # What noiseknob does anyway.
_LOGGING = ("hydra/job_logging", "hydra/hydra_logging")
_ENVIRONMENT_HINT = "set the variable in your shell, or for jobs in hydra.launcher.setup"
_HINTS = {
    "hydra.sweeper": "search with `noiseknob tune`, or call noiseknob.sweep() from Optuna (docs/python.md)",
    "hydra.callbacks": "call noiseknob.sweep() from Python, and run your code around it",
    "hydra.job.env_set": _ENVIRONMENT_HINT,
    "hydra.job.env_copy": _ENVIRONMENT_HINT,
    "hydra.sweep.subdir": "remove it: a point's folder is named after its config, as results.csv's column `point` is",
}


def _is_under(key: str, sections: Collection[str]) -> bool:
    """Return whether a dotted key is one of these sections, or lies within one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _unsupported_error(setting: str) -> UserError:
    """Return the error for an unsupported key or `KEY=VALUE`, with a hint on what to use instead."""
    key = setting.partition("=")[0].replace("/", ".")
    hint = next((hint for section, hint in _HINTS.items() if _is_under(key, [section])), "remove it")
    return UserError(f"{setting} is not supported; {hint}")


def flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of nested dicts. Every key starts with `key`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from flatten(f"{key}.{name}", item)
    else:
        yield key, value


def unresolved_settings(config: DictConfig) -> dict[str, Any]:
    """Return Hydra's settings by dotted key, with unresolved interpolations, except those that Hydra sets itself."""
    settings = flatten("hydra", OmegaConf.to_container(config.hydra))
    return {key: value for key, value in settings if not _is_under(key, _SET_BY_HYDRA)}


@cache
def _defaults() -> dict[str, Any]:
    """Return the default of each of Hydra's settings and of `paths.out`, unresolved."""
    config = loader_for(None).load_configuration(PRIMARY, [], RunMode.RUN)
    return unresolved_settings(config) | {_OUT: _unresolved_out(config)}


def _unresolved_out(config: DictConfig) -> Any:
    return dict(flatten("paths", OmegaConf.to_container(config.paths))).get(_OUT)


def check_overrides(overrides: Mapping[str, str]) -> None:
    """Raise UserError for an unsupported override that composing would hide, or would refuse for another reason."""
    for key, text in overrides.items():
        setting = text.lstrip("+").replace("'", "")
        if key == "hydra/sweeper" and setting != "hydra/sweeper=basic":
            raise _unsupported_error(setting)
        if _is_under(key, (*_SET_BY_HYDRA, *_HINTS.keys() - {"hydra.sweeper"})):
            raise _unsupported_error(key)


def check(config: DictConfig) -> None:
    """Raise UserError if an unsupported Hydra setting is not at its default, on the command line or in a YAML file."""
    chosen, settings, defaults = config.hydra.runtime.choices, unresolved_settings(config), _defaults()
    if chosen["hydra/sweeper"] != "basic":
        raise _unsupported_error(f"hydra/sweeper={chosen['hydra/sweeper']}")
    silenced = [group.replace("/", ".") for group in _LOGGING if chosen[group] in ("none", "disabled")]
    for key in sorted((settings.keys() | defaults.keys()) - {_OUT}):
        value, default = settings.get(key, ...), defaults.get(key, ...)  # `...` marks an absent key.
        changes_nothing = value in (default, _HARMLESS_VALUES.get(key, default))
        if not (changes_nothing or _is_under(key, [*_SUPPORTED, *silenced])):
            raise _unsupported_error(key)


def set_override_dirname(config: DictConfig, typed: Sequence[str]) -> None:
    """Set `hydra.job.override_dirname` from the typed overrides. Here it names the whole sweep, not each point."""
    job = config.hydra.job
    form = job.config.override_dirname
    keys = {text: text.partition("=")[0].lstrip("+~") for text in typed}
    named = sorted(text for text, key in keys.items() if not key.startswith("hydra") and key not in form.exclude_keys)
    named = [text for text, shown in zip(named, without_secrets(named), strict=True) if text == shown]
    job.override_dirname = form.item_sep.join(named).replace("=", form.kv_sep)


def out_key(config: DictConfig, typed: Collection[str], sweeping: bool) -> str:
    """Return the key that names the sweep's folder: `paths.out`, `hydra.run.dir` or `hydra.sweep.dir`.

    A key that is among the `typed` keys wins over one that is set in a YAML file. Of Hydra's two keys, the
    sweep's wins if `sweeping`. Raises UserError if that key and `paths.out` name different folders.
    """
    settings = unresolved_settings(config) | {_OUT: _unresolved_out(config)}
    by_priority = OUTPUT_DIR_KEYS[::-1] if sweeping else OUTPUT_DIR_KEYS
    given = [key for key in by_priority if settings.get(key) != f"${{{_OUT}}}"]
    if not given:
        return _OUT
    if settings[_OUT] != _defaults()[_OUT]:
        given.append(_OUT)
    first, *others = [key for key in given if key in typed] or given
    if _OUT in others and OmegaConf.select(config, first) != config.paths.out and _OUT not in settings[first]:
        raise UserError(f"{first} and {_OUT} name different folders; keep one")
    return first


def launcher_of(config: DictConfig, out: Path) -> "Launcher | None":
    """Return the checked submitit launcher for a sweep in the folder `out`, or None if no launcher is chosen."""
    hydra = config.hydra
    if not OmegaConf.is_dict(hydra.launcher):
        raise UserError(
            f"hydra.launcher={hydra.launcher} does not choose a launcher; write hydra/launcher={hydra.launcher}"
        )
    kind = str(hydra.launcher.get(TARGET)).rpartition(".")[2]
    if kind == "BasicLauncher":
        if others := set(hydra.launcher) - {TARGET}:
            raise needs_launcher_error(f"hydra.launcher.{min(others)}")
        return None
    if kind not in ("SlurmLauncher", "LocalLauncher"):
        raise UserError(
            f"hydra/launcher={hydra.runtime.choices['hydra/launcher']} ({kind}) is not supported; choose a100_node, "
            "a100_gpu or submitit_local"
        )
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf, LocalQueueConf, SlurmQueueConf

    from noiseknob.run.launcher import Launcher

    cluster, schema = ("slurm", SlurmQueueConf) if kind == "SlurmLauncher" else ("local", LocalQueueConf)
    hydra.sweep.dir = str(out)
    resolved = OmegaConf.to_container(hydra.launcher, resolve=True, throw_on_missing=True)
    settings = restore_numbers("hydra.launcher", resolved, schema)
    known = [field.name for field in fields(schema)]
    common = [field.name for field in fields(BaseQueueConf)]
    if unknown := settings.keys() - known:
        raise unknown_key(f"hydra.launcher.{min(unknown)}", known)
    del settings[TARGET]
    logs, requeues = settings.pop("submitit_folder"), settings.pop("max_num_timeout", 3)
    # submitit wants the cluster's name before each parameter that is specific to it.
    parameters = {
        name if name in common else f"{cluster}_{name}": value for name, value in settings.items() if value is not None
    }
    launcher = Launcher(cluster, logs, requeues, parameters)
    launcher.check()
    return launcher


def needs_launcher_error(key: str) -> UserError:
    return UserError(f"{key} needs a launcher; add hydra/launcher=a100_node, a100_gpu or submitit_local")
