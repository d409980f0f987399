"""Writes a point's folder. Earlier results in it stay intact until the new ones are complete."""

import contextlib
import filecmp
import json
import platform
import shutil
import subprocess
import uuid
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from noiseknob.errors import PointError
from noiseknob.files import atomic, read_json, write, write_json
from noiseknob.stats.metrics import Floats
from noiseknob.store.codec import suffix, text_to_vector
from noiseknob.store.keys import Item
from noiseknob.sweeps.folder import is_made_from, move_to_replaced
from noiseknob.sweeps.results import ControlScores, confidence_file, parse_scores
from noiseknob.sweeps.sweep import FORMAT, PointSpec, Sweep

_PACKAGES = ("noiseknob", "torch", "diffusers", "transformers", "numpy", "pillow")


class ItemResult(NamedTuple):
    """What a point's folder keeps of one item."""

    item: Item
    output: bytes  # The packed prediction. It is empty for a blanked image.
    score: bytes  # The evaluator's scores, as JSON.
    confidence: bytes  # The packed confidence in the prediction.


@cache
def _environment() -> dict[str, Any]:
    """Return the versions of Python and the main packages, and the git commit if noiseknob runs from a checkout."""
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


class PointWriter(contextlib.AbstractContextManager["PointWriter"]):
    """Collects a point's items, in any order, in a temporary folder. `finish` moves them into the point's folder.

    `point.json` is moved last, and marks the point as finished. `describe` maps an item's id to its descriptive
    columns, such as its group and category.
    """

    def __init__(self, sweep: Sweep, point: PointSpec, describe: Callable[[str], dict[str, Any]]) -> None:
        self.sweep, self.point, self.describe = sweep, point, describe
        self.folder = sweep.folder / "points" / f".{uuid.uuid4().hex}.partial"
        self._loose_files = point.task.loose_files
        names = ["scores", "details"]
        if point.setting("sampler.ensemble") > 1:
            names.append("confidences")
        self._lines = {name: [""] * point.items for name in names}
        self._features: NDArray[np.float32] | None = None
        self._open_files = contextlib.ExitStack()

    def __exit__(self, *error: Any) -> None:
        try:
            self._open_files.__exit__(*error)
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)

    @cached_property
    def _archive(self) -> zipfile.ZipFile:
        file = self._open_files.enter_context(atomic(self.folder / "predictions.zip"))
        return self._open_files.enter_context(zipfile.ZipFile(file, "w"))

    def add(self, result: ItemResult) -> None:
        """Write an item's prediction, and keep its scores for `finish`."""
        row, file = result.item.row, None
        if result.output:  # Files are named by row, never by a user's text.
            file = f"{row:06d}{suffix(result.output)}"
            if self._loose_files:
                file = f"images/{file}"
                write(self.folder / file, result.output)
            else:
                self._archive.writestr(file, result.output)
        score = json.loads(result.score)
        if any(metric.over_set for metric in self.point.metrics) and (text := score.pop("features", None)):
            self._add_features(row, text_to_vector(text))
        self._lines["details"][row] = json.dumps(score.pop("details", None), separators=(",", ":"))
        by_pixel = suffix(result.confidence) == ".png"
        if by_pixel:
            self._archive.writestr(confidence_file(row), result.confidence)
        if "confidences" in self._lines:
            self._lines["confidences"][row] = "{}" if by_pixel else result.confidence.decode()
        self._lines["scores"][row] = json.dumps(self.describe(result.item.id) | {"file": file} | score)

    def _add_features(self, row: int, vector: NDArray[np.float32]) -> None:
        if self._features is None:
            self._features = np.full((self.point.items, len(vector)), np.nan, np.float32)
        if len(vector) != self._features.shape[1]:
            raise PointError("the evaluator's score() returned `features` of different lengths; pad them to one")
        self._features[row] = vector

    def columns(self) -> Mapping[str, Floats]:
        """Return the items' scores as one array for each numeric column."""
        return parse_scores(self._lines["scores"], self.point).columns

    def features(self) -> NDArray[np.float32]:
        """Return the features as (items, length), with a row of NaN for an item that has none."""
        return np.empty((self.point.items, 0), np.float32) if self._features is None else self._features

    def finish(self, controls: Sequence[ControlScores], set_scores: bytes | None, **facts: Any) -> None:
        """Write the remaining files, and move all of them into the point's folder.

        Args:
            controls: The scores under stricter thresholds.
            set_scores: The packed scores of the metrics over sets, if there are any.
            **facts: The entries of `point.json`. `precision` and `made_from` are required.
        """
        self._open_files.close()
        write_json(self.folder / "config.json", self.point.config)
        for name, lines in self._lines.items():
            with atomic(self.folder / f"{name}.jsonl") as file:
                file.writelines(f"{line}\n".encode() for line in lines)
        if set_scores:
            write(self.folder / "set_scores.safetensors", set_scores)
        if tables := [control.columns for control in controls if control.columns]:
            stacked = {name: np.stack([table[name] for table in tables]) for name in tables[0]}
            write(self.folder / "controls.safetensors", save(stacked))
        curves = [{"key": control.key, "value": control.value, **control.metrics} for control in controls]
        write_json(self.folder / "point.json", {"format": FORMAT, **facts, "controls": curves, **_environment()})
        self._move_into_place(facts)

    def _move_into_place(self, facts: dict[str, Any]) -> None:
        """Move the new files into the point's folder. Earlier results that differ go to `replaced/` first."""
        self.sweep.check_current()
        target = self.sweep.point_folder(self.point)
        if (target / "point.json").exists() and not self._has_same_results(target, facts):
            move_to_replaced(self.sweep.folder, [f"points/{target.name}"], copied=["sweep.json"])
        files = [path for path in self.folder.rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == "point.json"):
            moved = target / path.relative_to(self.folder)
            moved.parent.mkdir(parents=True, exist_ok=True)
            path.replace(moved)
        (target / "error.txt").unlink(missing_ok=True)

    def _has_same_results(self, target: Path, facts: dict[str, Any]) -> bool:
        """Return whether the finished point in `target` has the same scores, precision and hashes as the new one.

        The same settings can give other results in another precision, or when a judge is asked again.
        """
        earlier, scores = read_json(target / "point.json"), target / "scores.jsonl"
        same_scores = not scores.exists() or filecmp.cmp(scores, self.folder / scores.name, shallow=False)
        same_precision = earlier.get("precision") == facts["precision"]
        return same_scores and same_precision and is_made_from(earlier.get("made_from"), facts["made_from"])
