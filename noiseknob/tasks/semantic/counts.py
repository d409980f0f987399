"""Counts the pixels of class maps: their overlaps, their boundaries, and the gaps in their calibration."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.tasks.prediction import CERTAIN

Counts = NDArray[np.int64]
BOUNDARY_WIDTH = 0.02  # As a share of the image's diagonal.
BINS = 15  # Of equal width. As in torchmetrics, a confidence of exactly 1 has one more to itself.


class ClassAreas(NamedTuple):
    """For each class, the number of its pixels in both maps, in the true one, and in the predicted one."""

    both: Counts
    true: Counts
    predicted: Counts


def class_areas(truth: NDArray[Any], prediction: NDArray[Any], classes: int) -> ClassAreas:
    """Return the areas of the classes in two arrays of one shape, in which the value `classes` is void."""
    true, predicted = truth.ravel(), prediction.ravel()
    changes = np.ones(len(true), bool)
    changes[1:] = (true[1:] != true[:-1]) | (predicted[1:] != predicted[:-1])
    lengths = None
    if 4 * np.count_nonzero(changes) < len(true):  # Runs of equal pixels are usually far fewer than the pixels.
        starts = np.flatnonzero(changes)
        true, predicted, lengths = true[starts], predicted[starts], np.diff(starts, append=len(true))
    # Each true class has two bins: one for its wrong pixels, and one for its right ones.
    outcomes = true.astype(np.min_scalar_type(2 * classes + 1)) * 2 + (true == predicted)
    by_outcome = np.bincount(outcomes, lengths, 2 * classes + 2).astype(np.int64).reshape(-1, 2)[:classes]
    predicted_areas = np.bincount(predicted, lengths, classes + 1).astype(np.int64)[:classes]
    return ClassAreas(by_outcome[:, 1], by_outcome.sum(1), predicted_areas)


def _all_in_window(flags: NDArray[np.bool_], length: int) -> NDArray[np.bool_]:
    """Return whether each `length` consecutive rows are all true. The window doubles in each step."""
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        flags, covered = flags[:-step] & flags[step:], covered + step
    return flags


def boundary(ids: NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether each pixel lies in the boundary of its class, as Cheng et al. define it (arXiv:2103.16562).

    A mask's boundary is what an erosion by a square removes. The square reaches `BOUNDARY_WIDTH` of the diagonal to
    each side, and at least one pixel. The image's edge is an edge of the mask.
    """
    reach = max(1, round(BOUNDARY_WIDTH * math.hypot(*ids.shape)))
    result = np.ones(ids.shape, bool)
    if min(ids.shape) > 2 * reach:
        # A square has one class if each 2×2 block in it has.
        corner = ids[:-1, :-1]
        uniform = (corner == ids[1:, :-1]) & (corner == ids[:-1, 1:]) & (corner == ids[1:, 1:])
        result[reach:-reach, reach:-reach] = ~_all_in_window(_all_in_window(uniform, 2 * reach).T, 2 * reach).T
    return result


def boundary_areas(truth: NDArray[Any], prediction: NDArray[Any], classes: int) -> ClassAreas:
    """Return `class_areas` for the boundaries of the classes."""
    true, predicted = (np.where(boundary(ids), ids, classes) for ids in (truth, prediction))
    return class_areas(true, predicted, classes)


def calibration_gaps(truth: NDArray[Any], prediction: NDArray[Any], levels: NDArray[np.uint16], classes: int) -> Counts:
    """Return the confidence minus the accuracy, summed over the pixels of each predicted class and confidence bin.

    The result has the shape (classes, BINS + 1), and is in the unit of `PixelConfidence.levels`.
    """
    cells = prediction.astype(np.intp) * (BINS + 1) + levels // (CERTAIN // BINS)
    gaps = levels - np.float64(CERTAIN) * (truth == prediction)
    sums = np.bincount(cells.ravel(), gaps.ravel(), (classes + 1) * (BINS + 1))
    return sums.astype(np.int64).reshape(-1, BINS + 1)[:classes]
