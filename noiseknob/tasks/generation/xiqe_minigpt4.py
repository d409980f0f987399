"""`evaluator=xiqe_minigpt4`: X-IQE (arXiv:2305.10843) with its own questions, asked of its own judge, MiniGPT-4."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from noiseknob.errors import UserError
from noiseknob.files import digest, read_text
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.generation.judges import minigpt4_files
from noiseknob.tasks.generation.judges.replies import parse_field, parse_rating

if TYPE_CHECKING:
    from noiseknob.tasks.generation.judges.minigpt4 import MiniGPT4

# For each metric, in the order of asking: its lowest and highest score, and the name of that score in a reply.
SCALES = {
    "fidelity": (0, 10, "fidelity"),
    "alignment": (1, 5, "alignment"),
    "aesthetics": (0, 10, "overall aesthetics?"),
}
_PLACEHOLDER = "<Prompt for generating this image>"
_FOLLOW_UP = "Give only your {name} rating, as n/{high}."
_MAX_TOKENS = 1000


def read_questions(path: Path) -> dict[str, str]:
    """Return the question for each metric: the fenced block under its heading in X-IQE's README."""
    hint = "run `noiseknob download minigpt4`, or name a copy of X-IQE's README.md"
    if not path.is_file():
        raise UserError(f"evaluator.questions={path} is missing; {hint}")
    text, questions = read_text(path).replace("\r\n", "\n"), {}
    for name in SCALES:
        if not (block := re.search(rf"^#+ *{name} prompt\s*\n```.*\n((?s:.*?))\n```", text, re.I | re.M)):
            raise UserError(f"evaluator.questions={path} has no fenced block under `### {name.title()} Prompt`; {hint}")
        questions[name] = block[1].strip()
    if _PLACEHOLDER not in questions["alignment"]:
        raise UserError(f"evaluator.questions={path} lacks `{_PLACEHOLDER}` in its question on alignment; {hint}")
    return questions


class _NotStored(Exception):
    pass


def _stored_reply(case: Case, key: Any) -> str | None:
    def refuse() -> None:
        raise _NotStored

    try:
        return str(case.remember(key, refuse))
    except _NotStored:
        return None


@dataclass
class XIQEMiniGPT4:
    """Asks MiniGPT-4 X-IQE's three questions in one conversation. `overall` is the sum of the three ratings.

    Args:
        questions: X-IQE's README.md, which holds the questions.
        judge: `minigpt4-13b`, `minigpt4-7b`, or a folder with `blip2/`, `vicuna/` and `projection.pth`.
        max_tokens: The longest reply.
        temperature: That of the judge's sampling. 0 takes the most likely token.
    """

    questions: Path
    judge: str = minigpt4_files.DEFAULT
    max_tokens: int = 300
    temperature: float = 0.1

    takes: ClassVar = "picture"
    needs: ClassVar = frozenset({"prompt"})
    reads_truth: ClassVar = False
    counts: ClassVar = ("missing",)
    metrics: ClassVar = tuple(Metric(name, digits=2) for name in ("overall", *SCALES))

    def __post_init__(self) -> None:
        if not (0 < self.max_tokens <= _MAX_TOKENS and 0 <= self.temperature < math.inf):
            raise ValueError(f"evaluator.max_tokens must lie between 1 and {_MAX_TOKENS}, and temperature be 0 or more")
        self._model: MiniGPT4 | None = None

    @property
    def judge_name(self) -> str:
        return self.judge

    @cached_property
    def _questions(self) -> dict[str, str]:
        return read_questions(self.questions)

    def check(self, fetch: bool) -> None:
        read_questions(self.questions)
        minigpt4_files.locate(self.judge)

    def fingerprint(self) -> Any:
        return [minigpt4_files.locate(self.judge).fingerprint(), self._questions, self.max_tokens, self.temperature]

    def weight_count(self) -> int:
        return minigpt4_files.locate(self.judge).weight_count()

    def prepare(self, device: str) -> None:
        from noiseknob.tasks.generation.judges.minigpt4 import MiniGPT4

        self._model = MiniGPT4(minigpt4_files.locate(self.judge), device, self.max_tokens, self.temperature)

    def release(self) -> None:
        self._model = None

    def _ask(self, cases: Sequence[Case], conversations: Sequence[Sequence[str]]) -> list[str]:
        """Return the reply to each case's conversation. Those that are not stored are asked as one batch, and stored.

        The item's id seeds the sampling, so an item gets the same draws at every point of a sweep.
        """
        from noiseknob.tasks.generation.judges.minigpt4 import Conversation

        assert self._model
        keys = [[case.id, case.output, turns] for case, turns in zip(cases, conversations, strict=True)]
        replies = list(map(_stored_reply, cases, keys))
        if new := [n for n, reply in enumerate(replies) if reply is None]:
            images = self._model.embed_images([cases[n].output for n in new])
            seeds = [int(digest([cases[n].id, len(conversations[n])]), 16) for n in new]
            asked = list(map(Conversation, images, (conversations[n] for n in new), seeds))
            for n, reply in zip(new, self._model.replies(asked), strict=True):
                replies[n] = cases[n].remember(keys[n], partial(str, reply))
        return list(map(str, replies))

    def score(self, case: Case) -> ItemScores:
        return self.score_batch([case])[0]

    def score_batch(self, cases: Sequence[Case]) -> list[ItemScores]:
        """Return each image's ratings, with the replies as details. A rating that cannot be read is None.

        After a reply without a rating, as when it is cut off, one more question asks for the rating alone. That
        exchange is not part of the later turns.
        """
        rows: list[ItemScores] = [{"details": {}} for _ in cases]
        conversations: list[list[str]] = [[] for _ in cases]
        for name, (low, high, field) in SCALES.items():
            for case, turns in zip(cases, conversations, strict=True):
                turns.append(self._questions[name].replace(_PLACEHOLDER, case.input))
            for row, turns, reply in zip(rows, conversations, self._ask(cases, conversations), strict=True):
                turns.append(reply)
                row[name], row["details"][name] = parse_field(reply, field, low, high), reply
            unrated = [n for n, row in enumerate(rows) if row[name] is None]
            follow_ups = [[*conversations[n], _FOLLOW_UP.format(name=name, high=high)] for n in unrated]
            for n, reply in zip(unrated, self._ask([cases[n] for n in unrated], follow_ups), strict=True):
                rows[n][name], rows[n]["details"][f"{name}, asked again"] = parse_rating(reply, field, low, high), reply
                if rows[n][name] is None:
                    rows[n]["details"]["reason"] = f"the judge's replies gave no clear score for {name}"
        for row in rows:
            ratings = [row[name] for name in SCALES]
            row["overall"] = None if None in ratings else sum(ratings)
        return rows
