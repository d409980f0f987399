"""Records which files in a folder noiseknob wrote. They are never read as data, and no other file is touched."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from noiseknob.errors import UserError
from noiseknob.files import read_json, write_json

MARKER = ".noiseknob"  # It marks a store, a sweep or a report, and lists the report's files under "views".
_PREDICTION_LIST = ".noiseknob.predictions"  # The names of the files that `predict` wrote, one on each line.
REPORT_NAMES = (
    "results.csv",
    "categories.csv",
    "classes.csv",
    "report.html",
    "grid.png",
    "table.md",
    "table.tex",
    "figures",
)
_FOLDERS_OF_REPORT = frozenset({"replaced", "wandb"})
_ENTRIES_OF_SWEEP = _FOLDERS_OF_REPORT | {"points", "search", "export", "merged", "grid.png"}


def holds_outputs(folder: Path) -> bool:
    """Return whether noiseknob has written a sweep, a report, predictions or its store into this folder."""
    return any((folder / name).exists() for name in (MARKER, _PREDICTION_LIST, "sweep.json"))


def record_predictions(folder: Path, names: Iterable[str]) -> None:
    """Add file names to the folder's list of predictions."""
    if lines := "".join(f"{name}\n" for name in names):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _PREDICTION_LIST).open("a", encoding="utf-8") as file:
            file.write(lines)


def read_marker(folder: Path) -> dict[str, Any]:
    """Return the marker of a folder that is about to be written to, or `{}` if it has none.

    Release 0.2.0 listed predictions among the report's files. They are moved to their own list.
    """
    marker = read_json(folder / MARKER) if (folder / MARKER).exists() else {}
    views = marker.get("views", {})
    if predictions := [name for name in views if name.partition("/")[0] not in REPORT_NAMES]:
        record_predictions(folder, predictions)
        for name in predictions:
            del views[name]
        write_json(folder / MARKER, marker)
    return marker


def output_names(folder: Path) -> frozenset[str] | None:
    """Return the relative names of the files and folders that noiseknob wrote here, or None if this is a store."""
    names: set[str] = set()
    if (folder / _PREDICTION_LIST).exists():
        names.update((folder / _PREDICTION_LIST).read_text("utf-8", "replace").splitlines())
    if (folder / "sweep.json").exists():  # The first release wrote no marker.
        names |= _ENTRIES_OF_SWEEP
    if (folder / MARKER).exists():
        if (folder / MARKER).stat().st_size == 0:
            return None
        with suppress(UserError, AttributeError, TypeError):
            marker = read_json(folder / MARKER)
            names.update(marker.get("views", ()))
            if not marker:  # A sweep has claimed the folder.
                names |= _ENTRIES_OF_SWEEP
            elif marker.get("shown") != ["predictions"]:
                names |= _FOLDERS_OF_REPORT
    return frozenset(names)
