"""`evaluator=depth`: affine-invariant depth, by Marigold's protocol (Ke et al., arXiv:2312.02145)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from noiseknob.errors import PointError, UserError
from noiseknob.stats.metrics import Floats, Metric
from noiseknob.tasks.evaluator import Case, ItemScores

_DELTA1_RATIO = 1.25  # delta1 is the share of pixels whose depth is right to within this factor.
_MIN_DISPARITY = 1e-3  # As in Marigold's evaluation.
# On a few images, a model that gives noise may have negative scales by chance, but no strong correlation.
_NEARLY_ALL, _MANY_IMAGES, _CLEARLY_INVERSE = 0.8, 20, -0.3
_MIN_DEPTH = 1e-6  # delta1 divides by the prediction.


def _fit_scale_and_shift(predicted: Floats, true: Floats) -> tuple[float, float]:
    """Return the scale and shift that map the predicted depths to the true ones with the least squared error."""
    centred = predicted - predicted.mean()
    scale = np.mean(centred * (true - true.mean())) / np.mean(centred**2) if np.ptp(predicted) else 0.0
    return float(scale), float(true.mean() - scale * predicted.mean())


def _unscored(reason: str) -> ItemScores:
    """Return the scores of an item that cannot be scored, with the reason."""
    return {"abs_rel": None, "delta1": None, "details": {"reason": reason}}


@dataclass
class DepthAccuracy:
    """Scores a depth map by AbsRel and delta1, in percent, after fitting its scale and shift to the ground truth.

    Args:
        disparity: Whether the model gives inverse depth. The fit is then to the inverse of the ground truth.
    """

    disparity: bool = False

    takes: ClassVar = "depth"
    needs: ClassVar = frozenset({"depth"})
    metrics: ClassVar = (Metric("abs_rel", higher_is_better=False, digits=2), Metric("delta1", digits=2))

    def score(self, case: Case) -> ItemScores:
        """Return the item's AbsRel and delta1, over the pixels that have a valid true depth."""
        output, truth = case.output.squeeze(), np.squeeze(case.truth)
        if output.shape != truth.shape:
            raise UserError(
                f"the depth map of {case.id} is {case.output.shape} and its ground truth {np.shape(case.truth)}; "
                "both must have the input image's size"
            )
        valid = np.isfinite(truth) & (truth > 0)
        predicted, true = output[valid].astype(np.float64), truth[valid].astype(np.float64)
        if not valid.any():
            return _unscored("its ground truth has no valid pixel")
        if not np.isfinite(predicted).all():
            return _unscored("its predicted depth is not finite at every valid pixel")

        target = 1 / true if self.disparity else true
        scale, shift = _fit_scale_and_shift(predicted, target)
        aligned = scale * predicted + shift
        if self.disparity:
            aligned = 1 / aligned.clip(min(_MIN_DISPARITY, target.min()))
        min_depth, max_depth = case.dataset_info["depth_range"]
        aligned = aligned.clip(max(min_depth, _MIN_DEPTH), max_depth)
        return {
            "abs_rel": 100 * np.mean(np.abs(aligned - true) / true),
            "delta1": 100 * np.mean(np.maximum(aligned / true, true / aligned) < _DELTA1_RATIO),
            "correlation": scale * predicted.std() / target.std() if np.ptp(target) else 0.0,
            "details": {"scale": scale, "shift": shift, **({"disparity": True} if self.disparity else {})},
        }

    def check_scores(self, columns: Mapping[str, Floats]) -> None:
        """Raise PointError if the fitted scale is negative on nearly every image, and that is no chance."""
        correlations = columns.get("correlation", np.empty(0))
        correlations = correlations[np.abs(correlations) > 0]
        negative = int((correlations < 0).sum())
        if not negative or negative < _NEARLY_ALL * len(correlations):
            return
        if len(correlations) >= _MANY_IMAGES or np.median(correlations) < _CLEARLY_INVERSE:
            raise PointError(
                f"the fitted scale is negative on {negative:,} of {len(correlations):,} images, so near and far are "
                "swapped; change dataset.disparity (true if the files hold inverse depth) or evaluator.disparity (true "
                "if the model gives it), or correct the model"
            )
