"""Lists a user's files under a folder, and matches their names against patterns."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from noiseknob.datasets.images import IMAGE_SUFFIXES
from noiseknob.errors import UserError
from noiseknob.files import list_files
from noiseknob.outputs import output_names

T = TypeVar("T")
_MAX_STARS = 4
_NAMES_SHOWN = 4


def normal(name: str) -> str:
    """Return a relative file name in a form that is the same whether Windows, macOS or Linux wrote it."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")


def stem(name: str) -> str:
    """Return a relative file name without its extension. Unlike `Path.stem`, it keeps the folders."""
    return name.rpartition(".")[0]


def image_stem(id_: str) -> str:
    """Return an item's id without its extension, if that is an image's."""
    return stem(id_) if id_.lower().endswith(IMAGE_SUFFIXES) else id_


def first_existing(root: Path, names: Iterable[str]) -> Path | None:
    """Return the first of these paths under `root` that exists, or None."""
    return next((root / name for name in names if (root / name).exists()), None)


def evenly_spaced(values: Sequence[T], count: int) -> Sequence[T]:
    """Return at most `count` of the values, taken at even steps."""
    return values if len(values) <= count else [values[step * len(values) // count] for step in range(count)]


class Listing:
    """The files under a folder, by their relative names. The folder is listed once, when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _files(self) -> dict[str, Path]:
        return {normal(name): path for name, path in list_files(self.folder).items()}

    @cached_property
    def _files_by_lower_name(self) -> dict[str, Path]:
        return {name.lower(): path for name, path in self._files.items()}

    def get(self, name: str) -> Path | None:
        """Return the file with this name, or else one whose name differs only in case, or None."""
        return self._files.get(name) or self._files_by_lower_name.get(name.lower())

    def find(self, name: str) -> Path:
        """Return the file with this name like `get`, or the expected path if it is missing."""
        return self.get(name) or self.folder / name

    def ending_in(self, suffixes: tuple[str, ...]) -> dict[str, Path]:
        """Return the files that end in one of these lower-case suffixes, without those that noiseknob wrote."""

        @cache
        def outputs_in(folder: str) -> frozenset[str] | None:
            """Return the outputs that this folder and those above it list, or None if all of the folder is output."""
            above = outputs_in(folder.rpartition("/")[0]) if folder else frozenset[str]()
            own = None if above is None or folder in above else output_names(self.folder / folder)
            if above is None or own is None:
                return None
            return above | {normal(f"{folder}/{name}".lstrip("/")) for name in own} if own else above

        def is_output(name: str) -> bool:
            outputs = outputs_in(name.rpartition("/")[0])
            return outputs is None or name in outputs

        matching = ((name, path) for name, path in self._files.items() if name.lower().endswith(suffixes))
        return {name: path for name, path in matching if not is_output(name)}

    def photos(self) -> dict[str, Path]:
        """Return the image files, without those that noiseknob wrote."""
        return self.ending_in(IMAGE_SUFFIXES)

    def contents(self) -> str:
        """Return a phrase that names some of the folder's entries: its folders, and a file of each extension."""
        entries = sorted({name.partition("/")[0] + name.partition("/")[1] for name in self._files})
        kinds = {entry if entry.endswith("/") else entry.rpartition(".")[2]: entry for entry in reversed(entries)}
        files_first = sorted(kinds.values(), key=lambda entry: (entry.endswith("/"), entry))
        shown = list(dict.fromkeys([*files_first, *entries]))[: max(_NAMES_SHOWN, min(len(kinds), 3 * _NAMES_SHOWN))]
        more = f" and {len(entries) - len(shown):,} more" if len(entries) > len(shown) else ""
        return f"{self.folder} holds {', '.join(sorted(shown)) or 'no file'}{more}"


class Pattern:
    """A folder, or a pattern such as `masks/*_ids.png`. A `*` matches any text, also across folders, in any case.

    Attributes:
        folder: The folder before the first `*`.
        text: The rest of the pattern. It is empty for a plain folder, which matches every name.
        stars: The number of `*`s.
    """

    def __init__(self, path: Path) -> None:
        depth = next((n for n, part in enumerate(path.parts) if "*" in part), len(path.parts))
        self.folder, self.text = Path(*path.parts[:depth]), normal("/".join(path.parts[depth:]))
        self.stars = self.text.count("*")
        if self.stars > _MAX_STARS:
            raise UserError(f"{path} has over {_MAX_STARS} `*`s; use fewer")
        self._expression = re.compile("(.*)".join(map(re.escape, (self.text or "*").split("*"))), re.I | re.S)

    def matches(self, name: str) -> bool:
        return bool(self._expression.fullmatch(name))

    def matched_texts(self, name: str) -> tuple[str, ...] | None:
        """Return what each `*` matches in a file's name, or None. A `*` at the end leaves out the extension."""
        if not (match := self._expression.fullmatch(name)):
            return None
        *texts, last = match.groups()
        return *texts, stem(last) if (self.text or "*").endswith("*") else last

    def filled(self, texts: Sequence[str], extension: str) -> Path:
        """Return the path that has these texts in place of the `*`s, and `extension` after one at the end."""
        name = "".join(part + text for part, text in zip(self.text.split("*"), [*texts, ""], strict=True))
        return self.folder / (name + extension if self.text.endswith("*") else name)
