"""A point's folder: written by the runner, read by everything else."""

import contextlib
import json
import math
import platform
import subprocess
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.selection import Items
from noiseknob.errors import UserError
from noiseknob.files import atomic, read_json, write, write_json
from noiseknob.stats.metrics import Floats
from noiseknob.store.codec import suffix, unpack
from noiseknob.store.point_store import Done
from noiseknob.sweeps.sweep import FORMAT, Frozen, Sweep

_DESCRIPTION = ("id", "group", "category", "image_id", "file")
_PACKAGES = ("noiseknob", "torch", "diffusers", "transformers", "numpy", "pillow")


@cache
def _environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    checkout, git = Path(__file__).parents[2], None
    if (checkout / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
            git = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return {"versions": versions, "git": git}


class PointWriter:
    """Takes items in any order. `point.json` comes last, and marks the folder as whole."""

    def __init__(self, folder: Path, point: Frozen, items: Items, stack: contextlib.ExitStack) -> None:
        self.folder, self.point, self.items, self.stack = folder, point, items, stack
        self.scores, self.details = [""] * len(items.ids), [""] * len(items.ids)
        self.controls: dict[str, list[Floats]] = {}
        write_json(folder / "config.json", point.config)

    @cached_property
    def archive(self) -> zipfile.ZipFile:
        return self.stack.enter_context(
            zipfile.ZipFile(self.stack.enter_context(atomic(self.folder / "predictions.zip")), "w")
        )

    def add(self, done: Done) -> None:
        row, file = done.entry.row, None
        if done.output:  # Files are named by row, never by a user's text.
            file = f"{row:06d}{suffix(done.output)}"
            if self.point.gives == "picture":
                file = f"images/{file}"
                write(self.folder / file, done.output)
            else:
                self.archive.writestr(file, done.output)
        score = json.loads(done.score)
        self.details[row] = json.dumps(score.pop("details", None), separators=(",", ":")) + "\n"
        self.scores[row] = json.dumps(self.items.describe(done.entry.id) | {"file": file} | score) + "\n"
        for column, values in json.loads(done.controls or "{}").items():
            self.controls.setdefault(column, []).append(np.array(values, float))

    def finish(self, controls: list[tuple[str, float]], **facts: Any) -> None:
        self.stack.close()
        for name, lines in (("scores.jsonl", self.scores), ("details.jsonl", self.details)):
            with atomic(self.folder / name) as file:
                file.writelines(line.encode() for line in lines)
        columns = {column: np.stack(rows, 1) for column, rows in self.controls.items()}
        curves: list[dict[str, Any]] = [
            {"key": key, "value": value}
            | {metric.name: metric.value({c: rows[n] for c, rows in columns.items()}) for metric in self.point.metrics}
            for n, (key, value) in enumerate(controls)
        ]
        curves = [curve for curve in curves if all(math.isfinite(curve[m.name]) for m in self.point.metrics)]
        write_json(self.folder / "point.json", {"format": FORMAT, **facts, "controls": curves, **_environment()})
        (self.folder / "error.txt").unlink(missing_ok=True)


@dataclass
class Scores:
    """Per-item rows as columns. A missing number is NaN."""

    described: dict[str, list[Any]]
    columns: dict[str, Floats]

    @property
    def ids(self) -> list[str]:
        return self.described["id"]

    @property
    def groups(self) -> list[str]:
        return [group or id_ for group, id_ in zip(self.described["group"], self.ids, strict=True)]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns damage to a file of a sweep's folder into a message."""
    try:
        yield path
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} is missing or damaged; run the sweep's command again to remake it from the store"
        ) from error


class Result:
    """What is on disk of one point."""

    def __init__(self, sweep: Sweep, point: Frozen) -> None:
        self.sweep, self.point, self.folder = sweep, point, sweep.point_folder(point)
        self.finished = (self.folder / "point.json").exists()

    @cached_property
    def facts(self) -> dict[str, Any]:
        return read_json(self.folder / "point.json")

    def error(self) -> str | None:
        path = self.folder / "error.txt"
        return path.read_text("utf-8").partition("\n")[0] if path.exists() else None

    @cached_property
    def scores(self) -> Scores:
        count = self.point.items
        needed = [*(column for metric in self.point.metrics for column in metric.columns())]
        scores = Scores({key: [] for key in _DESCRIPTION}, {column: np.full(count, np.nan) for column in needed})
        with reading(self.folder / "scores.jsonl") as path, path.open("rb") as lines:
            for number, line in zip(range(count), lines, strict=True):
                row = json.loads(line)
                for key, values in scores.described.items():
                    values.append(row.pop(key, None))
                for key, value in row.items():
                    if isinstance(value, int | float):
                        if key not in scores.columns:
                            scores.columns[key] = np.full(count, np.nan)
                        scores.columns[key][number] = value
        return scores

    def details(self, rows: Iterable[int]) -> dict[int, Any]:
        wanted = set(rows)
        with reading(self.folder / "details.jsonl") as path, path.open("rb") as lines:
            return {number: json.loads(line) for number, line in enumerate(lines) if number in wanted}

    def predictions(self, rows: Iterable[int]) -> Iterator[NDArray[Any] | None]:
        """None for a blanked image."""
        files = [self.scores.described["file"][row] for row in rows]
        if self.point.gives == "picture":
            with reading(self.folder / "images"):
                yield from (unpack((self.folder / "images" / Path(f).name).read_bytes()) if f else None for f in files)
        else:
            with reading(self.folder / "predictions.zip") as path, zipfile.ZipFile(path) as archive:
                yield from (unpack(archive.read(file)) if file else None for file in files)


def results_of(sweep: Sweep) -> list[Result]:
    return [Result(sweep, point) for point in sweep.points]
