"""Hashes source code, without comments and docstrings, and finds the files that a class depends on.

A user's files count in cache keys by their hashes. A file of noiseknob counts only if it differs from the release,
or if a release has changed its results. `source_versions.json` records both; see docs/code.md.
"""

import ast
import importlib.util
import json
import sys
import time
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import noiseknob
from noiseknob.errors import LIBRARY_FOLDERS
from noiseknob.files import Watch, changed_error, digest, digest_path
from noiseknob.plugins.members import is_builtin

PACKAGE = Path(__file__).parents[1]
VERSIONS = Path(__file__).with_name("source_versions.json")
FIRST_VERSION = "0.1.0"
# These modules and packages check, move and show results, but compute none. Every other one counts.
_COMPUTE_NOTHING = (
    *(
        "api",
        "errors",
        "files",
        "outputs",
        "processes",
        "analysis",
        "cli",
        "config",
        "plugins",
        "reports",
        "sweeps",
        "tune",
    ),
    *("datasets.downloads", "models.base", "stats.metrics", "store.cache", "store.earlier", "store.keys"),
    *("store.usage", "tasks.depth.drawing", "tasks.drawing", "tasks.evaluator", "tasks.registry"),
    *("tasks.semantic.drawing", "tasks.semantic.export"),
    *("tasks.segmentation.drawing", "tasks.segmentation.export", "tasks.segmentation.pq_files"),
    *("run.effects", "run.gpus", "run.preview", "models.pipelines.memory"),
    *("run.controls", "run.gallery", "run.keys", "run.launcher", "run.past", "run.placement", "run.planning"),
    *("run.point", "run.pool", "run.prediction", "run.requests", "run.runner", "run.session", "run.slurm"),
)


class ParsedSource(NamedTuple):
    code: str  # The hash of the syntax tree, without docstrings.
    imports: tuple[str, ...]  # Every name that may be an imported module, with the packages above it.


@lru_cache(maxsize=512)
def parse_source(module: str, content: bytes, is_package: bool = False) -> ParsedSource:
    """Return the code hash and the imports of a module's source. Imports inside functions count."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # A compiled module, or a broken one, whose import will report the error.
        return ParsedSource(digest(content), ())
    package = module.split(".") if is_package else module.split(".")[:-1]
    reads_docstrings = b"__doc__" in content or b"getdoc" in content
    names = [module]

    def plain(node: Any) -> Any:
        """Return the tree as lists. Empty fields are left out, since they differ between versions of Python."""
        if isinstance(node, list):
            return [plain(child) for child in node if reads_docstrings or not _is_docstring(child)]
        if not isinstance(node, ast.AST):
            return ascii(node)
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Call):
            names.extend(_imported_by(node, package))
        fields = ((name, getattr(node, name, None)) for name in node._fields)
        return [type(node).__name__, *([name, plain(value)] for name, value in fields if value not in (None, []))]

    code = digest(plain(tree.body))
    with_packages = (name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1))
    return ParsedSource(code, tuple(dict.fromkeys(with_packages)))


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imported_by(node: ast.AST, package: list[str]) -> list[str]:
    """Return the dotted names that an import statement, or a call such as `import_module("x")`, may import."""
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom():
            above = package[: len(package) - node.level + 1] if node.level else []
            return [".".join(filter(None, [*above, node.module, alias.name])) for alias in node.names]
        case ast.Call(args=[ast.Constant(value=str(name)), *_]) if "import" in ast.unparse(node.func):
            return [name]
    return []


def parse_file(module: str, path: Path) -> ParsedSource:
    return parse_source(module, path.read_bytes(), path.name == "__init__.py")


def user_files(modules: Iterable[str]) -> tuple[dict[str, Path], set[str]]:
    """Return the files of these modules and of all that they import, and the noiseknob modules among the imports.

    Installed libraries are not followed, unless one of `modules` is part of them.
    """
    waiting = [(name, Path()) for name in modules]
    packages = {name.partition(".")[0] for name, _ in waiting}
    found: dict[str, Path] = {}
    builtin = set()
    while waiting:
        name, beside = waiting.pop()
        if is_builtin(name):
            builtin.add(name)
            continue
        path = None if name in found else _file_of(name, beside)
        if path and path.is_file() and (name.partition(".")[0] in packages or not is_library(path)):
            found[name] = path
            waiting += [(imported, path.parent) for imported in parse_file(name, path).imports]
    return dict(sorted(found.items())), builtin


def is_library(path: Path | str) -> bool:
    return str(path).startswith(LIBRARY_FOLDERS)


def _file_of(name: str, beside: Path) -> Path | None:
    """Find a module's file without importing it. `beside` serves code that adds its own folder to `sys.path`."""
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


def computes_results(module: str) -> bool:
    """Return whether an edit to this noiseknob module can change a stored result."""
    name = module.removeprefix("noiseknob.")
    return not any(name == skipped or name.startswith(f"{skipped}.") for skipped in _COMPUTE_NOTHING)


class BuiltinCode(NamedTuple):
    """How some of noiseknob's own modules differ from the first release."""

    changes: dict[str, str]  # By module: the hash of edited code, or the release that last changed its results.
    watch: Watch

    def key(self, *, without: str = "") -> list[str]:
        """Return the changes as part of a cache key. It is empty if there are none."""
        return sorted({change for module, change in self.changes.items() if module != without})


def builtin_code(*modules: str, with_imports: bool = True) -> BuiltinCode:
    """Return the changes to these noiseknob modules, and by default to those that they import."""
    waiting, found = list(modules), {}
    while waiting:
        name = waiting.pop()
        if name not in found and is_builtin(name) and computes_results(name) and (source := _builtin_source(name)):
            found[name] = source
            waiting += source[0].imports if with_imports else ()
    changes = {}
    for name, (parsed, _) in found.items():
        released_code, version = _versions().get(name, (None, None))
        change = version if parsed.code == released_code else parsed.code
        if change != FIRST_VERSION:
            changes[name] = change
    return BuiltinCode(changes, Watch(watch for _, watch in found.values()))


@cache
def _versions() -> dict[str, Any]:
    return json.loads(VERSIONS.read_bytes())


@cache
def _builtin_source(module: str) -> tuple[ParsedSource, Watch] | None:
    """Read one of noiseknob's modules, once in a process. Return None if the name is a package or an attribute."""
    path = PACKAGE.parent / f"{module.replace('.', '/')}.py"
    if not path.is_file() or path.name not in {file.name for file in path.parent.iterdir()}:  # Case may be folded.
        return None
    if module in sys.modules and noiseknob.IMPORTED_AT < path.stat().st_ctime <= time.time():
        raise changed_error(path)
    with Watch() as watch:
        digest_path(path)
    return parse_file(module, path), watch
