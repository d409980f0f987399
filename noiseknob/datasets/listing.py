"""Finds a user's files under a folder."""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from noiseknob.datasets.images import PHOTO_SUFFIXES
from noiseknob.errors import UserError
from noiseknob.files import MARKER, list_files, read_json

T = TypeVar("T")
# Where a sweep keeps pictures and text.
_SWEEP_NAMES = frozenset({"points", "search", "figures", "export", "replaced", "merged", "wandb", "grid.png"})


def normal(name: str) -> str:
    """A relative file name, the same whether Windows, macOS or Linux wrote it."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def first_existing(root: Path, names: Iterable[str]) -> Path | None:
    return next((root / name for name in names if (root / name).exists()), None)


def spread(values: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` of the values, at even steps."""
    return values if len(values) <= count else [values[step * len(values) // count] for step in range(count)]


def holds_outputs(folder: Path) -> bool:
    return (folder / MARKER).exists() or (folder / "sweep.json").exists()


def _written_in(folder: Path) -> frozenset[str] | None:
    """The names of what noiseknob wrote in a folder, which the user's own files may share. None for all of it."""
    if not holds_outputs(folder):
        return frozenset()
    views: frozenset[str] = frozenset()
    with suppress(UserError, KeyError, TypeError):  # The store's marker is empty, and the first release wrote none.
        views = frozenset(normal(name).partition("/")[0] for name in read_json(folder / MARKER)["views"])
    return views | _SWEEP_NAMES if views or (folder / "sweep.json").exists() else None


class Listing:
    """A folder's files by their paths below it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _files(self) -> dict[str, Path]:
        return {normal(name): path for name, path in list_files(self.folder).items()}

    @cached_property
    def _folded(self) -> dict[str, Path]:
        return {name.lower(): path for name, path in self._files.items()}

    def get(self, name: str) -> Path | None:
        """The file that an annotation means by this name."""
        return self._files.get(name) or self._folded.get(name.lower())

    def find(self, name: str) -> Path:
        """The file, or the path that it lacks."""
        return self.get(name) or self.folder / name

    def ending_in(self, suffixes: tuple[str, ...]) -> dict[str, Path]:
        """The user's files with one of these lower-case endings. What noiseknob wrote among them is left out."""
        written = cache(lambda folder: _written_in(self.folder / folder))

        @cache
        def is_in_ours(folder: str) -> bool:
            return bool(folder) and (is_ours(folder) or written(folder) is None)

        def is_ours(name: str) -> bool:
            folder, _, last = name.rpartition("/")
            names = written(folder)
            return is_in_ours(folder) or last in (_SWEEP_NAMES if names is None else names)

        named = ((name, path) for name, path in self._files.items() if name.lower().endswith(suffixes))
        return {name: path for name, path in named if not is_ours(name)}

    def photos(self) -> dict[str, Path]:
        return self.ending_in(PHOTO_SUFFIXES)
