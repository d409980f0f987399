"""LDMSeg's post-processing, which converts a segmenter's logits to an id map."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from noiseknob.errors import NotFinite
from noiseknob.models.base import Size

# How many logits are resized at a time. This bounds the memory for a large image, and keeps a CPU's work in its cache.
_VALUES_AT_ONCE = {"cpu": 2**22, "cuda": 2**27}


class Masks:
    """One item's logits, as a function from thresholds to an id map. Work is shared between calls.

    Args:
        logits: A tensor (labels, rows, cols). Label 0 is void.
        size: The rows and columns of the id map.
    """

    def __init__(self, logits: Tensor, size: Size) -> None:
        if not logits.sum().isfinite():
            raise NotFinite("the label decoder gave non-finite logits; try a milder schedule")
        self.logits, self.size = logits.contiguous(), size
        self.chunk_size = max(1, _VALUES_AT_ONCE.get(logits.device.type, 2**24) // (size[0] * size[1]))
        self._sigmoid_area_cache: dict[tuple[float, int], int] = {}
        self._confident_label_cache: dict[float, tuple[NDArray[np.integer], list[int]]] = {}

        # Compute each pixel's argmax and its softmax probability, a few labels at a time. `top` is the largest logit
        # so far, and `total` is the sum of exp(logit - top).
        top, total = logits.new_full(size, -torch.inf), logits.new_zeros(size)
        self.labels = logits.new_zeros(size, dtype=torch.uint8 if len(logits) < 256 else torch.int32)
        for start in range(0, len(logits), self.chunk_size):
            part = self._resized(self.logits[start : start + self.chunk_size])
            best, label = part.max(0)
            self.labels = torch.where(best > top, (label + start).to(self.labels.dtype), self.labels)
            best = torch.maximum(best, top)
            # The clamp changes no float32 sum, and avoids slow denormal numbers.
            total = total * (top - best).clamp_(min=-80).exp_() + part.sub_(best).clamp_(min=-80).exp_().sum(0)
            top = best
        self.confidence = 1 / total

    def _resized(self, logits: Tensor) -> Tensor:
        """Resize logits by a factor of 2, and then to the output size.

        The official code resizes twice, and a single resize gives different masks.
        """
        doubled = F.interpolate(logits[None], scale_factor=2, mode="bilinear")
        return F.interpolate(doubled, self.size, mode="bilinear")[0]

    def _sigmoid_areas(self, labels: list[int], mask_th: float) -> list[int]:
        """Return for each label the number of pixels where its sigmoid reaches `mask_th`, whatever the argmax is."""
        uncached = [label for label in labels if (mask_th, label) not in self._sigmoid_area_cache]
        for start in range(0, len(uncached), self.chunk_size):
            chunk = uncached[start : start + self.chunk_size]
            counts = (self._resized(self.logits[chunk]).sigmoid_() >= mask_th).count_nonzero((1, 2)).tolist()
            self._sigmoid_area_cache.update(
                {(mask_th, label): count for label, count in zip(chunk, counts, strict=True)}
            )
        return [self._sigmoid_area_cache[mask_th, label] for label in labels]

    def _confident_labels(self, mask_th: float) -> tuple[NDArray[np.integer], list[int]]:
        """Return the map of labels, with 0 where the confidence is below `mask_th`, and each label's area."""
        if mask_th not in self._confident_label_cache:
            labels = self.labels * (self.confidence >= mask_th)
            areas = labels.flatten().bincount(minlength=len(self.logits)).tolist()
            self._confident_label_cache[mask_th] = labels.cpu().numpy(), areas
        return self._confident_label_cache[mask_th]

    def __call__(self, mask_th: float, count_th: int, overlap_th: float) -> NDArray[np.integer]:
        """Return the id map, in which a segment's id is its label + 1, and 0 is void.

        Args:
            mask_th: A pixel whose softmax probability is below this is void.
            count_th: A label with fewer pixels than this is dropped.
            overlap_th: A label is dropped if its area is below this share of the area where its sigmoid reaches
                `mask_th`.
        """
        labels, areas = self._confident_labels(mask_th)
        large = [label for label in range(1, len(self.logits)) if areas[label] >= max(count_th, 1)]
        ids = np.zeros(len(self.logits), labels.dtype)
        for label, sigmoid_area in zip(large, self._sigmoid_areas(large, mask_th), strict=True):
            if sigmoid_area == 0 or areas[label] / sigmoid_area >= overlap_th:
                ids[label] = label + 1
        return ids.take(labels)
