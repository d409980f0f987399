"""Reads a label PNG for each image, and decides what its values mean in the data set."""

from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from noiseknob.datasets.base import IdMap, Panoptic, Segment, present
from noiseknob.datasets.images import label_ids, open_image
from noiseknob.datasets.listing import CITYSCAPES_ENDINGS, evenly_spaced
from noiseknob.errors import UserError

_GREY_STEP = 0x010101  # Every grey, as R + 256 G + 65536 B, is a multiple of this.
_MIN_FRINGES = 4  # With this many ids that lie only between others, the file was probably anti-aliased.


class LabelMap(NamedTuple):
    """The content of a label file.

    Attributes:
        ids: The id map.
        values: The value in the file for each id, in ascending order of ids: the grey level, the palette index, or
            R + 256 G + 65536 B.
        coloured: Whether the values are arbitrary colours, so that none of them means void.
    """

    ids: IdMap
    values: dict[int, int]
    coloured: bool


def _voc_colour(index: int) -> int:
    """Return the colour at an index of PASCAL VOC's palette, as R + 256 G + 65536 B.

    The bits of the index go to the three channels in rotation, and fill each from its top bit down.
    """
    return sum((index >> bit & 1) << (8 * (bit % 3) + 7 - bit // 3) for bit in range(8))


_VOC_INDEX = {_voc_colour(index): index for index in range(256)}


def _read_palette_labels(image: Image.Image, colours: IdMap) -> LabelMap:
    """Return the labels of a palette image whose pixels have these `colours`.

    Each palette index is a segment. Void is the first black entry in use, or else entry 0.
    """
    index = np.asarray(image).astype(np.uint32) + 1
    black = index[colours == 0]
    void = black.min() if black.size else 1
    ids = index * (index != void)
    values = {id_: id_ - 1 for id_ in present(ids)}
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    is_grey = (palette == palette[:, :1]).all()
    if is_grey and max(values.values(), default=0) < len(palette):
        # A PNG optimiser packs a grey map into a palette. Its values are the levels, if those are distinct and not 0.
        levels = {id_: int(palette[entry, 0]) for id_, entry in values.items()}
        if len({0, *levels.values()}) > len(levels):
            values = levels
    return LabelMap(ids, values, False)


def _read_colour_labels(ids: IdMap) -> LabelMap:
    """Return the labels of an RGB image. A grey map or VOC's palette that was saved as RGB gets its values back."""
    colours = present(ids)
    if all(colour % _GREY_STEP == 0 for colour in colours):
        return LabelMap(ids, {colour: colour // _GREY_STEP for colour in colours}, False)
    if all(colour in _VOC_INDEX for colour in colours):
        return LabelMap(ids, {colour: _VOC_INDEX[colour] for colour in colours}, False)
    return LabelMap(ids, {colour: colour for colour in colours}, max(colours) > 255)


def _count_fringe_ids(ids: IdMap) -> int:
    """Return how many ids have most of their pixels in strips, one pixel wide, between two other ids."""
    between = np.zeros(ids.shape, bool)
    for view, marks in ((ids, between), (ids.T, between.T)):
        before, pixel, after = view[:-2], view[1:-1], view[2:]
        marks[1:-1] |= (before != pixel) & (pixel != after) & (before != after)
    suspects, counts = np.unique(ids[between], return_counts=True)
    if len(suspects) < _MIN_FRINGES:
        return 0
    flat = ids.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    all_ids, runs = np.unique(flat[starts], return_inverse=True)
    areas = np.bincount(runs, np.diff(starts, append=flat.size))
    return int((2 * counts > areas[np.searchsorted(all_ids, suspects)]).sum())


def read_label_map(path: Path) -> LabelMap:
    """Read a label file, in which transparent pixels are void. Raise UserError if its edges were anti-aliased."""
    with open_image(path) as image:
        ids = label_ids(image, path)
        if image.mode == "P":
            labels = _read_palette_labels(image, ids)
        elif image.mode in ("RGB", "RGBA", "CMYK") and ids.dtype == np.uint32:
            labels = _read_colour_labels(ids)
        else:
            labels = LabelMap(ids, {id_: id_ for id_ in present(ids)}, False)
        if image.has_transparency_data:
            opaque = np.asarray(image.convert("RGBA").getchannel("A")) != 0
            if not labels.values and opaque.any() and not opaque.all():
                raise UserError(f"{path} is black, and has its mask in the alpha channel; save that as a grey PNG")
            ids = labels.ids * opaque
            labels = LabelMap(ids, {id_: labels.values[id_] for id_ in present(ids)}, labels.coloured)
    count = len(labels.values)
    if count >= _MIN_FRINGES and (fringes := _count_fringe_ids(labels.ids)) >= max(_MIN_FRINGES, count / 2):
        raise UserError(
            f"{path} holds smoothed colours, not ids: {fringes:,} of its {count:,} values lie only along edges; "
            "export it without anti-aliasing or JPEG, and resize it by nearest neighbour alone"
        )
    return labels


_VOID_CANDIDATES = (65535, 255)  # What tools write for void, and also for the object of a two-level mask.
_SMALL_ID_LIMIT = 64  # Larger ids could also be grey levels that were spread out to be visible.
_SURVEY_PIXELS, _SURVEY_FILES = 30_000_000, (16, 500)

# From cityscapesScripts' labels.py: the classes that it evaluates.
_CITYSCAPES_STUFF = frozenset({7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23})
_CITYSCAPES_THINGS = frozenset({24, 25, 26, 27, 28, 31, 32, 33})
_CITYSCAPES_CLASSES, _CITYSCAPES_INSTANCES = range(34), range(24_000, 34_000)


class Survey(NamedTuple):
    """The values found in a sample of label files from across a data set.

    What is inferred from it is checked against every file when that is read.

    Attributes:
        values: The values in each sampled file. They are empty for a file of arbitrary colours.
        is_complete: Whether the sample covers every file.
    """

    values: dict[Path, frozenset[int]]
    is_complete: bool

    def union(self) -> frozenset[int]:
        """Return the values that occur in any sampled file."""
        return frozenset().union(*self.values.values())


def _survey(paths: list[Path]) -> Survey:
    """Read the values of evenly spaced label files, as many as `_SURVEY_PIXELS` and `_SURVEY_FILES` allow.

    A missing or damaged file is skipped here, and reported if it is used.
    """
    pixels = 1
    for path in evenly_spaced(paths, _SURVEY_FILES[0]):
        with suppress(UserError), open_image(path) as image:
            pixels = max(pixels, image.width * image.height)
    chosen, values = evenly_spaced(paths, int(np.clip(_SURVEY_PIXELS // pixels, *_SURVEY_FILES))), {}
    for path in chosen:
        with suppress(UserError):
            labels = read_label_map(path)
            values[path] = frozenset(() if labels.coloured else labels.values.values())
    return Survey(values, len(chosen) == len(paths))


def _void_candidate(values: Set[int]) -> int | None:
    """Return the value among these that could mean void, or None. One inside a run of consecutive ids could not."""
    return next(
        (
            candidate
            for candidate in _VOID_CANDIDATES
            if candidate in values and not {candidate - 1, candidate + 1} <= values
        ),
        None,
    )


def _ambiguous_value_error(path: Path, candidate: int) -> UserError:
    return UserError(
        f"{path} has the value {candidate}, which in this data set could be void or a segment; set "
        f"dataset.ignore={candidate} if it is void, or else dataset.ignore=none"
    )


def _infer_void_value(survey: Survey) -> int | None:
    """Return the label value that means void, or None if only 0 does. Raise UserError if that is ambiguous.

    Among small ids 255 is void, but in masks of 0 and 255 it is the object.
    """
    values = survey.union()
    candidate = _void_candidate(values)
    others = values - {candidate}
    others_are_small = bool(others) and max(others) < _SMALL_ID_LIMIT
    if candidate is None:
        return 255 if others_are_small and not survey.is_complete else None
    if not others:
        return None
    files_with_candidate = {path: found for path, found in survey.values.items() if candidate in found}
    if others_are_small and any(len(found) > 1 for found in files_with_candidate.values()):
        return candidate
    raise _ambiguous_value_error(min(files_with_candidate), candidate)


def _set_to_void(ids: IdMap, void: list[int]) -> IdMap:
    """Return the id map with the ids `void` replaced by 0. The given array is not changed."""
    for id_ in void:
        ids = ids * (ids != id_)
    return ids


class PngLabels:
    """One label PNG for each item. Each value or colour is a segment, and 0 or black is void.

    Args:
        paths: The files, by item id.
        ignore: A further value that is void.
        surveyed: The values from which `ignore` was inferred, or None if the user set it.
    """

    def __init__(self, paths: Mapping[str, Path], ignore: int | None, surveyed: frozenset[int] | None = None) -> None:
        self.paths, self.ignore, self.surveyed = paths, ignore, surveyed

    def files(self, id_: str) -> list[Path]:
        return [self.paths[id_]]

    def record(self, id_: str) -> Any:
        return self.ignore

    def read(self, id_: str) -> Panoptic:
        labels = read_label_map(self.paths[id_])
        if self.surveyed is not None and labels.coloured:
            return Panoptic(labels.ids, dict.fromkeys(labels.values, Segment()))
        if self.surveyed is not None:
            self._check_against_survey(self.paths[id_], frozenset(labels.values.values()), self.surveyed)
        void = [id_ for id_, value in labels.values.items() if value == self.ignore]
        return Panoptic(_set_to_void(labels.ids, void), {id_: Segment() for id_ in labels.values if id_ not in void})

    def _check_against_survey(self, path: Path, values: frozenset[int], surveyed: frozenset[int]) -> None:
        """Raise UserError if a file's values contradict what was inferred about void from the surveyed values."""
        candidate = _void_candidate(values | surveyed)
        if candidate is None or candidate not in values:
            return
        others = (values | surveyed) - {candidate}
        taken_for_void = self.ignore == candidate
        contradicts = max(others, default=0) >= _SMALL_ID_LIMIT if taken_for_void else bool(others)
        if contradicts:
            raise _ambiguous_value_error(path, candidate)


class CityscapesLabels(PngLabels):
    """Cityscapes' `*_instanceIds.png`, with the segments that cityscapesScripts' createPanopticImgs.py makes of it."""

    def read(self, id_: str) -> Panoptic:
        labels, segments, void = super().read(id_), {}, []
        for value in labels.segments:
            class_id = value // 1000 or value
            if class_id in _CITYSCAPES_STUFF | _CITYSCAPES_THINGS:
                thing = class_id in _CITYSCAPES_THINGS
                segments[value] = Segment(str(class_id), crowd=thing and value == class_id, thing=thing)
            else:
                void.append(value)
        return Panoptic(_set_to_void(labels.ids, void), segments)


def _is_cityscapes(survey: Survey) -> bool:
    """Return whether the values are Cityscapes' ids. Other tools write their own classes under its file names."""
    values = survey.union() - set(_VOID_CANDIDATES)
    known = all(value in _CITYSCAPES_CLASSES or value in _CITYSCAPES_INSTANCES for value in values)
    return known and any(value in _CITYSCAPES_INSTANCES for value in values)


def png_labels(paths: Mapping[str, Path], ignore: int | str) -> tuple[PngLabels, list[str]]:
    """Return the labels for these files, and notes on what was assumed. `ignore` is the value of `dataset.ignore`."""
    files = [paths[id_] for id_ in sorted(paths)]
    named_cityscapes = files[0].name.lower().endswith(CITYSCAPES_ENDINGS)
    given_void = ignore if isinstance(ignore, int) else None
    if ignore != "auto" and not named_cityscapes:
        return PngLabels(paths, given_void), []
    survey = _survey(files)
    if named_cityscapes and _is_cityscapes(survey):
        note = "Labels were read as Cityscapes': classes that it does not evaluate are void, and groups are crowds."
        return CityscapesLabels(paths, given_void), [note]
    if ignore != "auto":
        return PngLabels(paths, given_void), []
    void, values = _infer_void_value(survey), survey.union()
    notes = []
    if void:
        notes.append(f"In the label PNGs {void} is void, since the other ids are small (dataset.ignore={void}).")
    elif candidate := _void_candidate(values):
        notes.append(f"The label PNGs were read as masks in which {candidate} is the object (dataset.ignore=none).")
    return PngLabels(paths, void, values), notes
