"""`evaluator=none`: predictions alone."""

from dataclasses import dataclass
from typing import ClassVar

from noiseknob.tasks.evaluator import Case, Row
from noiseknob.tasks.thresholds import Thresholds


@dataclass
class NoEvaluator(Thresholds):
    takes: ClassVar = None
    needs: ClassVar[frozenset[str]] = frozenset()
    metrics: ClassVar = ()

    def score(self, case: Case) -> Row:
        return {}
