"""A judge behind any OpenAI-compatible endpoint."""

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
from noiseknob.tasks.generation.judges.replies import parse_score, strip_reasoning
from noiseknob.tasks.generation.judges.verdict import Unanswered, Verdict

REASONING_TOKENS = 4000  # Reasoning counts against the token limit, so a reasoning model gets this many more.
_REFUSALS = (400, 413, 422)  # The HTTP statuses with which an endpoint rejects a request's content.
_UNSUPPORTED = re.compile(r"unsupported|not support|deprecated|only the default", re.IGNORECASE)
_HARMLESS = ["Reply with the word OK."]  # A question that no endpoint should refuse.
ATTEMPTS = 3  # How often a question is asked before its score counts as missing.
_WHY_EMPTY = {
    "length": "the judge spent all its tokens on reasoning; raise evaluator.max_tokens",
    "content_filter": "the judge's content filter withheld its reply",
}


class ChatReply(NamedTuple):
    """The parts of a chat completion that a judge uses. `has_reasoning` is whether the model seems to have reasoned."""

    text: str
    model: str | None
    finish_reason: str | None
    logprobs: Any
    has_reasoning: bool


class _RequestSettings(NamedTuple):
    """The settings that an endpoint needs in its requests, as learnt from its responses.

    Attributes:
        limit_parameter: The name of the parameter that limits the number of tokens.
        send_temperature: Whether it accepts a temperature.
        is_reasoning_model: Whether it needs `REASONING_TOKENS` more tokens.
    """

    limit_parameter: str = "max_tokens"
    send_temperature: bool = True
    is_reasoning_model: bool = False


class Endpoint:
    """A client for one model at an OpenAI-compatible URL. It adapts its requests to what the endpoint accepts."""

    def __init__(self, url: str, model: str, key_env: str, timeout: float, retries: int) -> None:
        self.url, self.model, self.key_env = url, model, key_env
        self.key = os.environ.get(key_env, "").strip()
        # The client obeys Retry-After, and backs off after a timeout, a lost connection, 429 or 5xx.
        self.client = openai.OpenAI(
            base_url=url,
            api_key=self.key or "none",
            timeout=openai.Timeout(timeout, connect=min(timeout, 10)),
            max_retries=retries,
        )
        self.settings = _RequestSettings()
        self._served_model: str | None = None
        self._lock = threading.RLock()

    def ask(self, image: Picture, turns: Sequence[str], tokens: int, **extra: Any) -> ChatReply | None:
        """Send a conversation about an image. Return the reply, or None if the response is not a chat completion.

        `tokens` limits the reply's length, and `extra` holds further parameters of the request.

        Raises:
            Unanswered: If the endpoint refuses this item.
            UserError: If a setting is wrong, or the endpoint's model has changed.
            PointError: If the endpoint still fails after the retries.
        """
        try:
            try:
                reply = self._send(self.client, image, turns, tokens, **extra)
            except openai.APIStatusError as error:
                if error.status_code not in _REFUSALS:
                    raise
                # If a blank image and a harmless question fail too, the cause is a setting, and not this item.
                self._send(self.client, np.full_like(image, 128), _HARMLESS, tokens, **extra)
                raise Unanswered(f"the judge refused it ({self._error_text(error)})") from None
        except openai.APIError as error:
            raise self._convert_error(error) from None
        if reply and reply.model:
            self._check_same_model(reply.model)
        return reply

    def serves(self, recorded: str) -> bool:
        """Return whether the endpoint still serves the model named `recorded`.

        The endpoint is asked for its model at most once, with one small request.
        """
        with self._lock:
            if self._served_model is None:
                self._served_model = self._ask_model_name(recorded)
            return self._served_model == recorded

    def _ask_model_name(self, recorded: str) -> str:
        """Return the name of the model that answers. If the endpoint gives none, warn and return `recorded`."""
        client = self.client.with_options(max_retries=min(self.client.max_retries, 2))
        with contextlib.suppress(openai.APIError):
            reply = self._send(client, np.full((64, 64, 3), 128, np.uint8), _HARMLESS, 16)
            if reply and reply.model:
                return reply.model
        print(
            f"The judge at {self.url} does not say which model it is; stored scores by {recorded} are kept.",
            file=sys.stderr,
        )
        return recorded

    def _check_same_model(self, model: str) -> None:
        """Raise UserError if an earlier reply came from another model."""
        with self._lock:
            self._served_model = self._served_model or model
        if model != self._served_model:
            raise UserError(
                f"the judge at {self.url} answered as {self._served_model} and now as {model}; run the command again, "
                "so that one model scores all images"
            )

    def _send(self, client: Any, image: Picture, turns: Sequence[str], tokens: int, **extra: Any) -> ChatReply | None:
        """Send one request. Return the reply, or None if the response is not a chat completion.

        If the response shows that the model needs other settings, the request is repeated with those, and later
        requests use them too.
        """
        messages = _chat_messages(image, turns)
        while True:
            settings = self.settings
            limit = tokens + REASONING_TOKENS if settings.is_reasoning_model else tokens
            options: dict[str, float] = {settings.limit_parameter: limit}
            if settings.send_temperature:
                options["temperature"] = 0.1
            try:
                completion = client.chat.completions.create(model=self.model, messages=messages, **options, **extra)
                reply = self._parse_completion(completion)
            except openai.APIStatusError as error:
                if not (changes := _settings_changes_for(error, settings)):
                    raise
            except (ValueError, TypeError, AttributeError, IndexError):
                return None
            else:
                if settings.is_reasoning_model or not (reply.has_reasoning and reply.finish_reason == "length"):
                    return reply
                changes = {"is_reasoning_model": True}
            with self._lock:
                self.settings = self.settings._replace(**changes)

    def _parse_completion(self, completion: Any) -> ChatReply:
        choice = completion.choices[0]
        text = choice.message.content or getattr(choice.message, "refusal", None) or ""
        reasoning_tokens = getattr(getattr(completion.usage, "completion_tokens_details", None), "reasoning_tokens", 0)
        has_reasoning_field = any(getattr(choice.message, name, None) for name in ("reasoning", "reasoning_content"))
        has_reasoning = bool(reasoning_tokens or has_reasoning_field or not text or strip_reasoning(text) != text)
        model = self._redact(one_line(completion.model)) if completion.model else None
        return ChatReply(self._redact(text), model, choice.finish_reason, choice.logprobs, has_reasoning)

    def _convert_error(self, error: openai.APIError) -> Exception:
        """Return the error to raise for a failed request: UserError for a wrong setting, and otherwise PointError."""
        cause = f"the judge at {self.url} failed ({self._error_text(error)})"
        status = getattr(error, "status_code", None)
        if status in (401, 403, 404):
            return UserError(f"{cause}; check evaluator.base_url, evaluator.judge and ${self.key_env}")
        if status in _REFUSALS:
            return UserError(f"{cause}, also for a blank image; check evaluator.judge and evaluator.max_tokens")
        return PointError(f"{cause}; run the same command again to resume")

    def _error_text(self, error: Exception) -> str:
        """Return an error's message as one short line, without the API key."""
        return self._redact(one_line(error))[:300]

    def _redact(self, text: str) -> str:
        """Return the text without the API key, which servers may echo in their errors.

        A short placeholder key such as `x` is left alone. It is no secret, and may be part of ordinary words.
        """
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text


def _chat_messages(image: Picture, turns: Sequence[str]) -> list[dict[str, Any]]:
    """Return the turns as chat messages, with the image in the first one as a PNG."""
    png = io.BytesIO()
    Image.fromarray(image).save(png, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    first = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": turns[0]}]
    contents = [first, *turns[1:]]
    return [{"role": "assistant" if n % 2 else "user", "content": content} for n, content in enumerate(contents)]


def _settings_changes_for(error: openai.APIStatusError, settings: _RequestSettings) -> dict[str, Any]:
    """Return the changes to the settings that may avoid this error, which are none for most errors.

    OpenAI's reasoning models reject `max_tokens`, and some of them reject any `temperature`.
    """
    message = str(error)
    if error.status_code not in _REFUSALS or not _UNSUPPORTED.search(message):
        return {}
    if "max_tokens" in message and settings.limit_parameter == "max_tokens":
        return {"limit_parameter": "max_completion_tokens", "is_reasoning_model": True}
    if "temperature" in message and settings.send_temperature:
        return {"send_temperature": False}
    return {}


class RemoteJudge:
    """A `Judge` that asks an endpoint, and reads the score from the text or the logprobs of its reply."""

    def __init__(self, endpoint: Endpoint, max_tokens: int) -> None:
        self.endpoint, self.max_tokens = endpoint, max_tokens

    def _ask(
        self,
        image: Picture,
        turns: Sequence[str],
        read_score: Callable[[ChatReply], float | None],
        tokens: int,
        **extra: Any,
    ) -> Verdict:
        """Ask up to `ATTEMPTS` times, until `read_score` finds a score in the reply, and return the verdict.

        The verdict has no score if every reply had text but no score. Otherwise, without a score, this raises
        Unanswered if any reply was empty, and PointError if none was.
        """
        unscored, empty = [], []
        for _ in range(ATTEMPTS):
            reply = self.endpoint.ask(image, turns, tokens, **extra)
            if reply is None:
                continue
            if not strip_reasoning(reply.text).strip():
                empty.append(reply)
            elif (score := read_score(reply)) is not None:
                return Verdict(score, reply.text, reply.model)
            else:
                unscored.append(reply)
        if len(unscored) == ATTEMPTS:
            return Verdict(None, unscored[-1].text, unscored[-1].model)
        if empty:
            raise Unanswered(_WHY_EMPTY.get(str(empty[-1].finish_reason), "the judge's reply was empty"))
        raise PointError(f"the judge at {self.endpoint.url} sends no chat completions; check evaluator.base_url")

    def rate(self, image: Picture, turns: Sequence[str], low: int, high: int) -> Verdict:
        def read_score(reply: ChatReply) -> float | None:
            # In a truncated reply, "Score: 1" may have been "Score: 10".
            return None if reply.finish_reason == "length" else parse_score(reply.text, low, high)

        return self._ask(image, turns, read_score, self.max_tokens)

    def ask_yes_no(self, image: Picture, question: str) -> Verdict:
        return self._ask(image, [question], self._probability_of_yes, 1, logprobs=True, top_logprobs=20)

    def _probability_of_yes(self, reply: ChatReply) -> float | None:
        """Return P(yes) / (P(yes) + P(no)) for the reply's first token, or None if neither is among its top tokens.

        Raises UserError if the endpoint gives no logprobs for the answer.
        """
        first = reply.logprobs.content[0] if reply.logprobs and reply.logprobs.content else None
        answer = strip_reasoning(reply.text).strip()
        # Some servers give the logprobs of a model's reasoning, whose first word is not its answer.
        if not first or (reply.has_reasoning and not answer.startswith(first.token.strip())):
            raise UserError(
                f"the judge at {self.endpoint.url} gives no logprobs for its answer, which vqascore needs; "
                "use another judge, or evaluator=xiqe"
            )
        yes, no = (
            sum(math.exp(top.logprob) for top in first.top_logprobs or () if top.token.strip().lower() == word)
            for word in ("yes", "no")
        )
        return yes / (yes + no) if yes + no else None
