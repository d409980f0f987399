"""Composes the config of every point with Hydra, and converts Hydra's errors into one-line messages."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from noiseknob.config import grammar, hydra_settings, overrides
from noiseknob.config.grammar import restore_numbers
from noiseknob.config.groups import CHOICE_GROUPS, PLUGIN_GROUPS, POINT_GROUPS
from noiseknob.config.loader import PRIMARY, isolated_hydra, loader_for
from noiseknob.datasets.selection import SELECTION_KEYS
from noiseknob.errors import UserError, one_line
from noiseknob.plugins.build import TARGET, annotations_of, construct, takes_kwargs, target_of, unknown_key
from noiseknob.plugins.imports import import_paths, make_importable
from noiseknob.plugins.members import is_builtin
from noiseknob.run.planning import Logger, Paths, SweepConfig
from noiseknob.run.point import GROUPS
from noiseknob.schedules.knobs import KNOBS
from noiseknob.tasks.registry import postprocessing_defaults

SECTIONS = (*GROUPS, "paths", "logger")
_TOP_KEYS = (*SECTIONS, "experiment")
Overrides = dict[str, str]  # For each key, its override as text.


class _KeyNotInYaml(UserError):
    """An override names a key that is not in the YAML files, so Hydra wants a `+` before it."""


class Composer:
    """Composes and checks the config of a point, given its overrides.

    Composing takes a tenth of a second, so points that differ only in their values share one composition.
    """

    def __init__(self, config_dir: Path | None, typed: Sequence[str]) -> None:
        self.typed = typed
        self.loader, self._has_config_dir = loader_for(config_dir), config_dir is not None
        self._composed: dict[frozenset[str], tuple[Overrides, DictConfig]] = {}
        self._yaml_configs: dict[frozenset[str], Any] = {}

    def __call__(self, point: Overrides) -> DictConfig:
        """Return the point's config. The object is reused, so it holds this point's values only until the next call."""
        structure = frozenset(key if _only_sets_value(text) else text for key, text in point.items())
        earlier, config = self._composed.get(structure) or (point, self._compose_checked(point))
        for key, text in point.items():
            if text != earlier[key]:
                OmegaConf.update(config, key, grammar.parse(text).value(), merge=False)
        self._composed[structure] = point, config
        return config

    def _compose_checked(self, point: Overrides) -> DictConfig:
        """Compose a point's config, adding any `+` that is needed, and check its sections and Hydra's settings."""
        hydra_settings.check_overrides(point)
        try:
            config = self._load(point)
        except _KeyNotInYaml:
            config = self._load(self.with_plus_signs(point))
        if unknown := [key for key in config if key not in (*_TOP_KEYS, "hydra")]:
            raise unknown_key(str(unknown[0]), _TOP_KEYS)
        for section in _TOP_KEYS:
            _check_section(config, section)
        if self._has_config_dir or any(key.startswith("hydra") for key in point):
            self._check_single_choices(point, config)
            hydra_settings.check(config)
            hydra_settings.set_override_dirname(config, self.typed)
        return config

    def _check_single_choices(self, point: Overrides, config: DictConfig) -> None:
        """Raise UserError if a `defaults` list gives a group several choices, as in `evaluator: [a, b]`.

        Hydra would merge those files, and record no choice for the group.
        """
        for group in POINT_GROUPS:
            if config.hydra.runtime.choices.get(group) is not None:
                continue
            defaults = self.loader.compute_defaults_list(PRIMARY, list(point.values()), RunMode.RUN).defaults
            if sum(str(default.config_path).startswith(f"{group}/") for default in defaults) > 1:
                raise UserError(f"{group} takes one choice, and a `defaults` list gives it several; keep one")

    def with_plus_signs(self, point: Overrides) -> Overrides:
        """Return the overrides with `++` before each key that a class accepts but its YAML file leaves out."""
        plain = [key for key, text in point.items() if text.startswith(key) and not _selects_config(key)]
        chosen = self._yaml_config(point)
        added = [key for key in plain if _may_be_threshold(chosen, key) or _needs_plus(chosen, key)]
        return point | {key: f"++{point[key]}" for key in added}

    def has_key(self, point: Overrides, key: str) -> bool:
        """Return whether the choices that the point makes accept this key."""
        config = self._yaml_config(point)
        try:
            _needs_plus(config, key)
        except UserError:
            return False
        return True

    def _yaml_config(self, point: Overrides) -> Any:
        """Return what the YAML files of the point's choices hold, as plain data, without its other overrides."""
        choices = {key: text for key, text in point.items() if _selects_config(key)}
        if (name := frozenset(choices.values())) not in self._yaml_configs:
            self._yaml_configs[name] = OmegaConf.to_container(self._load(choices))
        return self._yaml_configs[name]

    def _load(self, point: Overrides) -> DictConfig:
        """Compose a config with Hydra, and convert its errors into UserError."""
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
            if key := _first_group(r"Could not override '(.*?)'", str(error)):
                if "." not in key and key not in _TOP_KEYS:
                    raise unknown_key(key, [*_TOP_KEYS, "hydra/launcher"]) from None
                raise _KeyNotInYaml(f"{key} cannot be set ({cause.partition(' To append')[0]}); check it") from None
            culprit = _first_group(r"Error merging override \+*([^=\s]+)", str(error))
            raise UserError(f"{cause}; check {culprit}" if culprit else cause) from None


def _first_group(pattern: str, text: str) -> str:
    """Return the pattern's first group if the text starts with a match, or else an empty string."""
    match = re.match(pattern, text)
    return match[1] if match else ""


def _only_sets_value(text: str) -> bool:
    """Return whether an override sets a dotted key outside `hydra` to something other than a dict.

    Such a value can be changed in a config that is already composed.
    """
    return bool(re.match(r"\+*(?!hydra\.)[\w.]+\.\w+=[^{]", text))


def _selects_config(key: str) -> bool:
    """Return whether this key decides which other keys exist: a group's choice, a `_target_` or the search path."""
    return "." not in key or key.endswith(TARGET) or key == "hydra.searchpath"


def _needs_plus(config: Any, key: str) -> bool:
    """Return whether Hydra needs a `+` before this key. Raise UserError if nothing accepts the key."""
    node, parts = config, key.split(".")
    for depth, name in enumerate(parts):
        parent_key = ".".join(parts[:depth])
        if node == {} or (node is None and depth > 1):  # An open dict, such as model.options.
            return True
        if not isinstance(node, dict):
            return False
        if name not in node:
            if parent_key == "hydra.launcher" and len(node) == 1:
                raise hydra_settings.needs_launcher_error(key)
            if not _accepts_key(parent_key, node, name):
                known = dict.fromkeys([*node, *_accepted_keys(parent_key, node)])
                raise unknown_key(".".join(parts[: depth + 1]), map(str, known))
            return True
        node = node[name]
    return node == {}


def _accepted_keys(parent_key: str, node: dict[str, Any]) -> list[str]:
    """Return the keys that a node takes, whether or not its YAML file lists them."""
    if parent_key == "schedule":
        return list(KNOBS)
    if TARGET not in node or parent_key.startswith("hydra"):
        return []
    shared = {"dataset": SELECTION_KEYS, "evaluator": postprocessing_defaults()}.get(parent_key, ())
    return [*annotations_of(target_of(parent_key, node)), *shared]


def _accepts_key(parent_key: str, node: dict[str, Any], name: str) -> bool:
    """Return whether a node takes this key. `**kwargs` would take a typo too, so they count only in a bare file."""
    bare = list(node) == [TARGET] and not parent_key.startswith("hydra")
    return name in _accepted_keys(parent_key, node) or (bare and takes_kwargs(target_of(parent_key, node)))


def _may_be_threshold(config: Any, key: str) -> bool:
    """Return whether the key may name a threshold of a user's model. Only the built model can tell."""
    group, _, name = key.partition(".")
    is_new = group == "evaluator" and "." not in name and name not in (config.get("evaluator") or ())
    return is_new and not is_builtin(str((config.get("model") or {}).get(TARGET, "noiseknob")))


def _check_section(config: DictConfig, section: str) -> None:
    """Raise UserError unless this top-level section is a dict. Only `experiment` may be unset."""
    value = config.get(section)
    if OmegaConf.is_dict(value) or (section == "experiment" and value is None):
        return
    if section in CHOICE_GROUPS:
        raise UserError(f"{section} is not set; choose one with {section}=NAME")
    example = {"sampler": "sampler.solver=dpmpp_2m", "runtime": "runtime.device=cpu", "paths": "paths.out=DIR"}[section]
    raise UserError(f"{section}={value} is not valid: {section} has keys but no choices; set a key, as in {example}")


_EXPERIMENT_KEYS = ("title", "sweeps", "guesses", "published", "verify", "plot")
_SCHEMAS = {"paths": Paths, "logger": Logger}  # The sections that hold paths or names, and have no `_target_`.


@contextlib.contextmanager
def _composing(
    texts: Sequence[str], config_dir: Path | None, classes: Mapping[str, str] | None = None
) -> Iterator[Composer]:
    """Yield a `Composer` for these overrides in an isolated Hydra, and convert config errors into UserError."""
    if config_dir and not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder; check the path")
    make_importable(import_paths(config_dir))
    try:
        with isolated_hydra(classes or {}):
            yield Composer(config_dir, texts)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key!s} has no value; set it on the command line") from None
    except (OmegaConfBaseException, YAMLError) as error:
        raise UserError(f"the config cannot be read: {one_line(error)}") from None


def _section(config: DictConfig, name: str, resolve: bool = True) -> Any:
    """Return a top-level section of the config as plain data, with its numbers restored. It is empty if unset."""
    if config.get(name) is None:
        return {}
    values = OmegaConf.to_container(config[name], resolve=resolve, throw_on_missing=resolve)
    return restore_numbers(name, values, _SCHEMAS.get(name))


class _Points:
    """The points of a command. Typed overrides win over those of the experiment and of `hydra.sweeper.params`.

    Attributes:
        typed: The overrides from the command line, by key.
        experiment: The config's `experiment` section.
        keys: Every key that is overridden.
        overrides_by_point: The overrides of each point.
        sweeping: Whether several points are allowed.
        out_key: The key that names the sweep's folder.
    """

    def __init__(self, composer: Composer, multirun: bool) -> None:
        self.typed = overrides.read(composer.loader, composer.typed)
        first = {key: options[0] for key, options in self.typed.items()}
        arguments = [key for key, text in first.items() if _is_argument(key, text)]
        try:
            config = composer(first)
        except UserError:  # A key may be meant for a later point's choice. If not, that point raises this again.
            config = composer({key: text for key, text in first.items() if key not in arguments})
        self.experiment = _section(config, "experiment")
        if unknown := [key for key in self.experiment if key not in _EXPERIMENT_KEYS]:
            raise unknown_key(f"experiment.{unknown[0]!s}", _EXPERIMENT_KEYS)
        params = list(_sweeper_params(config))
        sweeps = [
            overrides.read(composer.loader, [*params, *sweep]) | self.typed for sweep in self._experiment_sweeps()
        ]
        self.keys = list(dict.fromkeys(key for sweep in sweeps for key in sweep))
        self.overrides_by_point: list[Overrides] = overrides.multiply(sweeps)
        for key in arguments:
            self._drop_where_unknown(composer, key)

        mode = config.hydra.mode
        self.sweeping = multirun or mode == RunMode.MULTIRUN or (mode is None and bool(self.experiment or params))
        if len(self.overrides_by_point) > 1 and not self.sweeping:
            if mode == RunMode.RUN:
                raise UserError("hydra.mode=RUN allows one point, and there are several; add -m to sweep them")
            swept = next(key for key, options in self.typed.items() if len(options) > 1)
            raise UserError(f"{swept} has several values; add -m to sweep them")
        self.out_key = hydra_settings.out_key(composer(self.overrides_by_point[0]), self.typed, self.sweeping)

    def _drop_where_unknown(self, composer: Composer, key: str) -> None:
        """If the key's group is swept, remove the key from the points whose choice does not accept it.

        If no choice accepts it, it stays everywhere, so that composing refuses it.
        """
        points, group = self.overrides_by_point, key.partition(".")[0]
        if len({point.get(group) for point in points}) <= 1:
            return
        without_key = [point for point in points if not composer.has_key(point, key)]
        if len(without_key) < len(points):
            for point in without_key:
                del point[key]

    def _experiment_sweeps(self) -> list[list[str]]:
        """Return the overrides of each of the experiment's sweeps. Without any, it is one sweep with no overrides."""
        sweeps = self.experiment.get("sweeps", [[]])
        are_lists = isinstance(sweeps, list) and sweeps and all(isinstance(sweep, list) for sweep in sweeps)
        if not (are_lists and all(isinstance(text, str) for sweep in sweeps for text in sweep)):
            raise UserError('experiment.sweeps must be lists of overrides, such as [["schedule.lam=1.0,1.3"]]')
        return sweeps


def _is_argument(key: str, text: str) -> bool:
    """Return whether an override sets an argument of a model, data set or evaluator, without a `+` or `~`."""
    group, _, name = key.partition(".")
    return group in PLUGIN_GROUPS and name not in ("", TARGET) and text.startswith(key)


def _sweeper_params(config: DictConfig) -> Iterator[str]:
    """Yield the entries of `hydra.sweeper.params` as overrides."""
    params = OmegaConf.to_container(config.hydra.sweeper.params or DictConfig({}), resolve=True)
    for key, value in hydra_settings.flatten("", params):
        yield f"{key[1:]}={value if isinstance(value, str) else grammar.written(value)}"


def _shared_sections(config: DictConfig, points: _Points) -> dict[str, Any]:
    """Return `paths` and `logger`, the sections that all points of a sweep must share."""
    paths = _section(config, "paths") | {"out": OmegaConf.select(config, points.out_key, throw_on_missing=True)}
    return {"paths": paths, "logger": _section(config, "logger")}


def _check_same(sections: Sequence[Mapping[str, Any]]) -> None:
    """Raise UserError, naming a key that differs, unless all these sections are equal."""
    first, *others = (dict(hydra_settings.flatten("", section)) for section in sections)
    for other in others:
        if differing := [key[1:] for key in first.keys() | other.keys() if first.get(key) != other.get(key)]:
            raise UserError(f"{min(differing)} differs between the points, but a sweep has one; set it for all")


def compose(
    texts: Sequence[str], multirun: bool, config_dir: Path | None, classes: Mapping[str, str] | None = None
) -> SweepConfig:
    """Return the config of every point of a command, and the settings that the points share.

    Args:
        texts: The overrides, as on the command line.
        multirun: Whether `-m` was given.
        config_dir: A folder with the user's own YAML and Python files.
        classes: Further choices, as a map from `group/name` to a `_target_`.
    """
    with _composing(texts, config_dir, classes) as composer:
        points = _Points(composer, multirun)
        configs, shared, compositions = [], [], {}
        for config in map(composer, points.overrides_by_point):
            choices = {group: config.hydra.runtime.choices.get(group) for group in POINT_GROUPS}
            configs.append({group: _section(config, group) for group in GROUPS} | {"choices": choices})
            shared.append(_shared_sections(config, points))
            compositions[id(config)] = config
        _check_same(shared)
        _check_same([hydra_settings.unresolved_settings(config) for config in compositions.values()])

        paths, logger = construct("paths", Paths, shared[0]["paths"]), construct("logger", Logger, shared[0]["logger"])
        launcher = hydra_settings.launcher_of(composer(points.overrides_by_point[0]), paths.out)
        return SweepConfig(configs, points.keys, paths, logger, points.experiment, launcher, import_paths(config_dir))


def first_config(
    texts: Sequence[str], multirun: bool, config_dir: Path | None, part: str, resolve: bool
) -> dict[str, Any]:
    """Return the first point's config, as `--cfg` prints it. `part` is `job`, `hydra` or `all`."""
    with _composing(texts, config_dir) as composer:
        points = _Points(composer, multirun)
        config = composer(points.overrides_by_point[0])
        shown = {"hydra": OmegaConf.to_container(config.hydra, resolve=False)} if part != "job" else {}
        if resolve:
            config.paths.out = _shared_sections(config, points)["paths"]["out"]
            shown = {name: _resolved_where_possible(config, name, value) for name, value in shown.items()}
        if part != "hydra":
            shown |= {name: _section(config, name, resolve) for name in SECTIONS}
        return shown


def _resolved_where_possible(config: DictConfig, key: str, value: Any) -> Any:
    """Return `value`, found under `key`, with its interpolations resolved, except those that cannot be.

    Some of Hydra's own settings refer to a running job, or to its help text.
    """
    if isinstance(value, dict):
        return {name: _resolved_where_possible(config, f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, str) and "${" in value:
        return OmegaConf.select(config, key, throw_on_resolution_failure=False) or value
    return value


def print_info(topic: str, texts: Sequence[str], config_dir: Path | None) -> None:
    """Print Hydra's `--info` output for the first point."""
    with _composing(texts, config_dir) as composer:
        point = composer.with_plus_signs(_Points(composer, multirun=True).overrides_by_point[0])
        Hydra("noiseknob", composer.loader).show_info(topic, PRIMARY, list(point.values()))
