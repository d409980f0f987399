"""Cache keys. Released keys must not change: tests/fixtures holds results that were stored under them.

A result has two keys. That of its cache covers settings, weights and code, and those of all earlier stages.
That of the result within the cache covers its item.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from noiseknob.files import digest
from noiseknob.schedules.knobs import LEVEL_OPTIONS, MODEL, Schedule
from noiseknob.schedules.tables import TABLES, Table


class Item(NamedTuple):
    """One element of a data set."""

    row: int
    id: str
    input_hash: str
    truth_hash: str | None  # None if the evaluator does not read the ground truth.
    saved_hash: str | None = None  # The hash of its prediction, if the model reads that from a file.


class Sample(NamedTuple):
    """One draw of the model for an item."""

    item: Item
    haze: float
    number: int = 0  # An item has several samples in an ensemble, and for evaluators that ask for several.


def encoding_key(sample: Sample) -> str:
    return digest([sample.item.input_hash, sample.haze])


def sample_key(sample: Sample) -> str:
    """Return the key of a sample, of its output, and of the ensemble that starts with it. The id seeds its noise."""
    item = sample.item
    return digest([item.id, item.input_hash, sample.haze, *filter(None, [sample.number, item.saved_hash])])


def score_key(item: Item, haze: float) -> str:
    return digest([item.id, item.input_hash, haze, item.truth_hash, *filter(None, [item.saved_hash])])


def set_score_key(features: Any, reference: Any) -> str:
    return digest(["set", features, reference])


@dataclass(frozen=True)
class StageKey:
    """What one stage's results depend on, beyond the stages before it.

    Attributes:
        stage: The name of its folder in the store.
        settings: What follows from the point's config.
        content: By name, what the config does not show: weights, tables and the user's code.
        builtin: By name, the changes to noiseknob's own code. The lists are empty for the first release's.
    """

    stage: str
    settings: Any = None
    content: Mapping[str, Any] = field(default_factory=dict)
    builtin: Mapping[str, Sequence[str]] = field(default_factory=dict)


def cache_keys(stages: Sequence[StageKey]) -> dict[str, str]:
    """Return the key of each stage's cache, which also covers all stages before it."""
    keys, key = {}, ""
    for stage in stages:
        changes = {name: change for name, change in stage.builtin.items() if change}
        key = keys[stage.stage] = digest([key, stage.stage, stage.settings, stage.content, changes])
    return keys


def provenance(stages: Sequence[StageKey]) -> dict[str, str]:
    """Return a hash of every part of the keys that a point's config does not show."""
    content = {name: digest(value) for stage in stages for name, value in stage.content.items()}
    return content | {f"builtin {name}": digest(value) for stage in stages for name, value in stage.builtin.items()}


def schedule_key(schedule: Schedule) -> dict[str, Any]:
    """Return the schedule's settings that have an effect. A user's table counts by `levels_key`, not by its name."""
    options = {name: getattr(schedule, name) for name in LEVEL_OPTIONS} if schedule.changes_levels else {}
    return {"name": None if has_user_table(schedule) else schedule.name} | schedule.active_knobs | options


def has_user_table(schedule: Schedule) -> bool:
    return schedule.name not in (MODEL, *TABLES)


def levels_key(levels: Table) -> Any:
    """Return noise levels in float32, so that machines whose last digits differ agree on the key."""
    return np.array([levels, 1 - levels], np.float32)
