"""Reads COCO's JSON files: panoptic annotations with their PNGs, and instances as polygons or run-length masks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from PIL import UnidentifiedImageError

from noiseknob.datasets.base import MAX_PIXELS, Panoptic, Segment, present
from noiseknob.datasets.classes import BACKGROUND, Classes
from noiseknob.datasets.images import read_ids
from noiseknob.datasets.listing import Listing, evenly_spaced, normal
from noiseknob.errors import UserError

K = TypeVar("K")
V = TypeVar("V")
PART_OF = ("part of",)  # A key that no JSON can have.


@contextmanager
def format_errors(path: Path, form: str = "COCO's") -> Iterator[None]:
    """Convert the errors that come from an unexpected structure in the JSON file `path` into a UserError."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} lacks the field {error}; export it again in {form} format") from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, UnidentifiedImageError) as error:
        raise UserError(f"{path} is not in {form} format ({error}); export it again") from error


def unique_dict(pairs: Iterable[tuple[K, V]], path: Path, what: str) -> dict[K, V]:
    """Return the pairs as a dict. If a key repeats, raise a UserError that names `path` and calls the key `what`."""
    found: dict[K, V] = {}
    for key, value in pairs:
        if key in found:
            raise UserError(f"{path} has the duplicate {what} {key}; keep one of them")
        found[key] = value
    return found


def normalise_id(value: Any) -> str:
    """Return a JSON id as a string, so that 7, "7" and 7.0 (as pandas writes it) are the same id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def thing_flags(document: Any) -> dict[str, bool | None]:
    """Return whether each category of a COCO document is a thing, by its id. None means that the file does not say."""
    return {
        normalise_id(category["id"]): bool(int(category["isthing"])) if "isthing" in category else None
        for category in document.get("categories", [])
    }


def classes_of(document: Any, is_panoptic: bool) -> Classes:
    """Return the classes of a COCO document: its categories, in the order of their ids.

    An instance JSON has the background before them. It takes the place of a category 0 that no object has.
    """
    names = {normalise_id(entry["id"]): str(entry.get("name", entry["id"])) for entry in document["categories"]}
    if not is_panoptic and all(normalise_id(entry["category_id"]) != "0" for entry in document["annotations"]):
        names.pop("0", None)
    categories, before = sorted(names, key=lambda id_: (len(id_), id_)), [] if is_panoptic else [BACKGROUND]
    classes = Classes(
        {id_: n for n, id_ in enumerate(categories, len(before))}, [*before, *map(names.__getitem__, categories)]
    )
    return classes if is_panoptic else classes._replace(elsewhere=0)


def is_crowd(entry: Any) -> bool:
    return bool(int(entry.get("iscrowd") or 0))


def parse_segment(entry: Any, things: dict[str, bool | None]) -> Segment:
    """Return the `Segment` for an annotation or an entry of `segments_info`. `things` comes from `thing_flags`."""
    category = normalise_id(entry["category_id"])
    return Segment(category, is_crowd(entry), things.get(category))


class Annotation(NamedTuple):
    """The annotation of one image in a panoptic JSON. The `area` fields are never read: pixels are counted instead.

    Attributes:
        png: The file that holds the id map.
        segments: The listed segments, by id.
        source: The JSON file, for error messages.
        repeats: The number of entries that repeat an earlier entry's id. As in panopticapi, the last one counts.
    """

    png: Path
    segments: dict[int, Segment]
    source: Path
    repeats: int

    def check(self, found: Iterable[int]) -> None:
        """Raise UserError if a non-zero id that was `found` in the PNG is not listed in the JSON."""
        if unlisted := [id_ for id_ in found if id_ and id_ not in self.segments]:
            hint = "correct the duplicate segment id there" if self.repeats else "list it or paint it void"
            raise UserError(f"{self.png} has segment {unlisted[0]}, which {self.source} lacks; {hint}")


def repeat_notes(path: Path, annotations: dict[str, Annotation]) -> list[str]:
    """Return a note that says how many images list a segment more than once, or an empty list if none does."""
    count = sum(annotation.repeats > 0 for annotation in annotations.values())
    note = f"{path.name} lists a segment more than once in {count} of its images. As in panopticapi, the last counts."
    return [note] if count else []


def _find_png_folder(path: Path, names: list[str], taken: Iterable[Path]) -> Path:
    """Return the folder that holds the PNGs `names` of the panoptic JSON `path`. It may not exist.

    It tries a folder named after the JSON (panopticapi), the JSON's own folder (DETR and Mapillary), and a folder named
    after the JSON one level up (detectron2). The JSON's own folder is skipped if its files are among `taken`.
    """
    default, beside, above = path.with_suffix(""), path.parent, path.parent.parent / path.stem
    if default.is_dir():
        return default
    if found_beside := [beside / name for name in evenly_spaced(names, 10) if (beside / name).is_file()]:
        example = found_beside[0]
        if example.resolve() not in {other.resolve() for other in taken if other.name == example.name}:
            return beside
    return above if above.is_dir() and above.resolve() != beside.resolve() else default


def panoptic_annotations(
    path: Path, document: Any, pngs: Path | None, taken: Iterable[Path] = (), option: str = ""
) -> dict[str, Annotation]:
    """Return the annotations of a panoptic JSON by image id, as a string.

    Args:
        path: The JSON file.
        document: Its parsed content.
        pngs: The folder of its PNGs, or None to look in the usual places.
        taken: Files that cannot be its PNGs, such as the input images.
        option: The command-line option that sets `pngs`, to suggest if the folder is missing.
    """
    with format_errors(path):
        names = [normal(entry["file_name"]) for entry in document["annotations"]]
    pngs = pngs or _find_png_folder(path.absolute(), names, taken)
    if not pngs.is_dir():
        alternative = f", or name their folder with {option}" if option else ""
        raise UserError(f"{pngs} is missing; put the PNGs of {path.name} there{alternative}")
    listing = Listing(pngs.absolute())

    @cache
    def segment(category: Any, crowd: Any) -> Segment:
        return parse_segment({"category_id": category, "iscrowd": crowd}, things)

    def annotation(entry: Any, name: str) -> Annotation:
        listed = {int(info["id"]): segment(info["category_id"], info.get("iscrowd")) for info in entry["segments_info"]}
        if 0 in listed:
            raise UserError(f"{path} lists segment 0 in image {entry['image_id']}, but 0 is void; renumber it")
        repeats = len(entry["segments_info"]) - len(listed)
        return Annotation(listing.find(name), listed, path, repeats)

    with format_errors(path):
        things = thing_flags(document)
        named = zip(document["annotations"], names, strict=True)
        pairs = ((normalise_id(entry["image_id"]), annotation(entry, name)) for entry, name in named)
        return unique_dict(pairs, path, "image_id")


class PanopticLabels:
    """The labels of a panoptic JSON and its PNGs. `annotations` maps each item's id to its annotation."""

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


def _polygons(segmentation: list[Any]) -> list[list[float]]:
    """Return a `segmentation` field as COCO's [[x, y, …]], without polygons of under three corners.

    It also accepts [x, y, …], [[x, y], …] and [[[x, y], …]].
    """
    is_flat = not isinstance(segmentation[0], list)
    if is_flat or all(len(part) == 2 and not isinstance(part[0], list) for part in segmentation):
        segmentation = [segmentation]  # A single polygon, without the outer brackets.
    flattened = (np.ravel(part).tolist() if part and isinstance(part[0], list) else part for part in segmentation)
    return [polygon for polygon in flattened if len(polygon) >= 6]


def has_outline(entry: Any) -> bool:
    """Return whether an annotation has a polygon or a run-length mask."""
    segmentation = entry.get("segmentation")
    if not segmentation:
        return False
    return bool(segmentation["counts"] if isinstance(segmentation, dict) else _polygons(segmentation))


def with_outlines(path: Path, entries: list[Any], crowds: Crowds) -> tuple[list[Any], list[str]]:
    """Return the annotations that have a polygon or a mask, and notes on what is not scored.

    It raises UserError if none has one, or if `crowds` is `"auto"` and over a tenth of them are marked as crowds.
    """
    kept, notes = [entry for entry in entries if has_outline(entry)], []
    if entries and not kept:
        raise UserError(f"{path} has no polygon or mask, only boxes or the like; export the outlines too")
    if skipped := len(entries) - len(kept):
        notes.append(f"Skipped, for having no polygon or mask: {skipped} of the {len(entries)} annotations.")
    crowd_count = sum(map(is_crowd, kept))
    if crowds == "auto" and 10 * crowd_count > len(kept):
        raise UserError(
            f"{path} has iscrowd 1 on {crowd_count} of its {len(kept)} objects, as CVAT writes for brush masks; set "
            "dataset.crowds=score if they are single objects, or dataset.crowds=ignore if they are crowds"
        )
    if crowds != "score" and crowd_count:
        notes.append(
            f"Not scored, for having iscrowd 1: {crowd_count} of the {len(kept)} objects (dataset.crowds=ignore)."
        )
    return kept, notes


def _rle(entry: Any, rows: int, cols: int, where: str) -> Any:
    """Return an annotation's polygons or mask as a compressed run-length mask, as pycocotools takes it."""
    from pycocotools import mask

    segmentation = entry.get("segmentation")
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        if list(segmentation["size"]) != [rows, cols] or (isinstance(counts, list) and sum(counts) != rows * cols):
            raise UserError(f"{where} has a mask of another size than the image's {cols}×{rows}; export it again")
        if isinstance(counts, list):
            return mask.frPyObjects(segmentation, rows, cols)
        return segmentation | {"counts": counts.encode()}
    polygons = _polygons(segmentation)
    if not all(abs(value) < 10 * (rows + cols) for polygon in polygons for value in polygon):
        raise UserError(f"{where} has a corner far outside the image; correct it")
    return mask.merge(mask.frPyObjects(polygons, rows, cols))


def paint(entries: Iterable[Any], rows: int, cols: int, path: Path, id_: str) -> Panoptic:
    """Paint annotations largest first, so that small ones stay visible. All other pixels are void.

    Args:
        entries: Annotations of a COCO instances JSON that have outlines. Those with one `PART_OF` are one object.
        rows: The image's height.
        cols: Its width.
        path: The file of the annotations, for messages.
        id_: The item's id, likewise.
    """
    from pycocotools import mask

    if not (rows > 0 and 0 < rows * cols <= MAX_PIXELS):
        raise UserError(f"{path} gives {id_} the size {cols}×{rows}; the limit is {MAX_PIXELS:,} pixels")
    objects: dict[Any, tuple[Any, Segment]] = {}
    for number, entry in enumerate(entries):
        rle = _rle(entry, rows, cols, f"{path}: annotation {entry.get('id', '')} of {id_}")
        name = entry.get(PART_OF, number)
        objects[name] = mask.merge([objects[name][0], rle]) if name in objects else rle, parse_segment(entry, {})
    shapes = sorted(objects.values(), key=lambda shape: (-int(mask.area(shape[0])), shape[0]["counts"], shape[1]))
    ids = np.zeros((cols, rows), np.uint32).T  # Column-major, like the masks.
    for number, (rle, _) in enumerate(shapes, start=1):
        ids[mask.decode(rle).view(bool)] = number
    ids = np.ascontiguousarray(ids)
    return Panoptic(ids, {number: shapes[number - 1][1] for number in present(ids)})


class InstanceLabels:
    """The labels of a COCO instances JSON. `images` and `instances` map each item's id to its entries in that file."""

    def __init__(self, path: Path, images: dict[str, Any], instances: dict[str, list[Any]]) -> None:
        self.path, self.images, self.instances = path, images, instances

    def files(self, id_: str) -> list[Path]:
        return []

    def record(self, id_: str) -> Any:
        return [self.images[id_].get("height"), self.images[id_].get("width"), self.instances[id_]]

    def read(self, id_: str) -> Panoptic:
        with format_errors(self.path):
            rows, cols = int(self.images[id_]["height"]), int(self.images[id_]["width"])
            return paint(self.instances[id_], rows, cols, self.path, id_)
