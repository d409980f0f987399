"""The items of a data set that one point uses, with haze and content keys. Works for any data set."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from noiseknob.datasets.base import Dataset, Picture
from noiseknob.datasets.haze import add_haze
from noiseknob.errors import UserError
from noiseknob.files import digest

MAX_ITEMS = 1_000_000


@dataclass(frozen=True)
class Selection:
    """The keys that every data set has."""

    limit: int | None = None
    haze: float = 0.0
    part: Literal["all", "search", "report"] = "all"  # The two halves that `noiseknob tune` keeps apart.

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise ValueError(f"dataset.limit must be at least 1, or null for all items, not {self.limit}")
        if not (math.isfinite(self.haze) and self.haze >= 0):
            raise ValueError(f"dataset.haze must be a finite number, 0 or more, not {self.haze}")


class Items:
    def __init__(self, dataset: Dataset, limit: int | None = None, part: str = "all") -> None:
        self.dataset = dataset
        self.ids = sorted(dataset.ids())[:limit]
        if len(self.ids) > MAX_ITEMS:
            raise UserError(f"the data set has over {MAX_ITEMS:,} items; set dataset.limit")
        if len(set(self.ids)) < len(self.ids):
            raise UserError(f"the data set has the duplicate id {Counter(self.ids).most_common(1)[0][0]}; keep one")
        if part != "all":
            groups = {id_: self.describe(id_).get("group", id_) for id_ in self.ids}
            search = set(sorted(set(groups.values()), key=digest)[::2])
            self.ids = [id_ for id_ in self.ids if (groups[id_] in search) == (part == "search")]
        if not self.ids:
            raise UserError("the data set is empty; check dataset.root and dataset.limit")

    def check(self) -> None:
        """Quick: is every file there?"""
        if check := getattr(self.dataset, "check", None):
            check(self.ids)

    def describe(self, id_: str) -> dict[str, Any]:
        describe = getattr(self.dataset, "describe", None)
        return {"id": id_, **(describe(id_) if describe else {})}

    def input(self, id_: str, haze: float = 0.0) -> Picture | str:
        value = self.dataset.input(id_)
        return value if isinstance(value, str) else add_haze(np.asarray(value), haze)

    def key(self, what: Literal["input", "truth"], id_: str) -> str:
        """A hash of the content, from the data set's own shortcut if it has one."""
        shortcut = getattr(self.dataset, f"{what}_key", None)
        return str(shortcut(id_)) if shortcut else digest(getattr(self.dataset, what)(id_))
