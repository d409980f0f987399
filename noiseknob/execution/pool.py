"""Worker processes, one for each device. A single worker that overlaps nothing runs in the calling process."""

import contextlib
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Generator, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from noiseknob.errors import PointError, UserError, one_line
from noiseknob.execution.batch import Batch, BatchResult
from noiseknob.execution.components import Components
from noiseknob.execution.placement import Placement
from noiseknob.execution.worker import Worker

# A terminal or SLURM sends these to every process. The parent alone answers them, and then ends its workers.
_PARENTS_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


def _serve(worker: Worker, pipe: Connection) -> None:
    try:
        while True:
            batch = pipe.recv()
            try:
                reply = worker.run(batch)
            except (UserError, PointError) as error:
                pipe.send(type(error)(str(error)))
            except Exception as error:
                failure = PointError(f"{type(error).__name__}: {one_line(error)}")
                failure.add_note(f"In the worker on {worker.device}:\n{traceback.format_exc()}")
                pipe.send(failure)
            else:
                pipe.send(reply)
    finally:  # The parent is gone, or a model called sys.exit: no pipe may be left waiting.
        os._exit(1)


def _work(device: str, threads: int, pipes: list[Connection]) -> None:
    for number in _PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    worker = Worker(device, threads)
    for pipe in pipes:
        threading.Thread(target=_serve, args=(worker, pipe), daemon=True).start()
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()  # Also returns when the parent is killed outright.
    os._exit(1)


class WorkerPool:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        alone = len(placement.devices) == placement.in_flight == 1
        self._worker = Worker(placement.devices[0], placement.threads) if alone else None
        self._pipes: dict[Any, tuple[int, BaseProcess]] = {}

    def _start(self) -> None:
        context, by_worker = multiprocessing.get_context("spawn"), []
        # Children inherit the mask, which shields them until they can ignore the signals themselves.
        mask = getattr(signal, "pthread_sigmask", lambda how, signals: ())
        before = mask(getattr(signal, "SIG_BLOCK", 0), _PARENTS_SIGNALS)
        try:
            for number, device in enumerate(self.placement.devices):
                ours, theirs = zip(*(context.Pipe() for _ in range(self.placement.in_flight)), strict=True)
                process = context.Process(target=_work, args=(device, self.placement.threads, theirs))
                process.start()
                self._pipes.update(dict.fromkeys(ours, (number, process)))
                by_worker.append(ours)
                for pipe in theirs:
                    pipe.close()
        finally:
            mask(getattr(signal, "SIG_SETMASK", 0), before)
        # Every worker's first pipe comes before any second one, so that a short job still uses every device.
        self._pipes = {pipe: self._pipes[pipe] for turn in zip(*by_worker, strict=True) for pipe in turn}

    def close(self) -> None:
        for pipe, (_, process) in self._pipes.items():
            process.kill()
            process.join()
            pipe.close()
        self._pipes = {}

    def run(self, batches: Iterable[Batch], components: Components) -> Generator[BatchResult, None, None]:
        """Results in any order. After a failure, batches in flight are finished and stored before it is raised."""
        if self._worker:
            self._worker.components = components
            yield from map(self._worker.run, batches)
            return
        busy: set[Any] = set()
        failures: list[Exception] = []
        try:
            for batch in batches:
                if not self._pipes:
                    self._start()
                if len(busy) == len(self._pipes):
                    yield from self._collect(busy, failures)
                if failures:
                    break
                idle = next(pipe for pipe in self._pipes if pipe not in busy)
                busy.add(idle)
                with contextlib.suppress(ConnectionError):  # A dead worker is noticed when its reply is awaited.
                    idle.send(batch)
            while busy:
                yield from self._collect(busy, failures)
        finally:
            if busy or not all(process.is_alive() for _, process in self._pipes.values()):
                self.close()
        if failures:
            raise failures[0]

    def _collect(self, busy: set[Any], failures: list[Exception]) -> Iterator[BatchResult]:
        ready: list[Any] = wait(busy)
        for pipe in ready:
            busy.remove(pipe)
            try:
                reply = pipe.recv()
            except (EOFError, OSError):
                number, process = self._pipes[pipe]
                process.join()
                hint = ", as when memory runs out" if process.exitcode == -9 else ""
                reply = PointError(
                    f"worker {number} on {self.placement.devices[number]} died (exit code {process.exitcode}{hint})"
                )
            if isinstance(reply, Exception):
                failures.append(reply)
            else:
                yield reply
