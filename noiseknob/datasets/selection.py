"""Checks any data set, adds haze and content hashes, and selects the items that one point uses."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from noiseknob.datasets.base import Picture
from noiseknob.datasets.haze import add_haze
from noiseknob.datasets.images import rgb_pixels
from noiseknob.datasets.listing import image_stem, normal
from noiseknob.errors import UserError
from noiseknob.files import Unhashable, digest, read_text
from noiseknob.plugins.members import Members, is_name, list_of

MAX_ITEMS = 1_000_000


@dataclass(frozen=True)
class Selection:
    """The config keys that every data set has.

    Attributes:
        limit: The number of items to use, in the order of their sorted ids. None uses all.
        haze: The density of the haze that is added to input images.
        part: All items, or one of the two halves that `noiseknob tune` keeps apart.
        part_size: The number of groups to use from that half, in a shuffled order that never changes.
        subset: A text file with an id on each line. Only those items are used, and `limit` takes the first of them.
    """

    limit: int | None = None
    haze: float = 0.0
    part: Literal["all", "search", "report"] = "all"
    part_size: int | None = None
    subset: Path | None = None

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise ValueError(f"dataset.limit must be at least 1, or null for all items, not {self.limit}")
        if self.part_size is not None and (self.part_size < 1 or self.part == "all"):
            raise ValueError("dataset.part_size must be at least 1, with dataset.part=search or report")
        if not (math.isfinite(self.haze) and self.haze >= 0):
            raise ValueError(f"dataset.haze must be a finite number, 0 or more, not {self.haze}")

    def settings(self) -> dict[str, Any]:
        """Return the keys as plain data. An unset `subset` is left out, so that points keep their released names."""
        settings = asdict(self)
        return settings | {"subset": str(subset)} if (subset := settings.pop("subset")) else settings


SELECTION_KEYS = tuple(field.name for field in fields(Selection))
# Under these keys, an id always means the same item. A user's class may take `subset` as an argument of its own.
SAME_DATA_KEYS = tuple(key for key in SELECTION_KEYS if key != "subset")


def half_of(group: Any) -> str:
    """Return `"search"` or `"report"` for a group or an id. No other item has a part in it, so it never changes."""
    return "report" if int(digest(group), 16) % 2 else "search"


class Dataset:
    """The checked members of a data set, with their defaults filled in. See docs/extending.md."""

    def __init__(self, instance: Any) -> None:
        self.instance, members = instance, Members("data set", instance)
        provides = members.value("provides", list_of(is_name), 'a set such as {"image", "panoptic"}')
        self.provides: Set[str] = set(provides) or {"nothing"}
        self.ids: Callable[[], Iterable[str]] = members.method("ids")
        self.first_ids: Callable[[int], list[str]] | None = members.shortcut("first_ids", "limit", of="ids")
        self.read_input: Callable[[str], Any] = members.method("input", "id")
        self.truth: Callable[[str], Any] = members.method("truth", "id", default=lambda id_: None)
        self.input_key: Callable[[str], Any] | None = members.method("input_key", "id", default=None)
        self.truth_key: Callable[[str], Any] | None = members.method("truth_key", "id", default=None)
        self.fingerprint: Callable[[], Any] | None = members.hook("fingerprint")
        self.check: Callable[[Sequence[str]], None] | None = members.method("check", "ids", default=None)
        self.describe: Callable[[str], dict[str, Any]] = members.method("describe", "id", default=lambda id_: {})
        self.truth_source: Callable[[str], Any] = members.hook("truth_source", "id", default=lambda id_: id_)
        self.missing_truth: str | None = members.value("missing_truth", is_name, "a line of text", None)
        self._members = members

    @property
    def notes(self) -> Sequence[str]:
        """The lines to print under the table. `check` may add to them."""
        return self._members.value("notes", list_of(is_name), "a list of lines", ())

    def input(self, id_: str, haze: float = 0.0) -> Picture | str | None:
        """Return an item's input as the model gets it: an array, a prompt, or None."""
        value = self.read_input(id_)
        if value is None or isinstance(value, str):
            return value
        pixels = rgb_pixels(value, f"the input of {id_}") if isinstance(value, Image.Image) else np.asarray(value)
        if pixels.dtype.hasobject:
            raise UserError(
                f"the data set's input() returned a {type(value).__name__} for {id_}, whose content cannot be hashed; "
                "return an array, a PIL image or a prompt"
            )
        return add_haze(pixels, haze)

    def input_hash(self, id_: str) -> str:
        """Return what identifies an item's input in cache keys: its `input_key`, or else a hash of its content."""
        return str(self.input_key(id_)) if self.input_key else digest(self.input(id_))

    def truth_hash(self, id_: str) -> str:
        """Return what identifies an item's truth in cache keys: its `truth_key`, or else a hash of its content."""
        if self.truth_key:
            return str(self.truth_key(id_))
        try:
            return digest(self.truth(id_))
        except Unhashable as error:
            raise UserError(f"the data set's truth() for {id_}: {error}, or give it a truth_key()") from None


def _listed_ids(path: Path, ids: Iterable[str]) -> set[str]:
    """Return the ids that a text file lists. A line may leave out an image's extension, as in VOC's lists."""
    if not path.is_file():
        raise UserError(f"dataset.subset={path} is missing; name a text file with an id on each line")
    known, by_stem = set(ids), defaultdict(list)
    for id_ in known:
        by_stem[image_stem(id_)].append(id_)
    listed = set()
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        exact = [spelling for spelling in (line, line.strip(), normal(line.strip())) if spelling in known]
        matches = exact[:1] or by_stem.get(normal(line.strip()), [])
        where = f"dataset.subset={path}, line {number}, has {line.strip()[:200]!r}"
        if len(matches) > 1:
            raise UserError(f"{where}, which could be {' or '.join(sorted(matches)[:2])}; add its extension")
        if line.strip() and not matches:
            example = f"; its ids are like {min(known)!r}" if known else ""
            raise UserError(f"{where}, which is not in the data set{example}; correct or remove that line")
        listed.update(matches)
    if not listed:
        raise UserError(f"dataset.subset={path} is empty; list an id on each line")
    return listed


class Items:
    """The items of a data set that a `Selection` chooses. `ids` lists them."""

    def __init__(self, dataset: Dataset, selection: Selection) -> None:
        self.dataset, part = dataset, selection.part
        limit = min(selection.limit or MAX_ITEMS + 1, MAX_ITEMS + 1)
        if selection.subset:
            self.ids = heapq.nsmallest(limit, _listed_ids(Path(selection.subset), dataset.ids()))
        else:
            self.ids = dataset.first_ids(limit) if dataset.first_ids else heapq.nsmallest(limit, dataset.ids())
        if len(self.ids) > MAX_ITEMS:
            raise UserError(f"the data set has over the limit of {MAX_ITEMS:,} items; set dataset.limit to fewer")
        if not all(isinstance(id_, str) for id_ in self.ids):
            raise UserError("the data set's ids() must return strings; convert them with str()")
        if len(set(self.ids)) < len(self.ids):
            raise UserError(f"the data set has the duplicate id {Counter(self.ids).most_common(1)[0][0]}; keep one")
        if part != "all":
            groups = {id_: self.group(id_) for id_ in self.ids}
            half = sorted({group for group in groups.values() if half_of(group) == part}, key=digest)
            if groups and not half:
                raise UserError(
                    f"the {part} half is empty, since all items ({len(groups):,}) lie in the other; raise "
                    "dataset.limit, or add items of other groups"
                )
            chosen = set(half[: selection.part_size])
            self.ids = [id_ for id_ in self.ids if groups[id_] in chosen]
        if not self.ids:
            raise UserError("the data set is empty; check dataset.root and dataset.limit")

    def group(self, id_: str) -> Any:
        """Return the group that an item is resampled with. An item without one is its own."""
        return self.describe(id_).get("group") or id_

    def describe(self, id_: str) -> dict[str, Any]:
        """Return an item's id and the columns that the data set adds for it, such as `group`."""
        return {"id": id_, **self.dataset.describe(id_)}
