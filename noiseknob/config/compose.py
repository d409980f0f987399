"""Composes every point of a command with Hydra."""

import copy
import re
import uuid
from dataclasses import fields
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from noiseknob.config import overrides
from noiseknob.errors import UserError, one_line
from noiseknob.execution.planning import Logger, Paths, SweepConfig
from noiseknob.execution.point import GROUPS
from noiseknob.files import home
from noiseknob.plugins.build import construct, unknown_key
from noiseknob.sweeps.sweep import make_importable

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_CHOSEN = ("model", "schedule", "dataset", "evaluator")
_TOP_KEYS = (*GROUPS, "paths", "logger", "experiment")
_EXPERIMENT_KEYS = ("title", "sweeps", "guesses", "published", "verify", "plot")


class _Composer:
    """Composing takes a tenth of a second, so points that differ in values alone share one composition."""

    def __init__(self, always: list[str]) -> None:
        self.loader: Any = GlobalHydra.instance().config_loader()
        self.parser: Any = OverridesParser.create(self.loader)
        self.always = always
        self._composed: dict[Any, tuple[dict[str, str], DictConfig, DictConfig]] = {}

    def __call__(self, point: dict[str, str]) -> tuple[DictConfig, DictConfig]:
        """The point's config, and Hydra's own."""
        shape = frozenset(key if re.match(r"[\w.+]+\.\w+=[^{]", text) else text for key, text in point.items())
        if shape not in self._composed:
            config = self._compose(point)
            own = config.hydra
            OmegaConf.set_struct(config, False)
            del config["hydra"]
            self._composed[shape] = point, config, own
        first, config, own = self._composed[shape]
        config = copy.deepcopy(config)
        for key, text in point.items():
            if text != first[key]:
                OmegaConf.update(config, key, self.parser.parse_override(text).value(), merge=False)
        return config, own

    def _compose(self, point: dict[str, str]) -> DictConfig:
        try:
            return hydra.compose("config", [*self.always, *point.values()], return_hydra_config=True)
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            raise UserError(f"there is no {group}={name}; choose one of: {', '.join(error.options or ())}") from None
        except HydraException as error:
            key = "".join(re.findall(r"^Could not override '(.*?)'", str(error)))
            if key in point:  # Hydra's own message suggests a `+`, which would hide the typo.
                rest = self._compose({other: text for other, text in point.items() if other != key})
                parent = OmegaConf.select(rest, key.rpartition(".")[0])
                if not isinstance(parent, DictConfig):
                    key, parent = key.partition(".")[0], rest
                raise unknown_key(key, map(str, parent)) from None
            raise UserError(one_line(error.__cause__ or error).partition(" full_key:")[0] + _culprit(error)) from None


def _culprit(error: Exception) -> str:
    return "".join(f"; check {key}" for key in re.findall(r"^Error merging override \+*([^=\s]+)", str(error)))


def _plain(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _launcher(own: DictConfig, out: Path) -> Any:
    kind = own.launcher._target_.rpartition(".")[2]
    if kind == "BasicLauncher":
        return None
    if kind not in ("SlurmLauncher", "LocalLauncher"):
        raise UserError(f"{kind} is not supported; choose hydra/launcher=a100_node, a100_gpu or submitit_local")
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf, LocalQueueConf, SlurmQueueConf

    from noiseknob.execution.launch import Launcher

    cluster, schema = ("slurm", SlurmQueueConf) if kind == "SlurmLauncher" else ("local", LocalQueueConf)
    own.sweep.dir = str(out)
    settings = _plain(OmegaConf.create({"hydra": own}).hydra.launcher)
    known, common = ([field.name for field in fields(node)] for node in (schema, BaseQueueConf))
    if unknown := settings.keys() - known:
        raise unknown_key(f"hydra.launcher.{min(unknown)}", known)
    del settings["_target_"]
    logs, requeues = settings.pop("submitit_folder"), settings.pop("max_num_timeout", 3)
    parameters = {k if k in common else f"{cluster}_{k}": v for k, v in settings.items() if v is not None}
    launcher = Launcher(cluster, logs, requeues, parameters)
    launcher.check()
    return launcher


def compose(texts: list[str], multirun: bool, config_dir: Path | None) -> SweepConfig:
    if config_dir and not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder; check the path")
    import_paths = [str(folder.absolute()) for folder in (config_dir, Path()) if folder]
    make_importable(import_paths)
    values = {"home": str(home()), "unique": uuid.uuid4().hex[:4]}
    OmegaConf.register_new_resolver("noiseknob", values.__getitem__, replace=True)
    search = [f"hydra.searchpath=[{QuotedString(f'file://{import_paths[0]}', Quote.single).with_quotes()}]"]
    try:
        with hydra.initialize_config_dir(str(CONFIGS), job_name="noiseknob", version_base="1.3"):
            return _request(_Composer(search if config_dir else []), texts, multirun, import_paths)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key!s} has no value; set it on the command line") from None
    except (OmegaConfBaseException, YAMLError) as error:
        raise UserError(f"the config cannot be read: {one_line(error)}") from None


def _request(composer: _Composer, texts: list[str], multirun: bool, import_paths: list[str]) -> SweepConfig:
    typed = overrides.read(composer.parser, texts)
    config, own = composer({key: options[0] for key, options in typed.items()})
    if unknown := [key for key in config if key not in _TOP_KEYS]:
        raise unknown_key(str(unknown[0]), _TOP_KEYS)
    experiment = _plain(config.experiment) if "experiment" in config else {}
    if unknown := [key for key in experiment if key not in _EXPERIMENT_KEYS]:
        raise unknown_key(f"experiment.{unknown[0]!s}", _EXPERIMENT_KEYS)
    params = [f"{key}={value}" for key, value in _plain(own.sweeper.params or DictConfig({})).items()]
    swept = [key for key, options in typed.items() if len(options) > 1]
    if swept and not (multirun or experiment or params or "MULTIRUN" in str(own.mode)):
        raise UserError(f"{swept[0]} has several values; add -m to sweep them")

    sweeps = [overrides.read(composer.parser, [*params, *sweep]) | typed for sweep in experiment.get("sweeps", [[]])]
    points = []
    for point in overrides.multiply(sweeps):
        point_config, point_own = composer(point)
        choices = {group: point_own.runtime.choices.get(group) for group in _CHOSEN}
        groups = {group: _plain(point_config[group]) for group in GROUPS if group in point_config}
        points.append(groups | {"choices": choices})

    for key in ("run", "sweep"):  # Hydra's own names for the output folder.
        if f"hydra.{key}.dir" in typed and "paths.out" not in typed:
            config.paths.out = own[key].dir
    paths = construct("paths", Paths, _plain(config.paths))
    logger = construct("logger", Logger, _plain(config.logger))
    keys = list(dict.fromkeys(key for sweep in sweeps for key in sweep))
    return SweepConfig(points, keys, paths, logger, experiment, _launcher(own, paths.out), import_paths)
