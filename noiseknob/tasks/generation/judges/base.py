"""The base class of the evaluators that ask a judge: their config keys, and when a stored verdict is reused."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from noiseknob.errors import require_package
from noiseknob.hub import HubFiles, component_digest, weight_count, weight_files
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.generation.judges.replies import parse_score
from noiseknob.tasks.generation.judges.verdict import Judge, Unanswered, Verdict

if TYPE_CHECKING:
    from noiseknob.tasks.generation.judges.remote import Endpoint

JUDGING_VERSION = 1
WEIGHTS = HubFiles(
    key="evaluator.judge",
    download="judge",
    default="HuggingFaceM4/Idefics3-8B-Llama3",
    patterns=("*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"),
    required=("config.json", "*.safetensors"),
)


@dataclass
class JudgeEvaluator:
    """The base of the evaluators that ask a vision-language model about each generated image.

    Subclasses set `metrics` and implement `verdicts`.

    Attributes:
        judge: A Hub id or folder. With `base_url`, the endpoint's name for its model.
        base_url: The URL of an OpenAI-compatible endpoint, or None to run the judge locally.
        api_key_env: The environment variable that holds the API key. The key itself is never part of a config.
        max_tokens: The maximum length of a reply.
        timeout: The seconds to wait for a remote judge's reply.
        retries: How often a failed request is retried.
        concurrency: How many items a remote judge is asked about at a time.
    """

    judge: str = WEIGHTS.default
    base_url: str | None = None
    api_key_env: str = "OPENAI_API_KEY"
    max_tokens: int = 400
    timeout: float = 120.0
    retries: int = 5
    concurrency: int = 4

    takes: ClassVar = "picture"
    needs: ClassVar = frozenset({"prompt"})
    reads_truth: ClassVar = False
    counts: ClassVar = ("missing",)
    metrics: ClassVar[Sequence[Metric]]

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
    def judge_name(self) -> str:
        return self.judge

    @property
    def scoring_threads(self) -> int:
        return self.concurrency if self.base_url else 1

    def check(self, fetch: bool) -> None:
        if self.base_url:
            require_package("openai", "text", "a remote judge")
        else:
            WEIGHTS.locate(self.judge, fetch)

    def fingerprint(self) -> Any:
        if self.base_url:
            return [JUDGING_VERSION, [self.base_url.rstrip("/"), self.judge], self.max_tokens]
        return [JUDGING_VERSION, component_digest(WEIGHTS.locate(self.judge)), self.max_tokens]

    def weight_count(self) -> int:
        return 0 if self.base_url else weight_count(weight_files(WEIGHTS.locate(self.judge)))

    def release(self) -> None:
        if not self.base_url:
            vars(self).pop("backend", None)

    def prepare(self, device: str) -> None:
        self.device = device
        _ = self.backend

    @cached_property
    def _endpoint(self) -> "Endpoint":
        from noiseknob.tasks.generation.judges.remote import Endpoint

        assert self.base_url
        return Endpoint(self.base_url, self.judge, self.api_key_env, self.timeout, self.retries)

    @cached_property
    def backend(self) -> Judge:
        """The remote or local judge. It is created on first use."""
        if self.base_url:
            from noiseknob.tasks.generation.judges.remote import RemoteJudge

            return RemoteJudge(self._endpoint, self.max_tokens)
        from noiseknob.tasks.generation.judges.local import LocalJudge

        return LocalJudge(WEIGHTS.locate(self.judge), self.device, self.max_tokens)

    def still_good(self, row: ItemScores) -> bool:
        """Return whether stored scores can be reused: the judge answered, and is still the same model."""
        return not row.get("unanswered") and self._is_current_model(row.get("judge"))

    def _is_current_model(self, model: str | None) -> bool:
        """Return whether the endpoint still serves the model of this name. A local judge records None."""
        return model is None or self._endpoint.serves(model)

    def _stored_or_new_verdict(self, case: Case, question: Any, ask: Callable[[], Verdict]) -> Verdict:
        """Return the stored verdict on this image and question, or else call `ask` and store its verdict.

        A stored verdict is not used if it is empty, or comes from a model that the endpoint no longer serves.
        """

        def is_reusable(stored: list[Any]) -> bool:
            verdict = Verdict(*stored)
            return not verdict.is_empty and self._is_current_model(verdict.model)

        return Verdict(*case.remember([case.output, question], ask, good=is_reusable))

    def rate(self, case: Case, turns: Sequence[str], low: int, high: int) -> Verdict:
        """Return `Judge.rate` for the case's generated image, from the store if possible."""
        verdict = self._stored_or_new_verdict(case, turns, lambda: self.backend.rate(case.output, turns, low, high))
        if self.base_url and verdict.score is not None:
            # Only the reply is expensive. Parse it again, because an earlier parser may have misread its score.
            return verdict._replace(score=parse_score(verdict.reply, low, high))
        return verdict

    def ask_yes_no(self, case: Case, question: str) -> Verdict:
        """Return `Judge.ask_yes_no` for the case's generated image, from the store if possible."""
        return self._stored_or_new_verdict(case, question, lambda: self.backend.ask_yes_no(case.output, question))

    def verdicts(self, case: Case) -> Iterator[tuple[str, Verdict]]:
        """Yield each metric's name and verdict, as soon as the judge has answered."""
        raise NotImplementedError

    def score(self, case: Case) -> ItemScores:
        """Return the judge's score for each metric, with its replies as details. A missing score is None."""
        row: ItemScores = {metric.name: None for metric in self.metrics}
        details = {}
        try:
            for name, verdict in self.verdicts(case):
                row[name], details[name] = verdict.score, verdict.reply
                if verdict.model:
                    row["judge"] = verdict.model
                if verdict.score is None:
                    details["reason"] = f"the judge's replies gave no clear score for {name}"
        except Unanswered as reason:
            row["unanswered"], details["reason"] = 1, str(reason)
        return row | {"details": details}
