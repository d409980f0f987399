"""Finds the input images under a folder or a pattern, without the labels and masks that lie among them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from noiseknob.datasets.arrays import read_plane
from noiseknob.datasets.images import colour_ids, open_image
from noiseknob.datasets.listing import Listing, Pattern, evenly_spaced, first_existing, stem
from noiseknob.errors import UserError
from noiseknob.outputs import holds_outputs

_MASK_WORDS = r"mask|label|annot|seg|truth|instance|panoptic|semantic|trimap|(?<![a-z])gt"
_MASK_FOLDER = re.compile(_MASK_WORDS, re.IGNORECASE)
_MASK_SUFFIX = re.compile(rf"(.+)([_.\- ](?:{_MASK_WORDS})[a-z]*)", re.IGNORECASE)
_MAX_KINDS, _FILES_OF_EACH = 64, 3  # How many files are opened to tell masks from images.
_FLAT_SHARE, _FEW_VALUES = 0.75, 32


def first_user_path(root: Path, *names: str) -> Path | None:
    """Return the first of these paths under `root` that exists and is not just the `paths.out` of an earlier run."""
    paths = (root / name for name in names if (root / name).exists())
    return next((path for path in paths if not holds_outputs(path) or Listing(path).photos()), None)


def image_folder(root: Path) -> Path:
    """Return `root/images` if the user has such a folder, or else `root`."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; set dataset.root to the folder that holds the images")
    images = first_user_path(root, "images")
    return images if images and images.is_dir() else root


def _looks_like_mask(path: Path) -> bool:
    """Return whether most of a file's pixels equal their left neighbour, or it has only a few values."""
    try:
        if (values := read_plane(path)) is None:
            with open_image(path) as image:
                values = colour_ids(image if image.mode in ("L", "P", "I", "I;16") else image.convert("RGB"))
    except UserError:
        return False
    is_flat = np.count_nonzero(values[:, 1:] == values[:, :-1]) >= _FLAT_SHARE * values.size
    return bool(is_flat) or len(np.unique(values[:: max(1, len(values) // 64)])) <= _FEW_VALUES


def _mask_candidates(names: Sequence[str]) -> dict[str, list[str]]:
    """Group the files that may be masks, by the word in their folder's name or the suffix to an image's name."""
    stems, kinds = {stem(name) for name in names}, defaultdict(list)
    word_of_folder: dict[str, str | None] = {}
    for name in names:
        folder = name.rpartition("/")[0]
        if folder not in word_of_folder:
            word_of_folder[folder] = next(filter(_MASK_FOLDER.search, reversed(folder.split("/"))), None)
        if word := word_of_folder[folder]:
            kinds[f"{word}/"].append(name)
        elif (suffixed := _MASK_SUFFIX.fullmatch(stem(name))) and suffixed[1] in stems:
            kinds[f"*{suffixed[2]}"].append(name)
    return kinds


def _twin_folders(names: Sequence[str]) -> dict[str, list[str]]:
    """Group the files by their top folder, keeping the groups in which every file has a namesake in another."""
    folders = defaultdict(list)
    for name in names:
        folders[f"{name.partition('/')[0]}/" if "/" in name else ""].append(name)
    if len(folders) == 1:
        return {}
    uses = Counter(stem(name.removeprefix(folder)) for folder, group in folders.items() for name in group)
    return {
        folder: group
        for folder, group in folders.items()
        if folder and all(uses[stem(name.removeprefix(folder))] > 1 for name in group)
    }


def masks_among(files: Mapping[str, Path]) -> list[str]:
    """Return the names of the masks that lie among these images. A set of nothing but masks has none.

    Files count as masks if their names suggest it, and a few of them look like it.
    """

    def are_masks(names: Sequence[str]) -> bool:
        return all(_looks_like_mask(files[name]) for name in evenly_spaced(sorted(names), _FILES_OF_EACH))

    def found_in(kinds: Mapping[str, list[str]]) -> set[str]:
        return {name for kind in sorted(kinds)[:_MAX_KINDS] if are_masks(kinds[kind]) for name in kinds[kind]}

    masks = found_in(_mask_candidates(list(files)))
    if twins := found_in(_twin_folders([name for name in files if name not in masks])):
        others = [name for name in files if name not in masks and name not in twins]
        masks |= twins if others and not are_masks(others) else set()
    return sorted(masks) if len(masks) < len(files) else []


def _images_hint(images: Path, files: Mapping[str, Path], masks: Sequence[str]) -> Path:
    """Return a folder or pattern that takes the images under `images`, without the `masks`."""
    names = sorted(files.keys() - set(masks))
    parents = {PurePosixPath(name).parent for name in names}
    if len(parents) == 1 and (folder := parents.pop()).parts and not any(m.startswith(f"{folder}/") for m in masks):
        return images / folder
    shared = {PurePosixPath(name).parent.name for name in names}
    return images / "*" / shared.pop() / "*" if len(shared) == 1 and "/" in names[0] else images / "*"


def find_images(
    images: Path, key: str, labels: Sequence[Path | None] = (), hint: str = "set dataset.root to one that does"
) -> tuple[dict[str, Path], list[str]]:
    """Return the image files by their names below the folder, and a note if a pattern's masks were left out.

    Args:
        images: A folder, or a pattern.
        key: The config key that names the images, for messages.
        labels: The folders or patterns of files that are no images.
        hint: What the message suggests if the folder holds no image.

    Raises:
        UserError: If there is no image, or if masks lie among those of a folder.
    """
    pattern = Pattern(images)
    if not pattern.folder.is_dir():
        raise UserError(f"{key}={images}: {pattern.folder} is not a folder; check the path")
    files = {name: path for name, path in Listing(pattern.folder).photos().items() if pattern.matches(name)}
    for other in map(Pattern, filter(None, labels)):
        if other.folder == pattern.folder and not (other.stars or pattern.stars):
            raise UserError(
                f"{other.folder} is also the folder of the images; name the labels' ending, as in "
                f"'dataset.labels={other.folder}/*_mask.png'"
            )
        if other.folder.is_relative_to(pattern.folder) and (other.stars or other.folder != pattern.folder):
            prefix = "".join(f"{part}/" for part in other.folder.relative_to(pattern.folder).parts)
            is_label = (name for name in files if name.startswith(prefix) and other.matches(name.removeprefix(prefix)))
            for name in list(is_label):
                del files[name]
    if not files and pattern.stars:
        raise UserError(f"{key}={images} matches no image; {Listing(pattern.folder).contents()}")
    if not files:
        raise UserError(f"{images} is empty: it holds no JPEG, PNG or other image; {hint}")
    if not (masks := masks_among(files)):
        return files, []
    if not pattern.stars:
        setting = first_existing(images, ["JPEGImages"]) or _images_hint(images, files, masks)
        raise UserError(
            f"{files[masks[0]]} is a mask, like {len(masks):,} of the {len(files):,} files among the images; name the "
            f"images alone, as in '{key}={setting}'"
        )
    for name in masks:
        del files[name]
    return files, [f"Left out, for being masks: {len(masks):,} of the files that {key} matches, such as {masks[0]}."]
