"""Composes every point of a command with Hydra."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from noiseknob.config import grammar, hydra_settings, overrides
from noiseknob.config.composer import SECTIONS, Composer, Overrides
from noiseknob.config.groups import CHOSEN, PLUGINS
from noiseknob.config.loader import PRIMARY, own_hydra
from noiseknob.config.spelling import settled
from noiseknob.errors import UserError, one_line
from noiseknob.execution.planning import Logger, Paths, SweepConfig
from noiseknob.execution.point import GROUPS
from noiseknob.plugins.build import TARGET, construct, unknown_key
from noiseknob.sweeps.sweep import make_importable

_EXPERIMENT_KEYS = ("title", "sweeps", "guesses", "published", "verify", "plot")
_SCHEMAS = {"paths": Paths, "logger": Logger}  # The sections that hold paths or names, and have no `_target_`.


def import_paths(config_dir: Path | None) -> list[str]:
    """Where the user's own classes are looked for."""
    return [str(folder.absolute()) for folder in (config_dir, Path()) if folder]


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
