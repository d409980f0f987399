"""Finds the source files that results depend on: noiseknob's own, and those that a user's class imports."""

import ast
import importlib.util
import os
import site
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from noiseknob.files import digest, digest_path
from noiseknob.plugins.members import is_own
from noiseknob.watch import Watch

PACKAGE = Path(__file__).parents[1]
_VIEWS = ("api.py", "cli", "config", "reports", "sweeps")  # No stored result depends on these.
_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_STARTED = time.time()
_imported: dict[str, tuple[Path, str]] = {}  # Users' modules, and their content when they were read.


@cache
def own_source() -> tuple[str, Watch]:
    """The hash of the code that makes results, as this process found it."""
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("[!.]*.py")}
    with Watch() as watch:
        return digest({name: digest_path(p) for name, p in files.items() if not name.startswith(_VIEWS)}), watch


@cache
def scoring_source(module: str) -> str:
    """The hash of the part of that code which one of noiseknob's evaluators scores with."""
    files = imported_files([module]) if is_own(module) else {}
    return digest([digest_path(path) for name, path in files.items() if name == module or ".tasks." in name])


def imported_files(modules: Iterable[str]) -> dict[str, Path]:
    """These modules and all that they import, also inside functions, but for other installed libraries."""
    waiting = [(name, Path()) for name in modules]
    packages = {name.partition(".")[0] for name, _ in waiting}
    found: dict[str, Path] = {}
    while waiting:
        name, beside = waiting.pop()
        path = None if name in found or name == "noiseknob" else _file_of(name, beside)
        wanted = is_own(name) == ("noiseknob" in packages)
        if path and wanted and (name.partition(".")[0] in packages or not str(path).startswith(_LIBRARIES)):
            found[name] = path
            waiting += [(imported, path.parent) for imported in _imports(name, path)]
    return dict(sorted(found.items()))


def _file_of(name: str, beside: Path) -> Path | None:
    """Without importing anything. `beside` serves code that extends `sys.path` with its own folder as it runs."""
    if file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):
        return Path(file)
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec and spec.submodule_search_locations is None:
        return Path(spec.origin) if spec.has_location and spec.origin and not rest else None
    folders = spec.submodule_search_locations if spec and spec.submodule_search_locations else [beside / top]
    stems = [Path(folder, *rest) for folder in folders]
    return next((path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()), None)


def _imports(module: str, path: Path) -> Iterator[str]:
    """Every name that may be a module, with the packages above it."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):  # Compiled, or broken: importing it will say so.
        return
    package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    names = [module]
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                above = package[: len(package) - node.level + 1] if node.level else []
                names += [".".join(filter(None, [*above, node.module, alias.name])) for alias in node.names]
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if "import" in ast.unparse(node.func):
                names.append(name)
    for parts in (name.split(".") for name in names):
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def note_imported(files: dict[str, Path]) -> None:
    for name, path in files.items():
        _imported.setdefault(name, (path, digest_path(path)))


def forget_if_edited(module: str) -> None:
    """In a long-lived process, an edited module is imported anew: its old code must not run under its new hash."""
    if is_own(module) or module == "__main__" or module not in sys.modules:
        return
    files = imported_files([module])
    if any(_edited(name, path) for name, path in files.items() if name in sys.modules):
        for name, path in files.items():
            parent, _, child = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)  # A folder without __init__.py keeps it.
            sys.modules.pop(name, None)
            _imported.pop(name, None)
            if os.access(compiled := importlib.util.cache_from_source(str(path)), os.W_OK):
                Path(compiled).unlink(missing_ok=True)  # Python misses an edit within one second, at the same size.


def _edited(name: str, path: Path) -> bool:
    if not path.is_file():
        return True
    if name in _imported:
        return _imported[name] != (path, digest_path(path))
    return path.stat().st_ctime > _STARTED  # The user imported it, at some time since.
