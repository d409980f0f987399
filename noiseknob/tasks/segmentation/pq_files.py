"""Panoptic quality of prediction files in COCO's format, class-aware or class-agnostic."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.annotations import Annotation, panoptic_annotations, repeat_notes, thing_flags
from noiseknob.datasets.base import IdMap
from noiseknob.datasets.images import read_ids
from noiseknob.errors import UserError
from noiseknob.files import read_json
from noiseknob.processes import on_all_cores
from noiseknob.stats.bootstrap import percentile_interval, resampled_sums
from noiseknob.stats.metrics import Floats, Metric
from noiseknob.tasks.segmentation.matching import Matching, match_segments, overlaps
from noiseknob.tasks.segmentation.panoptic import COUNTS, KINDS, METRICS

COLUMNS = (*COUNTS, "iou_sum")
_EVENT = np.dtype([("image", np.int32), ("category", np.int32), ("column", np.int8), ("amount", np.float64)])
Tally = NDArray[np.void]  # Of _EVENT.


class PanopticFile(NamedTuple):
    path: Path
    pngs: Path | None = None  # Their folder, if the user named it.


def _read(files: Sequence[PanopticFile]) -> tuple[list[dict[str, Annotation]], dict[str, bool | None]]:
    """The annotations of each file, and the categories of the first, which is the truth."""
    sets: list[dict[str, Annotation]] = []
    things: dict[str, bool | None] = {}
    for path, pngs in files:
        document = read_json(path)
        others = (earlier for file, earlier in zip(files, sets, strict=False) if not file.path.samefile(path))
        taken = (annotation.png for earlier in others for annotation in earlier.values())
        annotations = panoptic_annotations(path, document, pngs, taken, "--pngs" if sets else "--truth-pngs")
        things = things if sets else thing_flags(document)
        sets.append(annotations)
    return sets, things


def _match(annotation: Annotation, truth: IdMap, predicted: Annotation, class_agnostic: bool) -> Matching:
    prediction = read_ids(predicted.png)
    if prediction.shape != truth.shape:
        raise UserError(f"{predicted.png} is of another size than {annotation.png}; save it at that size")
    counts = overlaps(truth, prediction)
    annotation.check(counts.first)
    predicted.check(counts.second)
    if absent := [id_ for id_ in predicted.segments if id_ not in counts.second]:
        raise UserError(f"{predicted.source} lists segment {absent[0]}, which {predicted.png} lacks; remove it")
    return match_segments(annotation.segments, predicted.segments, counts, class_agnostic)


def _tally(images: Sequence[Sequence[Annotation]], categories: Mapping[str, int] | None, rows: range) -> list[Tally]:
    """For each prediction set. An image's first annotation is its truth. Without `categories` all count as one."""
    tallies: list[list[tuple[int, int, int, float]]] = [[] for _ in images[0][1:]]
    for row in rows:
        annotation, *predictions = images[row]
        truth, true = read_ids(annotation.png), annotation.segments
        for tally, predicted in zip(tallies, predictions, strict=True):
            matching = _match(annotation, truth, predicted, categories is None)
            events = [  # A segment, which of COLUMNS it adds to, and how much.
                *((true[id_], 0, 1.0) for id_, _, _ in matching.matched),
                *((predicted.segments[id_], 1, 1.0) for id_ in matching.false),
                *((true[id_], 2, 1.0) for id_ in matching.missed),
                *((true[id_], 3, iou) for id_, _, iou in matching.matched),
            ]
            tally += [
                (row, categories[segment.category] if categories else 0, column, amount)
                for segment, column, amount in events
            ]
    return [np.array(tally, _EVENT) for tally in tallies]


def _counts(tally: Tally, images: int, categories: int) -> Floats:
    """(images, categories, COLUMNS)."""
    shape = images, categories, len(COLUMNS)
    cells = np.ravel_multi_index((tally["image"], tally["category"], tally["column"]), shape)
    return np.bincount(cells, tally["amount"], math.prod(shape)).astype(np.float64, copy=False).reshape(shape)


def _value(metric: Metric, sums: Floats) -> Floats:
    """From (..., categories, COLUMNS). PQ, SQ and RQ are means over the categories that occur; the rest is pooled."""
    if metric.name in ("precision", "recall"):
        sums = sums.sum(-2, keepdims=True)
    values = metric.ratio(metric.terms(dict(zip(COLUMNS, np.moveaxis(sums, -1, 0), strict=True))))
    occurs = sums[..., : len(COUNTS)].sum(-1) > 0
    with np.errstate(invalid="ignore"):
        return np.where(occurs, values, 0).sum(-1) / occurs.sum(-1)


def _summary(sums: Floats) -> dict[str, Any]:
    values = {metric.name: float(_value(metric, sums)) for metric in METRICS}
    counts = {name: int(total) for name, total in zip(COUNTS, sums.sum(0), strict=False)}
    return values | counts | {"iou_sum": float(sums[:, -1].sum())}


def score_files(
    truth_file: PanopticFile, predictions: Sequence[PanopticFile], class_agnostic: bool
) -> Iterator[dict[str, Any]]:
    """One result for each prediction file. All but the first hold their paired difference from the first."""
    truth_path, prediction_paths = truth_file.path, [file.path for file in predictions]
    (truths, *sets), things = _read([truth_file, *predictions])
    if not truths:
        raise UserError(f"{truth_path} is empty: it annotates no image; name another file")
    things = things or {segment.category: None for truth in truths.values() for segment in truth.segments.values()}
    for path, annotations in zip([truth_path, *prediction_paths], [truths, *sets], strict=True):
        if lacking := [id_ for id_ in truths if id_ not in annotations]:
            raise UserError(f"{path} has no prediction for image {lacking[0]} ({len(lacking)} in all); add them")
        used = {segment.category for id_ in truths for segment in annotations[id_].segments.values()}
        if not class_agnostic and (unknown := used - things.keys()):
            raise UserError(f"{path} uses category {min(unknown)}, which {truth_path} lacks; try --class-agnostic")

    categories = {name: index for index, name in enumerate(["1"] if class_agnostic else things)}
    images = [[annotations[id_] for annotations in (truths, *sets)] for id_ in sorted(truths)]
    stretches = on_all_cores(partial(_tally, images, None if class_agnostic else categories), len(images))

    first: dict[str, tuple[float, Floats]] = {}  # Each metric's value, and its value in each resample.
    for number, path in enumerate(prediction_paths):
        counts = _counts(np.concatenate([tallies[number] for tallies in stretches]), len(images), len(categories))
        sums = counts.sum(0)
        result: dict[str, Any] = {"file": str(path), "items": len(truths), **_summary(sums)}
        if notes := repeat_notes(truth_path, truths) + repeat_notes(path, sets[number]):
            result["notes"] = notes
        if not class_agnostic:
            for thing, kind in KINDS.items():
                result[kind] = _summary(sums[[index for name, index in categories.items() if things[name] is thing]])
            result["categories"] = {name: _summary(sums[[i]]) for name, i in categories.items() if sums[i].any()}
        if len(predictions) > 1:
            resampled = resampled_sums(counts)
            values = {metric.name: (result[metric.name], _value(metric, resampled)) for metric in METRICS}
            first = first or values
            for name in values if number else ():
                (value, draws), (first_value, first_draws) = values[name], first[name]
                result |= percentile_interval(value - first_value, draws - first_draws, len(images)).cells(name)
        yield result
