"""COCO's JSON files: the image list, the categories, and panoptic annotations with their PNGs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from noiseknob.datasets.base import Panoptic, Segment, present
from noiseknob.datasets.images import read_ids
from noiseknob.datasets.photos import Listing, normal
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


def segment_of(entry: Any, things: dict[str, bool | None]) -> Segment:
    category = id_text(entry["category_id"])
    return Segment(category, bool(int(entry.get("iscrowd") or 0)), things.get(category))


class Annotation(NamedTuple):
    """One image of a panoptic JSON. The `area` fields are never read: pixels are counted."""

    png: Path
    segments: dict[int, Segment]
    source: Path

    def load(self) -> Panoptic:
        """Without checking the ids against the list."""
        return Panoptic(read_ids(self.png), self.segments)

    def check(self, found: Iterable[int]) -> None:
        if stray := [id_ for id_ in found if id_ and id_ not in self.segments]:
            raise UserError(f"{self.png} has segment {stray[0]}, which {self.source} lacks; list it or paint it void")


def panoptic_annotations(path: Path, document: Any, pngs: Path) -> dict[str, Annotation]:
    """By image id, as a string."""
    if not pngs.is_dir():
        raise UserError(f"{pngs} is missing; put the PNGs of {path.name} there")
    listing = Listing(pngs)

    def annotation(entry: Any) -> Annotation:
        segments = ((int(info["id"]), segment_of(info, things)) for info in entry["segments_info"])
        listed = unique(segments, path, f"segment id in image {entry['image_id']}:")
        if 0 in listed:
            raise UserError(f"{path} lists segment 0 in image {entry['image_id']}, but 0 is void; renumber it")
        return Annotation(listing.find(normal(entry["file_name"])), listed, path)

    with coco_format(path):
        things = thing_flags(document)
        return unique(((id_text(e["image_id"]), annotation(e)) for e in document["annotations"]), path, "image_id")


class PanopticLabels:
    def __init__(self, annotations: dict[str, Annotation]) -> None:
        self.annotations = annotations

    def files(self, id_: str) -> list[Path]:
        return [self.annotations[id_].png]

    def record(self, id_: str) -> Any:
        return list(self.annotations[id_].segments.items())

    def read(self, id_: str) -> Panoptic:
        truth = self.annotations[id_].load()
        self.annotations[id_].check(present(truth.ids))
        return truth
