"""Panoptic quality of prediction files in COCO's format, class-aware or class-agnostic."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from noiseknob.datasets.annotations import Annotation, panoptic_annotations, repeat_notes, thing_flags
from noiseknob.datasets.base import Panoptic
from noiseknob.errors import UserError
from noiseknob.files import read_json
from noiseknob.parallel import on_all_cores
from noiseknob.stats.bootstrap import paired_bootstrap
from noiseknob.stats.metrics import Floats, Metric
from noiseknob.tasks.segmentation.matching import match, overlaps
from noiseknob.tasks.segmentation.panoptic import COUNTS, KINDS, METRICS

COLUMNS = (*COUNTS, "iou_sum")
Tally = dict[str, list[float]]  # COLUMNS by category.


class PanopticFile(NamedTuple):
    path: Path
    pngs: Path | None = None  # Their folder, if the user named it.


def _read(files: Sequence[PanopticFile]) -> tuple[list[dict[str, Annotation]], dict[str, bool | None]]:
    """The annotations of each file, and the categories of the first, which is the truth."""
    sets: list[dict[str, Annotation]] = []
    things = {}
    for path, pngs in files:
        document = read_json(path)
        others = (earlier for file, earlier in zip(files, sets, strict=False) if not file.path.samefile(path))
        taken = (annotation.png for earlier in others for annotation in earlier.values())
        annotations = panoptic_annotations(path, document, pngs, taken, "--pngs" if sets else "--truth-pngs")
        things = things if sets else thing_flags(document)
        sets.append(annotations)
    return sets, things


def _tally(annotation: Annotation, truth: Panoptic, predicted: Annotation, class_agnostic: bool) -> Tally:
    prediction = predicted.load()
    if prediction.ids.shape != truth.ids.shape:
        raise UserError(f"{predicted.png} is of another size than {annotation.png}; save it at that size")
    counts = overlaps(truth.ids, prediction.ids)
    annotation.check(counts.first)
    predicted.check(counts.second)
    if absent := [id_ for id_ in prediction.segments if id_ not in counts.second]:
        raise UserError(f"{predicted.source} lists segment {absent[0]}, which {predicted.png} lacks; remove it")

    matching = match(truth, prediction, counts, class_agnostic)
    tally: Tally = defaultdict(lambda: [0.0] * len(COLUMNS))
    for column, segments, amounts in (
        (0, truth.segments, [(true, 1.0) for true, _, _ in matching.matched]),
        (1, prediction.segments, [(id_, 1.0) for id_ in matching.false]),
        (2, truth.segments, [(id_, 1.0) for id_ in matching.missed]),
        (3, truth.segments, [(true, iou) for true, _, iou in matching.matched]),
    ):
        for id_, amount in amounts:
            tally["1" if class_agnostic else segments[id_].category][column] += amount
    return dict(tally)


def _score_image(annotation: Annotation, predictions: Sequence[Annotation], class_agnostic: bool) -> list[Tally]:
    truth = annotation.load()
    return [_tally(annotation, truth, predicted, class_agnostic) for predicted in predictions]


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
    things = things or {segment.category: None for truth in truths.values() for segment in truth.segments.values()}
    for path, annotations in zip([truth_path, *prediction_paths], [truths, *sets], strict=True):
        if lacking := [id_ for id_ in truths if id_ not in annotations]:
            raise UserError(f"{path} has no prediction for image {lacking[0]} ({len(lacking)} in all); add them")
        used = {segment.category for id_ in truths for segment in annotations[id_].segments.values()}
        if not class_agnostic and (unknown := used - things.keys()):
            raise UserError(f"{path} uses category {min(unknown)}, which {truth_path} lacks; try --class-agnostic")

    categories = {name: index for index, name in enumerate(["1"] if class_agnostic else things)}
    counts = np.zeros((len(sets), len(truths), len(categories), len(COLUMNS)))
    calls = ((truths[id_], [annotations[id_] for annotations in sets], class_agnostic) for id_ in sorted(truths))
    for image, tallies in enumerate(on_all_cores(_score_image, calls, len(truths))):
        for number, tally in enumerate(tallies):
            for category, row in tally.items():
                counts[number, image, categories[category]] = row

    for number, path in enumerate(prediction_paths):
        sums = counts[number].sum(0)
        result: dict[str, Any] = {"file": str(path), "items": len(truths), **_summary(sums)}
        if notes := repeat_notes(truth_path, truths) + repeat_notes(path, sets[number]):
            result["notes"] = notes
        if not class_agnostic:
            for thing, kind in KINDS.items():
                result[kind] = _summary(sums[[index for name, index in categories.items() if things[name] is thing]])
            result["categories"] = {name: _summary(sums[[i]]) for name, i in categories.items() if sums[i].any()}
        for metric in METRICS if number else ():
            delta = paired_bootstrap(partial(_value, metric), counts[number], counts[0])
            result |= delta.cells(metric.name)
        yield result
