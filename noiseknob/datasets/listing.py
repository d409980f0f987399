"""Finds a user's files under a folder, and pairs images with their labels and with the names in a JSON."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from noiseknob.datasets.images import IMAGE_SUFFIXES
from noiseknob.errors import UserError
from noiseknob.files import list_files
from noiseknob.outputs import output_names

T = TypeVar("T")


def normal(name: str) -> str:
    """Return a relative file name in a form that is the same whether Windows, macOS or Linux wrote it."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")


def stem(name: str) -> str:
    """Return a relative file name without its extension. Unlike `Path.stem`, it keeps the folders."""
    return name.rpartition(".")[0]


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


CITYSCAPES_ENDINGS = ("_gtfine_instanceids.png", "_gtcoarse_instanceids.png")
_SUFFIX_START = re.compile(r"[_.\- ]|(?<=\d)(?=[^\W\d])")
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-|__)(?=[^/]+$)")  # Label Studio puts it before each file's name.


def split_label_pattern(labels: Path) -> tuple[Path, str]:
    """Split `masks/*_ids.png` into the folder and the ending of its label files. A plain folder has the ending ""."""
    return (labels.parent, labels.name[1:]) if labels.name.startswith("*") else (labels, "")


def _possible_suffixes(name: str) -> Iterator[str]:
    """Yield the suffixes that may have been added to a name, shortest first: for `a_b_c`, "", `_c` and `_b_c`."""
    base_name = name.rpartition("/")[2]
    yield ""
    yield from (base_name[match.start() :] for match in reversed(list(_SUFFIX_START.finditer(base_name, 1))))


def _is_word_suffix(suffix: str) -> bool:
    """Return whether a suffix is empty or starts with a word, like `_mask`. `_2` more likely numbers another image."""
    if not suffix:
        return True
    first_part = re.split(r"[_.\- ]", suffix.lstrip("_.- "))[0]
    return any(letter.isalpha() for letter in first_part)


def _count_label_endings(bases: Collection[str], files: Collection[str], ending: str) -> Counter[str]:
    """Count the files that are one of `bases` plus an ending, by that ending. If `ending` is set, try it alone."""
    counts = Counter[str]()
    for file in files:
        file_stem = stem(file)
        extension = file[len(file_stem) :]
        suffixes = [ending.removesuffix(extension)] if ending else _possible_suffixes(file_stem)
        for suffix in suffixes:
            base = file_stem.removesuffix(suffix)
            if base in bases and (ending or _is_word_suffix(suffix)):
                counts[file.removeprefix(base)] += 1
    return counts


def _infer_naming(stems: Collection[str], files: Collection[str], ending: str, folder: Path) -> tuple[str, str] | None:
    """Return the suffix to remove from each image's stem, and the ending to add, that find the most label files.

    Args:
        stems: The images' names, without extensions, in lower case.
        files: The label files' names, in lower case.
        ending: The label files' ending if the user gave one, or else "".
        folder: The folder of the labels, for the error message.

    Returns:
        A pair such as `("_rgb", "_mask.png")`, or None if no label file fits any image.
    """
    best_count, best_suffix = 0, ""
    best_endings: list[str] = []
    for suffix in _possible_suffixes(next(iter(stems))):
        is_shared = all(name.endswith(suffix) for name in stems) if len(stems) > 1 else _is_word_suffix(suffix)
        if not is_shared or best_count == len(stems):
            break
        counts = _count_label_endings({name.removesuffix(suffix) for name in stems}, files, ending)
        if (most := max(counts.values(), default=0)) > best_count:
            best_count, best_suffix = most, suffix
            best_endings = sorted(end for end, count in counts.items() if count == most)
    preferred = [end for end in best_endings if end in CITYSCAPES_ENDINGS or not stem(end)] or best_endings
    if len(preferred) > 1:
        raise UserError(
            f"{folder} has several labels for each image ({', '.join(f'*{end}' for end in preferred)}); name one "
            f"kind, as in 'dataset.labels={folder}/*{preferred[0]}'"
        )
    return (best_suffix, preferred[0]) if preferred else None


def pair_labels(
    images: Mapping[str, Path], labels: Path, extensions: tuple[str, ...]
) -> tuple[dict[str, Path], list[str]]:
    """Find each image's label file. One naming rule holds for the whole data set.

    Args:
        images: The image files, by relative name.
        labels: The folder of the labels, or a pattern such as `masks/*_ids.png`.
        extensions: The extensions that a label file may have.

    Returns:
        Each image's label file, or the expected path if it is missing, and a note if the names differ.
    """
    folder, ending = split_label_pattern(labels)
    image_by_stem: dict[str, str] = {}
    for name in images:
        if image_by_stem.setdefault(stem(name), name) != name:
            raise UserError(f"{images[name]} and {image_by_stem[stem(name)]} would share one label file; rename one")
    listing = Listing(folder)
    stems = {name.lower() for name in image_by_stem}
    files = {name.lower(): name for name in listing.ending_in(extensions) if name.lower().endswith(ending.lower())}

    complete = [extension for extension in extensions if all(name + extension in files for name in stems)]
    naming = ("", complete[0]) if len(complete) == 1 else _infer_naming(stems, files, ending.lower(), folder)
    image_suffix, ending = naming or ("", ending or extensions[0])
    # Restore the case that the ending has on disk.
    ending = next((name[-len(ending) :] for lower, name in files.items() if lower.endswith(ending)), ending)
    found = {
        name: listing.find(image_stem[: len(image_stem) - len(image_suffix)] + ending)
        for image_stem, name in image_by_stem.items()
    }

    names_differ = bool(image_suffix or stem(ending))
    if names_differ and (example := min((name for name in images if found[name].is_file()), default=None)):
        return found, [f"Labels were paired by name, as {example} with {found[example].name}."]
    return found, []


class _ImageFinder:
    """Finds the images that a JSON's `file_name` may mean when no file has exactly that name."""

    def __init__(self, listing: Listing) -> None:
        self.images = listing.photos()
        self.by_base_name: dict[str, list[str]] = defaultdict(list)
        for name in self.images:
            self.by_base_name[name.rpartition("/")[2].lower()].append(name)

    def matches(self, name: str) -> list[str]:
        """Return the image whose path is the longest tail of `name`, or else all images whose paths end in `name`."""
        unescaped = unquote(name).replace("?d=", "/").partition("?")[0]
        # Cityscapes' converter writes names with `_gtFine_` in them, which its images do not have.
        for spelling in (name, unescaped, name.replace("_gtFine_", "_"), _UPLOAD_PREFIX.sub("", unescaped)):
            wanted = f"/{normal(spelling).lower()}"
            candidates = {image: f"/{image.lower()}" for image in self.by_base_name.get(wanted.rpartition("/")[2], ())}
            if tails := [image for image, path in candidates.items() if wanted.endswith(path)]:
                return [max(tails, key=len)]
            if deeper := [image for image, path in candidates.items() if path.endswith(wanted)]:
                return deeper
        return []


def resolve_file_names(names: Collection[str], images: Path, source: Path) -> dict[str, tuple[str, Path]]:
    """Return the item id and the image file for each `file_name` of the JSON `source`.

    It looks in the folder `images`, then relative to the JSON, and then for a path that matches in part. A missing
    image gets its expected path. It raises UserError if a name fits several images, or two names fit the same one.
    """
    listing = Listing(images)
    found = {name: (name, listing.find(name)) for name in names}
    unresolved = [name for name in names if not listing.get(name) and not os.path.isfile(images / name)]  # noqa: PTH113
    finder = _ImageFinder(listing) if unresolved else None
    for name in unresolved:
        assert finder
        beside = Path(os.path.normpath(source.parent / name))
        if os.path.isfile(beside):  # noqa: PTH113 (Path raises on a long name)
            id_ = normal(beside.relative_to(images).as_posix()) if beside.is_relative_to(images) else name
            found[name] = id_, beside
        elif len(matches := finder.matches(name)) == 1:
            found[name] = matches[0], finder.images[matches[0]]
        elif matches:
            raise UserError(
                f"{source} names {name}, which could be {' or '.join(sorted(matches)[:2])} in {images}; name the "
                "folder of the right images, or give file_name the whole path"
            )
    name_by_id: dict[str, str] = {}
    for name, (id_, path) in found.items():
        if name_by_id.setdefault(id_, name) != name:
            raise UserError(
                f"{source} names {name_by_id[id_]} and {name}, but there is only {path}; add the other image"
            )
    return found
