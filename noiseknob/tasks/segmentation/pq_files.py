"""Computes the panoptic quality of prediction files in COCO's format, class-aware or class-agnostic."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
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
# The metrics are means over the categories that occur. For `_POOLED`, all categories count as one.
_METRICS = [replace(metric, mean_of_ratios=True, occurs_in=COUNTS) for metric in METRICS]
_POOLED = ("precision", "recall")
# An event adds an amount to one of COLUMNS, for one image and category.
_EVENT = np.dtype([("image", np.int32), ("category", np.int32), ("column", np.int8), ("amount", np.float64)])
Events = NDArray[np.void]  # An array of the dtype _EVENT.


class PanopticFile(NamedTuple):
    """A panoptic JSON, and the folder of its PNGs if the user named one."""

    path: Path
    pngs: Path | None = None


def _read_annotations(files: Sequence[PanopticFile]) -> tuple[list[dict[str, Annotation]], dict[str, bool | None]]:
    """Return each file's annotations by image id, and whether each category is a thing.

    The first file is the ground truth, and the categories are read from it.
    """
    by_file: list[dict[str, Annotation]] = []
    things: dict[str, bool | None] = {}
    for path, pngs in files:
        document = read_json(path)
        others = (earlier for file, earlier in zip(files, by_file, strict=False) if not file.path.samefile(path))
        pngs_in_use = (annotation.png for earlier in others for annotation in earlier.values())
        is_truth = not by_file
        annotations = panoptic_annotations(path, document, pngs, pngs_in_use, "--truth-pngs" if is_truth else "--pngs")
        if is_truth:
            things = thing_flags(document)
        by_file.append(annotations)
    return by_file, things


def _match_image(annotation: Annotation, truth: IdMap, predicted: Annotation, class_agnostic: bool) -> Matching:
    """Read one predicted PNG, and match its segments to `truth`, which is the id map of `annotation`.

    Raises UserError if the sizes differ, or if a PNG does not agree with its annotation.
    """
    prediction = read_ids(predicted.png)
    if prediction.shape != truth.shape:
        raise UserError(f"{predicted.png} is of another size than {annotation.png}; save it at that size")
    counts = overlaps(truth, prediction)
    annotation.check(counts.first)
    predicted.check(counts.second)
    if absent := [id_ for id_ in predicted.segments if id_ not in counts.second]:
        raise UserError(f"{predicted.source} lists segment {absent[0]}, which {predicted.png} lacks; remove it")
    return match_segments(annotation.segments, predicted.segments, counts, class_agnostic)


def _match_images(
    images: Sequence[Sequence[Annotation]], categories: Mapping[str, int] | None, rows: range
) -> list[Events]:
    """Match the images in `rows`, and return the events of each prediction file.

    Each entry of `images` holds the true annotation, and then the predicted ones. `categories` maps each category to
    its index. Without it, all categories count as one.
    """
    events_by_file: list[list[tuple[int, int, int, float]]] = [[] for _ in images[0][1:]]
    for row in rows:
        annotation, *predictions = images[row]
        truth, true_segments = read_ids(annotation.png), annotation.segments
        for events, predicted in zip(events_by_file, predictions, strict=True):
            matching = _match_image(annotation, truth, predicted, categories is None)
            additions = [  # A segment, which of COLUMNS it adds to, and how much.
                *((true_segments[id_], 0, 1.0) for id_, _, _ in matching.matched),
                *((predicted.segments[id_], 1, 1.0) for id_ in matching.false),
                *((true_segments[id_], 2, 1.0) for id_ in matching.missed),
                *((true_segments[id_], 3, iou) for id_, _, iou in matching.matched),
            ]
            events += [
                (row, categories[segment.category] if categories else 0, column, amount)
                for segment, column, amount in additions
            ]
    return [np.array(events, _EVENT) for events in events_by_file]


def _count_table(events: Events, images: int, categories: int) -> Floats:
    """Return the sums of the events, as an array of the shape (images, categories, len(COLUMNS))."""
    shape = images, categories, len(COLUMNS)
    cells = np.ravel_multi_index((events["image"], events["category"], events["column"]), shape)
    return np.bincount(cells, events["amount"], math.prod(shape)).astype(np.float64, copy=False).reshape(shape)


def _terms(metric: Metric, counts: Floats) -> Floats:
    """Return the terms of one of `_METRICS`, from counts of the shape (tables, categories, len(COLUMNS))."""
    pooled = counts.sum(1, keepdims=True) if metric.name in _POOLED else counts
    return metric.terms(dict(zip(COLUMNS, np.moveaxis(pooled, -1, 0), strict=True)))


def _values(sums: Floats) -> dict[str, Floats]:
    """Return every metric for each of several tables of sums, given as (tables, categories, len(COLUMNS))."""
    return {metric.name: metric.ratio(_terms(metric, sums)) for metric in _METRICS}


def _summary(sums: Floats) -> dict[str, Any]:
    """Return every metric and the total of every column, from sums of the shape (categories, len(COLUMNS))."""
    values = {name: float(value) for name, (value,) in _values(sums[None]).items()}
    counts = {name: int(total) for name, total in zip(COUNTS, sums.sum(0), strict=False)}
    return values | counts | {"iou_sum": float(sums[:, -1].sum())}


def score_files(
    truth_file: PanopticFile, predictions: Sequence[PanopticFile], class_agnostic: bool
) -> Iterator[dict[str, Any]]:
    """Yield the metrics and counts of each prediction file against the ground truth.

    Every result after the first also has its paired differences from the first, with their intervals. Unless
    `class_agnostic` is set, each has the scores for things, for stuff and for each category too.
    """
    truth_path, prediction_paths = truth_file.path, [file.path for file in predictions]
    (truths, *predicted_sets), things = _read_annotations([truth_file, *predictions])
    if not truths:
        raise UserError(f"{truth_path} is empty: it annotates no image; name another file")
    things = things or {segment.category: None for truth in truths.values() for segment in truth.segments.values()}
    for path, annotations in zip([truth_path, *prediction_paths], [truths, *predicted_sets], strict=True):
        if missing := [id_ for id_ in truths if id_ not in annotations]:
            raise UserError(f"{path} has no prediction for image {missing[0]} ({len(missing)} in all); add them")
        used = {segment.category for id_ in truths for segment in annotations[id_].segments.values()}
        if not class_agnostic and (unknown := used - things.keys()):
            raise UserError(f"{path} uses category {min(unknown)}, which {truth_path} lacks; try --class-agnostic")

    categories = {name: index for index, name in enumerate(["1"] if class_agnostic else things)}
    images = [[annotations[id_] for annotations in (truths, *predicted_sets)] for id_ in sorted(truths)]
    chunks = on_all_cores(partial(_match_images, images, None if class_agnostic else categories), len(images))

    baseline: dict[str, tuple[float, Floats]] = {}  # For the first file: each metric's value, and its resampled values.
    for number, path in enumerate(prediction_paths):
        events = np.concatenate([chunk[number] for chunk in chunks])
        counts = _count_table(events, len(images), len(categories))
        sums = counts.sum(0)
        result: dict[str, Any] = {"file": str(path), "items": len(truths), **_summary(sums)}
        if notes := repeat_notes(truth_path, truths) + repeat_notes(path, predicted_sets[number]):
            result["notes"] = notes
        if not class_agnostic:
            for thing, kind in KINDS.items():
                result[kind] = _summary(sums[[index for name, index in categories.items() if things[name] is thing]])
            result["categories"] = {name: _summary(sums[[i]]) for name, i in categories.items() if sums[i].any()}
        if len(predictions) > 1:
            values = {name: (result[name], draws) for name, draws in _values(resampled_sums(counts)).items()}
            if number == 0:
                baseline = values
            else:
                for name, (value, draws) in values.items():
                    baseline_value, baseline_draws = baseline[name]
                    interval = percentile_interval(value - baseline_value, draws - baseline_draws, len(images))
                    result |= interval.cells(name)
        yield result
