"""A sweep's folder holds one sweep. What it held before moves to `replaced/`, whole."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from noiseknob.errors import UserError
from noiseknob.files import MARKER, as_bytes, digest_path, read_json, write, write_json
from noiseknob.store.cache import versioned_folder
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
    if not (marker := versioned_folder(sweep.store) / MARKER).exists():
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


def move_to_replaced(folder: Path, names: Sequence[str], copied: Sequence[str] = (), id_: str = "") -> None:
    """Move files or folders of a sweep's folder into a new folder under `replaced/`, named `id_` if that is free.

    The files in `copied` are copied there first, so that a move that is cut off leaves two sweeps that open.
    """
    kept = folder / "replaced" / id_
    if not id_.replace("-", "").isalnum() or any((kept / name).exists() for name in names):
        kept = folder / "replaced" / new_id()
    for name in copied:
        if (folder / name).exists():
            write(kept / name, (folder / name).read_bytes())
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(kept / name)


def set_aside(folder: Path) -> None:
    """Move the sweep that a folder holds to `replaced/`, where `noiseknob report` still opens it."""
    names = [name for name in _CONTENTS if (folder / name).exists()]
    frozen = folder / "sweep.json"
    if names or frozen.exists():
        move_to_replaced(folder, names, [frozen.name, MARKER], Sweep.open(folder).id if frozen.exists() else "")
        frozen.unlink(missing_ok=True)
        write(folder / MARKER, "{}")


def is_made_from(recorded: Mapping[str, Any] | None, current: Mapping[str, Any]) -> bool:
    """Return whether a point's record agrees with today's. Release 0.2.0 recorded fewer hashes, and 0.1.0 none."""
    return recorded is not None and all(current.get(name) == value for name, value in recorded.items())


def freeze(sweep: Sweep, made_from: Callable[[PointSpec], Any]) -> None:
    """Writes `sweep.json`. The same sweep of the same files goes on in the folder; any other is set aside."""
    if (sweep.folder / "sweep.json").exists():
        earlier = Sweep.open(sweep.folder)
        same_points = [point.name for point in earlier.points] == [point.name for point in sweep.points]
        finished = [result for result in results_of(earlier) if result.finished]
        if same_points and all(is_made_from(result.made_from, made_from(result.point)) for result in finished):
            sweep.id = earlier.id
        else:
            set_aside(sweep.folder)
    for point in sweep.points:
        (sweep.point_folder(point) / "error.txt").unlink(missing_ok=True)
    for partial in sweep.folder.glob("points/.*.partial"):
        if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(partial, ignore_errors=True)
    sweep.save()


class Views:
    """The folder's marker lists the views that noiseknob wrote, with their hashes, and the results that they show."""

    def __init__(self, folder: Path, sweeps: Sequence[Sweep]) -> None:
        self.folder, self._replaced_id = folder, new_id()
        finished = [result for sweep in sweeps for result in results_of(sweep) if result.finished]
        self._shown = sorted(f"{result.sweep.id}/{result.point.name}" for result in finished)
        marker = read_json(folder / MARKER) if (folder / MARKER).exists() else {}
        inside = {name: content for name, content in marker.get("views", {}).items() if self._is_inside(name)}
        self._written: dict[str, str] = inside
        if (earlier := marker.get("shown", [])) != self._shown:
            outdated = set(earlier) < set(self._shown)  # The same results, and more: nothing is lost with them.
            for name in list(self._written):
                if outdated and self._is_ours(name):
                    (folder / name).unlink()
                self._set_aside(name)
            self._written = {}

    def write(self, name: str, content: bytes | str) -> None:
        path = self.folder / name
        if path.is_file() and not self._is_ours(name) and path.read_bytes() != as_bytes(content):
            self._set_aside(name)
        write(path, content)
        self._written[name] = digest_path(path)
        write_json(self.folder / MARKER, {"shown": self._shown, "views": self._written})

    def _is_inside(self, name: str) -> bool:
        return (self.folder / name).resolve().is_relative_to(self.folder.resolve())

    def _is_ours(self, name: str) -> bool:
        return (self.folder / name).is_file() and digest_path(self.folder / name) == self._written.get(name)

    def _set_aside(self, name: str) -> None:
        if (self.folder / name).is_file():
            move_to_replaced(self.folder, [name], id_=self._replaced_id)
