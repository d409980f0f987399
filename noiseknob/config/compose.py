"""Composes every point of a command with Hydra, and turns its errors into one line."""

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
from noiseknob.config.grammar import settled
from noiseknob.config.groups import CHOSEN, PLUGINS, WITH_CHOICES
from noiseknob.config.loader import PRIMARY, loader_for, own_hydra
from noiseknob.datasets.selection import SELECTION_KEYS
from noiseknob.errors import UserError, one_line
from noiseknob.plugins.build import TARGET, annotations_of, construct, is_open_ended, target_of, unknown_key
from noiseknob.plugins.imports import import_paths, make_importable
from noiseknob.plugins.members import is_builtin
from noiseknob.run.planning import Logger, Paths, SweepConfig
from noiseknob.run.point import GROUPS
from noiseknob.schedules.knobs import KNOBS
from noiseknob.tasks.registry import postprocessing_defaults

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
        chosen = self._as_chosen(point)
        added = [key for key in plain if _may_be_threshold(chosen, key) or _is_addition(chosen, key)]
        return point | {key: f"++{point[key]}" for key in added}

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
    """Return the keys that a node takes, whether or not its YAML file lists them."""
    if place == "schedule":
        return list(KNOBS)
    if TARGET not in node or place.startswith("hydra"):
        return []
    shared = {"dataset": SELECTION_KEYS, "evaluator": postprocessing_defaults()}.get(place, ())
    return [*annotations_of(target_of(place, node)), *shared]


def _takes(place: str, node: dict[str, Any], name: str) -> bool:
    """Return whether a node takes this key. `**kwargs` would take a typo too, so they count only in a bare file."""
    bare = list(node) == [TARGET] and not place.startswith("hydra")
    return name in _keys(place, node) or (bare and is_open_ended(target_of(place, node)))


def _may_be_threshold(config: Any, key: str) -> bool:
    """Return whether the key may name a threshold of a user's model. Only the built model can tell."""
    group, _, name = key.partition(".")
    is_new = group == "evaluator" and "." not in name and name not in (config.get("evaluator") or ())
    return is_new and not is_builtin(str((config.get("model") or {}).get(TARGET, "noiseknob")))


def _check_section(config: DictConfig, section: str) -> None:
    value = config.get(section)
    if OmegaConf.is_dict(value) or (section == "experiment" and value is None):
        return
    if section in WITH_CHOICES:
        raise UserError(f"{section} is not set; choose one with {section}=NAME")
    example = {"sampler": "sampler.solver=dpmpp_2m", "runtime": "runtime.device=cpu", "paths": "paths.out=DIR"}[section]
    raise UserError(f"{section}={value} is no choice: {section} has keys alone; set one of them, as in {example}")


_EXPERIMENT_KEYS = ("title", "sweeps", "guesses", "published", "verify", "plot")
_SCHEMAS = {"paths": Paths, "logger": Logger}  # The sections that hold paths or names, and have no `_target_`.


@contextlib.contextmanager
def _composing(
    texts: Sequence[str], config_dir: Path | None, classes: Mapping[str, str] | None = None
) -> Iterator[Composer]:
    if config_dir and not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder; check the path")
    make_importable(import_paths(config_dir))
    try:
        with own_hydra(classes or {}):
            yield Composer(config_dir, texts)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key!s} has no value; set it on the command line") from None
    except (OmegaConfBaseException, YAMLError) as error:
        raise UserError(f"the config cannot be read: {one_line(error)}") from None


def _section(config: DictConfig, name: str, resolve: bool = True) -> Any:
    if config.get(name) is None:
        return {}
    values = OmegaConf.to_container(config[name], resolve=resolve, throw_on_missing=resolve)
    return settled(name, values, _SCHEMAS.get(name))


class _Points:
    """The overrides of each point: those typed, over those of the experiment and of `hydra.sweeper.params`."""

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
        params = list(_params(config))
        sweeps = [overrides.read(composer.loader, [*params, *sweep]) | self.typed for sweep in self._sweeps()]
        self.keys = list(dict.fromkeys(key for sweep in sweeps for key in sweep))
        self.each: list[Overrides] = overrides.multiply(sweeps)
        for key in arguments:
            self._leave_to_its_choices(composer, key)

        mode = config.hydra.mode
        self.sweeping = multirun or mode == RunMode.MULTIRUN or (mode is None and bool(self.experiment or params))
        if len(self.each) > 1 and not self.sweeping:
            if mode == RunMode.RUN:
                raise UserError("hydra.mode=RUN allows one point, and there are several; add -m to sweep them")
            swept = next(key for key, options in self.typed.items() if len(options) > 1)
            raise UserError(f"{swept} has several values; add -m to sweep them")
        self.out_key = hydra_settings.out_key(composer(self.each[0]), self.typed, self.sweeping)

    def _leave_to_its_choices(self, composer: Composer, key: str) -> None:
        """Where a group's choice is swept, a key goes to the choices that have it. If none has, it is refused."""
        if len({point.get(key.partition(".")[0]) for point in self.each}) > 1:
            lacking = [point for point in self.each if not composer.takes(point, key)]
            for point in lacking if len(lacking) < len(self.each) else ():
                del point[key]

    def _sweeps(self) -> list[list[str]]:
        sweeps = self.experiment.get("sweeps", [[]])
        lists = isinstance(sweeps, list) and sweeps and all(isinstance(sweep, list) for sweep in sweeps)
        if not (lists and all(isinstance(text, str) for sweep in sweeps for text in sweep)):
            raise UserError('experiment.sweeps must be lists of overrides, such as [["schedule.lam=1.0,1.3"]]')
        return sweeps


def _is_argument(key: str, text: str) -> bool:
    """Whether it sets an argument of a class, without a `+` or `~`."""
    group, _, name = key.partition(".")
    return group in PLUGINS and name not in ("", TARGET) and text.startswith(key)


def _params(config: DictConfig) -> Iterator[str]:
    params = OmegaConf.to_container(config.hydra.sweeper.params or DictConfig({}), resolve=True)
    for key, value in hydra_settings.flat("", params):
        yield f"{key[1:]}={value if isinstance(value, str) else grammar.written(value)}"


def _shared(config: DictConfig, points: _Points) -> dict[str, Any]:
    """The sections of which a sweep has one."""
    paths = _section(config, "paths") | {"out": OmegaConf.select(config, points.out_key, throw_on_missing=True)}
    return {"paths": paths, "logger": _section(config, "logger")}


def _check_alike(sections: Sequence[Mapping[str, Any]]) -> None:
    first, *others = (dict(hydra_settings.flat("", section)) for section in sections)
    for other in others:
        if differing := [key[1:] for key in first.keys() | other.keys() if first.get(key) != other.get(key)]:
            raise UserError(f"{min(differing)} differs between the points, but a sweep has one; set it for all")


def compose(
    texts: Sequence[str], multirun: bool, config_dir: Path | None, classes: Mapping[str, str] | None = None
) -> SweepConfig:
    """`classes` adds choices: it maps `group/name` to a `_target_`."""
    with _composing(texts, config_dir, classes) as composer:
        points = _Points(composer, multirun)
        configs, shared, compositions = [], [], {}
        for config in map(composer, points.each):
            choices = {group: config.hydra.runtime.choices.get(group) for group in CHOSEN}
            configs.append({group: _section(config, group) for group in GROUPS} | {"choices": choices})
            shared.append(_shared(config, points))
            compositions[id(config)] = config
        _check_alike(shared)
        _check_alike([hydra_settings.as_set(config) for config in compositions.values()])

        paths, logger = construct("paths", Paths, shared[0]["paths"]), construct("logger", Logger, shared[0]["logger"])
        launcher = hydra_settings.launcher_of(composer(points.each[0]), paths.out)
        return SweepConfig(configs, points.keys, paths, logger, points.experiment, launcher, import_paths(config_dir))


def first_config(
    texts: Sequence[str], multirun: bool, config_dir: Path | None, part: str, resolve: bool
) -> dict[str, Any]:
    """The first point's config, as `--cfg` prints it. `part` is `job`, `hydra` or `all`."""
    with _composing(texts, config_dir) as composer:
        points = _Points(composer, multirun)
        config = composer(points.each[0])
        shown = {"hydra": OmegaConf.to_container(config.hydra, resolve=False)} if part != "job" else {}
        if resolve:
            config.paths.out = _shared(config, points)["paths"]["out"]
            shown = {name: _resolved_where_possible(config, name, value) for name, value in shown.items()}
        return shown | {name: _section(config, name, resolve) for name in SECTIONS if part != "hydra"}


def _resolved_where_possible(config: DictConfig, key: str, value: Any) -> Any:
    """Some of Hydra's own settings refer to a running job, or to its help text."""
    if isinstance(value, dict):
        return {name: _resolved_where_possible(config, f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, str) and "${" in value:
        return OmegaConf.select(config, key, throw_on_resolution_failure=False) or value
    return value


def print_info(topic: str, texts: Sequence[str], config_dir: Path | None) -> None:
    """Hydra's own `--info`, for the first point."""
    with _composing(texts, config_dir) as composer:
        point = composer.completed(_Points(composer, multirun=True).each[0])
        Hydra("noiseknob", composer.loader).show_info(topic, PRIMARY, list(point.values()))
