"""Shares light work on many images among the machine's cores."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import joblib

from noiseknob.machine import cores, keep_freed_memory

T = TypeVar("T")
_MAX_PROCESSES = 16  # A login node has many more cores, and other users.
_CALLS_PER_PROCESS = 250  # Fewer do not repay its start.


def on_all_cores(function: Callable[..., T], calls: Iterable[tuple[Any, ...]], count: int) -> list[T]:
    """Results in order. Paths must be absolute, since processes are kept for the next call."""
    processes = min(cores(), _MAX_PROCESSES, count // _CALLS_PER_PROCESS) or 1
    keep_freed_memory()
    pool = joblib.Parallel(processes, max_nbytes=None, initializer=keep_freed_memory)
    return pool(joblib.delayed(function)(*call) for call in calls)
