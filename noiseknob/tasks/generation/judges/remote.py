"""Any OpenAI-compatible endpoint as judge: which settings it takes, what it refuses, and which model answers."""

import base64
import contextlib
import io
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import openai
from PIL import Image

from noiseknob.datasets.base import Picture
from noiseknob.errors import PointError, UserError, one_line
from noiseknob.tasks.generation.judges.replies import answer_in, parse_score
from noiseknob.tasks.generation.judges.verdict import Unanswered, Verdict

REASONING_TOKENS = 4000  # A model's thoughts count against its limit, so one that reasons gets this many more.
_REFUSALS = (400, 413, 422)
_UNSUPPORTED = re.compile(r"unsupported|not support|deprecated|only the default", re.IGNORECASE)
_HARMLESS = ["Reply with the word OK."]


class ChatReply(NamedTuple):
    text: str
    model: str | None
    finish_reason: str | None
    logprobs: Any
    has_thoughts: bool


class _Settings(NamedTuple):
    limit: str = "max_tokens"
    temperature: bool = True
    reasons: bool = False


class Endpoint:
    def __init__(self, url: str, model: str, key_env: str, timeout: float, retries: int) -> None:
        self.url, self.model, self.key_env = url, model, key_env
        self.key = os.environ.get(key_env, "").strip()
        # The client waits out Retry-After, and backs off after a timeout, a lost connection, 429 or 5xx.
        self.client = openai.OpenAI(
            base_url=url,
            api_key=self.key or "none",
            timeout=openai.Timeout(timeout, connect=min(timeout, 10)),
            max_retries=retries,
        )
        self.settings = _Settings()
        self._serving: str | None = None
        self._lock = threading.RLock()

    def ask(self, picture: Picture, turns: Sequence[str], tokens: int, **more: Any) -> ChatReply | None:
        """None where the body is no chat completion."""
        try:
            try:
                reply = self._send(self.client, picture, turns, tokens, **more)
            except openai.APIStatusError as error:
                if error.status_code not in _REFUSALS:
                    raise
                # If a blank picture and a harmless question fail too, it is not this item that the judge refuses.
                self._send(self.client, np.full_like(picture, 128), _HARMLESS, tokens, **more)
                raise Unanswered(f"the judge refused it ({self._quoted(error)})") from None
        except openai.APIError as error:
            raise self._failure(error) from None
        if reply and reply.model:
            self._check_unchanged(reply.model)
        return reply

    def serves(self, recorded: str) -> bool:
        """Whether this is still the model that answers. It takes one small question in all."""
        with self._lock:
            if self._serving is None:
                self._serving = self._ask_name(recorded)
            return self._serving == recorded

    def _ask_name(self, recorded: str) -> str:
        client = self.client.with_options(max_retries=min(self.client.max_retries, 2))
        with contextlib.suppress(openai.APIError):
            reply = self._send(client, np.full((64, 64, 3), 128, np.uint8), _HARMLESS, 16)
            if reply and reply.model:
                return reply.model
        print(
            f"The judge at {self.url} does not say which model it is; stored scores by {recorded} stand.",
            file=sys.stderr,
        )
        return recorded

    def _check_unchanged(self, model: str) -> None:
        with self._lock:
            self._serving = self._serving or model
        if model != self._serving:
            raise UserError(
                f"the judge at {self.url} answered as {self._serving} and now as {model}; run the command again, "
                "so that one model scores all pictures"
            )

    def _send(self, client: Any, picture: Picture, turns: Sequence[str], tokens: int, **more: Any) -> ChatReply | None:
        """Sent again, with other settings from then on, if the answer shows that the model needs them."""
        messages = _messages(picture, turns)
        while True:
            used = self.settings
            options: dict[str, float] = {used.limit: tokens + REASONING_TOKENS * used.reasons}
            options |= {"temperature": 0.1} if used.temperature else {}
            try:
                answer = client.chat.completions.create(model=self.model, messages=messages, **options, **more)
                reply = self._read(answer)
            except openai.APIStatusError as error:
                if not (changes := _changes_after(error, used)):
                    raise
            except (ValueError, TypeError, AttributeError, IndexError):
                return None
            else:
                if used.reasons or not (reply.has_thoughts and reply.finish_reason == "length"):
                    return reply
                changes = {"reasons": True}
            with self._lock:
                self.settings = self.settings._replace(**changes)

    def _read(self, answer: Any) -> ChatReply:
        choice = answer.choices[0]
        text = choice.message.content or getattr(choice.message, "refusal", None) or ""
        thought_tokens = getattr(getattr(answer.usage, "completion_tokens_details", None), "reasoning_tokens", 0)
        thought_aside = any(getattr(choice.message, name, None) for name in ("reasoning", "reasoning_content"))
        has_thoughts = bool(thought_tokens or thought_aside or not text or answer_in(text) != text)
        model = self._hidden(one_line(answer.model)) if answer.model else None
        return ChatReply(self._hidden(text), model, choice.finish_reason, choice.logprobs, has_thoughts)

    def _failure(self, error: openai.APIError) -> Exception:
        cause, status = f"the judge at {self.url} failed ({self._quoted(error)})", getattr(error, "status_code", None)
        if status in (401, 403, 404):
            return UserError(f"{cause}; check evaluator.base_url, evaluator.judge and ${self.key_env}")
        if status in _REFUSALS:
            return UserError(f"{cause}, also for a blank picture; check evaluator.judge and evaluator.max_tokens")
        return PointError(f"{cause}; the same command again goes on from here")

    def _quoted(self, error: Exception) -> str:
        return self._hidden(one_line(error))[:300]

    def _hidden(self, text: str) -> str:
        """Servers echo keys in their errors. A placeholder such as `x` is no secret, and is left in words."""
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text


def _messages(picture: Picture, turns: Sequence[str]) -> list[dict[str, Any]]:
    png = io.BytesIO()
    Image.fromarray(picture).save(png, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    first = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": turns[0]}]
    return [{"role": "assistant" if n % 2 else "user", "content": c} for n, c in enumerate([first, *turns[1:]])]


def _changes_after(error: openai.APIStatusError, used: _Settings) -> dict[str, Any]:
    """OpenAI's reasoning models refuse `max_tokens`, and some of them any `temperature`."""
    complaint = str(error) if error.status_code in _REFUSALS and _UNSUPPORTED.search(str(error)) else ""
    if "max_tokens" in complaint and used.limit == "max_tokens":
        return {"limit": "max_completion_tokens", "reasons": True}
    return {"temperature": False} if "temperature" in complaint and used.temperature else {}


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
