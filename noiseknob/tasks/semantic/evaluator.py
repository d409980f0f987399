"""`evaluator=semantic`: mIoU, Dice, boundary IoU, accuracy and calibration error. See docs/semantic.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.label_files import check_not_smoothed
from noiseknob.errors import UserError
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.prediction import CERTAIN, PixelConfidence
from noiseknob.tasks.semantic.counts import BINS, boundary_areas, calibration_gaps, class_areas

MAX_CLASSES = 4096


def _percent(name: str, numerator: str, denominator: str, **options: Any) -> Metric:
    return Metric(name, numerator={numerator: 1}, denominator={denominator: 1}, scale=100, digits=2, **options)


def _calibration_error(gaps: str, pixels: str) -> Metric:
    return Metric("ece", False, {gaps: 1 / CERTAIN}, {pixels: 1}, scale=100, digits=2, absolute=True)


_IOU = _percent("miou", "intersections", "unions")
_BOUNDARY_IOU = _percent("boundary_iou", "boundary_intersections", "boundary_unions")
METRICS = (
    replace(_IOU, mean_of_ratios=True),
    _percent("dice", "mean_dice", "has_foreground"),
    replace(_BOUNDARY_IOU, mean_of_ratios=True),
    _percent("accuracy", "right_pixels", "pixels"),
    _calibration_error("calibration_gaps", "pixels_with_confidence"),
)
CLASS_METRICS = (
    _IOU,
    _percent("dice", "class_dice", "occurs"),
    _BOUNDARY_IOU,
    _percent("accuracy", "intersections", "true_areas"),
    _calibration_error("class_calibration_gaps", "predicted_areas"),
)


@dataclass
class Semantic:
    """Scores class maps against true ones.

    Args:
        classes: The number of classes, or their names. With two, every label other than 0 is the foreground. None takes
            the data set's `class_names`.
    """

    classes: int | list[str] | None = None

    takes: ClassVar = "classes"
    needs: ClassVar = frozenset({"classes"})
    needs_full_output: ClassVar = False
    metrics: ClassVar = METRICS
    class_metrics: ClassVar = CLASS_METRICS

    def class_names(self, dataset_info: Mapping[str, Any]) -> Sequence[str]:
        """Return the name of each class. Raise UserError if they are unknown, or if the data set has others."""
        own = [str(name) for name in dataset_info["class_names"] or ()]
        if self.classes is None and not own:
            raise UserError(
                "evaluator.classes has no value, and the data set does not name its classes; set it to their number, "
                "or to a list of names. With 2, every label other than 0 is the foreground"
            )
        given = own if self.classes is None else self.classes
        count = given if isinstance(given, int) else len(given)
        if not 2 <= count <= MAX_CLASSES:
            raise UserError(f"evaluator.classes must give from 2 to {MAX_CLASSES:,} classes, not {count:,}")
        merges_foreground = count == 2 and own[:1] == ["background"]
        if own and len(own) != count and not merges_foreground:
            raise UserError(f"evaluator.classes gives {count} classes, but the data set has {len(own)}; remove it")
        if not isinstance(given, int):
            return given
        if len(own) == count:
            return own
        return ["background", "foreground"] if count == 2 else [str(id_) for id_ in range(count)]

    def convert_truth(self, truth: Any, dataset_info: Mapping[str, Any]) -> NDArray[Any]:
        """Return the labels as class ids, with the number of classes for void. Raise ValueError if they are no such."""
        labels, classes = np.asarray(truth), len(self.class_names(dataset_info))
        if labels.ndim != 2 or labels.dtype.kind not in "uib":
            raise ValueError(f"are {labels.dtype} of the shape {labels.shape}; give integers of the shape (rows, cols)")
        void = labels < 0
        if dataset_info["ignore"] is not None:
            void |= labels == dataset_info["ignore"]
        labels = labels * ~void
        highest = int(labels.max())
        if classes == 2 and highest >= classes:
            check_not_smoothed(labels)
            labels = labels != 0
        elif highest >= classes:
            raise ValueError(
                f"have the value {highest}, but evaluator.classes allows 0 to {classes - 1}; raise that, or set "
                f"dataset.ignore={highest} if the value is void"
            )
        ids = labels.astype(np.min_scalar_type(classes))
        np.putmask(ids, void, classes)
        return ids

    def score(self, case: Case) -> ItemScores:
        """Return the item's counts of pixels, most of them as a list with a number for each class."""
        classes = len(self.class_names(case.dataset_info))
        if isinstance(case.confidence, PixelConfidence) and case.confidence.classes not in (None, classes):
            raise UserError(
                f"the model gives probabilities of {case.confidence.classes} classes for {case.id}, but "
                f"evaluator.classes has {classes}; correct one of them"
            )
        truth, prediction = case.truth, scored_prediction(case.output, case.truth, classes, case.id)
        boundaries = boundary_areas(truth, prediction, classes)
        scores = overlap_scores(truth, prediction, classes) | {
            "boundary_intersections": boundaries.both,
            "boundary_unions": boundaries.true + boundaries.predicted - boundaries.both,
        }
        if not isinstance(case.confidence, PixelConfidence):
            return scores | {"calibration_gaps": [0] * (BINS + 1), "pixels_with_confidence": 0}
        gaps = calibration_gaps(truth, prediction, case.confidence.levels, classes)
        return scores | {
            "calibration_gaps": gaps.sum(0),
            "pixels_with_confidence": scores["pixels"],
            "class_calibration_gaps": gaps,
        }


def scored_prediction(ids: NDArray[Any], truth: NDArray[Any], classes: int, id_: str) -> NDArray[Any]:
    """Return the predicted ids, with void wherever the ground truth has it. Raise UserError if they do not fit it."""
    if ids.shape != truth.shape:
        raise UserError(
            f"the class map of {id_} is {ids.shape} and its ground truth {truth.shape}; both must have the input "
            "image's size"
        )
    void = truth == classes
    ids = (ids != 0 if classes == 2 else ids) * ~void
    if ids.min() < 0 or ids.max() >= classes:
        raise UserError(
            f"the prediction for {id_} has the class {ids.min() if ids.min() < 0 else ids.max()}, but "
            f"evaluator.classes allows 0 to {classes - 1}; correct one of them"
        )
    ids = ids.astype(truth.dtype, copy=False)
    np.putmask(ids, void, classes)
    return ids


def overlap_scores(truth: NDArray[Any], prediction: NDArray[Any], classes: int) -> ItemScores:
    """Return the columns of mIoU, Dice and accuracy, for two maps that have the value `classes` on the same void."""
    both, true, predicted = class_areas(truth, prediction, classes)
    occurs = true + predicted > 0
    dice = 2 * both / np.maximum(true + predicted, 1)
    foreground_dice = dice[1:][occurs[1:]]
    return {
        "intersections": both,
        "unions": true + predicted - both,
        "true_areas": true,
        "predicted_areas": predicted,
        "class_dice": dice,
        "occurs": occurs.astype(int),
        "mean_dice": foreground_dice.mean() if len(foreground_dice) else 0.0,
        "has_foreground": int(len(foreground_dice) > 0),
        "right_pixels": int(both.sum()),
        "pixels": int(true.sum()),
    }
