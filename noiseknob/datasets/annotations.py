"""COCO's JSON files: the image list, the categories, and panoptic annotations with their PNGs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from noiseknob.datasets.base import Panoptic, Segment, present
from noiseknob.datasets.images import read_ids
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
