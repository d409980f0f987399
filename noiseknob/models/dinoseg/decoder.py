"""Decodes the codes of the cells to an id map, whose borders follow the edges of the input image."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from noiseknob.models.base import Size
from noiseknob.models.dinoseg.denoiser import BITS, LATENT_SCALE
from noiseknob.models.dinoseg.encoder import CELLS, GRID, to_cells

SUBCELLS = 4  # The upsampler divides each side of a cell into so many parts.
FINE_GRID = GRID * SUBCELLS
GUIDE_SIZE = 2 * FINE_GRID  # The side of the image that guides it.
_WINDOW = 5  # A subcell takes its label from the cells in a window of this side.
_WIDTH, _EMBEDDING = 24, 12
_MAX_SEGMENTS = 127
_MAX_FACTOR = 32  # Borders are interpolated on at most so many times the fine grid.
_SAME_CODE = 0.7  # Two codes belong to one segment if the mean product of their signs reaches this.
_COUNT_TH_PIXELS = 640 * 480  # `count_th` refers to an image of this area, so that one value suits all sizes.
Labels = NDArray[np.uint8]


def split_into_cells(fine: Tensor) -> Tensor:
    """Reshape (batch, FINE_GRID, FINE_GRID, ...) to (batch, CELLS, SUBCELLS ** 2, ...)."""
    blocks = fine.unflatten(2, (GRID, SUBCELLS)).unflatten(1, (GRID, SUBCELLS))
    return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2)


class Upsampler(nn.Module):
    """Computes from an image how much each subcell takes from each cell in the window around it.

    Attributes:
        window: The indices of the cells around each cell, of the shape (CELLS, cells in a window).
    """

    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        offsets = torch.arange(_WINDOW) - _WINDOW // 2
        near = (torch.arange(GRID)[:, None] + offsets).clamp(0, GRID - 1)
        window = near[:, None, :, None] * GRID + near[None, :, None, :]
        self.register_buffer("window", window.reshape(CELLS, -1), persistent=False)

        self.fine = nn.Sequential(
            nn.Conv2d(3, _WIDTH, 4, 2, 1), nn.SiLU(), nn.Conv2d(_WIDTH, _WIDTH, 3, 1, 1), nn.SiLU()
        )
        self.coarse = nn.Sequential(
            *(nn.Conv2d(_WIDTH, 2 * _WIDTH, 3, 2, 1), nn.SiLU()),
            *(nn.Conv2d(2 * _WIDTH, 2 * _WIDTH, 3, 1, 1), nn.SiLU()),
            nn.ConvTranspose2d(2 * _WIDTH, _WIDTH, 2, 2),
        )
        self.query = nn.Sequential(nn.SiLU(), nn.Conv2d(_WIDTH, _EMBEDDING, 1))
        # It starts as a joint bilateral filter: a cell's key is the mean of its queries, and near cells count most.
        self.key = nn.Conv2d(_EMBEDDING, _EMBEDDING, SUBCELLS, SUBCELLS)
        self.key.weight.data[:] = torch.eye(_EMBEDDING)[..., None, None] / SUBCELLS**2
        squares = ((torch.arange(SUBCELLS)[:, None] + 0.5) / SUBCELLS - 0.5 - offsets).square()
        self.bias = nn.Parameter(
            -1.5 * (squares[:, None, :, None] + squares[None, :, None, :]).reshape(SUBCELLS**2, -1)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Return weights (batch, CELLS, subcells, cells in a window) that sum to 1, for images of `GUIDE_SIZE`."""
        h = self.fine(2 * pixels.contiguous(memory_format=torch.channels_last))
        queries = self.query(h + self.coarse(h))
        keys = to_cells(self.key(queries))[:, self.window]
        products = split_into_cells(queries.permute(0, 2, 3, 1)) @ (2 * keys).mT
        return (products - keys.square().sum(-1)[:, :, None] + self.bias).softmax(-1)

    def upsample(self, values: Tensor, weights: Tensor) -> Tensor:
        """Map one image's values (CELLS, channels) to (FINE_GRID, FINE_GRID, channels), with its weights."""
        blocks = (weights @ F.embedding(self.window, values)).view(GRID, GRID, SUBCELLS, SUBCELLS, -1)
        return blocks.transpose(1, 2).reshape(FINE_GRID, FINE_GRID, -1)


def segment_probabilities(latents: Tensor) -> Tensor:
    """Return the probability (CELLS, segments) that each cell belongs to each segment of a sample.

    The segments are the codes that at least two cells have, the most common first. A code that is nearly the same as a
    more common one is left out.
    """
    beliefs = (latents / LATENT_SCALE).clamp(-1, 1)
    powers = 1 << np.arange(BITS)
    numbers, counts = np.unique((beliefs > 0).cpu().numpy() @ powers, return_counts=True)
    order = np.argsort(-counts, kind="stable")[: max(np.count_nonzero(counts > 1), 1)]
    codes = np.where(numbers[order, None] & powers, np.float32(1), np.float32(-1))
    is_distinct, is_free = codes @ codes.T < _SAME_CODE * BITS, np.ones(len(codes), bool)
    kept = []
    for index in range(len(codes)):
        if is_free[index]:
            kept.append(index)
            is_free &= is_distinct[index]
    prototypes = torch.from_numpy(codes[kept[:_MAX_SEGMENTS]]).to(latents.device)
    return (beliefs @ prototypes.T * (10 / BITS)).softmax(-1)


class SegmentMasks:
    """One sample's probabilities, as a function from thresholds to an id map. Work is shared between calls.

    Args:
        probabilities: An array (FINE_GRID, FINE_GRID, segments).
        size: The rows and columns of the id map.
    """

    def __init__(self, probabilities: NDArray[np.float32], size: Size) -> None:
        self.probabilities, self.size = probabilities, size
        self.best = probabilities.argmax(-1)
        self.confidence = np.take_along_axis(probabilities, self.best[..., None], -1)[..., 0]
        self._by_mask_th: dict[float, tuple[Image.Image, NDArray[np.intp]]] = {}

    def __call__(self, mask_th: float, count_th: int) -> Labels:
        """Return the id map, in which 0 is void.

        Args:
            mask_th: A pixel whose highest probability is below this is void.
            count_th: A segment is dropped if it would have fewer pixels than this in an image of 640×480.
        """
        if mask_th not in self._by_mask_th:
            labels = ((self.best + 1) * (self.confidence >= mask_th)).astype(np.uint8)
            enlarged = Image.fromarray(self._enlarge(labels, mask_th)).resize(self.size[::-1], Image.Resampling.NEAREST)
            self._by_mask_th[mask_th] = enlarged, np.bincount(labels.ravel(), minlength=256)
        enlarged, areas = self._by_mask_th[mask_th]
        is_large = areas * _COUNT_TH_PIXELS >= count_th * FINE_GRID**2
        return np.asarray(enlarged.point((np.arange(256) * is_large).tolist()))

    def _enlarge(self, labels: Labels, mask_th: float) -> Labels:
        """Enlarge the labels to about the output size, by interpolating the probabilities bilinearly.

        Only the squares between four subcells with different labels are interpolated, and only for those labels. Void
        has the probability `mask_th` everywhere.
        """
        factor = min(2 * math.ceil(max(self.size) / FINE_GRID / 3), _MAX_FACTOR)
        padded = np.pad(np.arange(labels.size).reshape(labels.shape), 1, "edge")
        corners = np.stack([padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]]).reshape(4, -1)
        corner_labels = labels.take(corners)
        mixed = np.flatnonzero((corner_labels != corner_labels[0]).any(0))
        corners, candidates = corners[:, mixed], corner_labels[:, mixed]

        # Both have the shape (candidate labels, corners or pixels, squares).
        found = self.probabilities.take(corners * self.probabilities.shape[-1] + candidates[:, None] - 1)
        ramp = (np.arange(factor, dtype=np.float32) + 0.5) / factor
        linear = np.stack([1 - ramp, ramp], 1)
        interpolated = np.kron(linear, linear) @ np.where(candidates[:, None] == 0, np.float32(mask_th), found)
        is_best = interpolated == interpolated.max(0)

        squares = np.repeat(corner_labels[0, :, None], factor**2, 1)
        squares[mixed] = (is_best * candidates[:, None]).max(0).T
        side, margin = FINE_GRID + 1, factor // 2
        joined = squares.reshape(side, side, factor, factor).swapaxes(1, 2).reshape(side * factor, side * factor)
        return joined[margin:-margin, margin:-margin]
