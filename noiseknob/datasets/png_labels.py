"""Reads a label PNG for each image, and decides what its values mean in the data set."""

from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from noiseknob.datasets.base import IdMap, Panoptic, Segment, present
from noiseknob.datasets.images import label_ids, opened
from noiseknob.datasets.listing import CITYSCAPES_ENDINGS, spread
from noiseknob.errors import UserError

_GREY = 0x010101
_MIN_FRINGES = 4  # So many ids that lie only between others are no accident.


class LabelMap(NamedTuple):
    ids: IdMap
    values: dict[int, int]  # By id, ascending: the grey level, the palette index, or R + 256 G + 65536 B.
    coloured: bool  # The values are free colours, of which none means void.


def _voc_colour(index: int) -> int:
    """PASCAL VOC's palette deals the bits of an index out to the three channels, from their top bits down."""
    return sum((index >> bit & 1) << (8 * (bit % 3) + 7 - bit // 3) for bit in range(8))


_VOC_INDEX = {_voc_colour(index): index for index in range(256)}


def _palette_map(image: Image.Image, colours: IdMap) -> LabelMap:
    """Indices are segments. Void is the first black entry in use, or else entry 0."""
    index = np.asarray(image).astype(np.uint32) + 1
    black = index[colours == 0]
    ids = index * (index != (black.min() if black.size else 1))
    values = {id_: id_ - 1 for id_ in present(ids)}
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    if (palette == palette[:, :1]).all() and max(values.values(), default=0) < len(palette):
        levels = {id_: int(palette[entry, 0]) for id_, entry in values.items()}  # A grey map that an optimiser packed.
        values = levels if len({0, *levels.values()}) > len(levels) else values
    return LabelMap(ids, values, False)


def _colour_map(ids: IdMap) -> LabelMap:
    """A grey map or VOC's palette keeps its values when it is saved as RGB."""
    colours = present(ids)
    if all(colour % _GREY == 0 for colour in colours):
        return LabelMap(ids, {colour: colour // _GREY for colour in colours}, False)
    if all(colour in _VOC_INDEX for colour in colours):
        return LabelMap(ids, {colour: _VOC_INDEX[colour] for colour in colours}, False)
    return LabelMap(ids, {colour: colour for colour in colours}, max(colours) > 255)


def _fringes(ids: IdMap) -> int:
    """How many ids have most of their pixels in strips, one pixel wide, between two other ids."""
    between = np.zeros(ids.shape, bool)
    for view, marks in ((ids, between), (ids.T, between.T)):
        before, pixel, after = view[:-2], view[1:-1], view[2:]
        marks[1:-1] |= (before != pixel) & (pixel != after) & (before != after)
    suspects, counts = np.unique(ids[between], return_counts=True)
    if len(suspects) < _MIN_FRINGES:
        return 0
    flat = ids.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    every, runs = np.unique(flat[starts], return_inverse=True)
    areas = np.bincount(runs, np.diff(starts, append=flat.size))
    return int((2 * counts > areas[np.searchsorted(every, suspects)]).sum())


def read_label_map(path: Path) -> LabelMap:
    with opened(path) as image:
        ids = label_ids(image, path)
        if image.mode == "P":
            labels = _palette_map(image, ids)
        elif image.mode in ("RGB", "RGBA", "CMYK") and ids.dtype == np.uint32:
            labels = _colour_map(ids)
        else:
            labels = LabelMap(ids, {id_: id_ for id_ in present(ids)}, False)
        if image.has_transparency_data:
            opaque = np.asarray(image.convert("RGBA").getchannel("A")) != 0
            if not labels.values and opaque.any() and not opaque.all():
                raise UserError(f"{path} is black, and has its mask in the alpha channel; save that as a grey PNG")
            ids = labels.ids * opaque
            labels = LabelMap(ids, {id_: labels.values[id_] for id_ in present(ids)}, labels.coloured)
    count = len(labels.values)
    if count >= _MIN_FRINGES and (fringes := _fringes(labels.ids)) >= max(_MIN_FRINGES, count / 2):
        raise UserError(
            f"{path} holds smoothed colours, not ids: {fringes:,} of its {count:,} values lie only along edges; "
            "export it without anti-aliasing or JPEG, and resize it by nearest neighbour alone"
        )
    return labels


_MARKS = (65535, 255)  # What tools write for void, and also for the object of a two-level mask.
_SMALL = 64  # Ids from here on may as well be grey levels that were spread out to be seen.
_SURVEY_PIXELS, _SURVEY_FILES = 30_000_000, (16, 500)

# From cityscapesScripts' labels.py: the classes that it evaluates.
_CITYSCAPES_STUFF = frozenset({7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23})
_CITYSCAPES_THINGS = frozenset({24, 25, 26, 27, 28, 31, 32, 33})
_CITYSCAPES_CLASSES, _CITYSCAPES_INSTANCES = range(34), range(24_000, 34_000)


class Survey(NamedTuple):
    """The values in files from all over a data set. Every file is held against the outcome when it is read."""

    values: dict[Path, frozenset[int]]
    whole: bool

    def union(self) -> frozenset[int]:
        return frozenset().union(*self.values.values())


def _survey(paths: list[Path]) -> Survey:
    """A missing or damaged file is passed over, and reported if it is used."""
    pixels = 1
    for path in spread(paths, _SURVEY_FILES[0]):
        with suppress(UserError), opened(path) as image:
            pixels = max(pixels, image.width * image.height)
    chosen, values = spread(paths, int(np.clip(_SURVEY_PIXELS // pixels, *_SURVEY_FILES))), {}
    for path in chosen:
        with suppress(UserError):
            labels = read_label_map(path)
            values[path] = frozenset(() if labels.coloured else labels.values.values())
    return Survey(values, len(chosen) == len(paths))


def _mark(values: Set[int]) -> int | None:
    """The value that could mean void, unless it is one of a run of ids."""
    return next((mark for mark in _MARKS if mark in values and not {mark - 1, mark + 1} <= values), None)


def _unclear(path: Path, mark: int) -> UserError:
    return UserError(
        f"{path} has the value {mark}, which in this data set could be void or a segment; set dataset.ignore={mark} "
        "if it is void, or else dataset.ignore=none"
    )


def _void_value(survey: Survey) -> int | None:
    """Among small ids 255 is void, and in masks of 0 and 255 it is the object."""
    values = survey.union()
    mark = _mark(values)
    others = values - {mark}
    small = bool(others) and max(others) < _SMALL
    if mark is None:
        return 255 if small and not survey.whole else None
    if not others:
        return None
    marked = {path: found for path, found in survey.values.items() if mark in found}
    if small and any(len(found) > 1 for found in marked.values()):
        return mark
    raise _unclear(min(marked), mark)


def _without(ids: IdMap, void: list[int]) -> IdMap:
    for id_ in void:
        ids = ids * (ids != id_)
    return ids


class PngLabels:
    """Each value or colour is a segment. 0 or black is void, and so is the value `ignore`."""

    def __init__(self, paths: Mapping[str, Path], ignore: int | None, surveyed: frozenset[int] | None = None) -> None:
        """`surveyed` has the values from which `ignore` was decided, unless the user set it."""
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
            self._check(self.paths[id_], frozenset(labels.values.values()), self.surveyed)
        void = [id_ for id_, value in labels.values.items() if value == self.ignore]
        return Panoptic(_without(labels.ids, void), {id_: Segment() for id_ in labels.values if id_ not in void})

    def _check(self, path: Path, values: frozenset[int], surveyed: frozenset[int]) -> None:
        mark = _mark(values | surveyed)
        if mark is None or mark not in values:
            return
        others = (values | surveyed) - {mark}
        if not (max(others, default=0) < _SMALL if self.ignore == mark else not others):
            raise _unclear(path, mark)


class CityscapesLabels(PngLabels):
    """`*_instanceIds.png`, with the segments that cityscapesScripts' createPanopticImgs.py makes of it."""

    def read(self, id_: str) -> Panoptic:
        labels, segments, void = super().read(id_), {}, []
        for value in labels.segments:
            kind = value // 1000 or value
            if kind in _CITYSCAPES_STUFF | _CITYSCAPES_THINGS:
                thing = kind in _CITYSCAPES_THINGS
                segments[value] = Segment(str(kind), crowd=thing and value == kind, thing=thing)
            else:
                void.append(value)
        return Panoptic(_without(labels.ids, void), segments)


def _is_cityscapes(survey: Survey) -> bool:
    """Other tools write their own classes under Cityscapes' file names."""
    values = survey.union() - set(_MARKS)
    known = all(value in _CITYSCAPES_CLASSES or value in _CITYSCAPES_INSTANCES for value in values)
    return known and any(value in _CITYSCAPES_INSTANCES for value in values)


def png_labels(paths: Mapping[str, Path], ignore: int | str) -> tuple[PngLabels, list[str]]:
    """The labels, and notes on what was assumed."""
    files = [paths[id_] for id_ in sorted(paths)]
    named_cityscapes = files[0].name.lower().endswith(CITYSCAPES_ENDINGS)
    chosen = ignore if isinstance(ignore, int) else None
    if ignore != "auto" and not named_cityscapes:
        return PngLabels(paths, chosen), []
    survey = _survey(files)
    if named_cityscapes and _is_cityscapes(survey):
        note = "Labels were read as Cityscapes': classes that it does not evaluate are void, and groups are crowds."
        return CityscapesLabels(paths, chosen), [note]
    if ignore != "auto":
        return PngLabels(paths, chosen), []
    void, values = _void_value(survey), survey.union()
    notes = []
    if void:
        notes.append(f"In the label PNGs {void} is void, since the other ids are small (dataset.ignore={void}).")
    elif mark := _mark(values):
        notes.append(f"The label PNGs were read as masks in which {mark} is the object (dataset.ignore=none).")
    return PngLabels(paths, void, values), notes
