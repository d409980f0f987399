"""Worker processes, one for each device. A single worker that overlaps nothing runs in the calling process."""

import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Generator, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from tqdm import tqdm

from noiseknob import children
from noiseknob.errors import PointError, UserError, one_line
from noiseknob.execution.batch import Batch, BatchResult
from noiseknob.execution.components import Components
from noiseknob.execution.placement import Placement
from noiseknob.execution.worker import Worker
from noiseknob.files import stamp
from noiseknob.plugins import live
from noiseknob.plugins.build import code_named
from noiseknob.plugins.members import is_own
from noiseknob.plugins.source import imported_files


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


def _work(device: str, threads: int, pipes: list[Connection], live_classes: bytes) -> None:
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which would leak when this process is killed.
    live.unpack(live_classes)
    worker = Worker(device, threads)
    for pipe in pipes:
        threading.Thread(target=_serve, args=(worker, pipe)).start()
    threading.Event().wait()


class WorkerPool:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._worker: Worker | None = None  # The one in this process.
        self._pipes: dict[Any, tuple[int, BaseProcess]] = {}
        self._command = ""
        self._inherited: Any = None  # All that the worker processes took from this one when they started.
        self._sources: dict[Path, tuple[int, ...]] = {}  # The user's files that they may have imported since.
        self._live_classes: bytes | None = b""

    def _begin(self, command: str) -> None:
        """Workers stay from one command to the next, unless they would then differ from new ones."""
        self._command = command
        # A W&B agent changes its variables for each trial.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        inherited = Path.cwd(), list(sys.path), environment, live.names() and command
        edited = any(not path.exists() or stamp(path) != before for path, before in self._sources.items())
        if edited or inherited != self._inherited:
            self.close()
            self._sources = {}
        self._inherited = inherited
        alone = len(self.placement.devices) == self.placement.in_flight == 1
        self._live_classes = None if alone else live.packed()
        if self._live_classes is not None:
            self._worker = None
        elif self._worker is None:
            self._worker = Worker(self.placement.devices[0], self.placement.threads)

    def _note_sources(self, batch: Batch, components: Components) -> None:
        modules = [name.replace(":", ".").rpartition(".")[0] for name in code_named(batch.config) if not is_own(name)]
        if modules and components.first_time("sources", modules):
            self._sources = {path: stamp(path) for path in imported_files(modules).values()} | self._sources

    def _start(self) -> None:
        by_worker = []
        for number, device in enumerate(self.placement.devices):
            ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(self.placement.in_flight)), strict=True)
            process = children.start(_work, device, self.placement.threads, theirs, self._live_classes)
            self._pipes.update(dict.fromkeys(ours, (number, process)))
            by_worker.append(ours)
            for pipe in theirs:
                pipe.close()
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
        if components.id != self._command:
            self._begin(components.id)
        if self._worker:
            self._worker.components = components
            yield from map(self._worker.run, batches)
            return
        busy: set[Any] = set()
        failures: list[Exception] = []
        try:
            for batch in batches:
                self._note_sources(batch, components)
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
