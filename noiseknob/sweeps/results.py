"""Reads a point's folder."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load

from noiseknob.errors import UserError
from noiseknob.files import read_json, stamp
from noiseknob.stats.metrics import Columns, Floats, SetScore
from noiseknob.store.codec import unpack, unpack_confidence, unpack_set_scores
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.tasks.prediction import Confidence

COMPILE_WORKS = "works"  # The `compile` entry of point.json. Any other text is the cause of a failure.
_DESCRIPTIVE_COLUMNS = ("id", "group", "category", "image_id", "file", "judge")


class ControlScores(NamedTuple):
    """The scores of a baseline's samples when the threshold `key` is set to the stricter `value`."""

    key: str
    value: float
    metrics: dict[str, float]
    columns: dict[str, Floats] | None  # Per-item scores. Release 0.1.0 did not store them.


@dataclass
class Scores:
    """A point's `scores.jsonl`, as columns with one entry for each item.

    Attributes:
        described: The columns that describe an item, such as `id`, `category` and `file`.
        columns: The numeric columns, with NaN for a missing number. Those of lists have further axes.
    """

    described: dict[str, list[Any]]
    columns: dict[str, Floats]

    @property
    def ids(self) -> list[str]:
        return self.described["id"]

    @property
    def groups(self) -> list[str]:
        """The group that each item is resampled with. An item without a group is its own."""
        return [group or id_ for group, id_ in zip(self.described["group"], self.ids, strict=True)]


def parse_scores(lines: Iterable[str | bytes], point: PointSpec) -> Scores:
    """Return the lines of a point's `scores.jsonl` as columns."""
    columns = Columns(point.items, [column for metric in point.metrics for column in metric.columns()])
    may_be_lists = {*columns, *(column for metric in point.class_metrics for column in metric.columns())}
    described: dict[str, list[Any]] = {key: [] for key in _DESCRIPTIVE_COLUMNS}
    for number, line in zip(range(point.items), lines, strict=True):
        row = json.loads(line)
        for key, values in described.items():
            values.append(None if key in columns else row.pop(key, None))
        for key, value in row.items():
            if isinstance(value, int | float) or (isinstance(value, list) and key in may_be_lists):
                columns.set(key, number, value)
    return Scores(described, columns)


def confidence_file(row: int) -> str:
    """Return the name in `predictions.zip` of the PNG that holds the confidence in each pixel of an item."""
    return f"{row:06d}.confidence.png"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Yield `path`, and raise UserError if the block fails because that file is missing or damaged."""
    try:
        yield path
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        raise UserError(
            f"{path} is missing or damaged; run the sweep's command again to remake it from the store"
        ) from error


def _archive(path: Path) -> zipfile.ZipFile:
    """Return a zip file, open for reading. The last few stay open, since opening one reads its whole directory."""
    return _open_archive(path, stamp(path))


@lru_cache(maxsize=8)
def _open_archive(path: Path, version: tuple[int, ...]) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


class Result:
    """One point's folder. Each file is read when it is first needed."""

    def __init__(self, sweep: Sweep, point: PointSpec) -> None:
        self.sweep, self.point, self.folder = sweep, point, sweep.point_folder(point)
        self.finished = (self.folder / "point.json").exists()

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The content of `point.json`: precision, timing, work done, hashes and so on."""
        return read_json(self.folder / "point.json")

    def error(self) -> str | None:
        """Return the first line of `error.txt`, or None if the point has not failed."""
        path = self.folder / "error.txt"
        return path.read_text("utf-8").partition("\n")[0] if path.exists() else None

    @cached_property
    def scores(self) -> Scores:
        """The per-item scores."""
        with reading(self.folder / "scores.jsonl") as path, path.open("rb") as lines:
            return parse_scores(lines, self.point)

    @cached_property
    def set_scores(self) -> dict[str, SetScore]:
        """The scores of the metrics over sets, such as KID, by name."""
        if not any(metric.over_set for metric in self.point.metrics):
            return {}
        with reading(self.folder / "set_scores.safetensors") as path:
            return unpack_set_scores(path.read_bytes())

    @cached_property
    def controls(self) -> list[ControlScores]:
        """The scores under stricter thresholds. Each threshold's values come from least to most strict."""
        curves, columns = self.facts["controls"], None
        if curves and self.made_from:
            with reading(self.folder / "controls.safetensors") as path:
                columns = load(path.read_bytes())
        return [
            ControlScores(
                curve["key"],
                curve["value"],
                {metric.name: curve[metric.name] for metric in self.point.metrics},
                columns and {name: rows[n] for name, rows in columns.items()},
            )
            for n, curve in enumerate(curves)
        ]

    @property
    def made_from(self) -> dict[str, str | None] | None:
        """The hashes of its inputs, ground truth, weights, scorer, reference and code. None for release 0.1.0."""
        return self.facts.get("made_from")

    @cached_property
    def served_by(self) -> str | None:
        """The model that a remote judge named in its replies. It raises UserError if they name several."""
        names = sorted({name for name in self.scores.described["judge"] if name and self.point.judge})
        if len(names) > 1:
            raise UserError(
                f"{self.sweep.label(self.point)} in {self.sweep.folder} was judged by both {names[0]} and {names[1]}, "
                "whose scores are not comparable; run the sweep's command again, with one model at that address"
            )
        return names[0] if names else None

    def details(self, rows: Iterable[int]) -> dict[int, Any]:
        """Return the evaluator's details for the items at these indices, by index."""
        return self._read_json_lines("details.jsonl", rows)

    def confidences(self, rows: Sequence[int]) -> Iterator[Confidence]:
        """Yield the confidence in the predictions for the items at these indices. It is empty where there is none."""
        by_label = (
            self._read_json_lines("confidences.jsonl", rows) if self.point.setting("sampler.ensemble") > 1 else {}
        )
        path = self.folder / "predictions.zip"
        with reading(path):
            archive = _archive(path) if path.exists() else None
            for row in rows:
                if archive and confidence_file(row) in archive.NameToInfo:
                    yield unpack_confidence(archive.read(confidence_file(row)))
                else:
                    yield {int(id_): share for id_, share in by_label.get(row, {}).items()}

    def _read_json_lines(self, name: str, rows: Iterable[int]) -> dict[int, Any]:
        """Return the parsed lines at these indices of a JSON Lines file, by index."""
        wanted = set(rows)
        with reading(self.folder / name) as path, path.open("rb") as lines:
            return {number: json.loads(line) for number, line in enumerate(lines) if number in wanted}

    def predictions(self, rows: Iterable[int]) -> Iterator[NDArray[Any] | None]:
        """Yield the predictions for the items at these indices, with None for a blanked image."""
        files = [self.scores.described["file"][row] for row in rows]
        if self.point.task.loose_files:
            with reading(self.folder / "images"):
                yield from (unpack((self.folder / "images" / Path(f).name).read_bytes()) if f else None for f in files)
        else:
            with reading(self.folder / "predictions.zip") as path:
                yield from (unpack(_archive(path).read(file)) if file else None for file in files)


def results_of(sweep: Sweep) -> list[Result]:
    """Return a Result for each point of the sweep, finished or not."""
    return [Result(sweep, point) for point in sweep.points]
