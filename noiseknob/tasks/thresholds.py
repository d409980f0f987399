"""The post-processing keys that evaluators of segments share."""

from dataclasses import dataclass

VOTE_TH = 0.5
KEYS = ("mask_th", "count_th", "overlap_th", "vote_th")


@dataclass
class Thresholds:
    """None takes the model's value."""

    mask_th: float | None = None
    count_th: int | None = None
    overlap_th: float | None = None
    vote_th: float = VOTE_TH  # The share of an ensemble's members that must have a segment.

    def __post_init__(self) -> None:
        for name, value in (("mask_th", self.mask_th), ("overlap_th", self.overlap_th), ("vote_th", self.vote_th)):
            if value is not None and not 0 <= value <= 1:
                raise ValueError(f"evaluator.{name} must lie between 0 and 1, not {value}")
        if self.count_th is not None and self.count_th < 0:
            raise ValueError(f"evaluator.count_th must be a number of pixels, 0 or more, not {self.count_th}")

    @property
    def thresholds(self) -> dict[str, float]:
        given = {"mask_th": self.mask_th, "count_th": self.count_th, "overlap_th": self.overlap_th}
        return {name: value for name, value in given.items() if value is not None}
