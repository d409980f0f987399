"""Finds a user's files under a folder, and pairs images with their labels and with the names in a JSON."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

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


CITYSCAPES_ENDINGS = ("_gtfine_instanceids.png", "_gtcoarse_instanceids.png")
_SUFFIX_START = re.compile(r"[_.\- ]|(?<=\d)(?=[^\W\d])")
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-|__)(?=[^/]+$)")  # Label Studio puts it before each file's name.


def label_folder(labels: Path) -> tuple[Path, str]:
    """`masks/*_ids.png` names a folder, and the ending of the label files in it."""
    return (labels.parent, labels.name[1:]) if labels.name.startswith("*") else (labels, "")


def _suffixes(name: str) -> Iterator[str]:
    """What may have been added to a name, shortest first: for `a_b_c` nothing, `_c` or `_b_c`."""
    last = name.rpartition("/")[2]
    yield ""
    yield from (last[match.start() :] for match in reversed(list(_SUFFIX_START.finditer(last, 1))))


def _is_word(suffix: str) -> bool:
    """`_2` more likely numbers another photo."""
    return not suffix or any(letter.isalpha() for letter in re.split(r"[_.\- ]", suffix.lstrip("_.- "))[0])


def _naming(stems: Collection[str], files: Collection[str], ending: str, folder: Path) -> tuple[str, str] | None:
    """What to take off every photo's stem, and what to put in its place, to find the most labels."""
    best: tuple[int, str, list[str]] = 0, "", []
    for cut in _suffixes(next(iter(stems))):
        shared = all(name.endswith(cut) for name in stems) if len(stems) > 1 else _is_word(cut)
        if not shared or best[0] == len(stems):
            break
        bases, found = {name.removesuffix(cut) for name in stems}, Counter[str]()
        for file in files:
            for suffix in [ending.removesuffix(file[len(stem(file)) :])] if ending else _suffixes(stem(file)):
                if (base := stem(file).removesuffix(suffix)) in bases and (ending or _is_word(suffix)):
                    found[file.removeprefix(base)] += 1
        if (most := max(found.values(), default=0)) > best[0]:
            best = most, cut, sorted(end for end, count in found.items() if count == most)
    _, cut, endings = best
    preferred = [end for end in endings if end in CITYSCAPES_ENDINGS or not stem(end)] or endings
    if len(preferred) > 1:
        raise UserError(
            f"{folder} has several labels for each photo ({', '.join(f'*{end}' for end in preferred)}); name one "
            f"kind, as in 'dataset.labels={folder}/*{preferred[0]}'"
        )
    return (cut, preferred[0]) if preferred else None


def label_files(photos: Mapping[str, Path], labels: Path, types: tuple[str, ...]) -> tuple[dict[str, Path], list[str]]:
    """Each photo's label file, or the path that it lacks, and notes. One naming holds for the whole data set."""
    folder, ending = label_folder(labels)
    owners: dict[str, str] = {}
    for name in photos:
        if owners.setdefault(stem(name), name) != name:
            raise UserError(f"{photos[name]} and {owners[stem(name)]} would share one label file; rename one")
    listing = Listing(folder)
    stems = {name.lower() for name in owners}
    files = {name.lower(): name for name in listing.ending_in(types) if name.lower().endswith(ending.lower())}
    plain = [end for end in types if all(name + end in files for name in stems)]
    naming = ("", plain[0]) if len(plain) == 1 else _naming(stems, files, ending.lower(), folder)
    cut, ending = naming or ("", ending or types[0])
    ending = next((name[-len(ending) :] for folded, name in files.items() if folded.endswith(ending)), ending)
    found = {name: listing.find(own[: len(own) - len(cut)] + ending) for own, name in owners.items()}
    example = min((name for name in photos if found[name].is_file()), default=None) if cut or stem(ending) else None
    return found, [f"Labels were paired by name, as {example} with {found[example].name}."] if example else []


class _PhotoFinder:
    def __init__(self, listing: Listing) -> None:
        self.photos = listing.photos()
        self.by_last: dict[str, list[str]] = defaultdict(list)
        for name in self.photos:
            self.by_last[name.rpartition("/")[2].lower()].append(name)

    def matches(self, name: str) -> list[str]:
        """The photos whose path is the longest end of this name, or else ends in it."""
        unescaped = unquote(name).replace("?d=", "/").partition("?")[0]
        # Cityscapes' converter names photos that do not exist.
        for spelling in (name, unescaped, name.replace("_gtFine_", "_"), _UPLOAD_PREFIX.sub("", unescaped)):
            wanted = f"/{normal(spelling).lower()}"
            same_last = {photo: f"/{photo.lower()}" for photo in self.by_last.get(wanted.rpartition("/")[2], ())}
            if ends := [photo for photo, path in same_last.items() if wanted.endswith(path)]:
                return [max(ends, key=len)]
            if below := [photo for photo, path in same_last.items() if path.endswith(wanted)]:
                return below
        return []


def named_photos(names: Collection[str], images: Path, source: Path) -> dict[str, tuple[str, Path]]:
    """For each `file_name` of the JSON `source`, the item's id and its photo, or the path that it lacks."""
    listing = Listing(images)
    found = {name: (name, listing.find(name)) for name in names}
    lost = [name for name in names if not listing.get(name) and not os.path.isfile(images / name)]  # noqa: PTH113
    finder = _PhotoFinder(listing) if lost else None
    for name in lost:
        assert finder
        beside = Path(os.path.normpath(source.parent / name))
        if os.path.isfile(beside):  # noqa: PTH113 (Path raises on a long name)
            found[name] = (
                normal(beside.relative_to(images).as_posix()) if beside.is_relative_to(images) else name,
                beside,
            )
        elif len(matches := finder.matches(name)) == 1:
            found[name] = matches[0], finder.photos[matches[0]]
        elif matches:
            raise UserError(
                f"{source} names {name}, which could be {' or '.join(sorted(matches)[:2])} in {images}; name the "
                "folder of the right photos, or give file_name the whole path"
            )
    owners: dict[str, str] = {}
    for name, (id_, path) in found.items():
        if owners.setdefault(id_, name) != name:
            raise UserError(f"{source} names {owners[id_]} and {name}, but there is only {path}; add the other photo")
    return found
