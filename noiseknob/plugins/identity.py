"""What tells one model, data set or evaluator from another in the store's keys."""

import os
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseknob.files import digest_path
from noiseknob.plugins.build import TARGET, Spec, target_of
from noiseknob.plugins.live import is_held
from noiseknob.plugins.members import is_own
from noiseknob.plugins.source import imported_files, note_imported
from noiseknob.watch import Watch


@dataclass(frozen=True)
class Identity:
    code: Any  # The class; and its arguments, unless a fingerprint stands for them.
    fingerprint: Any
    watch: Watch  # The files that the two were read from.


def identify(spec: Spec, fingerprint: Callable[[], Any] | None) -> Identity:
    """A fingerprint that a class only inherits from one of noiseknob's cannot know that class's own arguments."""
    complete = fingerprint and ("stored_as" in vars(target_of("", spec)) or not is_own(fingerprint.__module__))
    with Watch() as watch:
        return Identity(code_identity(spec) if complete else _by_content(spec), fingerprint and fingerprint(), watch)


def code_identity(spec: Spec) -> list[str]:
    """A user's class counts with its source files, and then those that they import.

    One of noiseknob's counts with its own file, unless it has `stored_as`: a name that outlives edits and renaming.
    """
    target = target_of("", spec)
    kinds = getattr(target, "__mro__", [target])
    modules = [name for name in dict.fromkeys(kind.__module__ for kind in kinds) if not is_own(name)]
    if "__main__" in modules or is_held(target):  # What it does also hangs on variables that no file shows.
        return [target.__name__, uuid.uuid4().hex]
    unreleased = is_own(target.__module__) and "stored_as" not in vars(target)
    counted = [target.__module__, *modules] if unreleased else modules
    files = [Path(file) for name in counted if (file := getattr(sys.modules[name], "__file__", None))]
    named = [] if is_own(target.__module__) else [target.__module__]
    imported = imported_files(named + [name for name in modules if _is_local(name)])
    note_imported(imported)
    helpers = [path for path in imported.values() if path not in files and path.stat().st_size]
    return [vars(target).get("stored_as", target.__name__), *map(digest_path, files + helpers)]


def _is_local(module: str) -> bool:
    """A base class of the user's own, rather than a library's such as `torch.nn.Module`."""
    return "-packages" not in (getattr(sys.modules[module], "__file__", None) or "-packages")


def names_a_path(value: Any) -> bool:
    # A bare "/" or "." is a separator, not a folder to hash. Path would raise on an unknown user, and on long text.
    return isinstance(value, str) and bool(value.strip("./~")) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _by_content(value: Any) -> Any:
    """Arguments, with the content of any file or folder in its place."""
    if isinstance(value, Mapping):
        return {key: code_identity(value) if key == TARGET else _by_content(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_by_content(item) for item in value]
    return digest_path(Path(value).expanduser()) if names_a_path(value) else value
