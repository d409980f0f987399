"""Sets up Hydra for noiseknob, isolated from the Hydra state of any program that calls it."""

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
_USER_PROVIDER = "--config-dir"


def _yaml_loader_keeping_spellings() -> Any:
    """Return OmegaConf's YAML loader, changed so that numbers and booleans keep their spelling."""
    loader = get_yaml_loader()
    for tag in (f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool")):
        read = loader.yaml_constructors[tag]
        loader.add_constructor(tag, lambda self, node, read=read: grammar.keep_spelling(node.value, read(self, node)))
    return loader


class _YamlSource(FileConfigSource):
    """Hydra's source of YAML files, changed to keep the spelling of numbers and to report a bad file in one line."""

    yaml_loader = _yaml_loader_keeping_spellings()

    def is_config(self, config_path: str) -> bool:
        """Return whether this config exists. A config.yaml in `--config-dir` does not count.

        That folder may also serve the user's own Hydra app, whose config.yaml is not meant for noiseknob.
        """
        is_users_primary = (
            self.provider == _USER_PROVIDER and self._normalize_file_name(config_path) == f"{PRIMARY}.yaml"
        )
        return not is_users_primary and super().is_config(config_path)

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
def isolated_hydra(classes: Mapping[str, str]) -> Iterator[None]:
    """Replace Hydra's global state and OmegaConf's resolvers with noiseknob's, and restore the caller's afterwards.

    `classes` adds choices: it maps `group/name` to a `_target_`.
    """
    plugins = Plugins.instance()  # Importing them registers their configs and sources, and happens once.
    builtin, sources = ConfigStore.instance().repo["hydra"], SourcesRegistry.instance().types
    saved = Singleton._instances, BaseContainer._resolvers
    Singleton._instances, BaseContainer._resolvers = {Plugins: plugins}, dict(BaseContainer._resolvers)  # type: ignore[dict-item]
    try:
        version.setbase("1.3")
        JobRuntime().set("name", "noiseknob")
        SourcesRegistry.instance().types = sources | {"file": _YamlSource}
        ConfigStore.instance().repo = {"hydra": builtin}
        for path, target in classes.items():
            group, _, name = path.partition("/")
            ConfigStore.instance().store(name, {TARGET: target}, group)
        setup_globals()
        values = {"home": str(home()), "unique": uuid.uuid4().hex[:4]}
        OmegaConf.register_new_resolver("noiseknob", values.__getitem__, replace=True)
        OmegaConf.register_new_resolver("now", datetime.now().strftime, replace=True)  # The same for all points.
        OmegaConf.register_new_resolver("hydra", _resolve_hydra_key, replace=True)
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = saved
        grammar.spellings.clear()


def _resolve_hydra_key(key: str, *, _root_: Any) -> Any:
    """Resolve `${hydra:key}` from the config that is being composed, since there is no running Hydra job."""
    return OmegaConf.select(_root_.hydra, key, throw_on_missing=True)


def loader_for(config_dir: Path | None) -> ConfigLoaderImpl:
    """Return a config loader in which the files in `config_dir` override noiseknob's, and those override Hydra's."""
    search = create_config_search_path(None)
    search.prepend("main", f"file://{CONFIGS}")
    if config_dir:
        search.prepend(_USER_PROVIDER, f"file://{config_dir.absolute()}")
    return ConfigLoaderImpl(search)
