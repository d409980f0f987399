"""What a judge is, and the keys and plumbing that evaluators with a judge share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol
from urllib.parse import urlsplit

from noiseknob.datasets.base import Picture
from noiseknob.errors import require
from noiseknob.hub import HubFiles, component_digest

JUDGING_VERSION = 1
WEIGHTS = HubFiles(
    key="evaluator.judge",
    download="judge",
    default="HuggingFaceM4/Idefics3-8B-Llama3",
    patterns=("*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"),
    required=("config.json", "*.safetensors"),
)


class Verdict(NamedTuple):
    score: float | None
    reply: str


class Judge(Protocol):
    def rate(self, picture: Picture, turns: Sequence[str], low: int, high: int, /) -> Verdict:
        """`turns` alternates between the user, whose first turn shows the picture, and the judge."""

    def agree(self, picture: Picture, question: str, /) -> Verdict:
        """The probability of yes, as against no."""


@dataclass
class Judged:
    judge: str = WEIGHTS.default  # A Hub id or folder; with `base_url`, the endpoint's name for its model.
    base_url: str | None = None
    api_key_env: str = "OPENAI_API_KEY"  # The key itself is never part of a config.
    max_tokens: int = 400
    timeout: float = 120.0
    retries: int = 5
    concurrency: int = 4

    takes: ClassVar = "picture"
    needs: ClassVar = frozenset({"prompt"})
    counts: ClassVar = ("missing",)

    def __post_init__(self) -> None:
        if not (self.max_tokens > 0 and self.timeout > 0 and self.concurrency > 0 and self.retries >= 0):
            raise ValueError("evaluator.max_tokens, timeout and concurrency must be above 0, and retries 0 or more")
        if not self.api_key_env.isidentifier() or self.api_key_env != self.api_key_env.upper():
            raise ValueError("evaluator.api_key_env must be the upper-case name of an environment variable, not a key")
        if self.base_url is not None:
            url = urlsplit(self.base_url)
            if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc or url.query:
                raise ValueError(
                    f"evaluator.base_url must look like https://host/v1, with any key in ${self.api_key_env} instead"
                )
        self.device = "cpu"

    @property
    def threads(self) -> int:
        return self.concurrency if self.base_url else 1

    def check(self, fetch: bool) -> None:
        require("openai" if self.base_url else "transformers", "text", "a judge")
        if not self.base_url:
            WEIGHTS.locate(self.judge, fetch)

    def fingerprint(self) -> Any:
        who = [self.base_url.rstrip("/"), self.judge] if self.base_url else component_digest(WEIGHTS.locate(self.judge))
        return [JUDGING_VERSION, who, self.max_tokens]

    def prepare(self, device: str) -> None:
        self.device = device
        _ = self.asked

    @cached_property
    def asked(self) -> Judge:
        if self.base_url:
            from noiseknob.tasks.generation.judges.remote import RemoteJudge

            return RemoteJudge(self.base_url, self.judge, self.api_key_env, self.max_tokens, self.timeout, self.retries)
        from noiseknob.tasks.generation.judges.local import LocalJudge

        return LocalJudge(WEIGHTS.locate(self.judge), self.device, self.max_tokens)
