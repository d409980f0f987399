"""Reads every input and label once, so that a bad file is found ahead of the sampler rather than hours later."""

import threading
from collections.abc import Sequence

from noiseknob.errors import UserError
from noiseknob.execution.point import Point

_HEAD_START_SECONDS = 1.0


class Preflight:
    """Small data sets are read before any sampling; the rest of a large one is read beside it."""

    def __init__(self, points: Sequence[Point]) -> None:
        # Data sets with a `check` are the ones that live in files.
        self._work = dict.fromkeys((p.items, p.reads_truth) for p in points if p.items.dataset.check)
        self._error: UserError | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._read, daemon=True)

    def _read(self) -> None:
        try:
            for items, with_truth in self._work:
                for id_ in items.ids:
                    if self._stopped:
                        return
                    items.input(id_)
                    if with_truth:
                        items.dataset.truth(id_)
        except UserError as error:
            self._error = error

    def check(self) -> None:
        if self._error:
            raise self._error

    def __enter__(self) -> "Preflight":
        self._thread.start()
        self._thread.join(_HEAD_START_SECONDS)
        self.check()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self._thread.join()
