"""What a judge is, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from noiseknob.datasets.base import Picture


class Verdict(NamedTuple):
    """It is stored as a list. The first release stored the first two fields."""

    score: float | None
    reply: str
    model: str | None = None  # The name that an endpoint's reply carried.

    @property
    def is_empty(self) -> bool:
        return self.score is None and not self.reply.strip()


class Unanswered(Exception):
    """The judge refused a question, or said nothing. That is no verdict: the next run asks again."""


class Judge(Protocol):
    def rate(self, picture: Picture, turns: Sequence[str], low: int, high: int, /) -> Verdict:
        """`turns` alternates between the user, whose first turn shows the picture, and the judge."""

    def agree(self, picture: Picture, question: str, /) -> Verdict:
        """The probability of yes, as against no."""
