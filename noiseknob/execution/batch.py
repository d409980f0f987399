"""What the runner and its workers hand to each other."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.store.keys import Item
from noiseknob.store.point_store import ItemResult, PointStore


class Control(NamedTuple):
    """A point that differs from the batch's by one threshold."""

    key: str
    value: float
    store: PointStore


class Batch(NamedTuple):
    command: str  # A worker builds its model, data set and evaluator anew for each.
    config: Any
    store: PointStore
    items: Sequence[Item] = ()
    controls: Sequence[Control] = ()
    size: int = 1  # Samples in one pass of the network.
    remaining: int = 0  # At most this many more items will come to this worker in this command.
    features: NDArray[np.float32] | None = None  # In place of items: all the point's, for its metrics over sets.
    reference: str = ""  # With `features`: the hash of what else those metrics read.
    try_compile: bool = False  # Its items are sampled compiled, only to see whether that works.


class BatchResult(NamedTuple):
    items: list[ItemResult]
    work: Counter[str]  # What was computed rather than found, and the milliseconds spent sampling.
    device: str | None = None
    set_scores: bytes | None = None
    compile: str | None = None  # How compiling went, if it was tried.
