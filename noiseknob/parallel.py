"""Shares light work on many images among the machine's cores."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

from noiseknob.errors import UserError
from noiseknob.machine import cores, exit_with_parent, keep_freed_memory

T = TypeVar("T")
_MAX_PROCESSES = 16  # A login node has many more cores, and other users.
_ROWS_PER_PROCESS = 250  # Fewer do not repay its start.
_ROWS_AT_ONCE = 125
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # A fork has the modules and the work already.
_work: Callable[[range], Any]


def _start(work: Callable[[range], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent(parent)
    keep_freed_memory()


def _do(rows: range) -> Any:
    return _work(rows)


def on_all_cores(work: Callable[[range], T], count: int) -> list[T]:
    """`work` on one stretch after another of `range(count)`. It must be picklable, and goes to each process once."""
    stretches = [range(start, min(start + _ROWS_AT_ONCE, count)) for start in range(0, count, _ROWS_AT_ONCE)]
    processes = min(cores(), _MAX_PROCESSES, count // _ROWS_PER_PROCESS)
    keep_freed_memory()
    if processes < 2:
        return list(map(work, stretches))
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context(_START_METHOD), _start, (work, os.getpid()))
    try:
        return list(pool.map(_do, stretches))
    except BrokenExecutor:
        raise UserError("a process was killed, perhaps for lack of memory; run the command again") from None
    finally:
        pool.shutdown(cancel_futures=True)
