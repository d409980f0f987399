"""Imports the user's code for one command or call, and sends to workers what they cannot import.

Modules that noiseknob imports from the config folder or the current folder are hidden again when the call ends.
So only their files decide what they do. Modules that the caller has imported may hold any state, and so may classes
without a file, such as a notebook's. Workers get both by value.
"""

import contextlib
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from noiseknob.errors import PointError, one_line
from noiseknob.plugins.members import is_builtin
from noiseknob.plugins.source import is_library

held = SimpleNamespace()  # Classes and functions without a file. A config names them as attributes of this.
_HELD_PREFIX = f"{__name__}.held."
_caller_modules: set[str] = set()  # Those that were imported when the current call began.
_hidden: dict[tuple[str, ...], dict[str, ModuleType]] = {}  # The last call's modules, under its folders.
_first_seen: dict[str, tuple[Any, bytes]] = {}  # A caller's module's spec, and its file when noiseknob first read it.


class _SourceLoader(SourceFileLoader):
    """Compiles the file itself. A cached `.pyc` misses an edit that keeps the file's size and modification second."""

    content = b""

    def get_code(self, fullname: str) -> CodeType:
        self.content = self.get_data(self.path)
        return self.source_to_code(self.content, self.path)


class _SourceFinder:
    """Gives the modules in the user's folders a `_SourceLoader`."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if is_builtin(name) or name in sys.builtin_module_names or any(map(is_library, path or ())):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and spec.origin.endswith(".py") and self.covers(spec.origin)):
            return None
        spec.loader = _SourceLoader(name, spec.origin)
        return spec

    def covers(self, file: str) -> bool:
        return not is_library(file) and any(Path(file).is_relative_to(folder) for folder in self.folders)


def import_paths(config_dir: Path | None) -> list[str]:
    """Return the folders from which the user's classes are imported."""
    return [str(folder.absolute()) for folder in (config_dir, Path()) if folder]


def make_importable(folders: Sequence[str]) -> None:
    sys.path.extend(folder for folder in folders if folder not in sys.path)


def import_from_source(folders: Sequence[str]) -> _SourceFinder:
    """Make the user's modules in these folders importable, always from their source files."""
    make_importable(folders)
    importlib.invalidate_caches()  # A notebook may have just written the file.
    finder = _SourceFinder(folders)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    return finder


@contextlib.contextmanager
def user_modules(folders: Sequence[str]) -> Iterator[None]:
    """Import the user's modules for one call. The last call's are used again if their files have not changed."""
    _caller_modules.update(sys.modules)
    earlier = _hidden.pop(tuple(folders), {})
    _hidden.clear()
    if _caller_modules.isdisjoint(earlier) and all(map(runs_its_file, earlier.values())):
        sys.modules.update(earlier)
    finder = import_from_source(folders)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        new = sys.modules.keys() - _caller_modules
        imported = (name for name in new if isinstance(_attribute(sys.modules[name], "__loader__"), _SourceLoader))
        packages = {name.partition(".")[0] for name in imported} - _caller_modules
        _hidden[tuple(folders)] = {name: sys.modules.pop(name) for name in new if name.partition(".")[0] in packages}
        _caller_modules.clear()
        vars(held).clear()


def _attribute(module: Any, name: str) -> Any:
    """Read a module's attribute without triggering the imports of a lazy module."""
    return getattr(module, "__dict__", {}).get(name)


def imported_by_caller(module: str) -> bool:
    return module in _caller_modules


def runs_its_file(module: ModuleType) -> bool:
    """Return False if the module's file was edited or removed after the module was imported."""
    file, loader = _attribute(module, "__file__"), _attribute(module, "__loader__")
    if not isinstance(loader, SourceFileLoader):
        return True
    if not Path(file).is_file():
        return False
    content = Path(file).read_bytes()
    if isinstance(loader, _SourceLoader):
        return loader.content == content
    if _first_seen.get(module.__name__, [None])[0] is not module.__spec__:  # `importlib.reload` makes a new spec.
        _first_seen[module.__name__] = module.__spec__, content
    return _first_seen[module.__name__][1] == content and _functions_match(module, content)


def _functions_match(module: ModuleType, content: bytes) -> bool:
    """Return whether each function and method of the module is what its source compiles to."""
    try:
        compiled = [compile(content, str(module.__file__), "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return False
    for code in compiled:  # The list grows as nested functions are found.
        compiled += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    members = list(vars(module).values())
    members += [member for kind in members if inspect.isclass(kind) for member in vars(kind).values()]
    loaded = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    codes = [function.__code__ for function in loaded if inspect.isfunction(function)]
    return all(code in compiled for code in codes if code.co_filename == module.__file__)


def name_of(target: Callable[..., Any]) -> str:
    """Return a dotted name under which a config finds this class or function, until the call ends."""
    if _has_file(target):
        return f"{target.__module__}.{target.__qualname__}"
    name = target.__name__ if target.__name__.isidentifier() else "function"
    while getattr(held, name, target) is not target:
        name += "_"
    setattr(held, name, target)
    return _HELD_PREFIX + name


def _has_file(target: Callable[..., Any]) -> bool:
    if target.__module__ == "__main__" or not _attribute(sys.modules.get(target.__module__), "__file__"):
        return False
    try:
        inspect.getsource(target)
        return pkgutil.resolve_name(f"{target.__module__}:{target.__qualname__}") is target
    except (OSError, TypeError, ValueError, AttributeError):
        return False


def is_held(target: Callable[..., Any]) -> bool:
    return any(target is other for other in vars(held).values())


def held_names() -> list[str]:
    return list(vars(held))


def pack_caller_state(modules: Collection[str], folders: Sequence[str]) -> bytes | None:
    """Pickle the held classes, and these modules of the caller, with their code and variables.

    Return None if they refer to something that cannot leave this process, such as a lock or an open file.
    """
    if not (held_names() or modules):
        return b""
    import cloudpickle

    finder = _SourceFinder(folders)
    files = {name: _attribute(sys.modules.get(name), "__file__") or "" for name in _caller_modules - {"__main__"}}
    sent = {name: sys.modules[name] for name in sorted(modules) if files[name].endswith(".py")}
    # A held class may use any other module of the user's.
    nearby = [name for name, file in files.items() if file.endswith(".py") and finder.covers(file)]
    by_value = {sys.modules[name] for name in (*sent, *nearby) if not is_builtin(name)}
    with contextlib.ExitStack() as stack:
        try:
            for module in by_value:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return cloudpickle.dumps((vars(held), sent))
        except Exception:  # Pickling runs the objects' own code.
            return None


def unpack_caller_state(content: bytes) -> None:
    """Install in a worker what its own parent packed."""
    if not content:
        return
    import cloudpickle

    try:
        classes, modules = cloudpickle.loads(content)
    except Exception as error:  # Unpickling runs the objects' own code.
        raise PointError(
            f"your classes cannot be sent to a worker ({one_line(error)[:200]}); name them in a YAML file without "
            "importing them, or set runtime.workers=1 runtime.overlap=false"
        ) from error
    vars(held).update(classes)
    sys.modules.update(modules)
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(importlib.import_module(parent), child, module)
