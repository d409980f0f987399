"""Any OpenAI-compatible endpoint as judge."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from noiseknob.datasets.base import Picture
from noiseknob.errors import PointError, UserError
from noiseknob.tasks.generation.judges.endpoint import ChatReply, Endpoint
from noiseknob.tasks.generation.judges.replies import answer_in, parse_score
from noiseknob.tasks.generation.judges.verdict import Unanswered, Verdict

ATTEMPTS = 3  # Replies without a score, before the judgement counts as missing.
_WHY_EMPTY = {
    "length": "the judge spent all its tokens on reasoning; raise evaluator.max_tokens",
    "content_filter": "the judge's content filter withheld its reply",
}


class RemoteJudge:
    def __init__(self, endpoint: Endpoint, max_tokens: int) -> None:
        self.endpoint, self.max_tokens = endpoint, max_tokens

    def _ask(
        self,
        picture: Picture,
        turns: Sequence[str],
        read: Callable[[ChatReply], float | None],
        tokens: int,
        **more: Any,
    ) -> Verdict:
        """That a question has no score is a verdict only if every attempt brought words."""
        spoken, empty = [], []
        for _ in range(ATTEMPTS):
            reply = self.endpoint.ask(picture, turns, tokens, **more)
            if reply is None:
                continue
            if not answer_in(reply.text).strip():
                empty.append(reply)
            elif (score := read(reply)) is not None:
                return Verdict(score, reply.text, reply.model)
            else:
                spoken.append(reply)
        if len(spoken) == ATTEMPTS:
            return Verdict(None, spoken[-1].text, spoken[-1].model)
        if empty:
            raise Unanswered(_WHY_EMPTY.get(str(empty[-1].finish_reason), "the judge's reply was empty"))
        raise PointError(f"the judge at {self.endpoint.url} sends no chat completions; check evaluator.base_url")

    def rate(self, picture: Picture, turns: Sequence[str], low: int, high: int) -> Verdict:
        def read(reply: ChatReply) -> float | None:  # In a cut-off reply, "Score: 1" may have been "Score: 10".
            return None if reply.finish_reason == "length" else parse_score(reply.text, low, high)

        return self._ask(picture, turns, read, self.max_tokens)

    def agree(self, picture: Picture, question: str) -> Verdict:
        return self._ask(picture, [question], self._chance_of_yes, 1, logprobs=True, top_logprobs=20)

    def _chance_of_yes(self, reply: ChatReply) -> float | None:
        first = reply.logprobs.content[0] if reply.logprobs and reply.logprobs.content else None
        # Some servers give the logprobs of a model's thoughts, whose first word is not its answer.
        if not first or (reply.has_thoughts and not answer_in(reply.text).strip().startswith(first.token.strip())):
            raise UserError(
                f"the judge at {self.endpoint.url} gives no logprobs for its answer, which vqascore needs; "
                "use another judge, or evaluator=xiqe"
            )
        yes, no = (
            sum(math.exp(top.logprob) for top in first.top_logprobs or () if top.token.strip().lower() == word)
            for word in ("yes", "no")
        )
        return yes / (yes + no) if yes + no else None
