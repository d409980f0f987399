"""Converts the settings of the Python API into overrides, so that they follow the same path as a command line."""

import inspect
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from noiseknob.config import grammar
from noiseknob.config.compose import SECTIONS
from noiseknob.config.groups import PLUGIN_GROUPS, choices
from noiseknob.errors import UserError
from noiseknob.plugins import imports
from noiseknob.plugins.build import TARGET, target_of
from noiseknob.sweeps.sweep import MAX_POINTS

Settings = Mapping[str, Any] | Iterable[str]


def to_overrides(settings: Settings, config_dir: Path | None) -> tuple[list[str], dict[str, str]]:
    """Return the settings as overrides, and the choices that their classes add, from `group/name` to a `_target_`."""
    if not isinstance(settings, Mapping):
        texts = list(settings) if isinstance(settings, Iterable) and not isinstance(settings, str) else None
        if texts is None or not all(isinstance(text, str) for text in texts):
            raise UserError('the settings must be a dict, such as {"schedule.lam": [1.0, 1.3]}, or a list of overrides')
        return texts, {}
    texts, classes = [], _ClassChoices(config_dir)
    for key, given in _dotted_items(settings):
        values = [classes.choice(key, value) if key in PLUGIN_GROUPS else value for value in _swept_values(key, given)]
        texts.append(f"{key}={','.join(grammar.written(_to_plain_data(key, value)) for value in values)}")
    return texts, classes.targets


def with_main_targets_renamed(key: str, value: Any) -> Any:
    """Return a composed config in which each `__main__.NAME` is replaced by a name that workers can resolve.

    Workers have a different `__main__`. `key` is the dotted key of `value`, or "" for a whole config.
    """
    if isinstance(value, dict):
        return {name: with_main_targets_renamed(f"{key}.{name}".lstrip("."), item) for name, item in value.items()}
    if _names_code(key) and isinstance(value, str) and value.startswith(("__main__.", "__main__:")):
        return imports.name_of(target_of(key.removesuffix(f".{TARGET}"), {TARGET: value}))
    return value


def _names_code(key: str) -> bool:
    """Return whether the value of this key may be a class or function, or the dotted name of one."""
    return key in (*PLUGIN_GROUPS, "schedule.name") or key.endswith(TARGET)


class _Target(str):
    """A class's dotted name, as opposed to the name of a choice."""


class _ClassChoices:
    """The config choices made for classes that were passed as settings. `targets` maps `group/name` to a `_target_`."""

    def __init__(self, config_dir: Path | None) -> None:
        self.config_dir = config_dir
        self.targets: dict[str, str] = {}

    def choice(self, group: str, value: Any) -> Any:
        """Return the name of the choice for a value. A class is registered under its own name, plus `_` if taken."""
        if isinstance(value, _Target) or _is_code(value):
            target = _to_plain_data(group, value)
            name, in_files = target.replace(":", ".").rpartition(".")[2], choices(self.config_dir)[group]
            while name in in_files or self.targets.setdefault(f"{group}/{name}", target) != target:
                name += "_"
            return name
        if not isinstance(value, str):
            raise UserError(
                f"{group} takes the name of a choice or a class, not a {type(value).__name__}; give the class's "
                f'arguments as "{group}.KEY"'
            )
        return value


def _dotted_items(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the settings with dotted keys, so that `{"schedule": {"lam": 1.3}}` gives `("schedule.lam", 1.3)`."""
    for key, value in settings.items():
        if key not in SECTIONS or not isinstance(value, Mapping):
            yield str(key), value
            continue
        for name, item in value.items():
            if name == TARGET and key in PLUGIN_GROUPS:
                yield key, _Target(item) if isinstance(item, str) else item
            else:
                yield f"{key}.{name}", item


def _is_code(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isfunction(value)


def _is_collection(value: Any) -> bool:
    """Return whether a value holds several values, as a list, range or array does. A string or dict does not."""
    is_single = isinstance(value, str | bytes | Mapping) or _is_code(value) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_single


def _swept_values(key: str, value: Any) -> list[Any]:
    """Return the values to sweep for a key. A single value gives a list of one."""
    # Hydra's own settings cannot be swept, and some of them are lists.
    if not _is_collection(value) or key.lstrip("+").startswith("hydra"):
        return [value]
    values = list(itertools.islice(value, MAX_POINTS + 1))
    if not values:
        raise UserError(f"{key} holds no value; give at least one")
    return values


def _to_plain_data(key: str, value: Any) -> Any:
    """Return a setting's value as None, numbers, strings, lists and dicts. A class or function becomes its name."""
    if _names_code(key) and _is_code(value):
        return imports.name_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value).replace("${", r"\${")
    if isinstance(value, Mapping):
        return {name: _to_plain_data(f"{key}.{name}", item) for name, item in value.items()}
    if _is_collection(value):
        return [_to_plain_data(key, item) for item in value]
    value = value.item() if hasattr(value, "dtype") else value
    if isinstance(value, float):
        return _without_float_noise(value)
    if value is None or isinstance(value, str | int):
        return str(value) if isinstance(value, str) else value
    raise UserError(f"{key} cannot be a {type(value).__name__}; give numbers, text, paths, or lists and dicts of them")


def _without_float_noise(value: float) -> float:
    """Return the value rounded to 8 digits if that only removes floating-point error.

    `numpy.arange` gives 1.2000000000000002 for 1.2, which would be a different point from the command line's 1.2.
    """
    short = float(f"{value:.8g}")
    return short if math.isclose(short, value, rel_tol=1e-13) else float(value)
