"""COCO instance annotations, polygons and RLE, as panoptic ground truth."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from noiseknob.datasets.annotations import coco_format, is_crowd, segment_of
from noiseknob.datasets.base import Panoptic, present
from noiseknob.datasets.images import MAX_PIXELS
from noiseknob.errors import UserError

Crowds = Literal["auto", "ignore", "score"]


def _polygons(shape: list[Any]) -> list[list[float]]:
    """As COCO has them, [[x, y, …]], also from [x, y, …], [[x, y], …] and [[[x, y], …]]."""
    if not isinstance(shape[0], list) or all(len(part) == 2 and not isinstance(part[0], list) for part in shape):
        shape = [shape]
    flat = (np.ravel(part).tolist() if part and isinstance(part[0], list) else part for part in shape)
    return [polygon for polygon in flat if len(polygon) >= 6]


def _has_outline(entry: Any) -> bool:
    shape = entry.get("segmentation")
    return bool(shape and (shape["counts"] if isinstance(shape, dict) else _polygons(shape)))


def outlined(path: Path, entries: list[Any], crowds: Crowds) -> tuple[list[Any], list[str]]:
    """The annotations that have a polygon or a mask, and notes on what is not scored."""
    kept, notes = [entry for entry in entries if _has_outline(entry)], []
    if entries and not kept:
        raise UserError(f"{path} has no polygon or mask, only boxes or the like; export the outlines too")
    if skipped := len(entries) - len(kept):
        notes.append(f"Skipped, for having no polygon or mask: {skipped} of the {len(entries)} annotations.")
    marked = sum(map(is_crowd, kept))
    if crowds == "auto" and 10 * marked > len(kept):
        raise UserError(
            f"{path} has iscrowd 1 on {marked} of its {len(kept)} objects, as CVAT writes for brush masks; set "
            "dataset.crowds=score if they are single objects, or dataset.crowds=ignore if they are crowds"
        )
    if crowds != "score" and marked:
        notes.append(f"Not scored, for having iscrowd 1: {marked} of the {len(kept)} objects (dataset.crowds=ignore).")
    return kept, notes


class InstanceLabels:
    """Instances are painted largest first, so that small ones stay visible. The rest is void."""

    def __init__(self, path: Path, images: dict[str, Any], instances: dict[str, list[Any]]) -> None:
        self.path, self.images, self.instances = path, images, instances

    def files(self, id_: str) -> list[Path]:
        return []

    def record(self, id_: str) -> Any:
        return [self.images[id_].get("height"), self.images[id_].get("width"), self.instances[id_]]

    def read(self, id_: str) -> Panoptic:
        from pycocotools import mask

        with coco_format(self.path):
            rows, cols = int(self.images[id_]["height"]), int(self.images[id_]["width"])
            if not 0 < rows * cols <= MAX_PIXELS:
                raise UserError(f"{self.path} gives {id_} the size {cols}×{rows}; the limit is {MAX_PIXELS:,} pixels")
            shapes = [(self._rle(entry, id_, rows, cols), segment_of(entry, {})) for entry in self.instances[id_]]
            shapes.sort(key=lambda shape: (-int(mask.area(shape[0])), shape[0]["counts"], shape[1]))
            ids = np.zeros((cols, rows), np.uint32).T  # Column-major, like the masks.
            for number, (rle, _) in enumerate(shapes, start=1):
                ids[mask.decode(rle).view(bool)] = number
        ids = np.ascontiguousarray(ids)
        return Panoptic(ids, {number: shapes[number - 1][1] for number in present(ids)})

    def _rle(self, entry: Any, id_: str, rows: int, cols: int) -> Any:
        from pycocotools import mask

        shape, where = entry.get("segmentation"), f"{self.path}: annotation {entry.get('id', '')} of {id_}"
        if isinstance(shape, dict):
            counts = shape["counts"]
            if list(shape["size"]) != [rows, cols] or (isinstance(counts, list) and sum(counts) != rows * cols):
                raise UserError(f"{where} has a mask of another size than the image's {cols}×{rows}; export it again")
            return (
                mask.frPyObjects(shape, rows, cols) if isinstance(counts, list) else shape | {"counts": counts.encode()}
            )
        polygons = _polygons(shape)
        if not all(abs(value) < 10 * (rows + cols) for polygon in polygons for value in polygon):
            raise UserError(f"{where} has a corner far outside the image; correct it")
        return mask.merge(mask.frPyObjects(polygons, rows, cols))
