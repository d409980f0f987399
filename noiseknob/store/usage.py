"""What the store holds, by model and stage, and how a part of it is deleted."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from noiseknob.errors import UserError
from noiseknob.files import read_json
from noiseknob.store.cache import label_file, versioned_folder

UNKNOWN = "unknown"  # The first release did not say whose a cache is.
SHARED = "shared"
_SHARED_STAGES = ("features", "rechecks", "finished")
_HASH = "[0-9a-f]{32}"
_ABANDONED_SECONDS = 24 * 3600  # Until then a half-written file may be a running sweep's.


@dataclass(frozen=True)
class CacheUsage:
    model: str
    stage: str
    folder: Path
    about: Path
    files: dict[Path, int]  # With their bytes.
    used: float  # When a point last used it or wrote to it.

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def delete(self) -> None:
        """Only the files that were counted. A sweep that runs meanwhile makes again what it misses."""
        for path in self.files:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It is not empty.
            self.folder.rmdir()
            self.about.unlink(missing_ok=True)


def caches(store: Path) -> Iterator[CacheUsage]:
    """Links are not followed, and files that the store did not name are not its own."""
    root = versioned_folder(store)
    for stage in _folders(root, "[a-z]+"):
        for folder in _folders(stage, _HASH):
            about = label_file(folder)
            files = dict(_files(folder))
            times = [status.st_mtime for status in files.values()]
            if times:
                used = max(*times, about.stat().st_mtime if about.exists() else 0)
                sizes = {path: status.st_size for path, status in files.items()}
                yield CacheUsage(_model(stage.name, about), stage.name, folder, about, sizes, used)


def _folders(parent: Path, pattern: str) -> list[Path]:
    with contextlib.suppress(FileNotFoundError), os.scandir(parent) as entries:
        return [Path(e) for e in entries if e.is_dir(follow_symlinks=False) and re.fullmatch(pattern, e.name)]
    return []


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            abandoned = time.time() - status.st_mtime > _ABANDONED_SECONDS
            if re.fullmatch(rf"{_HASH}\.safetensors" + (rf"|\.{_HASH}\.partial" if abandoned else ""), path.name):
                yield path, status


def _model(stage: str, about: Path) -> str:
    if stage in _SHARED_STAGES:
        return SHARED
    try:
        return str(read_json(about)["model"])
    except (UserError, OSError, KeyError, TypeError):
        return UNKNOWN
