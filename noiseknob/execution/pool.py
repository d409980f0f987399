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
from noiseknob.execution.placement import Crew
from noiseknob.execution.worker import Station
from noiseknob.plugins.build import Parts
from noiseknob.store.point_store import Outcome, Task

# A terminal or SLURM sends these to every process. The parent alone answers them, and then ends its workers.
_PARENTS_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


def _serve(station: Station, pipe: Connection) -> None:
    try:
        while True:
            task = pipe.recv()
            try:
                reply = station.run(task)
            except (UserError, PointError) as error:
                pipe.send(type(error)(str(error)))
            except Exception as error:
                failure = PointError(f"{type(error).__name__}: {one_line(error)}")
                failure.add_note(f"In the worker on {station.device}:\n{traceback.format_exc()}")
                pipe.send(failure)
            else:
                pipe.send(reply)
    finally:  # The parent is gone, or a model called sys.exit: no lane may be left waiting.
        os._exit(1)


def _work(device: str, threads: int, pipes: list[Connection]) -> None:
    for number in _PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    station = Station(device, threads)
    for pipe in pipes:
        threading.Thread(target=_serve, args=(station, pipe), daemon=True).start()
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()  # Also returns when the parent is killed outright.
    os._exit(1)


class Workers:
    def __init__(self, crew: Crew, parts: Parts) -> None:
        self.crew = crew
        alone = len(crew.devices) == crew.lanes == 1
        self._station = Station(crew.devices[0], crew.threads, parts) if alone else None
        self._lanes: dict[Any, tuple[int, BaseProcess]] = {}

    def _start(self) -> None:
        context, lanes = multiprocessing.get_context("spawn"), []
        # Children inherit the mask, which shields them until they can ignore the signals themselves.
        mask = getattr(signal, "pthread_sigmask", lambda how, signals: ())
        before = mask(getattr(signal, "SIG_BLOCK", 0), _PARENTS_SIGNALS)
        try:
            for number, device in enumerate(self.crew.devices):
                ours, theirs = zip(*(context.Pipe() for _ in range(self.crew.lanes)), strict=True)
                process = context.Process(target=_work, args=(device, self.crew.threads, theirs))
                process.start()
                self._lanes.update(dict.fromkeys(ours, (number, process)))
                lanes.append(ours)
                for pipe in theirs:
                    pipe.close()
        finally:
            mask(getattr(signal, "SIG_SETMASK", 0), before)
        # Every worker's first lane comes before any second one, so that a short job still uses every device.
        self._lanes = {pipe: self._lanes[pipe] for turn in zip(*lanes, strict=True) for pipe in turn}

    def close(self) -> None:
        for pipe, (_, process) in self._lanes.items():
            process.kill()
            process.join()
            pipe.close()
        self._lanes = {}

    def run(self, tasks: Iterable[Task]) -> Generator[Outcome, None, None]:
        """Outcomes in any order. After a failure, batches in flight are finished and stored before it is raised."""
        if self._station:
            yield from map(self._station.run, tasks)
            return
        busy: set[Any] = set()
        failures: list[Exception] = []
        try:
            for task in tasks:
                if not self._lanes:
                    self._start()
                if len(busy) == len(self._lanes):
                    yield from self._collect(busy, failures)
                if failures:
                    break
                lane = next(pipe for pipe in self._lanes if pipe not in busy)
                busy.add(lane)
                with contextlib.suppress(ConnectionError):  # A dead worker is noticed when its reply is awaited.
                    lane.send(task)
            while busy:
                yield from self._collect(busy, failures)
        finally:
            if busy or not all(process.is_alive() for _, process in self._lanes.values()):
                self.close()
        if failures:
            raise failures[0]

    def _collect(self, busy: set[Any], failures: list[Exception]) -> Iterator[Outcome]:
        ready: list[Any] = wait(busy)
        for lane in ready:
            busy.remove(lane)
            try:
                reply = lane.recv()
            except (EOFError, OSError):
                number, process = self._lanes[lane]
                process.join()
                hint = ", as when memory runs out" if process.exitcode == -9 else ""
                reply = PointError(
                    f"worker {number} on {self.crew.devices[number]} died (exit code {process.exitcode}{hint})"
                )
            if isinstance(reply, Exception):
                failures.append(reply)
            else:
                yield reply
