"""`evaluator=vqascore`: the judge's probability that the picture shows the prompt."""

from dataclasses import dataclass
from typing import Any, ClassVar

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, Row
from noiseknob.tasks.generation.judges.base import Judged, Verdict

QUESTION = 'Does this picture show "{prompt}"? Answer yes or no.'


@dataclass
class VQAScore(Judged):
    stored_as: ClassVar = "VQAScore"
    metrics: ClassVar = (Metric("vqascore"),)

    def fingerprint(self) -> Any:
        return [super().fingerprint(), QUESTION]

    def score(self, case: Case) -> Row:
        question = QUESTION.format(prompt=case.input)
        score, reply = Verdict(
            *case.remember(
                [case.output, question], lambda: self.asked.agree(case.output, question), recheck=not self.base_url
            )
        )
        return {"vqascore": score, "details": {"vqascore": reply}}
