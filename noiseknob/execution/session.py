"""Calls from Python share one runner, so that the network stays loaded, and leave the process as they found it."""

import contextlib
import gc
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.util import Finalize
from pathlib import Path

from noiseknob.execution.components import Components
from noiseknob.execution.runner import Runner
from noiseknob.plugins import live
from noiseknob.plugins.members import is_own
from noiseknob.quiet import ignore_needless_warnings

_lock = threading.RLock()  # Calls take turns: each has all the devices, and Hydra's state is global.
_runners: dict[int, Runner] = {}  # By process id, since a forked process must not use its parent's workers.
_imported: dict[str, str] = {}  # The user's modules that calls have imported, and the folders that they came from.


@contextlib.contextmanager
def call(import_paths: Sequence[str]) -> Iterator[Runner]:
    with _lock, _process_kept(), _modules_from(import_paths):
        if os.getpid() not in _runners:
            _runners[os.getpid()] = Runner()
            Finalize(None, _close, exitpriority=0)  # At exit, before multiprocessing waits for its children.
        runner = _runners[os.getpid()]
        runner.components = Components()
        try:
            yield runner
        finally:
            live.release()


def _close() -> None:
    if runner := _runners.pop(os.getpid(), None):
        runner.__exit__()


def end() -> None:
    with _lock:
        _close()
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _process_kept() -> Iterator[None]:
    path, environment = list(sys.path), dict(os.environ)
    torch = sys.modules.get("torch")  # Building a network draws its first weights from the global generator.
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
        ignore_needless_warnings()
        try:
            yield
        finally:
            sys.path[:] = path
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)


@contextlib.contextmanager
def _modules_from(folders: Sequence[str]) -> Iterator[None]:
    """Another config folder may have a module of the same name as the last one had."""
    for name in [name for name, folder in _imported.items() if folder not in folders]:
        sys.modules.pop(name, None)
        del _imported[name]
    importlib.invalidate_caches()  # A notebook may have just written the file.
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            if origin := next((folder for folder in folders if _lies_in(name, Path(folder))), None):
                _imported[name] = origin


def _lies_in(module: str, folder: Path) -> bool:
    top, file = module.partition(".")[0], getattr(sys.modules[module], "__dict__", {}).get("__file__") or ""
    return not is_own(module) and file.startswith((f"{folder / top}.py", f"{folder / top}{os.sep}"))
