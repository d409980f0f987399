"""One label PNG: its segments, and the value that its author gave each."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from noiseknob.datasets.base import IdMap, present
from noiseknob.datasets.images import label_ids, opened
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
