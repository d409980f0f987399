"""LDMSeg's post-processing, which turns a segmenter's logits into an id map."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from noiseknob.errors import NotFinite
from noiseknob.models.base import Size

# Logits resized at a time. It bounds the memory for a large photo, and on a CPU it keeps the work in cache.
_VALUES_AT_ONCE = {"cpu": 2**22, "cuda": 2**27}


class Masks:
    """LDMSeg's post-processing of one item's logits (labels, rows, cols), for any number of thresholds."""

    def __init__(self, logits: Tensor, size: Size) -> None:
        if not logits.sum().isfinite():
            raise NotFinite("the label decoder gave non-finite logits; try a milder schedule")
        self.logits, self.size = logits.contiguous(), size
        self.chunk = max(1, _VALUES_AT_ONCE.get(logits.device.type, 2**24) // (size[0] * size[1]))
        self._claimed: dict[tuple[float, int], int] = {}
        self._confident: dict[float, tuple[NDArray[np.uint8], list[int]]] = {}

        # The argmax and its softmax, a few labels at a time.
        top, total = logits.new_full(size, -torch.inf), logits.new_zeros(size)
        self.labels = torch.zeros(size, dtype=torch.uint8, device=logits.device)
        for start in range(0, len(logits), self.chunk):
            part = self._resized(self.logits[start : start + self.chunk])
            best, label = part.max(0)
            self.labels = torch.where(best > top, (label + start).to(torch.uint8), self.labels)
            best = torch.maximum(best, top)
            # The floor changes no float32 sum, and keeps slow denormal numbers out.
            total = total * (top - best).clamp_(min=-80).exp_() + part.sub_(best).clamp_(min=-80).exp_().sum(0)
            top = best
        self.confidence = 1 / total

    def _resized(self, logits: Tensor) -> Tensor:
        """Twice, as the official code does: one merged resize gives other masks."""
        doubled = F.interpolate(logits[None], scale_factor=2, mode="bilinear")
        return F.interpolate(doubled, self.size, mode="bilinear")[0]

    def _claims(self, labels: list[int], mask_th: float) -> list[int]:
        """How many pixels each label's own sigmoid claims, whoever wins them."""
        new = [label for label in labels if (mask_th, label) not in self._claimed]
        for start in range(0, len(new), self.chunk):
            some = new[start : start + self.chunk]
            counts = (self._resized(self.logits[some]).sigmoid_() >= mask_th).count_nonzero((1, 2)).tolist()
            self._claimed.update({(mask_th, label): count for label, count in zip(some, counts, strict=True)})
        return [self._claimed[mask_th, label] for label in labels]

    def _labels(self, mask_th: float) -> tuple[NDArray[np.uint8], list[int]]:
        """Each pixel's label if it is confident enough, and how many pixels each label has."""
        if mask_th not in self._confident:
            labels = self.labels * (self.confidence >= mask_th)
            self._confident[mask_th] = labels.cpu().numpy(), labels.flatten().bincount(minlength=256).tolist()
        return self._confident[mask_th]

    def __call__(self, mask_th: float, count_th: int, overlap_th: float) -> NDArray[np.uint8]:
        """The id map: label + 1, with 0 for void."""
        labels, pixels = self._labels(mask_th)
        large = [label for label in range(1, len(self.logits)) if pixels[label] >= max(count_th, 1)]
        ids = np.zeros(256, np.uint8)
        for label, claimed in zip(large, self._claims(large, mask_th), strict=True):
            if claimed == 0 or pixels[label] / claimed >= overlap_th:
                ids[label] = label + 1
        return ids.take(labels)
