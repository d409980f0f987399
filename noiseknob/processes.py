"""Child processes: how they are started, share work, and end with their parent."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import platform
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, TypeVar

from noiseknob.errors import PointError, UserError, error_summary, user_location

T = TypeVar("T")
# A terminal or SLURM sends these to every process. Only the parent handles them, and it then ends its children.
_PARENT_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]
_MAX_PROCESSES = 16  # For `on_all_cores`. A login node has many more cores, and other users.
_ROWS_PER_PROCESS = 500  # Fewer rows take less time than starting a process.
_ROWS_AT_ONCE = 125


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> None:
    """Collect networks that are no longer used, and give their GPU memory back."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel. The page faults would take up to half of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # From malloc.h.
        for option, value in ((trim_threshold, 2**30), (mmap_threshold, 2**28), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def exit_with(pid: int) -> None:
    """End this process as soon as the process `pid` has ended, even if that one was killed."""

    def watch() -> None:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            other = psutil.Process(pid)
            while other.is_running() and other.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class ChildDied(PointError):
    """A child process ended before it replied."""


class Child(contextlib.AbstractContextManager["Child"]):
    """A process that answers requests in order. It runs none of the caller's script, and ends with its parent.

    The functions must be picklable. They are pickled together, so methods of one object still share that object.

    Args:
        name: What to call the process in error messages.
        run: Maps a request to its reply.
        read: If given, it maps each request to the argument of `run`, on a background thread of the child.
        setup: If given, it is called in the child before the first request.
    """

    def __init__(
        self,
        name: str,
        run: Callable[[Any], Any],
        read: Callable[[Any], Any] | None = None,
        setup: Callable[[], None] | None = None,
    ) -> None:
        self.name, self.pending = name, 0
        # They go with the first request, so that starting several children does not wait for each one's imports.
        self._functions: bytes | None = pickle.dumps((run, read, setup))
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=(name, theirs, os.getpid()))
        with theirs, _signals_blocked(), _main_module_hidden():
            self.process.start()

    def send(self, request: Any) -> None:
        self.pending += 1
        with contextlib.suppress(ConnectionError):  # A dead child is reported by `receive`.
            if self._functions:
                self.pipe.send_bytes(self._functions)
                self._functions = None
            self.pipe.send(request)

    def receive(self) -> Any:
        """Wait for the next reply. Raise the exception that the child raised, or `ChildDied`."""
        self.pending -= 1
        try:
            reply = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            hint = ", as when memory runs out" if self.process.exitcode == -9 else ""
            raise ChildDied(f"{self.name} died (exit code {self.process.exitcode}{hint})") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def share_among(children: Sequence[Child], requests: Iterable[Any], in_flight: int = 1) -> Generator[Any, None, None]:
    """Send each request to the least busy child, and yield the replies in any order.

    After a failure no more requests are sent. Those in flight are finished before the failure is raised.
    """
    failures: list[Exception] = []

    def next_replies() -> Iterator[Any]:
        ready = wait([child.pipe for child in children if child.pending])
        for child in (child for child in children if child.pipe in ready):
            try:
                reply = child.receive()
            except Exception as error:
                failures.append(error)
            else:
                yield reply

    for request in requests:
        if all(child.pending == in_flight for child in children):
            yield from next_replies()
        if failures:
            break
        min(children, key=lambda child: child.pending).send(request)
    while any(child.pending for child in children):
        yield from next_replies()
    if failures:
        raise failures[0]


def on_all_cores(work: Callable[[range], T], count: int) -> list[T]:
    """Call the picklable `work` on consecutive parts of `range(count)`, and return the results in order."""
    parts = [range(start, min(start + _ROWS_AT_ONCE, count)) for start in range(0, count, _ROWS_AT_ONCE)]
    processes = min(cores(), _MAX_PROCESSES, count // _ROWS_PER_PROCESS)
    keep_freed_memory()
    if processes < 2:
        return list(map(work, parts))
    with contextlib.ExitStack() as stack:
        run = partial(_with_start, work)
        children = [stack.enter_context(Child("a process", run, setup=keep_freed_memory)) for _ in range(processes)]
        try:
            results = dict(share_among(children, parts, in_flight=2))
        except ChildDied:
            raise UserError("a process was killed, perhaps for lack of memory; run the command again") from None
    return [results[part.start] for part in parts]


def _with_start(work: Callable[[range], T], rows: range) -> tuple[int, T]:
    return rows.start, work(rows)


def _serve(name: str, pipe: Connection, parent: int) -> None:
    """Answer requests until the parent ends this process."""
    for number in _PARENT_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with(parent)
    waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive() -> None:
        with _exit_afterwards():
            while True:
                request = pipe.recv()
                waiting.put(_result_or_error(name, read, request) if read else request)

    with _exit_afterwards():
        run, read, setup = pickle.loads(pipe.recv_bytes())
        setup_error = _result_or_error(name, setup) if setup else None
        threading.Thread(target=receive, daemon=True).start()
        while True:
            request = waiting.get()
            error = setup_error or (request if isinstance(request, Exception) else None)
            pipe.send(error or _result_or_error(name, run, request))
            del request  # It may hold a batch of images.


def _result_or_error(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function. Return its exception, if any, in a form that can be pickled."""
    try:
        return function(*arguments)
    except (UserError, PointError) as error:
        return type(error)(str(error))
    except Exception as error:
        is_system_error = isinstance(error, OSError) and type(error).__module__ == "builtins"
        failure = error if is_system_error and not user_location(error) else PointError(error_summary(error))
        failure.add_note(f"In {name}:\n{traceback.format_exc()}")
        return failure


@contextlib.contextmanager
def _exit_afterwards() -> Iterator[None]:
    """End the process when the pipe closes or a model calls `sys.exit`, so that the parent is not left waiting."""
    try:
        yield
    finally:
        os._exit(1)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block the parent's signals. A child inherits the mask, which protects it until it can ignore them."""
    if os.name != "posix":
        yield
        return
    resource_tracker.ensure_running()  # Starting it clears the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENT_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Hide `__main__`, which a spawned child would import, running a script without a guard again."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
