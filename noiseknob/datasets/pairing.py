"""Pairs images with their label files, and with the names in a JSON."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from noiseknob.datasets.listing import Listing, Pattern, normal, stem
from noiseknob.errors import UserError

CITYSCAPES_ENDINGS = ("_gtfine_instanceids.png", "_gtcoarse_instanceids.png")
_SUFFIX_START = re.compile(r"[_.\- ]|(?<=\d)(?=[^\W\d])")
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-|__)(?=[^/]+$)")  # Label Studio puts it before each file's name.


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


def _infer_naming(
    stems: Collection[str], files: Collection[str], ending: str, folder: Path, key: str
) -> tuple[str, str] | None:
    """Return the suffix to remove from each image's stem, and the ending to add, that find the most label files.

    Args:
        stems: The images' names, without extensions, in lower case.
        files: The label files' names, in lower case.
        ending: The label files' ending if the user gave one, or else "".
        folder: The folder of the labels, for the error message.
        key: Their config key, likewise.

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
            f"kind, as in '{key}={folder}/*{preferred[0]}'"
        )
    return (best_suffix, preferred[0]) if preferred else None


class Pairs(NamedTuple):
    """Each image's label file.

    Attributes:
        paths: The files by the names of their images. A missing one has its expected path.
        missing: The images whose file is missing.
        notes: A note on the rule, if the names differ.
    """

    paths: dict[str, Path]
    missing: set[str]
    notes: list[str]

    @property
    def found(self) -> dict[str, Path]:
        return {name: path for name, path in self.paths.items() if name not in self.missing}


def _pair_by_ending(
    names: Collection[str], listing: Listing, ending: str, extensions: Sequence[str], key: str
) -> Pairs:
    """Pair files whose names differ only by an ending, and by a suffix to the image's name."""
    with_extension = listing.ending_in(tuple(extensions))
    files = {name.lower(): name for name in with_extension if name.lower().endswith(ending.lower())}
    if not files:
        return Pairs({}, set(), [])
    stems = {stem(name).lower() for name in names}
    complete = [extension for extension in extensions if all(name + extension in files for name in stems)]
    naming = (
        ("", complete[0]) if len(complete) == 1 else _infer_naming(stems, files, ending.lower(), listing.folder, key)
    )
    image_suffix, ending = naming or ("", ending or extensions[0])
    # Restore the case that the ending has on disk.
    ending = next((name[-len(ending) :] for lower, name in files.items() if lower.endswith(ending)), ending)
    expected = {name: stem(name)[: len(stem(name)) - len(image_suffix)] + ending for name in names}
    paths = {name: listing.find(file) for name, file in expected.items()}
    missing = {name for name, file in expected.items() if not listing.get(file)}
    example = min(paths.keys() - missing, default=None) if image_suffix or stem(ending) else None
    notes = [f"Labels were paired by name, as {example} with {paths[example].name}."] if example else []
    return Pairs(paths, missing, notes)


def _pair_by_stars(
    texts: Mapping[str, tuple[str, ...]], listing: Listing, pattern: Pattern, extensions: Sequence[str]
) -> Pairs:
    """Pair the files whose `*`s match the same text. `texts` has what they match in each image's name."""
    files: dict[tuple[str, ...], Path] = {}
    for name, path in sorted(listing.ending_in(tuple(extensions)).items()):
        if (matched := pattern.matched_texts(name)) and files.setdefault(matched, path) != path:
            raise UserError(f"{files[matched]} and {path} fit the same image; end the pattern with one's extension")
    paths = {name: files.get(matched) or pattern.filled(matched, extensions[0]) for name, matched in texts.items()}
    return Pairs(paths, {name for name, matched in texts.items() if matched not in files}, [])


def find_pairs(
    names: Collection[str], labels: Path, forms: Sequence[Sequence[str]], key: str, images: Path | None = None
) -> Pairs | None:
    """Find each image's label file. One rule and one form hold for the whole data set. Return None if no file fits.

    Args:
        names: The images' names below their folder.
        labels: The folder of the labels, or a pattern.
        forms: For each form of label file, its extensions. The first of the forms that fit the most images is taken.
        key: The config key of `labels`, for messages.
        images: The value of `dataset.images`. If both are patterns, files pair when their `*`s match the same text.
    """
    pattern, image_pattern = Pattern(labels), Pattern(images or Path())
    if not pattern.folder.is_dir():
        raise UserError(f"{key}={labels}: {pattern.folder} is missing; check the path")
    is_ending = pattern.text.startswith("*") and pattern.stars == 1 and "/" not in pattern.text
    by_stars = bool(pattern.stars) and (bool(image_pattern.stars) or not is_ending)
    if by_stars and pattern.stars != max(image_pattern.stars, 1):
        raise UserError(f"{key}={labels} has {pattern.stars} `*`s; give dataset.images a pattern with as many")
    texts = {name: (by_stars and image_pattern.matched_texts(name)) or (stem(name),) for name in names}
    owners: dict[tuple[str, ...], str] = {}
    for name, matched in texts.items():
        if owners.setdefault(matched, name) != name:
            raise UserError(f"the images {name} and {owners[matched]} would share one file under {key}; rename one")
    listing, best = Listing(pattern.folder), Pairs({}, set(), [])
    for extensions in forms:
        if by_stars:
            pairs = _pair_by_stars(texts, listing, pattern, extensions)
        else:
            pairs = _pair_by_ending(names, listing, pattern.text[1:], extensions, key)
        best = max(best, pairs, key=lambda pairs: len(pairs.paths) - len(pairs.missing))
        if best.paths and not best.missing:
            break
    return best if best.paths else None


def pair_labels(
    names: Collection[str], labels: Path, forms: Sequence[Sequence[str]], key: str, images: Path | None = None
) -> Pairs:
    """Return `find_pairs`. If no file fits, raise a UserError that says which files there are."""
    if pairs := find_pairs(names, labels, forms, key, images):
        return pairs
    raise UserError(
        f"no file under {key}={labels} is named like an image, such as {min(names)}: "
        f"{Listing(Pattern(labels).folder).contents()}; correct {key}, or give it and dataset.images patterns whose "
        "`*`s match the same text"
    )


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
