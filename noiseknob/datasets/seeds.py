"""`dataset=seeds`: items without an input, for unconditional models."""

from noiseknob.datasets.selection import MAX_ITEMS


class Seeds:
    """Numbered items that differ only in their noise. There are more than `MAX_ITEMS`, so `dataset.limit` is needed."""

    provides = frozenset({"nothing"})

    def ids(self) -> list[str]:
        return self.first_ids(MAX_ITEMS + 1)

    def first_ids(self, limit: int) -> list[str]:
        return [f"{number:07d}" for number in range(limit)]

    def input(self, id_: str) -> None:
        return None
