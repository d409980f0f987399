"""Any OpenAI-compatible endpoint as judge."""

import base64
import io
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import openai
from PIL import Image

from noiseknob.datasets.base import Picture
from noiseknob.errors import PointError, UserError, one_line
from noiseknob.tasks.generation.judges.base import Verdict

ATTEMPTS = 3  # Replies without a score, before the judgement counts as missing.
_NUMBER = r"(-?\d++(?:[.,]\d++)?+)(?:\s*(?:/|out of)\s*(\d++))?+"
_LABELLED = re.compile(rf"""score(?:\s+(?:is|of))?[\s"'*`:=]*{_NUMBER}(?!\s*(?:-|–|to)\s*\d)""", re.IGNORECASE)
_BARE = re.compile(rf"""[\s"'*`]*(?:json|text)?[\s"'*`]*{_NUMBER}[\s"'*`.]*""")


def parse_score(reply: str, low: int, high: int) -> float | None:
    """The last labelled score, or a number alone on the last line. None if it is off the scale."""
    last_line = reply.strip().strip("`").strip().rpartition("\n")[2]
    found = [_BARE.fullmatch(last_line), *_LABELLED.finditer(reply)][-1]
    if found is None:
        return None
    score, top = float(found[1].replace(",", ".")), found[2]
    return score if low <= score <= high and top in (None, str(high)) else None


def _chance_of_yes(choice: Any) -> float | None:
    first = choice.logprobs.content[0].top_logprobs if choice.logprobs and choice.logprobs.content else []
    yes, no = (sum(math.exp(t.logprob) for t in first if t.token.strip().lower() == word) for word in ("yes", "no"))
    return yes / (yes + no) if yes + no else None


class RemoteJudge:
    def __init__(self, url: str, model: str, key_env: str, max_tokens: int, timeout: float, retries: int) -> None:
        self.url, self.model, self.key_env, self.max_tokens = url, model, key_env, max_tokens
        self.key = os.environ.get(key_env, "").strip()
        # The client waits out Retry-After, and backs off after a timeout, a lost connection, 429 or 5xx.
        self.client = openai.OpenAI(base_url=url, api_key=self.key or "none", timeout=timeout, max_retries=retries)

    def _hidden(self, text: str) -> str:
        """Servers echo keys in their errors. A placeholder such as `x` is no secret, and is left in words."""
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text

    def _ask(self, picture: Picture, turns: Sequence[str], read: Callable[[Any], float | None], **more: Any) -> Verdict:
        png = io.BytesIO()
        Image.fromarray(picture).save(png, "PNG", compress_level=1)
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        messages: Any = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(turns)]
        messages[0]["content"] = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": turns[0]}]
        verdict = None
        for _ in range(ATTEMPTS):
            try:
                answer = self.client.chat.completions.create(
                    model=self.model, messages=messages, temperature=0.1, **more
                )
                choice = answer.choices[0]
                verdict = Verdict(read(choice), self._hidden(choice.message.content or ""))
            except openai.APIError as error:
                cause = f"the judge at {self.url} failed ({self._hidden(one_line(error))[:200]})"
                if getattr(error, "status_code", None) in (401, 403, 404):
                    raise UserError(f"{cause}; check evaluator.base_url, evaluator.judge and ${self.key_env}") from None
                raise PointError(f"{cause}; the same command again goes on from here") from None
            except (ValueError, TypeError, AttributeError, IndexError):  # The body is no chat completion.
                continue
            if verdict.score is not None:
                break
        if verdict is None:
            raise PointError(f"the judge at {self.url} sends no chat completions; check evaluator.base_url")
        return verdict

    def rate(self, picture: Picture, turns: Sequence[str], low: int, high: int) -> Verdict:
        def read(choice: Any) -> float | None:  # In a cut-off reply, "Score: 1" may have been "Score: 10".
            return None if choice.finish_reason == "length" else parse_score(choice.message.content or "", low, high)

        return self._ask(picture, turns, read, max_tokens=self.max_tokens)

    def agree(self, picture: Picture, question: str) -> Verdict:
        def read(choice: Any) -> float | None:
            if choice.message.content and not choice.logprobs:
                raise UserError(f"the judge at {self.url} gives no logprobs, which vqascore needs; use another judge")
            return _chance_of_yes(choice)

        return self._ask(picture, [question], read, max_tokens=1, logprobs=True, top_logprobs=20)
