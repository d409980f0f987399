"""Types for images, id maps and panoptic ground truth."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]  # (rows, cols, 3), RGB.
IdMap = NDArray[np.unsignedinteger]  # (rows, cols); 0 is void.


class Segment(NamedTuple):
    """The annotation of one segment. A crowd is a region of many objects that were not outlined one by one."""

    category: str = "1"
    crowd: bool = False
    thing: bool | None = None  # None where the data does not tell things from stuff.


@dataclass(frozen=True)
class Panoptic:
    """An id map and its segments, in the order in which the annotation lists them."""

    ids: IdMap
    segments: dict[int, Segment]


def present(ids: IdMap) -> list[int]:
    """Return the non-zero ids of an id map, in ascending order."""
    flat = ids.ravel()
    run_values = np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1])  # One pixel of each run is enough to sort.
    return [id_ for id_ in np.unique(run_values).tolist() if id_]


def unlabelled(ids: IdMap) -> Panoptic:
    """Return an id map as panoptic ground truth in which all segments have the same category.

    Args:
        ids: An array of unsigned integers with the shape (rows, cols). Each non-zero value is one segment, and 0 is
            void. It is not copied.

    Returns:
        What a data set's `truth(id)` returns for panoptic segmentation. No segment is a crowd, a thing or stuff.
    """
    return Panoptic(ids, dict.fromkeys(present(ids), Segment()))
