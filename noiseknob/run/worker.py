"""A worker runs the stages on one batch of items after another: encode, sample, decode, merge and score."""

import contextlib
import copy
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.errors import PointError, UserError, user_location
from noiseknob.files import changed_error, digest
from noiseknob.plugins.members import is_builtin
from noiseknob.processes import free_memory, keep_freed_memory
from noiseknob.run.backends import Results, Stage
from noiseknob.run.point import Components, Point
from noiseknob.run.requests import (
    Control,
    Job,
    MakePredictions,
    Reply,
    Request,
    SamplingOptions,
    ScoreControls,
    ScoreItems,
    ScoreSet,
    TryCompile,
)
from noiseknob.stats.metrics import SetScore
from noiseknob.store import codec
from noiseknob.store.cache import Cache, EvaluatorCache, PointStore
from noiseknob.store.keys import Item, Sample, sample_key, score_key
from noiseknob.sweeps.writer import ItemResult
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.prediction import Prediction

if TYPE_CHECKING:
    from noiseknob.run.engine import Engine

_READ_AHEAD_BYTES = 2**27  # Of one batch's input images and ground truth. The rest is read when it is needed.


def stored_scores(point: Point, store: PointStore, item: Item) -> bytes | None:
    """Return an item's stored scores, unless the evaluator rejects them."""
    still_good = point.evaluator.still_good
    key = score_key(item, point.selection.haze)
    return store["scores"].get(key, lambda scores: not still_good or still_good(json.loads(scores)))


def stored_result(point: Point, store: PointStore, item: Item) -> ItemResult | None:
    """Return an item's prediction and scores, if the store holds both."""
    if (scores := stored_scores(point, store, item)) is None:
        return None
    prediction = store[_stages(point)[-1].name].get(sample_key(Sample(item, point.selection.haze)))
    return None if prediction is None else _item_result(item, prediction, scores)


def stored_stages(point: Point, store: PointStore, item: Item) -> tuple[bool, bool]:
    """Return whether the store lists all that an item needs sampled, and its scores. No file's content is read."""
    predictions = _predictions_to_score(point, item)

    def has_all(stage: Stage) -> bool:
        wanted = (
            predictions if stage.name == "ensembles" else [m for first in predictions for m in _members(point, first)]
        )
        return all(sample_key(sample) in store[stage.name] for sample in wanted)

    sampled = any(has_all(stage) for stage in _stages(point) if stage.name != "encodings")
    return sampled, sampled and score_key(item, point.selection.haze) in store["scores"]


def _item_result(item: Item, prediction: bytes, scores: bytes) -> ItemResult:
    output, confidence = codec.split_prediction(prediction)
    return ItemResult(item, output, scores, confidence)


def _stages(point: Point) -> list[Stage]:
    """Return the stages from an input to a prediction."""
    if point.sampler.ensemble == 1:
        return list(point.backend.stages)
    # Compact outputs lack what a merge needs, so the merge then takes the place of the stage that stores them.
    stages = point.backend.stages[:-1] if point.compacts else point.backend.stages
    return [*stages, Stage("ensembles", "merged", _merge, needs=partial(_members, point))]


def _members(point: Point, first: Sample) -> list[Sample]:
    return [first._replace(number=first.number + n) for n in range(point.sampler.ensemble)]


def _merge(batch: "Batch", firsts: Sequence[Sample], previous: Results) -> Iterator[Results]:
    """Merge the outputs of each ensemble's members into one prediction. Members that were blanked have no vote."""
    point, predictions = batch.point, {}
    members = [member for first in firsts for member in _members(point, first)]
    if point.compacts:
        made = chain.from_iterable(point.backend.outputs(batch, members, previous))
        outputs = (None if output is None else batch.checked_output(output) for _, output in made)
        batch.reply.work[point.backend.stages[-1].counter] += len(members)
    else:
        outputs = (codec.unpack(previous[member]) if previous[member] else None for member in members)
    for first in firsts:
        voters = (output for output in islice(outputs, point.sampler.ensemble) if output is not None)
        predictions[first] = batch.pack(_merged(point, voters), "its task's merge()")
    yield predictions


def _merged(point: Point, outputs: Iterator[NDArray[Any]]) -> NDArray[Any] | Prediction | None:
    """Return the task's merge of these outputs, or None if there are none."""
    if (first := next(outputs, None)) is None:
        return None
    if not point.task.implements("compact"):
        return point.task.merge([first, *outputs], **point.merge_settings)
    with _output_errors(point, "its decode()"):
        merged = point.task.merge(chain([first], outputs), **point.merge_settings)
    deque(outputs, maxlen=0)  # Members that the merge did not take must not go to the next item.
    return merged


@contextlib.contextmanager
def _output_errors(point: Point, source: str) -> Iterator[None]:
    """Convert a task's ValueError, which describes a valid output, into a UserError."""
    try:
        yield
    except ValueError as wanted:
        if user_location(wanted) and is_builtin(type(point.task).__module__):  # It comes from the model's own code.
            raise
        what = "the files under model.root must hold" if point.is_saved else f"{source} must return"
        raise UserError(f"the model gives {point.task.name}, so {what} {wanted}") from None


def _predictions_to_score(point: Point, item: Item) -> list[Sample]:
    """Return the first sample of each prediction that the evaluator needs. One without haze comes last."""
    numbers = range(0, point.samples_per_item, point.sampler.ensemble)
    clean = [Sample(item, 0.0)] if point.evaluator.needs_clean else []
    return [*(Sample(item, point.selection.haze, number) for number in numbers), *clean]


class Lookup(NamedTuple):
    """A stage, with what the store holds of the results that a batch needs from it."""

    stage: Stage
    found: dict[Sample, bytes]
    missing: list[Sample]


class Batch:
    """One request at work in a worker. It is the `backends.Context` of its stages."""

    def __init__(self, worker: "Worker", request: Request, point: Point, remember: EvaluatorCache) -> None:
        job = request.job
        self.worker, self.request, self.job, self.point, self.remember = worker, request, job, point, remember
        self.thresholds: Mapping[str, float] = point.thresholds
        remaining = (
            request.remaining * point.samples_per_item if isinstance(request, ScoreItems | MakePredictions) else 0
        )
        compile_ = isinstance(request, TryCompile) or point.runtime.compile
        self.options = SamplingOptions(job.schedule, point.sampler, job.batch_size, compile_, remaining)
        self.reply = Reply()
        self.lookups: list[Lookup] = []
        self.scores: dict[Item, bytes] = {}  # Those that the store holds.
        self._inputs: dict[Sample, Any] = {}
        self._last_input: dict[Sample, Any] = {}
        self._truths: dict[Item, Any] = {}

    def look_up(self, stages: Sequence[Stage], wanted: Sequence[Sample]) -> None:
        """Find what the store holds, from the last stage backwards, so that nothing is made that is not needed."""
        for stage in reversed(stages):
            cache, keys = self.job.store[stage.name], {sample: stage.key(sample) for sample in wanted}
            stored = {key: cache.get(key) for key in keys.values()}
            found = {sample: value for sample, key in keys.items() if (value := stored[key]) is not None}
            self.lookups.insert(0, Lookup(stage, found, [sample for sample in keys if sample not in found]))
            wanted = [needed for sample in self.lookups[0].missing for needed in stage.needs(sample)]

    def read_ahead(self, unscored: Sequence[Item]) -> None:
        """Read the inputs that the first stage needs, and these items' ground truth, within a limit on memory."""
        room = _READ_AHEAD_BYTES
        for sample in dict.fromkeys(sample._replace(number=0) for sample in self.lookups[0].missing):
            if room > 0:
                self._inputs[sample] = self.input(sample)
                room -= getattr(self._inputs[sample], "nbytes", 0)
        for item in unscored if self.point.evaluator.needs - {"image", "prompt"} else ():
            if room > 0 and item.truth_hash:
                truth = self._truths[item] = self._truth(item)
                room -= getattr(getattr(truth, "ids", truth), "nbytes", _READ_AHEAD_BYTES)

    def engine(self) -> "Engine":
        return self.worker.engine(self.point, self.job)

    def input(self, sample: Sample) -> Any:
        sample, dataset = sample._replace(number=0), self.point.dataset
        if sample in self._inputs:
            return self._inputs[sample]
        if sample not in self._last_input:  # An ensemble's members are decoded one after another.
            self._last_input = {sample: dataset.input(sample.item.id, sample.haze)}
            if dataset.input_hash(sample.item.id) != sample.item.input_hash:
                raise changed_error(f"the input of {sample.item.id}")
        return self._last_input[sample]

    def _truth(self, item: Item) -> Any:
        if item in self._truths:
            return self._truths.pop(item)
        if not self.point.evaluator.reads_truth:
            raise UserError("the evaluator has reads_truth=False, but reads case.truth; set it to True")
        truth = self.point.truth(item.id)
        if item.truth_hash is not None and self.point.dataset.truth_hash(item.id) != item.truth_hash:
            raise changed_error(f"the truth of {item.id}")
        return truth

    def checked_output(self, output: Any, source: str = "its decode()") -> NDArray[Any]:
        array = np.asarray(output)
        with _output_errors(self.point, source):
            if array.dtype.hasobject:
                raise ValueError("an array of numbers")
            self.point.task.check_output(array)
        return array

    def prediction(self, output: Any, source: str = "its decode()") -> Prediction:
        """Check an output, and return the part of it that is stored and scored."""
        if isinstance(output, Prediction):
            return output._replace(output=self.checked_output(output.output, source))
        array = self.checked_output(output, source)
        with _output_errors(self.point, source):
            return self.point.task.compact(array) if self.point.compacts else Prediction(array)

    def pack(self, output: Any, source: str = "its decode()") -> bytes:
        if output is None:
            return codec.pack(None)
        array, confidence = self.prediction(output, source)
        return codec.pack_prediction(codec.pack(array, self.point.task.holds_ids), confidence)

    def record_time(self, samples: int, seconds: float) -> None:
        self.reply.work.update(timed=samples, sampling_ms=round(1000 * seconds))
        self.reply.device, self.reply.compile = self.engine().name, self.engine().compiler.outcome

    def case(self, item: Item, arrays: Sequence[Any]) -> Case:
        """Return an item's case, given the predictions of `_predictions_to_score`."""
        point = self.point
        outputs, clean = (arrays[:-1], arrays[-1]) if point.evaluator.needs_clean else (arrays, None)
        read_input = partial(point.dataset.input, item.id, point.selection.haze)
        read_truth = partial(self._truth, item)
        return Case(item.id, outputs[0], clean, self.remember, read_input, read_truth, outputs, point.dataset_info)


class Worker:
    """What one process keeps from batch to batch: the loaded model, and the open caches of the current job.

    `read` may run on a background thread while `run` works on the previous batch.
    """

    def __init__(self, device: str, threads: int) -> None:
        self.device, self.threads = device, threads
        self.components = Components()
        self._job: tuple[Job, EvaluatorCache] | None = None
        self._engine: tuple[Any, Engine] | None = None

    def read(self, request: Request) -> Batch:
        """Look a request up in the store, and read the files that it will need."""
        if self.components.id != request.job.command:
            self.components = Components(request.job.command)
        if self._job is None or self._job[0].store.id != request.job.store.id:
            self._job = request.job, EvaluatorCache(request.job.store, request.job.earlier_code)
        request.job, remember = self._job
        point = self.components.point(request.job.config)
        batch, haze = Batch(self, request, point, remember), point.selection.haze
        match request:
            case ScoreItems(job, items):
                batch.scores = {item: found for item in items if (found := stored_scores(point, job.store, item))}
                unscored = [item for item in items if item not in batch.scores]
                to_score = [sample for item in unscored for sample in _predictions_to_score(point, item)]
                batch.look_up(_stages(point), [*(Sample(item, haze) for item in batch.scores), *to_score])
                batch.read_ahead(unscored)
            case MakePredictions(_, items):
                batch.look_up(_stages(point), [each for item in items for each in _predictions_to_score(point, item)])
                batch.read_ahead([])
            case ScoreControls(_, items):
                batch.look_up(_up_to_samples(point), [Sample(item, haze) for item in items])
                batch.read_ahead(items)
            case TryCompile(_, item):
                batch.look_up(_up_to_samples(point)[:-1], [Sample(item, haze)])
        return batch

    def run(self, batch: Batch) -> Reply:
        """Run each stage in turn on what the store lacks, and answer the batch's request."""
        if self.device == "cpu":
            keep_freed_memory()
        self._load_evaluator(batch)
        with _BackgroundWriter() as writer:
            results: dict[Sample, bytes] = {}
            for stage, found, missing in batch.lookups:
                results = found | _compute(batch, stage, missing, results, writer)
            match batch.request:
                case ScoreItems(_, items):
                    batch.reply.value = _score_items(batch, items, results, writer)
                case ScoreControls(_, items, controls):
                    batch.reply.value = _score_controls(batch, items, controls, results, writer)
                case ScoreSet(_, features, reference):
                    batch.reply.value = _score_set(batch, features, reference)
                case TryCompile(_, item):
                    sample = Sample(item, batch.point.selection.haze)
                    list(_up_to_samples(batch.point)[-1].compute(batch, [sample], results))
        return batch.reply

    def _load_evaluator(self, batch: Batch) -> None:
        """Load the evaluator's network. If it takes turns with the model, keep only the one that this batch needs."""
        point, job = batch.point, batch.job

        def prepare() -> None:
            if job.takes_turns:
                self._unload_engine()
            point.components.prepare(point.evaluator, self.device, job.store.watch)

        if isinstance(batch.request, MakePredictions):
            point.components.once(prepare, "tried", point.evaluator_spec)  # A judge must fail before any sampling.
            point.components.release_evaluators()
        else:
            prepare()

    def _unload_engine(self) -> None:
        if self._engine:
            self._engine = None
            free_memory()

    def engine(self, point: Point, job: Job) -> "Engine":
        """Return the job's engine. It is loaded on first use, so that stored work needs neither torch nor weights."""
        wanted = job.config["model"], job.model_key, job.store.precision, point.runtime.offload
        if self._engine and self._engine[0] != wanted:
            self._unload_engine()
        if self._engine is None:
            try:
                engine = point.backend.load(self.device, job.store.precision, self.threads, point.runtime.offload)
            finally:  # If a half-written file did not load, this says why.
                _check_loaded(point, job)
            self._engine = wanted, engine
        return self._engine[1]


def _up_to_samples(point: Point) -> Sequence[Stage]:
    stages = point.backend.stages
    return stages[: [stage.name for stage in stages].index("samples") + 1]


def _check_loaded(point: Point, job: Job) -> None:
    """Check that what was loaded is what was hashed. A user's fingerprint may read files that are not watched."""
    job.store.watch.check()
    fingerprint = point.model.fingerprint
    if fingerprint and not is_builtin(fingerprint.__module__) and digest(fingerprint()) != job.model_fingerprint:
        raise changed_error("the model's fingerprint()")


class _BackgroundWriter:
    """Stores results on a background thread. Leaving it waits for all of them, also after a failure."""

    def __enter__(self) -> "_BackgroundWriter":
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None
        return self

    def put(self, cache: Cache, values: Mapping[str, bytes]) -> None:
        if self._last:  # Waiting bounds the memory, and reports a full disk before more work is done.
            self._last.result()
        self._last = self._thread.submit(cache.put, values)

    def __exit__(self, failure: object, *_: object) -> None:
        self._thread.shutdown()
        if self._last and not failure:
            self._last.result()


def _compute(
    batch: Batch, stage: Stage, missing: Sequence[Sample], previous: Results, writer: _BackgroundWriter
) -> dict[Sample, bytes]:
    """Compute and store a stage's missing results. Samples that share a key share one result."""
    keys = {sample: stage.key(sample) for sample in missing}
    distinct = list({key: sample for sample, key in keys.items()}.values())
    computed: dict[str, bytes] = {}
    for results in stage.compute(batch, distinct, previous) if distinct else ():
        batch.job.store.watch.check(weights_only=True)
        values = {keys[sample]: value for sample, value in results.items()}
        writer.put(batch.job.store[stage.name], values)
        computed |= values
    batch.reply.work[stage.counter] += len(distinct)
    return {sample: computed[key] for sample, key in keys.items()}


def _score_items(
    batch: Batch, items: Sequence[Item], predictions: Results, writer: _BackgroundWriter
) -> list[ItemResult]:
    """Score and store the items that have no stored scores, and return the results of all items."""
    point, evaluator, haze = batch.point, batch.point.evaluator, batch.point.selection.haze
    unscored = [item for item in items if item not in batch.scores]
    packed = {
        item: [codec.split_prediction(predictions[sample]) for sample in _predictions_to_score(point, item)]
        for item in unscored
    }
    shown = [item for item in unscored if all(output for output, _ in packed[item])]  # The model blanked the others.

    def case(item: Item) -> Case:
        outputs, confidences = zip(*packed[item], strict=True)
        case = batch.case(item, list(map(codec.unpack, outputs)))
        case.confidence = codec.unpack_confidence(confidences[0])
        return case

    if evaluator.score_batch and shown:
        returned = evaluator.score_batch(list(map(case, shown)))
    else:
        with ThreadPoolExecutor(evaluator.scoring_threads) as pool:
            each = pool.map if evaluator.scoring_threads > 1 else map
            returned = list(each(lambda item: evaluator.score(case(item)), shown))

    rows = {item: _checked_scores(point, row) for item, row in zip(shown, returned, strict=True)}
    for item, row in rows.items():
        if point.takes == "prompt" and point.model.cuts_short(str(point.dataset.input(item.id))):
            row["cut_short"] = 1
    scores = {item: codec.to_json(rows.get(item, {"blanked": 1})) for item in unscored}
    writer.put(batch.job.store["scores"], {score_key(item, haze): row for item, row in scores.items()})
    batch.reply.work["scored"] += len(scores)
    scores |= batch.scores
    return [_item_result(item, predictions[Sample(item, haze)], scores[item]) for item in items]


def _checked_scores(point: Point, row: Any) -> ItemScores:
    """Check what `score` returned, and put None in place of numbers that are not finite."""
    if not isinstance(row, Mapping):
        raise PointError(f"the evaluator's score() returned a {type(row).__name__}; it must return a dict")
    columns = sorted({column for metric in point.evaluator.metrics for column in metric.columns()})
    needed = [*columns, *(["features"] if point.evaluator.score_set else [])]
    if absent := [column for column in needed if column not in row]:
        raise PointError(f"the evaluator's score() returned no `{absent[0]}`, which its metrics need")
    checked = dict(row) | {
        c: None for c in columns if row[c] is None or not np.isfinite(np.asarray(row[c], float)).all()
    }
    if point.evaluator.score_set:
        usable = row["features"] is not None and np.isfinite(np.asarray(row["features"])).all()
        checked["features"] = codec.vector_to_text(row["features"]) if usable else None
    return checked | {"missing": 1} if any(checked[column] is None for column in needed) else checked


def _score_controls(
    batch: Batch, items: Sequence[Item], controls: Sequence[Control], samples: Results, writer: _BackgroundWriter
) -> dict[Item, list[bytes]]:
    """Decode each item's sample under each control's thresholds, and return and store the scores."""
    point, haze = batch.point, batch.point.selection.haze
    thresholds = [point.thresholds | {control.key: control.value} for control in controls]
    scores: dict[Item, list[bytes]] = {item: [] for item in items}
    for item in items:
        sample, template = Sample(item, haze), batch.case(item, [None])
        _ = template.truth  # It is read once, for all the copies.
        for output in point.backend.outputs_under(batch, sample, samples[sample], thresholds):
            if output is None:
                scores[item].append(codec.to_json({"blanked": 1}))
                continue
            case = copy.copy(template)
            case.output, case.confidence = batch.prediction(output)
            case.outputs = [case.output]
            scores[item].append(codec.to_json(_checked_scores(point, point.evaluator.score(case))))
    batch.job.store.watch.check(weights_only=True)
    for n, control in enumerate(controls):
        writer.put(control.scores, {score_key(item, haze): rows[n] for item, rows in scores.items()})
    return scores


def _score_set(batch: Batch, features: NDArray[np.float32], reference: str) -> bytes:
    """Return the packed scores of the metrics over sets, given the features of all items."""
    evaluator = batch.point.evaluator
    assert evaluator.score_set
    present = ~np.isnan(features[:, 0]) if features.size else np.zeros(len(features), bool)
    names = [metric.name for metric in evaluator.metrics if metric.over_set]
    if not present.any():
        return codec.pack_set_scores(dict.fromkeys(names, SetScore(None, "no item has features")))
    if digest(evaluator.reference_key()) != reference:
        raise changed_error("evaluator.reference")
    returned = evaluator.score_set(features if present.all() else features[present], batch.remember)

    scores = {}
    for name in names:
        if name not in returned:
            raise PointError(f"the evaluator's score_set() returned no `{name}`, which its metrics name")
        score = returned[name]
        if not isinstance(score, SetScore):
            finite = isinstance(score, Real) and math.isfinite(score)
            score = SetScore(float(score or 0)) if finite else SetScore(None, "the evaluator gave no value")
        if score.by_item is not None:
            by_item = np.full(len(features), np.nan)
            by_item[present] = score.by_item
            score = replace(score, by_item=by_item)
        scores[name] = score
    return codec.pack_set_scores(scores)
