"""Locks and manages a sweep's folder. It holds one sweep, and an earlier one is moved whole to `replaced/`."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from noiseknob.errors import UserError
from noiseknob.files import as_bytes, digest_path, list_files, write, write_json
from noiseknob.outputs import MARKER, REPORT_NAMES, read_marker
from noiseknob.store.cache import versioned_folder
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import TUNE_FILE, PointSpec, Sweep, new_id

# Everything that a sweep and its reports write into the folder, except the launcher's logs and `replaced/`.
_CONTENTS = ("points", "gallery.zip", "search", TUNE_FILE, "export", "merged", "wandb", *REPORT_NAMES)
_ABANDONED_SECONDS = 7 * 24 * 3600  # A newer half-written point may belong to a running job.


def _check_writable(key: str, folder: Path) -> None:
    """Raise UserError unless the folder that the config key names is writable, or could be made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        problem = "is not writable" if nearest == folder and folder.is_dir() else f"cannot be made in {nearest}"
        raise UserError(f"{key}={folder} {problem}; choose another folder")


def _make_folder(key: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{key}={folder} cannot be made ({error.strerror}); choose another folder") from error


def _users_entries(folder: Path) -> list[str]:
    """Return the entries of a folder without `sweep.json` that a sweep would use, and that hold a user's files."""
    taken = [name for name in _CONTENTS if (folder / name).exists()]
    if not (folder / MARKER).exists():
        return taken
    if not (marker := read_marker(folder)):  # A sweep had claimed the folder.
        return []

    def files_of(name: str) -> set[str]:
        return {f"{name}/{file}" for file in list_files(folder / name)} if (folder / name).is_dir() else {name}

    return [name for name in taken if name != "wandb" and not files_of(name) <= marker.get("views", {}).keys()]


def check_folders(sweep: Sweep) -> None:
    """Raise UserError if the store or the sweep's folder cannot be written, or if that holds what no sweep wrote."""
    folder = sweep.folder
    _check_writable("paths.cache", sweep.store)
    _check_writable("paths.out", folder)
    if (folder / "sweep.json").exists():
        Sweep.open(folder)  # Raises UserError if the file is not a sweep.
    elif taken := _users_entries(folder):
        raise UserError(f"paths.out={folder} holds {taken[0]}, which no sweep wrote; move it, or choose another folder")


@contextlib.contextmanager
def lock_folder(sweep: Sweep) -> Iterator[None]:
    """Create the store and the sweep's folder, and lock the folder against other commands.

    Raises:
        UserError: If the folder is in use, cannot be written, or holds results that no sweep wrote.
    """
    check_folders(sweep)
    folder = sweep.folder
    _make_folder("paths.cache", sweep.store)
    if not (marker := versioned_folder(sweep.store) / MARKER).exists():
        write(marker, "")
    _make_folder("paths.out", folder)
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

    The files in `copied` are copied there first, so that both folders still open if the move is interrupted.
    """
    destination = folder / "replaced" / id_
    if not id_.replace("-", "").isalnum() or any((destination / name).exists() for name in names):
        destination = folder / "replaced" / new_id()
    for name in copied:
        if (folder / name).exists():
            write(destination / name, (folder / name).read_bytes())
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(destination / name)


def move_sweep_to_replaced(folder: Path) -> None:
    """Move the sweep that a folder holds to `replaced/`, where `noiseknob report` still opens it."""
    names = [name for name in _CONTENTS if (folder / name).exists()]
    sweep_file = folder / "sweep.json"
    if names or sweep_file.exists():
        read_marker(folder)  # Any predictions that it lists stay in the folder, and stay listed.
        sweep_id = Sweep.open(folder).id if sweep_file.exists() else ""
        move_to_replaced(folder, names, [sweep_file.name, MARKER], sweep_id)
        sweep_file.unlink(missing_ok=True)
        write(folder / MARKER, "{}")


def is_made_from(recorded: Mapping[str, Any] | None, current: Mapping[str, Any]) -> bool:
    """Return whether every hash that a point recorded equals the current one.

    Release 0.2.0 recorded fewer hashes. Release 0.1.0 recorded none, so its points never match.
    """
    return recorded is not None and all(current.get(name) == value for name, value in recorded.items())


def write_sweep_file(sweep: Sweep, made_from: Callable[[PointSpec], Any]) -> None:
    """Write `sweep.json`, after moving any different sweep in the folder to `replaced/`.

    A sweep with the same points, made from the same files, is resumed under its earlier id. Old error files and
    abandoned half-written points are deleted.

    Args:
        sweep: The checked sweep, whose folder the caller has claimed.
        made_from: Returns the current hashes of what a point is made from.
    """
    if (sweep.folder / "sweep.json").exists():
        earlier = Sweep.open(sweep.folder)
        same_points = [point.name for point in earlier.points] == [point.name for point in sweep.points]
        finished = [result for result in results_of(earlier) if result.finished]
        if same_points and all(is_made_from(result.made_from, made_from(result.point)) for result in finished):
            sweep.id = earlier.id
        else:
            move_sweep_to_replaced(sweep.folder)
    for point in sweep.points:
        (sweep.point_folder(point) / "error.txt").unlink(missing_ok=True)
    for partial in sweep.folder.glob("points/.*.partial"):
        if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(partial, ignore_errors=True)
    sweep.save()


class ReportFiles:
    """Writes tables, figures and the page into a folder, without overwriting a user's file.

    The folder's marker lists the files that noiseknob wrote, with their hashes, and the results that they show. Files
    that show other results than those of `sweeps` are moved to `replaced/` on construction. Unedited ones are deleted
    instead if the results have only grown.
    """

    def __init__(self, folder: Path, sweeps: Sequence[Sweep]) -> None:
        self.folder, self._replaced_id = folder, new_id()
        finished = [result for sweep in sweeps for result in results_of(sweep) if result.finished]
        self._shown = sorted(f"{result.sweep.id}/{result.point.name}" for result in finished)
        marker = read_marker(folder)
        inside = {name: content for name, content in marker.get("views", {}).items() if self._is_inside_folder(name)}
        self._written: dict[str, str] = inside
        if (earlier := marker.get("shown", [])) != self._shown:
            superseded = set(earlier) < set(self._shown)  # The new files will show all that the old ones did.
            for name in list(self._written):
                if superseded and self._is_unedited(name):
                    (folder / name).unlink()
                self._move_to_replaced(name)
            self._written = {}

    def write(self, name: str, content: bytes | str) -> None:
        """Write a file. If a user made or edited one of this name, move it to `replaced/` first, unless it is equal."""
        path = self.folder / name
        if path.is_file() and not self._is_unedited(name) and path.read_bytes() != as_bytes(content):
            self._move_to_replaced(name)
        write(path, content)
        self._written[name] = digest_path(path)
        write_json(self.folder / MARKER, {"shown": self._shown, "views": self._written})

    def _is_inside_folder(self, name: str) -> bool:
        return (self.folder / name).resolve().is_relative_to(self.folder.resolve())

    def _is_unedited(self, name: str) -> bool:
        """Return whether the file is exactly as noiseknob wrote it."""
        return (self.folder / name).is_file() and digest_path(self.folder / name) == self._written.get(name)

    def _move_to_replaced(self, name: str) -> None:
        if (self.folder / name).is_file():
            move_to_replaced(self.folder, [name], id_=self._replaced_id)
