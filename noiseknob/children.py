"""Starts a process that runs none of the caller's script, and that ends with its parent."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

# A terminal or SLURM sends these to every process. The parent alone answers them, and then ends its children.
_PARENTS_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


def start(function: Callable[..., Any], *arguments: Any) -> BaseProcess:
    process = multiprocessing.get_context("spawn").Process(target=_run, args=(function, *arguments))
    with _signals_blocked(), _main_hidden():
        process.start()
    return process


def _run(function: Callable[..., Any], *arguments: Any) -> None:
    for number in _PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    function(*arguments)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()  # Also returns when the parent is killed outright.
    os._exit(1)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child inherits the mask, which shields it until it can ignore the signals itself."""
    if os.name != "posix":
        yield
        return
    resource_tracker.ensure_running()  # Starting it clears the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENTS_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """A spawned child would import the main module, and so run a script that has no guard again."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
