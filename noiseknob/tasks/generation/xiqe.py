"""`evaluator=xiqe`: the three-turn protocol of X-IQE (Chen, Liu and Ding, arXiv:2305.10843), in our own words."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from noiseknob.stats.metrics import Metric
from noiseknob.tasks.evaluator import Case, ItemScores
from noiseknob.tasks.generation.judges.base import JudgeEvaluator
from noiseknob.tasks.generation.judges.verdict import Verdict

_ENDING = ' Keep the analysis under 100 words, then end with the line "Score: N", where N is a whole number.'
# Each metric's lowest score, highest score and question. The judge sees the prompt only after it has rated fidelity.
TURNS = {
    "fidelity": (
        0,
        10,
        "Say what this picture shows. Then look for signs that a machine made it: flawed details, an impossible "
        "composition, odd colours, an artificial finish. Rate it from 0 to 10, where 0 is certainly generated, "
        "5 is impossible to tell, and 10 is certainly real.",
    ),
    "alignment": (
        1,
        5,
        'The picture was meant to show: "{prompt}". Compare it with that text, and rate the match from 1 to 5: '
        "1 for no match, 2 for large discrepancies, 3 for several small ones, 4 for a few small ones, 5 for an "
        "exact match.",
    ),
    "aesthetics": (
        0,
        10,
        "Now weigh how good the picture looks: harmony of colours, brightness, saturation, composition, "
        "perspective, light and shadow, detail, posture and impact. Give one rating for all of it from 0 to 10, "
        "where 5 is average.",
    ),
}


@dataclass
class XIQE(JudgeEvaluator):
    """Asks a judge to rate fidelity, alignment and aesthetics in one conversation. `overall` is their sum."""

    metrics: ClassVar = tuple(Metric(name, digits=2) for name in ("overall", *TURNS))

    def fingerprint(self) -> Any:
        return [super().fingerprint(), TURNS, _ENDING]

    def verdicts(self, case: Case) -> Iterator[tuple[str, Verdict]]:
        turns: list[str] = []
        for name, (low, high, question) in TURNS.items():
            turns.append(question.format(prompt=case.input) + _ENDING)
            verdict = self.rate(case, turns, low, high)
            turns.append(verdict.reply)
            yield name, verdict

    def score(self, case: Case) -> ItemScores:
        """Return the judge's three ratings, and their sum as `overall`. The sum is None if a rating is missing."""
        row = super().score(case)
        scores = [row[name] for name in TURNS]
        return row | {"overall": None if None in scores else sum(scores)}
