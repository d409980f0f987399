"""A Hydra of noiseknob's own, which shares nothing with that of a program that calls it."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.basecontainer import BaseContainer

from noiseknob.config import grammar
from noiseknob.config.groups import CONFIGS
from noiseknob.errors import UserError, one_line
from noiseknob.files import home, read_text
from noiseknob.plugins.build import TARGET

PRIMARY = "config"
_USERS = "--config-dir"


def _keeping_spellings() -> Any:
    loader = get_yaml_loader()
    for tag in (f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool")):
        read = loader.yaml_constructors[tag]
        loader.add_constructor(tag, lambda self, node, read=read: grammar.kept(node.value, read(self, node)))
    return loader


class _Folder(FileConfigSource):
    """Hydra's own source of YAML files, but for the spelling of numbers."""

    yaml_loader = _keeping_spellings()

    def is_config(self, config_path: str) -> bool:
        """The user's folder may be that of their own Hydra app, with a config.yaml that is not meant for us."""
        theirs = self.provider == _USERS and self._normalize_file_name(config_path) == f"{PRIMARY}.yaml"
        return not theirs and super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path)
        try:
            content, header = yaml.load(text, self.yaml_loader) or {}, self._get_header_dict(text)
        except (yaml.YAMLError, ValueError) as error:
            raise UserError(f"{path} cannot be read ({one_line(error)}); correct it") from None
        if not isinstance(content, dict | list):
            raise UserError(f"{path} holds no keys; write a line `KEY: VALUE` for each")
        return ConfigResult(self.provider, f"file://{self.path}", OmegaConf.create(content), header)


@contextlib.contextmanager
def own_hydra(classes: Mapping[str, str]) -> Iterator[None]:
    """Hydra keeps its state in globals, so the caller's are set aside. `classes` maps `group/name` to a `_target_`."""
    plugins = Plugins.instance()  # Importing them registers their configs and sources, and happens once.
    builtin, sources = ConfigStore.instance().repo["hydra"], SourcesRegistry.instance().types
    theirs = Singleton._instances, BaseContainer._resolvers
    Singleton._instances, BaseContainer._resolvers = {Plugins: plugins}, dict(BaseContainer._resolvers)  # type: ignore[dict-item]
    try:
        version.setbase("1.3")
        JobRuntime().set("name", "noiseknob")
        SourcesRegistry.instance().types = sources | {"file": _Folder}
        ConfigStore.instance().repo = {"hydra": builtin}
        for path, target in classes.items():
            group, _, name = path.partition("/")
            ConfigStore.instance().store(name, {TARGET: target}, group)
        setup_globals()
        values = {"home": str(home()), "unique": uuid.uuid4().hex[:4]}
        OmegaConf.register_new_resolver("noiseknob", values.__getitem__, replace=True)
        OmegaConf.register_new_resolver("now", datetime.now().strftime, replace=True)  # The same for all points.
        OmegaConf.register_new_resolver("hydra", _from_hydra, replace=True)
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = theirs
        grammar.spellings.clear()


def _from_hydra(key: str, *, _root_: Any) -> Any:
    return OmegaConf.select(_root_.hydra, key, throw_on_missing=True)


def loader_for(config_dir: Path | None) -> ConfigLoaderImpl:
    """The user's files win over ours, and ours over Hydra's."""
    search = create_config_search_path(None)
    search.prepend("main", f"file://{CONFIGS}")
    if config_dir:
        search.prepend(_USERS, f"file://{config_dir.absolute()}")
    return ConfigLoaderImpl(search)
