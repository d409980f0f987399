"""`evaluator=vqascore`: the judge's probability that the generated image shows the prompt."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case
from noiseknob.tasks.generation.judges.base import JudgeEvaluator
from noiseknob.tasks.generation.judges.verdict import Verdict

QUESTION = 'Does this picture show "{prompt}"? Answer yes or no.'


@dataclass
class VQAScore(JudgeEvaluator):
    """Asks a judge whether the image shows the prompt, and scores the probability of yes."""

    metrics: ClassVar = (Metric("vqascore"),)

    def fingerprint(self) -> Any:
        return [super().fingerprint(), QUESTION]

    def verdicts(self, case: Case) -> Iterator[tuple[str, Verdict]]:
        yield "vqascore", self.ask_yes_no(case, QUESTION.format(prompt=case.input))
