"""What identifies a model, data set, evaluator or task in cache keys: its code, and its arguments or fingerprint."""

import os
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseknob.files import Watch, digest_path
from noiseknob.plugins.build import TARGET, Spec, target_of, targets_in
from noiseknob.plugins.imports import imported_by_caller, is_held, runs_its_file
from noiseknob.plugins.members import is_builtin
from noiseknob.plugins.secrets import without_credentials
from noiseknob.plugins.source import BuiltinCode, builtin_code, parse_file, user_files


class ClassCode:
    """The source that a class or function depends on.

    Attributes:
        name: The name of the class.
        file_hashes: The hashes of the user's files, byte for byte.
        code_hashes: The hashes of the same files, without comments and docstrings.
        builtin_modules: The noiseknob modules that define it, or that the user's files import.
        caller_modules: The user's modules that were imported before the call began.
        is_unknown: Whether no file shows the code that runs, as for a notebook's class.
        watch: The user's files.
    """

    def __init__(self, target: Callable[..., Any]) -> None:
        modules = list(dict.fromkeys(kind.__module__ for kind in getattr(target, "__mro__", [target])))
        defining = {name: _file(name) for name in modules if not is_builtin(name) and name != "__main__"}
        # A base class in a library, such as `torch.nn.Module`, counts with its own file alone.
        followed = [name for name, file in defining.items() if name == modules[0] or "-packages" not in str(file)]
        has_no_file = "__main__" in modules or is_held(target)
        imported, builtin = user_files([] if has_no_file else [name for name in followed if defining[name]])

        files = {name: file for name, file in defining.items() if file and not has_no_file}
        files |= {name: file for name, file in imported.items() if file not in files.values() and file.stat().st_size}
        with Watch() as self.watch:
            self.file_hashes = [digest_path(file) for file in files.values()]
        self.code_hashes = [parse_file(name, file).code for name, file in files.items()]
        self.name: str = target.__name__
        self.builtin_modules = sorted(builtin.union(filter(is_builtin, modules)))
        self.caller_modules = list(filter(imported_by_caller, imported))
        loaded = (sys.modules[name] for name in imported if name in sys.modules)
        self.is_unknown = has_no_file or not all(map(runs_its_file, loaded))


def _file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file else None


@dataclass(frozen=True)
class Identity:
    """All that decides what an instance computes."""

    arguments: Spec  # Its config, with hashes in place of paths. Only `_target_` if the fingerprint replaces them.
    fingerprint: Any
    replaces_arguments: bool
    classes: Mapping[str, ClassCode]  # By dotted name: its own class, and any among its arguments.
    builtin: BuiltinCode
    unique: str | None  # A random name, if its results must not be reused by a later call.
    watch: Watch

    def key(self) -> Any:
        """Return its part of a cache key, apart from `fingerprint` and `builtin`."""
        code = [[code.name, *code.code_hashes] for code in self.classes.values()]
        arguments = replace_targets(without_credentials(self.arguments), lambda name: self.classes[name].name)
        return [code, arguments, self.unique]


def identify(
    spec: Spec,
    classes: Mapping[str, ClassCode],
    fingerprint: Callable[[], Any] | None,
    *,
    runs_in_jobs: bool,
    hash_paths: bool = True,
) -> Identity:
    """Hash an instance's arguments and fingerprint.

    Args:
        spec: Its config.
        classes: The code of every class that it depends on.
        fingerprint: Its `fingerprint` method, if it has one.
        runs_in_jobs: Whether it runs through a launcher, whose jobs import the user's modules anew.
        hash_paths: Whether an argument that names a file or folder counts by its content, or not at all.
    """
    # A fingerprint that a user's class only inherits from noiseknob cannot cover that class's arguments or state.
    is_complete = fingerprint is not None and (
        not is_builtin(fingerprint.__module__) or is_builtin(target_of("", spec).__module__)
    )
    with Watch() as watch:
        arguments = {TARGET: spec[TARGET]} if is_complete else _with_path_hashes(spec, hash_paths)
        value = fingerprint() if fingerprint else None
    is_unknown = any(code.is_unknown for code in classes.values())
    may_hold_state = any(code.caller_modules for code in classes.values()) and not is_complete
    unique = uuid.uuid4().hex if (is_unknown or may_hold_state) and not runs_in_jobs else None
    builtin = builtin_code(*(module for code in classes.values() for module in code.builtin_modules))
    watch = Watch([watch, builtin.watch, *(code.watch for code in classes.values())])
    return Identity(arguments, value, is_complete, classes, builtin, unique, watch)


def classes_in(spec: Spec) -> dict[str, Callable[..., Any]]:
    """Return the class that a config names, and those among its arguments, by dotted name."""
    return {name: target_of("", {TARGET: name}) for name in targets_in(spec)}


def names_a_path(value: Any) -> bool:
    """Return whether a value is the path of an existing file or folder."""
    # A bare "/" or "." is a separator, not a folder to hash. Path would raise on an unknown user, and on long text.
    return isinstance(value, str) and bool(value.strip("./~")) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _with_path_hashes(value: Any, hash_paths: bool) -> Any:
    """Return a config with each existing path replaced by its content's hash, or by None without `hash_paths`."""
    if isinstance(value, Mapping):
        return {key: item if key == TARGET else _with_path_hashes(item, hash_paths) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_path_hashes(item, hash_paths) for item in value]
    if names_a_path(value):
        return digest_path(Path(value).expanduser()) if hash_paths else None
    return value


def replace_targets(value: Any, replace: Callable[[str], Any]) -> Any:
    """Return a config with `replace(name)` in place of every `_target_`."""
    if isinstance(value, Mapping):
        return {key: replace(item) if key == TARGET else replace_targets(item, replace) for key, item in value.items()}
    return [replace_targets(item, replace) for item in value] if isinstance(value, list) else value
