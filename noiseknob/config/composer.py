"""Composes one point's config, and puts Hydra's failures into one line."""

import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from noiseknob.config import grammar, hydra_settings
from noiseknob.config.groups import CHOSEN, WITH_CHOICES
from noiseknob.config.loader import PRIMARY, loader_for
from noiseknob.datasets.selection import Selection
from noiseknob.errors import UserError, one_line
from noiseknob.execution.point import GROUPS
from noiseknob.plugins.build import TARGET, annotations_of, is_open_ended, target_of, unknown_key

SECTIONS = (*GROUPS, "paths", "logger")
_TOP_KEYS = (*SECTIONS, "experiment")
Overrides = dict[str, str]  # For each key, its override as text.


class _NotOverridden(UserError):
    """A key is not in the YAML files."""


class Composer:
    """Composing takes a tenth of a second, so points that differ in values alone share one composition."""

    def __init__(self, config_dir: Path | None, typed: Sequence[str]) -> None:
        self.typed = typed
        self.loader, self._users_files = loader_for(config_dir), config_dir is not None
        self._composed: dict[frozenset[str], tuple[Overrides, DictConfig]] = {}
        self._chosen: dict[frozenset[str], Any] = {}

    def __call__(self, point: Overrides) -> DictConfig:
        """It holds this point's values until the next call."""
        shape = frozenset(key if _sets_a_value(text) else text for key, text in point.items())
        earlier, config = self._composed.get(shape) or (point, self._checked(point))
        for key, text in point.items():
            if text != earlier[key]:
                OmegaConf.update(config, key, grammar.parse(text).value(), merge=False)
        self._composed[shape] = point, config
        return config

    def _checked(self, point: Overrides) -> DictConfig:
        hydra_settings.check_typed(point)
        try:
            config = self._load(point)
        except _NotOverridden:
            config = self._load(self.completed(point))
        if unknown := [key for key in config if key not in (*_TOP_KEYS, "hydra")]:
            raise unknown_key(str(unknown[0]), _TOP_KEYS)
        for section in _TOP_KEYS:
            _check_section(config, section)
        if self._users_files or any(key.startswith("hydra") for key in point):
            self._check_single_choices(point, config)
            hydra_settings.check(config)
            hydra_settings.name_overrides(config, self.typed)
        return config

    def _check_single_choices(self, point: Overrides, config: DictConfig) -> None:
        """Hydra would merge the files of a list such as `evaluator: [a, b]`, and records no choice for it."""
        for group in (group for group in CHOSEN if config.hydra.runtime.choices.get(group) is None):
            defaults = self.loader.compute_defaults_list(PRIMARY, list(point.values()), RunMode.RUN).defaults
            if sum(str(default.config_path).startswith(f"{group}/") for default in defaults) > 1:
                raise UserError(f"{group} takes one choice, and a `defaults` list gives it several; keep one")

    def completed(self, point: Overrides) -> Overrides:
        """With the `+` that Hydra wants for a key which a class takes, and its YAML file leaves out."""
        plain = [key for key, text in point.items() if text.startswith(key) and not _decides_the_keys(key)]
        return point | {key: f"++{point[key]}" for key in plain if _is_addition(self._as_chosen(point), key)}

    def takes(self, point: Overrides, key: str) -> bool:
        """Whether the point's choices have this key."""
        config = self._as_chosen(point)
        try:
            _is_addition(config, key)
        except UserError:
            return False
        return True

    def _as_chosen(self, point: Overrides) -> Any:
        """What the point's YAML files hold, as plain data."""
        choices = {key: text for key, text in point.items() if _decides_the_keys(key)}
        if (name := frozenset(choices.values())) not in self._chosen:
            self._chosen[name] = OmegaConf.to_container(self._load(choices))
        return self._chosen[name]

    def _load(self, point: Overrides) -> DictConfig:
        try:
            return self.loader.load_configuration(PRIMARY, list(point.values()), RunMode.RUN)
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            raise UserError(f"there is no {group}={name}; choose one of: {', '.join(error.options or ())}") from None
        except RecursionError:
            raise UserError(
                "a YAML file has itself among its `defaults`; one in --config-dir that extends ours needs its own name"
            ) from None
        except (HydraException, ValueError) as error:
            cause = one_line(error.__cause__ or error).partition(" full_key:")[0]
            # Hydra's own message suggests a `+`, which would hide a typo.
            if key := "".join(re.findall(r"^Could not override '(.*?)'", str(error))):
                if "." not in key and key not in _TOP_KEYS:
                    raise unknown_key(key, [*_TOP_KEYS, "hydra/launcher"]) from None
                raise _NotOverridden(f"{key} cannot be set ({cause.partition(' To append')[0]}); check it") from None
            culprit = "".join(re.findall(r"^Error merging override \+*([^=\s]+)", str(error)))
            raise UserError(f"{cause}; check {culprit}" if culprit else cause) from None


def _sets_a_value(text: str) -> bool:
    return bool(re.match(r"\+*(?!hydra\.)[\w.]+\.\w+=[^{]", text))


def _decides_the_keys(key: str) -> bool:
    return "." not in key or key.endswith(TARGET) or key == "hydra.searchpath"


def _is_addition(config: Any, key: str) -> bool:
    """Whether the key needs a `+`. One that nothing takes is refused."""
    node, parts = config, key.split(".")
    for depth, name in enumerate(parts):
        place = ".".join(parts[:depth])
        if node == {} or (node is None and depth > 1):  # An open dict, such as model.options.
            return True
        if not isinstance(node, dict):
            return False
        if name not in node:
            if place == "hydra.launcher" and len(node) == 1:
                raise hydra_settings.needs_launcher(key)
            if not _takes(place, node, name):
                raise unknown_key(".".join(parts[: depth + 1]), map(str, dict.fromkeys([*node, *_keys(place, node)])))
            return True
        node = node[name]
    return node == {}


def _keys(place: str, node: dict[str, Any]) -> list[str]:
    """Those that the node's class takes."""
    if TARGET not in node or place.startswith("hydra"):
        return []
    shared = [field.name for field in fields(Selection)] if place == "dataset" else []
    return [*annotations_of(target_of(place, node)), *shared]


def _takes(place: str, node: dict[str, Any], name: str) -> bool:
    """`**kwargs` would take a typo too, so they count only where a file lists no keys."""
    bare = list(node) == [TARGET] and not place.startswith("hydra")
    return name in _keys(place, node) or (bare and is_open_ended(target_of(place, node)))


def _check_section(config: DictConfig, section: str) -> None:
    value = config.get(section)
    if OmegaConf.is_dict(value) or (section == "experiment" and value is None):
        return
    if section in WITH_CHOICES:
        raise UserError(f"{section} is not set; choose one with {section}=NAME")
    example = {"sampler": "sampler.solver=dpmpp_2m", "runtime": "runtime.device=cpu", "paths": "paths.out=DIR"}[section]
    raise UserError(f"{section}={value} is no choice: {section} has keys alone; set one of them, as in {example}")
