"""Finds past sweeps, and tells each one's state and best result by reading only its small files."""

import contextlib
import csv
import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from noiseknob.errors import UserError
from noiseknob.files import digest, home, read_json, write_json
from noiseknob.outputs import MARKER
from noiseknob.run.slurm import squeue
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep

State = Literal["running", "finished", "failed", "stopped"]
_SQUEUE_SECONDS = 10


def remember(folder: Path) -> None:
    """Record a sweep's folder in noiseknob's home folder, for `noiseknob ls`.

    Each folder gets its own file, so that concurrent commands need no lock.
    """
    with contextlib.suppress(OSError, UserError):  # A sweep with a store of its own must not need the home folder.
        write_json(home() / "sweeps" / f"{digest(str(folder))}.json", str(folder))


def remembered() -> Iterator[Path]:
    """Yield the folders that `remember` recorded and that still hold a sweep."""
    for entry in (home() / "sweeps").glob("*.json"):
        with contextlib.suppress(OSError, UserError, TypeError):
            if (folder := Path(read_json(entry))).joinpath("sweep.json").is_file():
                yield folder


def sweeps_under(folder: Path) -> Iterator[Path]:
    """Yield the sweep folders at or below `folder`, skipping hidden folders and a sweep's own subfolders."""
    for parent, folders, files in os.walk(folder):
        if "sweep.json" in files:
            folders[:] = [name for name in folders if name not in ("points", "replaced", "search", "export", "wandb")]
            yield Path(parent)
        folders[:] = [name for name in folders if not name.startswith(".")]


def distinct(folders: Iterable[Path]) -> list[Path]:
    """Return the resolved folders without duplicates, and without the search rounds of a `tune` that is listed."""
    found = dict.fromkeys(folder.resolve() for folder in folders)
    return [folder for folder in found if not (folder.parent.name == "search" and folder.parents[1] in found)]


def started(sweep: Sweep) -> datetime:
    """Return when the sweep started.

    The time is read from its id if possible, since copying a folder changes its files' times.
    """
    try:
        return datetime.strptime(sweep.id[:15], "%Y%m%d-%H%M%S")
    except ValueError:
        return datetime.fromtimestamp((sweep.folder / "sweep.json").stat().st_mtime)


def state_of(sweep: Sweep) -> State:
    """Return whether the sweep is running, has a failed point, has finished, or was stopped."""
    if _is_claimed(sweep.folder):
        return "running"
    results = results_of(sweep)
    if any(not result.finished and not result.error() for result in results) and _has_jobs(sweep.folder):
        return "running"
    if any(result.error() for result in results):
        return "failed"
    return "finished" if all(result.finished for result in results) else "stopped"


def _is_claimed(folder: Path) -> bool:
    """Return whether a running command holds the folder's lock."""
    lock = folder / f"{MARKER}.lock"
    try:
        with FileLock(lock, timeout=0) if lock.exists() else contextlib.nullcontext():
            return False
    except Timeout:
        return True
    except OSError:  # The folder belongs to another user.
        return False


def _has_jobs(folder: Path) -> bool:
    """Return whether SLURM still lists a job of this folder. Jobs can outlive the command that submitted them."""
    ids = {log.name.partition("_")[0] for log in folder.glob(".submitit/*")}  # submitit names logs by job id.
    return bool(ids) and not ids.isdisjoint(_queued())


@cache
def _queued() -> list[str]:
    """Return the ids of all jobs in SLURM's queue. SLURM is asked only once."""
    try:
        return squeue("--format=%F", timeout=_SQUEUE_SECONDS)
    except OSError:  # This machine has no SLURM, or it does not answer.
        return []


def best_result(sweep: Sweep) -> str:
    """Return the best first metric in `results.csv` and its settings, such as `pq 67.90 at lam=1.4`, or `""`.

    It does not test whether its gain is significant. The report does. For `tune`, the row is the chosen one.
    """
    path = sweep.folder / "results.csv"
    if not (sweep.points and sweep.points[0].metrics and path.is_file()):
        return ""
    metric = sweep.points[0].metrics[0]
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row.get(metric.name)]
    if not rows:
        return ""
    # Means over different items cannot be ranked, but paired differences can.
    has_unscored = any(row.get(count) not in (None, "", "0") for row in rows for count in ("missing", "blanked"))
    use_deltas = has_unscored and all(row.get(f"delta_{metric.name}") for row in rows)
    column = f"delta_{metric.name}" if use_deltas else metric.name
    sign = 1 if metric.higher_is_better else -1
    best = max(rows, key=lambda row: sign * float(row[column]))
    if choice := sweep.choice:
        chosen = [point.name for point in sweep.points if point.has_settings(choice.settings)]
        best = next((row for row in rows if row["point"] in chosen), best)
    varied = [key for key in sweep.swept if len({row.get(key) for row in rows}) > 1]
    where = " ".join(f"{key.removeprefix('schedule.')}={best[key]}" for key in varied)
    return f"{metric.name} {float(best[metric.name]):.{metric.digits}f}" + (f" at {where}" if where else "")
