"""Turns the settings that Python code gives into overrides, so that they take the command line's way."""

import inspect
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from noiseknob.config import grammar
from noiseknob.config.compose import SECTIONS
from noiseknob.config.groups import PLUGINS, choices
from noiseknob.errors import UserError
from noiseknob.plugins import imports
from noiseknob.plugins.build import TARGET, target_of
from noiseknob.sweeps.sweep import MAX_POINTS

Settings = Mapping[str, Any] | Iterable[str]


def overrides_of(settings: Settings, config_dir: Path | None) -> tuple[list[str], dict[str, str]]:
    """The overrides, and the choices that classes add: from `group/name` to a `_target_`."""
    if not isinstance(settings, Mapping):
        texts = None if isinstance(settings, str) or not isinstance(settings, Iterable) else list(settings)
        if texts is None or not all(isinstance(text, str) for text in texts):
            raise UserError('the settings must be a dict, such as {"schedule.lam": [1.0, 1.3]}, or a list of overrides')
        return texts, {}
    texts, classes = [], _Classes(config_dir)
    for key, given in _dotted(settings):
        values = [classes.choice(key, value) if key in PLUGINS else value for value in _swept(key, given)]
        texts.append(f"{key}={','.join(grammar.written(_plain(key, value)) for value in values)}")
    return texts, classes.targets


def with_main_held(key: str, value: Any) -> Any:
    """A composed config with other names in place of `__main__.NAME`, since workers have another `__main__`."""
    if isinstance(value, dict):
        return {name: with_main_held(f"{key}.{name}".lstrip("."), item) for name, item in value.items()}
    if _names_code(key) and isinstance(value, str) and value.startswith(("__main__.", "__main__:")):
        return imports.name_of(target_of(key.removesuffix(f".{TARGET}"), {TARGET: value}))
    return value


def _names_code(key: str) -> bool:
    return key in (*PLUGINS, "schedule.name") or key.endswith(TARGET)


class _Target(str):
    """A class's dotted name, as opposed to the name of a choice."""


class _Classes:
    def __init__(self, config_dir: Path | None) -> None:
        self.config_dir = config_dir
        self.targets: dict[str, str] = {}

    def choice(self, group: str, value: Any) -> Any:
        if isinstance(value, _Target) or _is_code(value):
            target = _plain(group, value)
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


def _dotted(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """`{"schedule": {"lam": 1.3}}` stands for `{"schedule.lam": 1.3}`."""
    for key, value in settings.items():
        if key not in SECTIONS or not isinstance(value, Mapping):
            yield str(key), value
            continue
        for name, item in value.items():
            if name == TARGET and key in PLUGINS:
                yield key, _Target(item) if isinstance(item, str) else item
            else:
                yield f"{key}.{name}", item


def _is_code(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isfunction(value)


def _is_several(value: Any) -> bool:
    one = isinstance(value, str | bytes | Mapping) or _is_code(value) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not one


def _swept(key: str, value: Any) -> list[Any]:
    if not _is_several(value) or key.lstrip("+").startswith("hydra"):  # Hydra's cannot be swept, and some are lists.
        return [value]
    values = list(itertools.islice(value, MAX_POINTS + 1))
    if not values:
        raise UserError(f"{key} holds no value; give at least one")
    return values


def _plain(key: str, value: Any) -> Any:
    if _names_code(key) and _is_code(value):
        return imports.name_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value).replace("${", r"\${")
    if isinstance(value, Mapping):
        return {name: _plain(f"{key}.{name}", item) for name, item in value.items()}
    if _is_several(value):
        return [_plain(key, item) for item in value]
    value = value.item() if hasattr(value, "dtype") else value
    if isinstance(value, float):
        return _decimal(value)
    if value is None or isinstance(value, str | int):
        return str(value) if isinstance(value, str) else value
    raise UserError(f"{key} cannot be a {type(value).__name__}; give numbers, text, paths, or lists and dicts of them")


def _decimal(value: float) -> float:
    """numpy.arange gives 1.2000000000000002 for 1.2, which would be another point than the command line's."""
    short = float(f"{value:.8g}")
    return short if math.isclose(short, value, rel_tol=1e-13) else float(value)
