"""Reads COCO's JSON files: panoptic annotations with their PNGs, and instances as polygons or run-length masks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from noiseknob.datasets.base import Panoptic, Segment, present
from noiseknob.datasets.images import MAX_PIXELS, read_ids
from noiseknob.datasets.listing import Listing, normal, spread
from noiseknob.errors import UserError

K = TypeVar("K")
V = TypeVar("V")


@contextmanager
def coco_format(path: Path) -> Iterator[None]:
    """Turns a surprise in the file's structure into a message."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} lacks the field {error}; export it again in COCO's format") from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise UserError(f"{path} is not in COCO's format ({error}); export it again") from error


def unique(pairs: Iterable[tuple[K, V]], path: Path, what: str) -> dict[K, V]:
    found: dict[K, V] = {}
    for key, value in pairs:
        if key in found:
            raise UserError(f"{path} has the duplicate {what} {key}; keep one of them")
        found[key] = value
    return found


def id_text(value: Any) -> str:
    """7, "7" and 7.0, as pandas writes it, are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def thing_flags(document: Any) -> dict[str, bool | None]:
    return {
        id_text(category["id"]): bool(int(category["isthing"])) if "isthing" in category else None
        for category in document.get("categories", [])
    }


def is_crowd(entry: Any) -> bool:
    return bool(int(entry.get("iscrowd") or 0))


def segment_of(entry: Any, things: dict[str, bool | None]) -> Segment:
    category = id_text(entry["category_id"])
    return Segment(category, is_crowd(entry), things.get(category))


class Annotation(NamedTuple):
    """One image of a panoptic JSON. The `area` fields are never read: pixels are counted."""

    png: Path
    segments: dict[int, Segment]
    source: Path
    repeats: int  # Entries under an id that an earlier one has. As in panopticapi, the last counts.

    def check(self, found: Iterable[int]) -> None:
        if stray := [id_ for id_ in found if id_ and id_ not in self.segments]:
            hint = "correct the duplicate segment id there" if self.repeats else "list it or paint it void"
            raise UserError(f"{self.png} has segment {stray[0]}, which {self.source} lacks; {hint}")


def repeat_notes(path: Path, annotations: dict[str, Annotation]) -> list[str]:
    count = sum(annotation.repeats > 0 for annotation in annotations.values())
    note = f"{path.name} lists a segment more than once in {count} of its images. As in panopticapi, the last counts."
    return [note] if count else []


def _png_folder(path: Path, names: list[str], taken: Iterable[Path]) -> Path:
    """Under the JSON's name as in panopticapi, beside it as in DETR and Mapillary, or one up as in detectron2."""
    own, beside, above = path.with_suffix(""), path.parent, path.parent.parent / path.stem
    if own.is_dir():
        return own
    lying = [beside / name for name in spread(names, 10) if (beside / name).is_file()]
    namesakes = {other.resolve() for other in taken if lying and other.name == lying[0].name}
    if lying and lying[0].resolve() not in namesakes:
        return beside
    return above if above.is_dir() and above.resolve() != beside.resolve() else own


def panoptic_annotations(
    path: Path, document: Any, pngs: Path | None, taken: Iterable[Path] = (), option: str = ""
) -> dict[str, Annotation]:
    """By image id, as a string. `taken` are files that cannot be its PNGs, and `option` names their folder."""
    with coco_format(path):
        names = [normal(entry["file_name"]) for entry in document["annotations"]]
    pngs = pngs or _png_folder(path.absolute(), names, taken)
    if not pngs.is_dir():
        other = f", or name their folder with {option}" if option else ""
        raise UserError(f"{pngs} is missing; put the PNGs of {path.name} there{other}")
    listing = Listing(pngs.absolute())

    @cache
    def segment(category: Any, crowd: Any) -> Segment:
        return segment_of({"category_id": category, "iscrowd": crowd}, things)

    def annotation(entry: Any, name: str) -> Annotation:
        listed = {int(info["id"]): segment(info["category_id"], info.get("iscrowd")) for info in entry["segments_info"]}
        if 0 in listed:
            raise UserError(f"{path} lists segment 0 in image {entry['image_id']}, but 0 is void; renumber it")
        repeats = len(entry["segments_info"]) - len(listed)
        return Annotation(listing.find(name), listed, path, repeats)

    with coco_format(path):
        things = thing_flags(document)
        named = zip(document["annotations"], names, strict=True)
        return unique(
            ((id_text(entry["image_id"]), annotation(entry, name)) for entry, name in named), path, "image_id"
        )


class PanopticLabels:
    def __init__(self, annotations: dict[str, Annotation]) -> None:
        self.annotations = annotations

    def files(self, id_: str) -> list[Path]:
        return [self.annotations[id_].png]

    def record(self, id_: str) -> Any:
        return list(self.annotations[id_].segments.items())

    def read(self, id_: str) -> Panoptic:
        annotation = self.annotations[id_]
        ids = read_ids(annotation.png)
        annotation.check(present(ids))
        return Panoptic(ids, annotation.segments)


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
