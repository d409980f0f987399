"""The items of a data set that one point uses, with haze and content keys. Works for any data set."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from noiseknob.datasets.base import Picture
from noiseknob.datasets.haze import add_haze
from noiseknob.errors import UserError
from noiseknob.files import digest
from noiseknob.plugins.members import Members, is_name, is_own, several

MAX_ITEMS = 1_000_000


@dataclass(frozen=True)
class Selection:
    """The keys that every data set has."""

    limit: int | None = None
    haze: float = 0.0
    part: Literal["all", "search", "report"] = "all"  # The two halves that `noiseknob tune` keeps apart.
    part_size: int | None = None  # Of a half, only so many groups, in a shuffled order that never changes.

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise ValueError(f"dataset.limit must be at least 1, or null for all items, not {self.limit}")
        if self.part_size is not None and (self.part_size < 1 or self.part == "all"):
            raise ValueError("dataset.part_size must be at least 1, with dataset.part=search or report")
        if not (math.isfinite(self.haze) and self.haze >= 0):
            raise ValueError(f"dataset.haze must be a finite number, 0 or more, not {self.haze}")


class Dataset:
    """The members of a data set's class, checked, with their defaults filled in. See docs/extending.md."""

    def __init__(self, instance: Any) -> None:
        members = Members("data set", instance)
        self.instance = instance
        self.provides: Set[str] = set(
            members.value("provides", several(is_name), 'a set such as {"image", "panoptic"}')
        )
        self.provides = self.provides or {"nothing"}
        self.ids: Callable[[], Iterable[str]] = members.method("ids")
        self.first_ids: Callable[[int], list[str]] | None = None
        if is_own(self.ids.__module__):  # A subclass with ids of its own must not inherit the shortcut.
            self.first_ids = members.built_in("first_ids", None)
        self.input: Callable[[str], Any] = members.method("input", "id")
        self.truth: Callable[[str], Any] = members.method("truth", "id", default=lambda id_: None)
        self.check: Callable[[Sequence[str]], None] | None = members.method("check", "ids", default=None)
        self.describe: Callable[[str], dict[str, Any]] = members.method("describe", "id", default=lambda id_: {})
        self.shortcuts = {what: members.method(f"{what}_key", "id", default=None) for what in ("input", "truth")}
        self.depth_range: Sequence[float] = members.built_in("depth_range", (0.0, math.inf))
        self._members = members

    @property
    def notes(self) -> Sequence[str]:
        """Read last, since `check` may add some."""
        return self._members.value("notes", several(is_name), "a list of lines", ())

    def key(self, what: Literal["input", "truth"], id_: str) -> str:
        """A hash of the content, from the data set's own shortcut if it has one."""
        if shortcut := self.shortcuts[what]:
            return str(shortcut(id_))
        return digest(self.input(id_) if what == "input" else self.truth(id_))


class Items:
    def __init__(self, dataset: Dataset, selection: Selection) -> None:
        self.dataset, part = dataset, selection.part
        limit = min(selection.limit or MAX_ITEMS + 1, MAX_ITEMS + 1)
        self.ids = dataset.first_ids(limit) if dataset.first_ids else heapq.nsmallest(limit, dataset.ids())
        if len(self.ids) > MAX_ITEMS:
            raise UserError(f"the data set has over the limit of {MAX_ITEMS:,} items; set dataset.limit to fewer")
        if not all(isinstance(id_, str) for id_ in self.ids):
            raise UserError("the data set's ids() must return strings; convert them with str()")
        if len(set(self.ids)) < len(self.ids):
            raise UserError(f"the data set has the duplicate id {Counter(self.ids).most_common(1)[0][0]}; keep one")
        if part != "all":
            groups = {id_: self.describe(id_).get("group", id_) for id_ in self.ids}
            order = sorted(set(groups.values()), key=digest)
            chosen = set(order[part == "report" :: 2][: selection.part_size])
            self.ids = [id_ for id_ in self.ids if groups[id_] in chosen]
        if not self.ids:
            raise UserError("the data set is empty; check dataset.root and dataset.limit")

    def describe(self, id_: str) -> dict[str, Any]:
        return {"id": id_, **self.dataset.describe(id_)}

    def input(self, id_: str, haze: float = 0.0) -> Picture | str | None:
        value = self.dataset.input(id_)
        return value if value is None or isinstance(value, str) else add_haze(np.asarray(value), haze)

    def truth(self, id_: str) -> Any:
        return self.dataset.truth(id_)
