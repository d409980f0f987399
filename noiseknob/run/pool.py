"""The workers, one process for each device. A single worker that does not read ahead runs in the calling process."""

import os
import sys
import threading
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from noiseknob.files import digest
from noiseknob.plugins import imports
from noiseknob.processes import Child, share_among
from noiseknob.run.placement import Placement
from noiseknob.run.point import Components
from noiseknob.run.requests import Reply, Request
from noiseknob.run.worker import Worker


class WorkerPool:
    """Workers keep their model loaded from one command to the next, unless new workers would behave differently."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._worker: Worker | None = None  # The one in this process.
        self._children: list[Child] = []
        self._command = ""
        self._caller_state: bytes | None = b""
        self._inherited: Any = None  # What the children took from this process when they started.
        self._sources: dict[Path, str] = {}  # The hashes of the source files that they may have imported.

    def run(
        self, requests: Iterable[Request], components: Components, import_paths: Sequence[str]
    ) -> Generator[Reply, None, None]:
        """Yield the replies to one job's requests, in any order. Workers start when the first request exists."""
        requests = iter(requests)
        if (first := next(requests, None)) is None:
            return
        if components.id != self._command:
            self._begin_command(components, import_paths)
        if self._worker:
            self._worker.components = components
            yield from map(self._worker.run, map(self._worker.read, chain([first], requests)))
            return

        watched = first.job.store.watch.files
        sources = {path: hashed.digest for path, hashed in watched.items() if path.suffix == ".py"}
        if any(self._sources.get(path, content) != content for path, content in sources.items()):
            self.close()
        self._sources |= sources
        self._children = self._children or self._start(import_paths)
        try:
            yield from share_among(self._children, chain([first], requests), self.placement.in_flight)
        finally:
            if any(child.pending or not child.process.is_alive() for child in self._children):
                self.close()

    def close(self) -> None:
        for child in self._children:
            child.close()
        self._children, self._sources = [], {}

    def _begin_command(self, components: Components, import_paths: Sequence[str]) -> None:
        """Prepare the workers for a new command. Stop them if what they inherit from this process has changed."""
        self._command = components.id
        alone = len(self.placement.devices) == self.placement.in_flight == 1
        self._caller_state = None if alone else imports.pack_caller_state(components.caller_modules, import_paths)
        # A W&B agent changes its variables for each trial.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        inherited = Path.cwd(), list(sys.path), environment, digest(self._caller_state)
        if inherited != self._inherited:
            self.close()
        self._inherited = inherited
        if self._caller_state is not None:
            self._worker = None
        elif self._worker is None:
            self._worker = Worker(self.placement.devices[0], self.placement.threads)

    def _start(self, import_paths: Sequence[str]) -> list[Child]:
        setup = partial(_set_up_process, import_paths, self._caller_state or b"")
        workers = [Worker(device, self.placement.threads) for device in self.placement.devices]
        return [Child(f"worker {n} on {w.device}", w.run, w.read, setup) for n, w in enumerate(workers)]


def _set_up_process(import_paths: Sequence[str], caller_state: bytes) -> None:
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which would leak when this process is killed.
    imports.import_from_source(import_paths)
    imports.unpack_caller_state(caller_state)
