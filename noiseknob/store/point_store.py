"""One point's part of the store."""

import contextlib
import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from noiseknob.files import write_json
from noiseknob.store import codec
from noiseknob.store.keys import Item, Sample, sample_key, score_key
from noiseknob.store.recheck import TOLERANCES, RecheckedShelf
from noiseknob.store.shelf import Shelf, shelves_folder
from noiseknob.watch import Watch

CONFIDENCE = " confidence"  # In an ensemble's stored score. The space keeps it apart from an evaluator's columns.


class ItemResult(NamedTuple):
    item: Item
    output: bytes
    score: bytes
    controls: Sequence[bytes] = ()  # Its score under each control.


@dataclass
class PointStore:
    """It is sent to workers, where each opens the shelves for itself."""

    folder: Path
    keys: dict[str, str]  # For each stage, the hash of its settings.
    code: str
    dear: tuple[str, ...]  # The stages that are rechecked when the code changes.
    predictions: str  # The stage that holds what is scored.
    precision: str
    haze: float
    weights: tuple[str, str]  # The hashes of the model's code and of its fingerprint.
    watch: Watch
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        self._shelves: dict[str, Shelf] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shelves": {}}

    def __getitem__(self, stage: str) -> Shelf:
        if stage not in self._shelves:
            place = self.folder, stage, self.keys[stage]
            tolerance = TOLERANCES[self.precision]
            dear = stage in self.dear
            self._shelves[stage] = (
                RecheckedShelf(*place, self.code, codec.numbers, tolerance) if dear else Shelf(*place)
            )
        return self._shelves[stage]

    def label(self, model: str) -> None:
        """Tells `noiseknob store` whose these shelves are, and that they are in use."""
        for stage, settings in self.keys.items():
            about = shelves_folder(self.folder) / "about" / f"{stage}-{settings}.json"
            with contextlib.suppress(OSError):  # In a shared store it may be a colleague's file.
                if about.exists():
                    about.touch()
                elif self[stage].folder.exists():
                    write_json(about, {"model": model})

    def reopened(self) -> "PointStore":
        """A shelf lists its files once. This one also sees what other workers have stored since."""
        return replace(self, id=uuid.uuid4().hex)

    def score(self, item: Item, good: Callable[[Any], bool] | None = None) -> bytes | None:
        return self["scores"].get(score_key(item, self.haze), lambda row: not good or good(json.loads(row)))

    def prediction(self, item: Item) -> bytes | None:
        return self[self.predictions].get(sample_key(Sample(item, self.haze)))
