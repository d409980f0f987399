"""Prompts as a data set. An item is one image of one prompt."""

import heapq
import unicodedata
from pathlib import Path
from typing import Any

from noiseknob.datasets.prompt_files import MAX_PROMPT_LENGTH, prompt_entries
from noiseknob.datasets.selection import MAX_ITEMS
from noiseknob.errors import UserError

MAX_IMAGES_PER_PROMPT = 1000


def _tidy(text: str) -> str:
    words = text.split(maxsplit=MAX_PROMPT_LENGTH)  # More are over the limit anyway, and would fill the memory.
    return unicodedata.normalize("NFC", " ".join(words))


def _id(prompt: str, image: int) -> str:
    return f"{prompt} #{image:03d}"


class Prompts:
    provides = frozenset({"prompt"})

    def __init__(self, root: Path, images_per_prompt: int = 1) -> None:
        if not 1 <= images_per_prompt <= MAX_IMAGES_PER_PROMPT:
            raise UserError(f"dataset.images_per_prompt must lie between 1 and {MAX_IMAGES_PER_PROMPT}")
        self.images_per_prompt = images_per_prompt
        self.categories: dict[str, str] = {}
        self.notes: list[str] = []
        repeats = 0
        for place, raw, category in prompt_entries(root, self.notes):
            prompt = _tidy(raw)
            if len(prompt) > MAX_PROMPT_LENGTH:
                raise UserError(f"{place} is over the limit of {MAX_PROMPT_LENGTH:,} characters; cut it")
            if prompt in self.categories:
                repeats += 1
            elif prompt:
                self.categories[prompt] = _tidy(category)
        if not self.categories:
            raise UserError(f"{root} is empty: it holds no prompt; add some")
        if repeats:
            self.notes.append(
                f"Skipped, as repeats of an earlier prompt: {repeats} of {repeats + len(self.categories)}. For more "
                "images of each, set dataset.images_per_prompt."
            )

    def ids(self) -> list[str]:
        return [_id(prompt, image) for prompt in self.categories for image in range(self.images_per_prompt)]

    def first_ids(self, limit: int) -> list[str]:
        """`sorted(ids())[:limit]`, without making the rest."""
        if (count := min(limit, len(self.categories) * self.images_per_prompt)) > MAX_ITEMS:
            raise UserError(
                f"{len(self.categories):,} prompts with dataset.images_per_prompt={self.images_per_prompt} are over "
                f"the limit of {MAX_ITEMS:,} items; set dataset.limit to fewer"
            )
        upcoming, ids = heapq.nsmallest(count, ((_id(prompt, 0), prompt, 0) for prompt in self.categories)), list[str]()
        while len(ids) < count:
            id_, prompt, image = heapq.heappop(upcoming)
            ids.append(id_)
            if image + 1 < self.images_per_prompt:
                heapq.heappush(upcoming, (_id(prompt, image + 1), prompt, image + 1))
        return ids

    def input(self, id_: str) -> str:
        return id_.rpartition(" #")[0]

    def truth(self, id_: str) -> None:
        return None

    def describe(self, id_: str) -> dict[str, Any]:
        return {"group": self.input(id_), "category": self.categories[self.input(id_)]}


def drawbench(root: Path, images_per_prompt: int = 1) -> Prompts:
    if not root.exists():
        raise UserError(f"{root} is missing; run `noiseknob download drawbench`, or set dataset.root to your copy")
    return Prompts(root, images_per_prompt)
