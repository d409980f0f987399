"""Lists what the store holds, by model and stage, and deletes parts of it."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from noiseknob.store.cache import label_file, models_of, versioned_folder

UNKNOWN = "unknown"  # Release 0.1.0 did not record which model a cache belongs to.
SHARED = "shared"
_SHARED_STAGES = ("judgements", "features", "rechecks", "finished")
_HASH = "[0-9a-f]{32}"
_ABANDONED_SECONDS = 24 * 3600  # A newer half-written file may belong to a running sweep.


@dataclass(frozen=True)
class CacheUsage:
    """The files of one cache in the store.

    Attributes:
        models: The models that use it, or `SHARED` or `UNKNOWN` alone.
        stage: The stage whose results it holds.
        folder: The folder of its files.
        label_file: The file that records its models and last use.
        files: The size of each file, in bytes.
        used: When a point last used it or wrote to it, as a Unix time.
    """

    models: list[str]
    stage: str
    folder: Path
    label_file: Path
    files: dict[Path, int]
    used: float

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def delete(self) -> None:
        """Delete the listed files, and the folder and its label if nothing else is left.

        A sweep that is running at the same time recomputes what it then misses.
        """
        for path in self.files:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # The folder is not empty.
            self.folder.rmdir()
            self.label_file.unlink(missing_ok=True)


def caches(store: Path) -> Iterator[CacheUsage]:
    """Yield every cache that has files. Links are not followed, and files that the store did not name are ignored."""
    root = versioned_folder(store)
    for stage in _folders(root, "[a-z]+"):
        for folder in _folders(stage, _HASH):
            label = label_file(folder)
            files = dict(_files(folder))
            times = [status.st_mtime for status in files.values()]
            if times:
                used = max(*times, label.stat().st_mtime if label.exists() else 0)
                sizes = {path: status.st_size for path, status in files.items()}
                models = [SHARED] if stage.name in _SHARED_STAGES else sorted(models_of(folder)) or [UNKNOWN]
                yield CacheUsage(models, stage.name, folder, label, sizes, used)


def _folders(parent: Path, pattern: str) -> list[Path]:
    """Return the subfolders whose names match the regular expression, without links to folders."""
    with contextlib.suppress(FileNotFoundError), os.scandir(parent) as entries:
        return [Path(e) for e in entries if e.is_dir(follow_symlinks=False) and re.fullmatch(pattern, e.name)]
    return []


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each result file and each abandoned half-written file of a cache, with its status."""
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            is_result = re.fullmatch(rf"{_HASH}\.safetensors", path.name)
            is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
            if is_result or (is_old and re.fullmatch(rf"\.{_HASH}\.partial", path.name)):
                yield path, status
