"""Pictures, id maps and panoptic ground truth."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]  # (rows, cols, 3), RGB.
IdMap = NDArray[np.unsignedinteger]  # (rows, cols); 0 is void.


class Segment(NamedTuple):
    category: str = "1"
    crowd: bool = False
    thing: bool | None = None  # None where the data does not tell things from stuff.


@dataclass(frozen=True)
class Panoptic:
    """An id map and its segments, in the order in which the annotation lists them."""

    ids: IdMap
    segments: dict[int, Segment]


def present(ids: IdMap) -> list[int]:
    """The non-zero ids of a map, ascending."""
    flat = ids.ravel()
    return [id_ for id_ in np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1])).tolist() if id_]


def unlabelled(ids: IdMap) -> Panoptic:
    """An id map as segments of one category."""
    return Panoptic(ids, dict.fromkeys(present(ids), Segment()))
