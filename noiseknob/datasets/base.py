"""Types for images, id maps and ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from noiseknob.errors import UserError

MAX_PIXELS = 80_000_000
MAX_ID = 2**24 - 1  # As in COCO's PNGs.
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


class Labels(Protocol):
    """The ground truth of an `ImageDataset`, by item id. The implementing class's name is part of `truth_key`."""

    def files(self, id_: str, /) -> Sequence[Path]:
        """Return the files that `read` opens."""

    def record(self, id_: str, /) -> Any:
        """Return, as plain data, whatever determines the labels besides those files. It is hashed into `truth_key`."""

    def read(self, id_: str, /) -> Any:
        """Return the item's ground truth: a `Panoptic`, or an array of the image's size."""


def too_many_pixels(path: Path) -> UserError:
    return UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels; scale it down")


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
