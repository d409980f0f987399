"""What the runner asks of its workers, and what they reply."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noiseknob.plugins.build import Spec
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.store.cache import Cache, PointStore
from noiseknob.store.keys import Item


class Job(NamedTuple):
    """One point at one precision. Every request names its job."""

    command: str  # The id of the command's `Components`. A worker builds its own for each.
    config: Spec
    schedule: Schedule  # It holds the table that the keys were made from.
    store: PointStore
    batch_size: int
    model_key: str  # The loaded model is kept while this stays the same.
    model_fingerprint: str  # The hash of what the model's `fingerprint()` returned.
    earlier_code: Sequence[str]  # For `EvaluatorCache`.
    takes_turns: bool = False  # Whether the model and the evaluator's network are never loaded together.


class SamplingOptions(NamedTuple):
    """How to sample a list of inputs."""

    schedule: Schedule
    sampler: Sampler
    batch_size: int
    compile: bool | str = False  # As `runtime.compile`.
    remaining: int = 0  # At most this many more samples will come to this worker in this command.


class Control(NamedTuple):
    """A stricter value of one threshold, and the cache of the scores under it."""

    key: str
    value: float
    scores: Cache


@dataclass
class ScoreItems:
    """A request for these items' predictions and scores. The reply's value is a list of `ItemResult`."""

    job: Job
    items: Sequence[Item]
    remaining: int = 0  # At most this many more items will come to this worker in this command.


@dataclass
class MakePredictions:
    """A request to store all predictions that scoring these items will need. The reply has no value."""

    job: Job
    items: Sequence[Item]
    remaining: int = 0


@dataclass
class ScoreControls:
    """A request to score the items' samples under other thresholds. The value maps each item to its scores."""

    job: Job
    items: Sequence[Item]
    controls: Sequence[Control]


@dataclass
class ScoreSet:
    """A request for the metrics over all items. `features` has a row for each item, of NaN where it has none."""

    job: Job
    features: NDArray[np.float32]
    reference: str  # The hash of what else these metrics read.


@dataclass
class TryCompile:
    """A request to sample one item with `torch.compile` and store nothing, to learn whether compiling works."""

    job: Job
    item: Item


Request = ScoreItems | MakePredictions | ScoreControls | ScoreSet | TryCompile


@dataclass
class Reply:
    value: Any = None
    work: Counter[str] = field(default_factory=Counter)  # What was computed, and the milliseconds spent sampling.
    device: str | None = None  # Where it sampled, if it did.
    compile: str | None = None  # How compiling went, if it was tried.
