"""Reads a map of labels for each image, as segments or as classes, and decides what its values mean in the data set."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.datasets.arrays import read_npy, read_plane
from noiseknob.datasets.base import MAX_ID, IdMap, Labels, Panoptic, Segment, present
from noiseknob.datasets.classes import VOID_CLASS, Classes, ClassLabels
from noiseknob.datasets.images import image_header, label_ids, open_image
from noiseknob.datasets.listing import evenly_spaced
from noiseknob.datasets.pairing import CITYSCAPES_ENDINGS
from noiseknob.errors import UserError

# The extensions of each form of label file. Where a folder has several forms, the first is read.
LABEL_FORMS = ((".png",), (".tif", ".tiff"), (".npy",), (".bmp", ".gif", ".webp", ".jpg", ".jpeg"))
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


def _read_colour_labels(ids: IdMap, voc_colours: bool) -> LabelMap:
    """Return the labels of an RGB image. A grey map or VOC's palette that was saved as RGB gets its values back.

    Some of VOC's colours are greys. With `voc_colours`, a file of only those is taken to be in that palette.
    """
    colours = present(ids)
    is_voc = all(colour in _VOC_INDEX for colour in colours)
    if all(colour % _GREY_STEP == 0 for colour in colours) and not (voc_colours and is_voc):
        return LabelMap(ids, {colour: colour // _GREY_STEP for colour in colours}, False)
    if is_voc:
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


def check_not_smoothed(ids: NDArray[Any]) -> None:
    """Raise ValueError if most of a map's values lie only along edges, as anti-aliasing leaves them."""
    count = len(present(ids))
    if count >= _MIN_FRINGES and (fringes := _count_fringe_ids(ids)) >= max(_MIN_FRINGES, count / 2):
        raise ValueError(
            f"hold smoothed colours, not ids: {fringes:,} of their {count:,} values lie only along edges; export them "
            "without anti-aliasing or JPEG, and resize them by nearest neighbour alone"
        )


def _whole_numbers(path: Path) -> NDArray[Any] | None:
    """Return the integers in a .npy file or a TIFF of over 8 bits, or None for another file. NaN becomes -1."""
    if (values := read_plane(path)) is None:
        return None
    if values.dtype.kind != "f":
        return np.array(values, np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="), order="C")
    values = np.where(np.isnan(values), -1, values)
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64, order="C")
    if (fractions := values[whole != values]).size:
        raise UserError(f"{path} has the value {fractions[0]:.6g}, which is no id; save whole numbers")
    return whole


def _labels_from_numbers(values: NDArray[Any]) -> LabelMap:
    """Return the labels of an integer array, in which negative values are void. Very large ids are renumbered."""
    values = values.clip(0)
    found = present(values)
    if max(found, default=0) <= MAX_ID:
        return LabelMap(values.astype(np.min_scalar_type(max(found, default=0))), {id_: id_ for id_ in found}, False)
    ids = np.searchsorted(np.array([0, *found], values.dtype), values).astype(np.uint32)
    return LabelMap(ids, dict(enumerate(found, start=1)), False)


def _labels_from_image(path: Path, voc_colours: bool = False) -> LabelMap:
    """Return the labels of an image file, in which transparent pixels are void."""
    with open_image(path) as image:
        ids = label_ids(image, path)
        if image.mode == "P":
            labels = _read_palette_labels(image, ids)
        elif image.mode in ("RGB", "RGBA", "CMYK") and ids.dtype == np.uint32:
            labels = _read_colour_labels(ids, voc_colours)
        else:
            labels = LabelMap(ids, {id_: id_ for id_ in present(ids)}, False)
        if not image.has_transparency_data:
            return labels
        opaque = np.asarray(image.convert("RGBA").getchannel("A")) != 0
    if not labels.values and opaque.any() and not opaque.all():
        raise UserError(f"{path} is black, and has its mask in the alpha channel; save that as a grey PNG")
    ids = labels.ids * opaque
    return LabelMap(ids, {id_: labels.values[id_] for id_ in present(ids)}, labels.coloured)


def read_label_map(path: Path) -> LabelMap:
    """Read a label file as segments. Raise UserError if its edges were anti-aliased."""
    numbers = _whole_numbers(path)
    labels = _labels_from_image(path) if numbers is None else _labels_from_numbers(numbers)
    try:
        check_not_smoothed(labels.ids)
    except ValueError as error:
        raise UserError(f"the labels in {path} {error}") from None
    return labels


def has_voc_colours(paths: Sequence[Path]) -> bool:
    """Return whether any of a few of these files is an RGB image in VOC's palette, with a colour that is no grey."""
    for path in evenly_spaced(paths, _SURVEY_FILES[0]):
        with suppress(UserError), open_image(path) as image:
            colours = set(present(label_ids(image, path))) if image.mode in ("RGB", "RGBA") else set()
            if colours <= _VOC_INDEX.keys() and any(colour % _GREY_STEP for colour in colours):
                return True
    return False


def read_class_map(path: Path, voc_colours: bool = False) -> NDArray[Any]:
    """Read a label file as class ids: its grey levels, its palette indices, or the values of its colours.

    `voc_colours` is what `has_voc_colours` returned for the files of its data set.
    """
    if (numbers := _whole_numbers(path)) is not None:
        return numbers
    with open_image(path) as image:
        if image.mode == "P":
            index, palette = np.asarray(image), np.reshape(image.getpalette() or [], (-1, 3))
            used = np.flatnonzero(np.bincount(index.ravel()))
            is_grey = (palette == palette[:, :1]).all() and used[-1] < len(palette)
            # A PNG optimiser packs a grey map into a palette.
            return palette[:, 0].astype(np.uint8)[index] if is_grey and len({*palette[used, 0]}) == len(used) else index
        if image.mode in ("1", "L", "I;16") and not image.has_transparency_data:
            return label_ids(image, path)
    ids, values, _ = _labels_from_image(path, voc_colours)
    lookup = np.array([0, *values.values()], np.min_scalar_type(max(values.values(), default=0)))
    return lookup[np.searchsorted([0, *values], ids)]


_VOID_CANDIDATES = (65535, 255)  # What tools write for void, and also for the object of a two-level mask.
_SMALL_ID_LIMIT = 64  # Larger ids could also be grey levels that were spread out to be visible.
_SURVEY_PIXELS, _SURVEY_FILES = 30_000_000, (16, 500)

# From cityscapesScripts' labels.py: the classes that it evaluates.
_CITYSCAPES_STUFF = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"},
    **{20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky"},
}
_CITYSCAPES_THINGS = {
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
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


def _segment_values(path: Path) -> frozenset[int]:
    labels = read_label_map(path)
    return frozenset(() if labels.coloured else labels.values.values())


def _class_values(ids: NDArray[Any]) -> frozenset[int]:
    return frozenset(value for value in present(ids) if value > 0)


def _survey(paths: list[Path], read_values: Callable[[Path], frozenset[int]]) -> Survey:
    """Read the values of evenly spaced label files, as many as `_SURVEY_PIXELS` and `_SURVEY_FILES` allow.

    A missing or damaged file is skipped here, and reported if it is used.
    """
    pixels = 1
    for path in evenly_spaced(paths, _SURVEY_FILES[0]):
        with suppress(UserError):
            pixels = max(pixels, read_npy(path).size if path.suffix == ".npy" else math.prod(image_header(path).size))
    chosen, values = evenly_spaced(paths, int(np.clip(_SURVEY_PIXELS // pixels, *_SURVEY_FILES))), {}
    for path in chosen:
        with suppress(UserError):
            values[path] = read_values(path)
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
        f"{path} has the value {candidate}, which in this data set could be void or a label; set "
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
    """One label file for each item, such as a PNG. Each value or colour is a segment, and 0 or black is void.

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

    def read(self, id_: str) -> Any:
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


class ClassMapLabels(PngLabels):
    """One label file for each item, whose values are class ids. 0 is a class, and void becomes `VOID_CLASS`."""

    def __init__(
        self,
        paths: Mapping[str, Path],
        ignore: int | None,
        surveyed: frozenset[int] | None = None,
        *,
        voc_colours: bool,
    ) -> None:
        super().__init__(paths, ignore, surveyed)
        self.voc_colours = voc_colours

    def record(self, id_: str) -> Any:
        return [self.ignore, self.voc_colours]

    def read(self, id_: str) -> NDArray[Any]:
        ids = read_class_map(self.paths[id_], self.voc_colours)
        if self.surveyed is not None:
            self._check_against_survey(self.paths[id_], _class_values(ids), self.surveyed)
        if self.ignore is None:
            return ids
        signed = ids.astype(np.int16 if ids.itemsize == 1 else np.int64)
        np.putmask(signed, ids == self.ignore, VOID_CLASS)
        return signed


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


class LabelFiles(NamedTuple):
    """A data set's labels, notes on what was assumed of them, and the names of their classes if those are known."""

    labels: Labels
    notes: list[str]
    class_names: Sequence[str] | None = None


def _cityscapes_labels(paths: Mapping[str, Path], void: int | None, as_classes: bool) -> LabelFiles:
    labels = CityscapesLabels(paths, void)
    note = "Labels were read as Cityscapes': classes that it does not evaluate are void"
    if not as_classes:
        return LabelFiles(labels, [f"{note}, and groups are crowds."])
    names = _CITYSCAPES_STUFF | _CITYSCAPES_THINGS
    classes = Classes({str(id_): train_id for train_id, id_ in enumerate(names)}, list(names.values()))
    return LabelFiles(ClassLabels(labels, classes), [f"{note}."], classes.names)


def label_files(paths: Mapping[str, Path], ignore: int | str, as_classes: bool) -> LabelFiles:
    """Return the labels for these files, as segments or as class maps. `ignore` is the value of `dataset.ignore`."""
    files = [paths[id_] for id_ in sorted(paths)]
    given_void = ignore if isinstance(ignore, int) else None
    voc_colours = as_classes and has_voc_colours(files)
    kind: Callable[..., Labels] = partial(ClassMapLabels, voc_colours=voc_colours) if as_classes else PngLabels

    def values_of(path: Path) -> frozenset[int]:
        return _class_values(read_class_map(path, voc_colours)) if as_classes else _segment_values(path)

    survey = cache(partial(_survey, files, values_of))
    if files[0].name.lower().endswith(CITYSCAPES_ENDINGS) and _is_cityscapes(survey()):
        return _cityscapes_labels(paths, given_void, as_classes)
    if ignore != "auto":
        return LabelFiles(kind(paths, given_void), [])
    void, values = _infer_void_value(survey()), survey().union()
    notes = []
    if void:
        notes.append(f"In the label PNGs {void} is void, since the other ids are small (dataset.ignore={void}).")
    elif candidate := _void_candidate(values):
        notes.append(f"The label PNGs were read as masks in which {candidate} is the object (dataset.ignore=none).")
    return LabelFiles(kind(paths, void, values), notes)
