"""A sweep's folder holds one sweep. What it held before moves to `replaced/`, whole."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from noiseknob.errors import UserError
from noiseknob.files import MARKER, write
from noiseknob.store.shelf import shelves_folder
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep, new_id

# All that a sweep and its reports write there, but for the launcher's logs and `replaced/`.
_CONTENTS = (
    *("points", "gallery.zip", "search", "tune.json", "export", "merged", "wandb"),
    *("results.csv", "categories.csv", "report.html", "grid.png", "table.md", "table.tex", "figures"),
)
_ABANDONED_SECONDS = 7 * 24 * 3600  # Until then a half-written point may be a running job's.


def _make(key: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{key}={folder} cannot be made ({error.strerror}); choose another folder") from error
    if not os.access(folder, os.W_OK):
        raise UserError(f"{key}={folder} is not writable; choose another folder")


@contextlib.contextmanager
def claim(sweep: Sweep) -> Iterator[None]:
    """Makes the store and the sweep's folder, and keeps other commands from running a sweep into that."""
    folder = sweep.folder
    _make("paths.cache", sweep.store)
    if not (marker := shelves_folder(sweep.store) / MARKER).exists():
        write(marker, "")
    if (folder / "sweep.json").exists():
        Sweep.open(folder)
    elif not (folder / MARKER).exists() and (taken := [name for name in _CONTENTS if (folder / name).exists()]):
        raise UserError(f"paths.out={folder} holds {taken[0]}, which no sweep wrote; move it, or choose another folder")
    _make("paths.out", folder)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / f"{MARKER}.lock", timeout=0))
        except Timeout:
            raise UserError(f"another sweep is running in paths.out={folder}; wait, or choose another folder") from None
        if not (folder / MARKER).exists():
            write(folder / MARKER, "{}")
        yield


def set_aside(folder: Path) -> None:
    """Moves what the folder holds to `replaced/`, where `noiseknob report` still opens it."""
    names = [name for name in _CONTENTS if (folder / name).exists()]
    frozen = folder / "sweep.json"
    if not (names or frozen.exists()):
        return
    earlier = Sweep.open(folder).id if frozen.exists() else ""
    kept = folder / "replaced" / (earlier if earlier.replace("-", "").isalnum() else new_id())
    if any((kept / name).exists() for name in names):
        kept = kept.with_name(new_id())
    kept.mkdir(parents=True, exist_ok=True)
    for copied in (frozen, folder / MARKER):  # First, so that a move which is cut off leaves two sweeps that open.
        if copied.exists():
            write(kept / copied.name, copied.read_bytes())
    for name in names:
        (folder / name).rename(kept / name)
    frozen.unlink(missing_ok=True)
    write(folder / MARKER, "{}")


def freeze(sweep: Sweep, made_from: Callable[[PointSpec], Any]) -> None:
    """Writes `sweep.json`. The same sweep of the same files goes on in the folder; any other is set aside."""
    if (sweep.folder / "sweep.json").exists():
        earlier = Sweep.open(sweep.folder)
        same_points = [point.name for point in earlier.points] == [point.name for point in sweep.points]
        finished = [result for result in results_of(earlier) if result.finished]
        if same_points and all(result.made_from == made_from(result.point) for result in finished):
            sweep.id = earlier.id
        else:
            set_aside(sweep.folder)
    for point in sweep.points:
        (sweep.point_folder(point) / "error.txt").unlink(missing_ok=True)
    for partial in sweep.folder.glob("points/.*.partial"):
        if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(partial, ignore_errors=True)
    sweep.save()
