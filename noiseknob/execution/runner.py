"""Runs a sweep's points on this machine: finds what the store lacks, hands it to workers, writes each point."""

import contextlib
import json
import math
import sys
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from noiseknob.errors import NotFinite, PointError, UserError, one_line
from noiseknob.execution.placement import Crew
from noiseknob.execution.point import Point
from noiseknob.execution.pool import Workers
from noiseknob.execution.preflight import Preflight
from noiseknob.files import write
from noiseknob.plugins.build import Parts
from noiseknob.store.point_store import Done, Entry, Job, Records, Task
from noiseknob.sweeps.results import PointWriter
from noiseknob.sweeps.sweep import Frozen, Sweep


class Runner(contextlib.AbstractContextManager["Runner"]):
    """Models, workers and hashes live as long as the runner, across points and sweeps."""

    def __init__(self) -> None:
        self.parts = Parts()
        self._workers: Workers | None = None

    def __exit__(self, *_: object) -> None:
        if self._workers:
            self._workers.close()

    def run(self, sweep: Sweep, points: Sequence[Frozen], preflight: Preflight) -> bool:
        """Whether all points finished. One that fails leaves `error.txt`; bad input stops them all."""
        total, succeeded = sum(point.items for point in points), True
        with tqdm(
            total=total, unit="item", smoothing=0.1, mininterval=0.1 if sys.stderr.isatty() else 10, delay=0.5
        ) as bar:
            for frozen in points:
                bar.set_description_str(sweep.label(frozen), refresh=False)
                end = bar.n + frozen.items
                try:
                    self._run_point(sweep, frozen, preflight, bar)
                except Exception as error:
                    known = isinstance(error, UserError | PointError)
                    summary = one_line(error) if known else f"{type(error).__name__}: {one_line(error)}"
                    with contextlib.suppress(UserError):  # The disk may be what failed.
                        write(sweep.point_folder(frozen) / "error.txt", f"{summary}\n\n{traceback.format_exc()}")
                    if isinstance(error, UserError):
                        raise
                    succeeded = False
                    bar.update(end - bar.n)
        return succeeded

    def restore(self, sweep: Sweep, frozen: Frozen, precision: str) -> bool:
        """Writes a point's folder if the store holds all of it. Needs no device and no torch."""
        point = Point(frozen.config, self.parts)
        records = Records(self._job(sweep, point, precision, 1))
        with contextlib.ExitStack() as stack:
            if not all(records.finished(entry) for entry in self._entries(point)):
                return False
            writer = PointWriter(sweep.point_folder(frozen), frozen, point.items, stack)
            for entry in self._entries(point):
                if (done := records.finished(entry)) is None:
                    return False
                writer.add(done)
            writer.finish(point.controls, precision=precision, work={}, timing=_timing(records))
        return True

    def _job(self, sweep: Sweep, point: Point, precision: str, batch_size: int) -> Job:
        shelves = point.shelves(precision)
        return Job(
            uuid.uuid4().hex,
            point.config,
            sweep.store,
            shelves,
            precision,
            batch_size,
            point.hazes,
            bool(point.controls),
        )

    def _entries(self, point: Point) -> Iterator[Entry]:
        """Files are hashed as their turn comes, so that a large folder starts at once, and once in a sweep."""
        items, with_truth = point.items, point.reads_truth
        known: dict[str, Any] = self.parts.once(["keys", point.dataset_spec, with_truth], dict)
        for row, id_ in enumerate(items.ids):
            if id_ not in known:
                known[id_] = items.key("input", id_), items.key("truth", id_) if with_truth else None
            yield Entry(row, id_, *known[id_])

    def _crew(self, crew: Crew) -> Workers:
        if self._workers and self._workers.crew != crew:
            self._workers.close()
            self._workers = None
        self._workers = self._workers or Workers(crew, self.parts)
        return self._workers

    def _run_point(self, sweep: Sweep, frozen: Frozen, preflight: Preflight, bar: Any) -> None:
        point = Point(frozen.config, self.parts)
        if len(point.items.ids) != frozen.items:
            raise UserError(
                f"the data set had {frozen.items} items and now has {len(point.items.ids)}; run the command again"
            )
        crew, start = point.crew(), bar.n
        *finer, last = point.runtime.precisions(crew)
        for precision in finer:
            with contextlib.suppress(NotFinite):
                return self._attempt(sweep, frozen, point, precision, preflight, bar)
            bar.update(start - bar.n)
        self._attempt(sweep, frozen, point, last, preflight, bar)

    def _attempt(
        self, sweep: Sweep, frozen: Frozen, point: Point, precision: str, preflight: Preflight, bar: Any
    ) -> None:
        began, crew = time.monotonic(), point.crew()
        share = math.ceil(frozen.items / len(crew.devices))
        job = self._job(sweep, point, precision, min(point.batch_size(crew.kind), share))
        records, work, device = Records(job), Counter[str](), None

        with contextlib.ExitStack() as stack:
            writer = PointWriter(sweep.point_folder(frozen), frozen, point.items, stack)

            def take(done: Done) -> None:
                writer.add(done)
                bar.update()

            def tasks() -> Iterator[Task]:
                batch: list[Entry] = []
                for entry in self._entries(point):
                    preflight.check()
                    if done := records.finished(entry):
                        take(done)
                    else:
                        batch.append(entry)
                    if batch and (len(batch) == job.batch_size or entry.row == frozen.items - 1):
                        yield Task(job, batch, (bar.total - bar.n) // len(crew.devices))
                        batch = []

            for outcome in stack.enter_context(contextlib.closing(self._crew(crew).run(tasks()))):
                work.update(outcome.work)
                device = outcome.device or device
                for done in outcome.done:
                    take(done)

            timing = _timing(records)
            if work["sampled"] > (timing or {}).get("items", 0):
                seconds = work["sampling_ms"] / 1000 / work["sampled"]
                timing = {"device": device, "seconds_per_item": seconds, "items": work["sampled"]}
                records["timings"].put({"sampling": json.dumps(timing).encode()})
            writer.finish(
                point.controls, precision=precision, work=+work, timing=timing, seconds=time.monotonic() - began
            )


def _timing(records: Records) -> Any:
    """How fast these samples were made, which a later sweep that finds them stored still wants to know."""
    return json.loads(records["timings"].get("sampling") or "null")
