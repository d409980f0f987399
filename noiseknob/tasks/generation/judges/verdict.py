"""The interface of a judge, and its answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from noiseknob.datasets.base import Picture


class Verdict(NamedTuple):
    """A judge's answer to one question. It is stored as a list; the first release stored only the first two fields.

    Attributes:
        score: The score, or None if the reply has none.
        reply: The text of the reply.
        model: The model name in a remote judge's reply.
    """

    score: float | None
    reply: str
    model: str | None = None

    @property
    def is_empty(self) -> bool:
        """Whether it has neither a score nor any text."""
        return self.score is None and not self.reply.strip()


class Unanswered(Exception):
    """The judge refused a question, or sent an empty reply. No verdict is stored, so the next run asks again."""


class Judge(Protocol):
    """A vision-language model that answers questions about an image."""

    def rate(self, image: Picture, turns: Sequence[str], low: int, high: int, /) -> Verdict:
        """Return the judge's score for the image, from `low` to `high`, in reply to the last turn.

        `turns` alternates between the user and the judge, and the image is shown with the user's first turn.
        """

    def ask_yes_no(self, image: Picture, question: str, /) -> Verdict:
        """Return a verdict whose score is the probability that the judge answers yes rather than no."""
