"""Runs a sweep's points on this machine: sends workers what the store lacks, and writes each point's folder."""

import contextlib
import json
import math
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from noiseknob.analysis.rows import grouped
from noiseknob.errors import NotFinite, UserError, error_summary
from noiseknob.files import digest, write
from noiseknob.plugins.secrets import redact
from noiseknob.run.backends import SavedBackend
from noiseknob.run.controls import ControlSearch
from noiseknob.run.gallery import save_gallery
from noiseknob.run.keys import keys_of
from noiseknob.run.past import remember
from noiseknob.run.placement import Placement, compile_warning
from noiseknob.run.point import Components, Point
from noiseknob.run.pool import WorkerPool
from noiseknob.run.requests import Job, MakePredictions, Reply, Request, ScoreControls, ScoreItems, ScoreSet, TryCompile
from noiseknob.run.worker import stored_result
from noiseknob.store.keys import Item, score_key, set_score_key
from noiseknob.sweeps.folder import write_sweep_file
from noiseknob.sweeps.results import COMPILE_WORKS
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.sweeps.writer import ItemResult, PointWriter

Send = Callable[[Iterable[Request]], Generator[Reply, None, None]]
_HEAD_START_SECONDS = 1.0


class PointLauncher(Protocol):
    def launch(self, sweep: Sweep, runner: "Runner") -> None:
        """Run the sweep's points as jobs, and wait for them."""


_OVERFLOWED = "overflowed"  # Its key among a point's timings: this precision is not to be tried again.


class _NotStored(Exception):
    pass


def record_error(sweep: Sweep, spec: PointSpec, error: Exception) -> str:
    """Write a point's `error.txt`, and return its text: one line, and then the traceback."""
    text = redact(f"{error_summary(error)}\n\n{''.join(traceback.format_exception(error))}")
    with contextlib.suppress(UserError):  # The folder, or its disk, may be what failed.
        sweep.check_current()
        write(sweep.point_folder(spec) / "error.txt", text)
    return text


class Runner(contextlib.AbstractContextManager["Runner"]):
    """Owns the workers, which keep their model loaded. Give it new `components` for each command."""

    def __init__(self) -> None:
        self.components = Components()
        self._pool: WorkerPool | None = None

    def _warn_once(self, warning: str | None, topic: str) -> None:
        """Print a warning, unless this command has printed one on that topic."""
        if warning:
            self.components.once(lambda: tqdm.write(f"warning: {warning}", sys.stderr), "warning", topic)

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.close()

    def execute(self, sweep: Sweep, launcher: PointLauncher | None) -> None:
        """Freeze a checked sweep in the folder that the caller has claimed, and run its points."""
        with DataCheck([self.components.point(spec.config) for spec in sweep.points]) as data_check:
            write_sweep_file(sweep, lambda spec: keys_of(self.components.point(spec.config)).made_from())
            remember(sweep.folder)
            if launcher:
                launcher.launch(sweep, self)
            else:
                self.run(sweep, sweep.points, data_check)
        save_gallery(sweep, self.components)

    def run(self, sweep: Sweep, specs: Sequence[PointSpec], data_check: "DataCheck") -> bool:
        """Run these points, and return whether all finished. A failure leaves `error.txt`; bad input stops all."""
        total, succeeded = sum(spec.items for spec in specs), True
        interval = 0.1 if sys.stderr.isatty() else 10
        with tqdm(total=total, unit="item", smoothing=0.1, mininterval=interval, delay=0.5) as bar:
            for spec in specs:
                bar.set_description_str(sweep.label(spec), refresh=False)
                end = bar.n + spec.items
                try:
                    self._run_point(sweep, spec, data_check, bar)
                except Exception as error:
                    record_error(sweep, spec, error)
                    if isinstance(error, UserError):
                        raise
                    succeeded = False
                    bar.update(end - bar.n)
        return succeeded

    def restore(self, sweep: Sweep, spec: PointSpec, precision: str) -> bool:
        """Write a point's folder if the store holds all of it, and return whether it did. It imports no torch."""

        def refuse(requests: Iterable[Request]) -> Generator[Reply, None, None]:
            if any(requests):
                raise _NotStored
            yield from ()

        with contextlib.suppress(_NotStored):
            PointRun(sweep, spec, self.components.point(spec.config), precision, refuse).run()
            return True
        return False

    def _run_point(self, sweep: Sweep, spec: PointSpec, data_check: "DataCheck", bar: Any) -> None:
        """Run one point on the workers. If its values overflow, run it again in the next precision."""
        point = self.components.point(spec.config)
        if len(point.items.ids) != spec.items:
            raise UserError(
                f"the data set had {spec.items} items and now has {len(point.items.ids)}; run the command again"
            )
        placement, start = point.placement(), bar.n

        def checked(request: Request) -> Request:
            data_check.raise_error()
            if isinstance(request, ScoreItems | MakePredictions):
                request.remaining = (bar.total - bar.n) // len(placement.devices)
            return request

        def send(requests: Iterable[Request]) -> Generator[Reply, None, None]:
            replies = self._pool_for(placement).run(map(checked, requests), self.components, sweep.import_paths)
            with contextlib.closing(replies):
                for reply in replies:
                    self._warn_once(compile_warning(reply.compile), "compile")
                    yield reply

        self._warn_once(placement.gpus.problem and f"running on the CPU, because {placement.gpus.problem}", "gpus")
        precisions = point.precisions(placement)
        overflowed: set[str] = self.components.once(set, "overflowed", point.config["model"])
        for precision in precisions:
            bar.update(start - bar.n)
            run = PointRun(sweep, spec, point, precision, send, placement)
            store, is_last = run.job.store, precision == precisions[-1]
            if precision == "float32" and not placement.gpus.have_bfloat16 and point.runtime.precision != precision:
                self._warn_once("this GPU has no bfloat16, so the model runs in float32, which is slower", "bfloat16")
            # After one point has overflowed, the model's other points do not load it again in that precision.
            has_samples = store[point.backend.stages[-1].name].folder.exists()
            if is_last or not (_OVERFLOWED in store["timings"] or (precision in overflowed and not has_samples)):
                try:
                    return run.run(bar.update)
                except NotFinite:
                    if is_last:
                        raise
            overflowed.add(precision)
            store["timings"].put({_OVERFLOWED: b"1"})

    def _pool_for(self, placement: Placement) -> WorkerPool:
        if self._pool and self._pool.placement != placement:
            self._pool.close()
            self._pool = None
        self._pool = self._pool or WorkerPool(placement)
        return self._pool


class PointRun:
    """Runs one point at one precision. `send` hands requests to the workers of `placement`, and yields replies."""

    def __init__(
        self,
        sweep: Sweep,
        spec: PointSpec,
        point: Point,
        precision: str,
        send: Send,
        placement: Placement | None = None,
    ) -> None:
        self.sweep, self.spec, self.point, self._send, self._placement = sweep, spec, point, send, placement
        batch_size = point.batch_size(placement.kind) if placement else 1
        items_per_worker = math.ceil(spec.items / (len(placement.devices) if placement else 1))
        self._items_per_batch = min(batch_size, items_per_worker)
        model = keys_of(point).model
        self.job = Job(
            point.components.id,
            point.config,
            point.schedule,
            keys_of(point).store(sweep.store, precision),
            min(batch_size, items_per_worker * point.samples_per_item),
            digest([model.key(), model.fingerprint]),
            digest(model.fingerprint),
            keys_of(point).earlier.trusted_code(),
            placement is not None and point.scores_after_sampling(placement, precision),
        )
        self._work: Counter[str] = Counter()
        self._device: str | None = None
        self._compile: str | None = None

    def run(self, on_item: Callable[[], Any] = lambda: None) -> None:
        """Score every item, then the threshold control and the metrics over sets, and write the point's folder."""
        began, point, store = time.monotonic(), self.point, self.job.store
        search = ControlSearch(point, store, wanted=self.spec.has_controls)
        try:
            with PointWriter(self.sweep, self.spec, point.items.describe) as writer:

                def take(result: ItemResult) -> None:
                    writer.add(result)
                    on_item()

                if self.job.takes_turns:
                    self._make_predictions()
                self._score_items(take)
                if point.evaluator.check_scores:
                    point.evaluator.check_scores(writer.columns())
                self._search_controls(search)
                self._try_compile()
                writer.finish(
                    search.controls(),
                    self._set_scores(writer.features()) if point.evaluator.score_set else None,
                    precision=store.precision,
                    made_from=keys_of(point).made_from(),
                    timing=self._timing(),
                    compile=self._compile,
                    work=+self._work,
                    seconds=time.monotonic() - began,
                )
        finally:  # A failed point leaves caches behind too.
            for cache in (*store.caches.values(), *search.caches):
                cache.label(self.spec.choices.get("model") or self.spec.setting("model._target_"))

    def _make_predictions(self) -> None:
        """Have the workers store the predictions of all items that lack scores, before any is scored."""
        unscored = (item for item in self.point.each_item() if not stored_result(self.point, self.job.store, item))
        with self._replies(MakePredictions(self.job, items) for items in self._batches(unscored)) as replies:
            deque(replies, maxlen=0)
        self.job = self.job._replace(store=self.job.store.reopened())

    def _score_items(self, take: Callable[[ItemResult], None]) -> None:
        """Call `take` with each item's result, from the store or else from a worker."""

        def missing() -> Iterator[Item]:
            for item in self.point.each_item():
                if result := stored_result(self.point, self.job.store, item):
                    take(result)
                else:
                    yield item

        with self._replies(ScoreItems(self.job, items) for items in self._batches(missing())) as replies:
            for results in replies:
                for result in results:
                    take(result)

    def _search_controls(self, search: ControlSearch) -> None:
        """Score every item under each round of the search, from the store or else on a worker."""

        def missing() -> Iterator[Item]:
            for item in self.point.each_item():
                key = score_key(item, self.point.selection.haze)
                scores = [found for control in search.round if (found := control.scores.get(key))]
                if len(scores) == len(search.round):
                    search.add(item, scores)
                else:
                    yield item

        while search.next_round():
            job = self.job._replace(store=self.job.store.reopened())  # Other workers have stored samples since.
            with self._replies(
                ScoreControls(job, items, search.round) for items in self._batches(missing())
            ) as replies:
                for scores_by_item in replies:
                    for item, scores in scores_by_item.items():
                        search.add(item, scores)

    def _try_compile(self) -> None:
        """Find out for `experiment=verify` whether a long run will compile, even if all its samples are stored."""
        setting = self.point.runtime.compile
        never_compiles = not setting or (setting == "auto" and self._placement and self._placement.kind != "cuda")
        if self.spec.tries_compile and not never_compiles:
            (reply,) = self._send([TryCompile(self.job, next(self.point.each_item()))])
            self._compile = reply.compile

    def _set_scores(self, features: NDArray[np.float32]) -> bytes:
        reference, cache = digest(self.point.evaluator.reference_key()), self.job.store["scores"]
        key = set_score_key(features, reference)
        if (scores := cache.get(key)) is None:
            (reply,) = self._send([ScoreSet(self.job, features, reference)])
            scores = reply.value
            cache.put({key: scores})
        return scores

    def _batches(self, items: Iterator[Item]) -> Iterator[list[Item]]:
        while batch := list(islice(items, self._items_per_batch)):
            yield batch

    @contextlib.contextmanager
    def _replies(self, requests: Iterable[Request]) -> Iterator[Iterator[Any]]:
        """Send the requests, and give the values of their replies. Workers still busy afterwards are stopped."""
        with contextlib.closing(self._send(requests)) as replies:
            yield map(self._record, replies)

    def _record(self, reply: Reply) -> Any:
        self._work.update(reply.work)
        self._device = reply.device or self._device
        if self._compile in (None, COMPILE_WORKS):  # One worker's failure outweighs the others' success.
            self._compile = reply.compile or self._compile
        return reply.value

    def _timing(self) -> Any:
        """Return how fast the samples were made. It is stored, for a later sweep that finds the samples stored."""
        cache = self.job.store["timings"]
        timings = [json.loads(timing) for timing in cache.values("sampling")]
        count, milliseconds = self._work.pop("timed", 0), self._work["sampling_ms"]
        if self._work["sampled"] > max((timing["items"] for timing in timings), default=0):
            timings.append({"device": self._device, "seconds_per_item": milliseconds / 1000 / count, "items": count})
            cache.put({"sampling": json.dumps(timings[-1]).encode()})
        return max(timings, key=lambda timing: timing["items"], default=None)


class DataCheck:
    """Reads every input and label once on a background thread, so that a bad file is found ahead of the sampler.

    A small data set is read before any sampling. Only data sets with a `check` method, which live in files, are read.
    """

    def __init__(self, points: Sequence[Point]) -> None:
        self._points = grouped((point for point in points if point.dataset.check), lambda point: id(point.items))
        self._error: UserError | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._read, daemon=True)

    def _read(self) -> None:
        """Read every input, ground truth and saved prediction, and keep the first error."""
        try:
            for points in self._points:
                truths = {point.evaluator: point.truth for point in points if point.reads_truth}
                saved = {point.backend for point in points if isinstance(point.backend, SavedBackend)}
                for id_ in points[0].items.ids:
                    if self._stopped:
                        return
                    source = points[0].dataset.input(id_)
                    for read_truth in truths.values():
                        read_truth(id_)
                    for backend in saved:
                        backend.read(id_, source)
        except UserError as error:
            self._error = error
        except Exception:  # A bug in a user's data set. The worker that reads the item reports it.
            return

    def finish(self) -> None:
        """Wait until every file has been read, and raise the error of the first bad one."""
        self._thread.join()
        self.raise_error()

    def raise_error(self) -> None:
        """Raise the error of the first bad file, if one has been found."""
        if self._error:
            raise self._error

    def __enter__(self) -> "DataCheck":
        self._thread.start()
        self._thread.join(_HEAD_START_SECONDS)
        self.raise_error()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self._thread.join()
