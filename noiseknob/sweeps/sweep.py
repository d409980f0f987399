"""A sweep, checked and frozen in `sweep.json`. Jobs and reports read that file and no YAML."""

import os
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from noiseknob.errors import UserError
from noiseknob.files import digest, read_json, write_json
from noiseknob.stats.metrics import Metric

FORMAT = 1
MAX_POINTS = 1000


@dataclass
class Frozen:
    """One point: its config, and what a report needs to know without building anything."""

    config: dict[str, Any]
    choices: dict[str, str]  # The name chosen in each config group.
    items: int
    gives: str
    metrics: list[Metric]
    counts: list[str]
    is_baseline: bool
    judge: str | None
    published: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return digest(self.config)[:12]

    def setting(self, key: str) -> Any:
        """The value of a key as users type it: `schedule.lam`, or `schedule` for the group's choice."""
        if key in self.choices:
            return self.choices[key]
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value


@dataclass
class Sweep:
    folder: Path
    store: Path
    points: list[Frozen]
    swept: list[str]  # `schedule.lam`, then every other swept key.
    notes: list[str] = field(default_factory=list)
    experiment: dict[str, Any] = field(default_factory=dict)
    logger: dict[str, Any] = field(default_factory=dict)
    import_paths: list[str] = field(default_factory=list)  # Where the user's own classes are.
    id: str = field(default_factory=lambda: time.strftime("%Y%m%d-%H%M%S-") + uuid.uuid4().hex[:6])

    def point_folder(self, point: Frozen) -> Path:
        return self.folder / "points" / point.name

    def label(self, point: Frozen) -> str:
        return " ".join(f"{key}={point.setting(key)}" for key in self.swept)

    def freeze(self) -> None:
        """Writes `sweep.json`. What an earlier command left in the folder no longer counts as finished."""
        for key, folder in (("paths.cache", self.store), ("paths.out", self.folder)):
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"{key}={folder} cannot be made ({error.strerror}); choose another folder") from error
            if not os.access(folder, os.W_OK):
                raise UserError(f"{key}={folder} is not writable; choose another folder")
        if (self.folder / "sweep.json").exists():
            earlier = Sweep.open(self.folder)
            if [point.name for point in earlier.points] == [point.name for point in self.points]:
                self.id = earlier.id
            else:
                for name in ("sweep.json", "results.csv", "report.html"):
                    if (self.folder / name).exists():
                        (self.folder / "replaced" / earlier.id).mkdir(parents=True, exist_ok=True)
                        (self.folder / name).replace(self.folder / "replaced" / earlier.id / name)
        for point in self.points:
            for name in ("point.json", "error.txt"):
                (self.point_folder(point) / name).unlink(missing_ok=True)
        document = {"format": FORMAT, **asdict(self), "store": str(self.store)}
        del document["folder"]  # The folder may be moved.
        for entry, point in zip(document["points"], self.points, strict=True):
            entry["name"] = point.name
        write_json(self.folder / "sweep.json", document)

    @classmethod
    def open(cls, folder: Path) -> "Sweep":
        path = folder / "sweep.json"
        if not path.is_file():
            raise UserError(f"{folder} holds no sweep.json; name the folder that a sweep printed (its paths.out)")
        document = read_json(path)
        try:
            if (version := document.pop("format")) != FORMAT:
                raise UserError(f"{path} has format {version}, from a later noiseknob; upgrade to open it")
            for entry in document["points"]:
                del entry["name"]
                entry["metrics"] = [Metric(**metric) for metric in entry["metrics"]]
            points = [Frozen(**entry) for entry in document["points"]]
            return cls(**document | {"folder": folder.absolute(), "store": Path(document["store"]), "points": points})
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not a sweep of noiseknob's ({error}); choose another folder") from error


def make_importable(paths: Sequence[str]) -> None:
    sys.path.extend(path for path in paths if path not in sys.path)
