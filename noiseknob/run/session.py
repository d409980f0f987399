"""The scope of one command or call from Python. Calls share a runner, so that the model stays loaded between them."""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.util import Finalize

from noiseknob.errors import ignore_needless_warnings
from noiseknob.plugins.imports import user_modules
from noiseknob.processes import free_memory
from noiseknob.run.point import Components
from noiseknob.run.runner import Runner

_lock = threading.RLock()  # Calls take turns, because each uses all devices and Hydra's state is global.
_runners: dict[int, Runner] = {}  # By process id, because a forked process must not use its parent's workers.


@contextlib.contextmanager
def command(import_paths: Sequence[str]) -> Iterator[Runner]:
    """Give a command a runner whose workers end with it. The user's modules are imported from `import_paths`."""
    with user_modules(import_paths), Runner() as runner:
        yield runner


@contextlib.contextmanager
def call(import_paths: Sequence[str]) -> Iterator[Runner]:
    """Give a call from Python the shared runner, and leave the caller's process as it was."""
    with _lock, process_restored(), user_modules(import_paths):
        if os.getpid() not in _runners:
            _runners[os.getpid()] = Runner()
            Finalize(None, _close, exitpriority=0)  # It runs at exit, before multiprocessing waits for its children.
        runner = _runners[os.getpid()]
        runner.components = Components()
        yield runner


def end() -> None:
    """Stop the shared runner's workers, and free its model."""
    with _lock:
        _close()
    free_memory()


def _close() -> None:
    if runner := _runners.pop(os.getpid(), None):
        runner.__exit__()


@contextlib.contextmanager
def process_restored() -> Iterator[None]:
    """Restore `sys.path`, the environment, the warning filters and torch's CPU generator after the block."""
    path, environment = list(sys.path), dict(os.environ)
    torch = sys.modules.get("torch")  # Building a network draws its initial weights from the global generator.
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
        ignore_needless_warnings()
        try:
            yield
        finally:
            sys.path[:] = path
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)
