"""What the runner and its workers hand to each other, and the keys under which an item's results are stored."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from noiseknob.files import digest
from noiseknob.store.shelf import Shelf


@dataclass(frozen=True)
class Job:
    """A point as plain data, from which a worker builds its own model."""

    id: str
    config: Any
    store: Path
    shelves: dict[str, str]
    precision: str
    batch_size: int
    hazes: list[float]
    has_controls: bool


class Entry(NamedTuple):
    row: int
    id: str
    source: str  # The hash of the input's content.
    truth: str | None  # The hash of the ground truth's content, if the evaluator reads it.


class Task(NamedTuple):
    job: Job
    entries: list[Entry]
    remaining: int  # At most this many more items will come to this worker in this command.


class Done(NamedTuple):
    entry: Entry
    output: bytes
    score: bytes
    controls: bytes | None


class Outcome(NamedTuple):
    done: list[Done]
    work: Counter[str]  # What was computed rather than found, and the milliseconds spent sampling.
    device: str | None


class Records:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.shelves = {stage: Shelf(job.store, stage, settings) for stage, settings in job.shelves.items()}

    def __getitem__(self, stage: str) -> Shelf:
        return self.shelves[stage]

    def encoding_key(self, entry: Entry, haze: float) -> str:
        return digest([entry.source, haze])

    def sample_key(self, entry: Entry, haze: float) -> str:
        """Also the key of the sample's output. The id is in it because it seeds the noise."""
        return digest([entry.id, entry.source, haze])

    def score_key(self, entry: Entry) -> str:
        return digest([entry.id, entry.source, self.job.hazes, entry.truth])

    def finished(self, entry: Entry) -> Done | None:
        key = self.score_key(entry)
        if (score := self["scores"].get(key)) is None:
            return None
        output = self["outputs"].get(self.sample_key(entry, self.job.hazes[-1]))
        controls = self["controls"].get(key) if self.job.has_controls else None
        if output is None or (self.job.has_controls and controls is None):
            return None
        return Done(entry, output, score, controls)
