"""Runs a sweep's points on this machine, one after another."""

import contextlib
import sys
import traceback
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from tqdm import tqdm

from noiseknob.errors import NotFinite, PointError, UserError, one_line
from noiseknob.execution.attempt import Attempt
from noiseknob.execution.batch import Batch, BatchResult
from noiseknob.execution.components import Components
from noiseknob.execution.placement import Placement, compile_warning
from noiseknob.execution.point import Point
from noiseknob.execution.pool import WorkerPool
from noiseknob.execution.preflight import Preflight
from noiseknob.files import write
from noiseknob.sweeps.sweep import PointSpec, Sweep


class _NotStored(Exception):
    pass


class Runner(contextlib.AbstractContextManager["Runner"]):
    """Workers and their networks live as long as the runner. For another command, give it new `components`."""

    def __init__(self) -> None:
        self.components = Components()
        self._pool: WorkerPool | None = None
        self._warned = ""  # The command that was last told of a failed compile.

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.close()

    def run(self, sweep: Sweep, points: Sequence[PointSpec], preflight: Preflight) -> bool:
        """Whether all points finished. One that fails leaves `error.txt`; bad input stops them all."""
        total, succeeded = sum(point.items for point in points), True
        with tqdm(
            total=total, unit="item", smoothing=0.1, mininterval=0.1 if sys.stderr.isatty() else 10, delay=0.5
        ) as bar:
            for spec in points:
                bar.set_description_str(sweep.label(spec), refresh=False)
                end = bar.n + spec.items
                try:
                    self._run_point(sweep, spec, preflight, bar)
                except Exception as error:
                    known = isinstance(error, UserError | PointError)
                    summary = one_line(error) if known else f"{type(error).__name__}: {one_line(error)}"
                    with contextlib.suppress(UserError):  # The disk may be what failed.
                        sweep.check_current()
                        write(sweep.point_folder(spec) / "error.txt", f"{summary}\n\n{traceback.format_exc()}")
                    if isinstance(error, UserError):
                        raise
                    succeeded = False
                    bar.update(end - bar.n)
        return succeeded

    def restore(self, sweep: Sweep, spec: PointSpec, precision: str) -> bool:
        """Writes a point's folder if the store holds all of it. Needs no device and no torch."""

        def refuse(batches: Iterable[Batch]) -> Generator[BatchResult, None, None]:
            if any(batches):
                raise _NotStored
            yield from ()

        with contextlib.suppress(_NotStored):
            Attempt(sweep, spec, Point(spec.config, self.components), precision, refuse, 1, 1).run()
            return True
        return False

    def _pool_for(self, placement: Placement) -> WorkerPool:
        if self._pool and self._pool.placement != placement:
            self._pool.close()
            self._pool = None
        self._pool = self._pool or WorkerPool(placement)
        return self._pool

    def _run_point(self, sweep: Sweep, spec: PointSpec, preflight: Preflight, bar: Any) -> None:
        point = Point(spec.config, self.components)
        if len(point.items.ids) != spec.items:
            raise UserError(
                f"the data set had {spec.items} items and now has {len(point.items.ids)}; run the command again"
            )
        placement, start = point.placement(), bar.n
        workers = len(placement.devices)

        def checked(batch: Batch) -> Batch:
            preflight.check()
            return batch._replace(remaining=(bar.total - bar.n) // workers)

        def work(batches: Iterable[Batch]) -> Generator[BatchResult, None, None]:
            with contextlib.closing(self._pool_for(placement).run(map(checked, batches), self.components)) as results:
                for result in results:
                    if self._warned != self.components.id and (warning := compile_warning(result.compile)):
                        tqdm.write(f"warning: {warning}", sys.stderr)
                        self._warned = self.components.id
                    yield result

        may_compile = point.runtime.compile is True or (point.runtime.compile == "auto" and placement.kind == "cuda")

        def attempt(precision: str) -> None:
            bar.update(start - bar.n)
            Attempt(sweep, spec, point, precision, work, point.batch_size(placement.kind), workers).run(
                bar.update, try_compile=may_compile and sweep.tries_compile(spec)
            )

        *finer, last = point.runtime.precisions(placement)
        for precision in finer:
            with contextlib.suppress(NotFinite):
                return attempt(precision)
        attempt(last)
