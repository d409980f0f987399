"""Converts a model's class ids or probabilities into class maps, and merges those of an ensemble."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.errors import NotFinite
from noiseknob.tasks.prediction import PixelConfidence, Prediction

_SUM_TOLERANCE = 0.02  # A softmax in bfloat16 is off by up to 0.01.
_WANTED = "integer class ids of the shape (rows, cols), or probabilities of the shape (classes, rows, cols)"


def holds_ids(output: NDArray[Any]) -> bool:
    return output.ndim == 2 and output.dtype.kind in "uib"


def _narrowed(ids: NDArray[Any]) -> NDArray[Any]:
    """Return class ids in the smallest integer type that holds them."""
    return ids.astype(np.result_type(*(np.min_scalar_type(int(end)) for end in (ids.min(), ids.max()))), copy=False)


def check(output: NDArray[Any]) -> None:
    """Raise ValueError, with a description of a valid output, unless this holds class ids or probabilities."""
    if holds_ids(output) and output.size:
        return
    found = f"not {output.dtype} of the shape {output.shape}"
    if output.ndim == 2 or output.shape[:1] == (1,):
        raise ValueError(f"{_WANTED}, {found}; for a foreground probability p, stack 1 - p and p")
    if output.ndim != 3 or not output.size or output.dtype.kind not in "fuib":
        raise ValueError(f"{_WANTED}, {found}")
    lowest, sums = output.min(), output.sum(0, np.float32)
    if np.isnan(lowest):
        raise NotFinite("the probabilities are not finite; check the weights, or set runtime.precision=float32")
    if lowest >= 0 and np.abs(sums - 1).max() <= _SUM_TOLERANCE:
        return
    if lowest >= 0 and np.abs(output.sum(2, np.float32) - 1).max() <= _SUM_TOLERANCE:
        raise ValueError(f"{_WANTED}, {found}; move the classes to the first axis")
    raise ValueError(
        f"probabilities that sum to 1 over the first axis, not logits or other scores from {float(lowest):.3g} to "
        f"{float(output.max()):.3g}; apply softmax"
    )


def most_probable(probabilities: NDArray[Any]) -> Prediction:
    """Return each pixel's most probable class, and its probability. A tie goes to the lowest class."""
    highest = probabilities.max(0)
    ids = np.zeros(highest.shape, np.min_scalar_type(len(probabilities) - 1))
    for id_ in reversed(range(len(probabilities))):  # `argmax` over the first axis would copy the whole array.
        np.putmask(ids, probabilities[id_] == highest, id_)
    return Prediction(ids, PixelConfidence.of(highest, len(probabilities)))


def compact(output: NDArray[Any]) -> Prediction:
    """Return the class ids of an output, with their probabilities if it has any."""
    check(output)
    return Prediction(_narrowed(output)) if holds_ids(output) else most_probable(output)


def vote(members: NDArray[Any]) -> Prediction:
    """Return the class that most members give each pixel, and their share. `members` is (members, rows, cols).

    A tie goes to the earliest member. The lowest class would favour the background.
    """
    ids, shares = members[0].copy(), np.ones(members.shape[1:], np.float32)
    disputed = (members != members[0]).any(0)
    choices = members[:, disputed]
    votes = np.stack([(choices == choice).sum(0, np.uint8) for choice in choices])
    ids[disputed] = np.take_along_axis(choices, votes.argmax(0)[None], 0)[0]
    shares[disputed] = votes.max(0) / len(members)
    return Prediction(ids, PixelConfidence.of(shares))


def merge(outputs: Iterable[NDArray[Any]]) -> NDArray[Any] | Prediction:
    """Return the mean of an ensemble's probabilities, or the vote of its class ids.

    Probabilities are added up as they come, so only one member's are in memory at a time.
    """
    id_maps, shapes, count = [], set(), 0
    total: Any = None
    for output in outputs:
        check(output)
        shapes.add(output.shape)
        if len(shapes) > 1:
            raise ValueError(f"arrays of one shape for an item, not {' and '.join(map(str, sorted(shapes)))}")
        count += 1
        if holds_ids(output):
            id_maps.append(_narrowed(output))
        elif total is None:
            total = output.astype(np.float64)
        else:
            total += output
    if id_maps:
        return vote(np.stack(id_maps))
    total /= count
    return total.astype(np.result_type(output, np.float32))
