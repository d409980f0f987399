"""Encodes an image as a grid of embeddings, in which the cells of one segment lie close together.

A cell is one patch of DINOv2. A token is a cluster of similar cells, which the denoiser treats as one.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from noiseknob.datasets.base import Picture
from noiseknob.models.dinov2 import dinov2_input, load_dinov2
from noiseknob.models.pixels import resize_square

GRID = 32  # The cells along each side of the image.
CELLS = GRID**2
_TOKEN_GRID = 12  # The tokens start as a grid of this side.
TOKENS = _TOKEN_GRID**2
_DEPTHS = (3, 4, 5, 6)  # The layers of DINOv2 that are used, in sixths of its depth.
_WIDTH, _BLOCKS, _APPEARANCE = 128, 3, 32


class Condition(NamedTuple):
    """The encoding of a batch of images. An embedding's first channel is its bias; see `pair_logits`.

    Attributes:
        cells: The embedding of each cell, of the shape (batch, CELLS, channels).
        token_of_cell: The index of each cell's token, of the shape (batch, CELLS).
        tokens: The mean embedding of each token's cells, of the shape (batch, TOKENS, channels).
        token_sizes: The number of cells in each token, of the shape (batch, TOKENS, 1). It may be 0.
    """

    cells: Tensor
    token_of_cell: Tensor
    tokens: Tensor
    token_sizes: Tensor


def to_grid(cells: Tensor) -> Tensor:
    """Reshape (batch, CELLS, channels) to (batch, channels, GRID, GRID)."""
    return cells.unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2)


def to_cells(grid: Tensor) -> Tensor:
    """Reshape (batch, channels, rows, cols) to (batch, rows * cols, channels)."""
    return grid.permute(0, 2, 3, 1).flatten(1, 2)


def sum_by_token(values: Tensor, token_of_cell: Tensor) -> Tensor:
    """Sum values (batch, CELLS, channels) over the cells of each token."""
    sums = values.new_zeros(len(values), TOKENS, values.shape[-1])
    return sums.scatter_add_(1, token_of_cell[..., None].expand_as(values), values)


def pair_logits(first: Tensor, second: Tensor) -> Tensor:
    """Return the logit that two embeddings belong to one segment, for all pairs, as (batch, first, second).

    It is the sum of their biases, minus the squared distance between their other channels.
    """
    a, b = first[..., 1:], second[..., 1:]
    a_term, b_term = first[..., :1] - a.square().sum(-1, True), second[..., :1] - b.square().sum(-1, True)
    rows = torch.cat([2 * a, a_term, torch.ones_like(a_term)], -1)
    return rows @ torch.cat([b, torch.ones_like(b_term), b_term], -1).mT


def _positions(like: Tensor) -> Tensor:
    """Return each cell's row and column in [-1, 1], as (batch, CELLS, 2), with the batch and device of `like`."""
    steps = torch.linspace(-1, 1, GRID, device=like.device)
    return torch.cartesian_prod(steps, steps).expand(len(like), -1, -1)


def cluster_cells(cells: Tensor) -> Condition:
    """Group the cells into tokens, by k-means on their embeddings and positions."""
    points = torch.cat([cells[..., 1:], 3 * _positions(cells)], -1)
    centres, ones = to_cells(F.adaptive_avg_pool2d(to_grid(points), _TOKEN_GRID)), torch.ones_like(cells[..., :1])
    for _ in range(5):
        token_of_cell = torch.cdist(points, centres).argmin(-1)
        sizes = sum_by_token(ones, token_of_cell)
        centres = torch.where(sizes > 0, sum_by_token(points, token_of_cell) / sizes.clamp(min=1), centres)
    return Condition(cells, token_of_cell, sum_by_token(cells, token_of_cell) / sizes.clamp(min=1), sizes)


class PatchFeatures:
    """A frozen DINOv2, as a function from images to the features of their cells.

    Attributes:
        channels: The number of features of each cell.
    """

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.network, self.device, self.dtype = load_dinov2(folder, device), device, dtype
        self.channels: int = len(_DEPTHS) * self.network.config.hidden_size

    def __call__(self, images: Sequence[Picture]) -> Tensor:
        """Return the features (batch, CELLS, channels), with each layer's part normalised on its own."""
        config = self.network.config
        pixels = dinov2_input(np.stack([resize_square(image, GRID * config.patch_size) for image in images]))
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            output = self.network(pixels.to(self.device), output_hidden_states=True)
        states = [*output.hidden_states[:-1], output.last_hidden_state]
        layers = [states[depth * config.num_hidden_layers // 6][:, -CELLS:].float() for depth in _DEPTHS]
        return torch.cat([F.layer_norm(layer, layer.shape[-1:]) for layer in layers], -1)


def _drop_channels(values: Tensor, probability: float, training: bool) -> Tensor:
    """Apply dropout to (batch, cells, channels), with the same channels dropped in all cells of an image."""
    return values * F.dropout(torch.ones_like(values[:, :1]), probability) if training else values


class _Block(nn.Module):
    """A residual block of a depthwise convolution and an MLP, as in ConvNeXt."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(_WIDTH, _WIDTH, 5, padding=2, groups=_WIDTH), nn.LayerNorm(_WIDTH)
        self.expand, self.reduce = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h = F.gelu(self.expand(self.norm(to_cells(self.conv(to_grid(x))))))
        return x + self.reduce(_drop_channels(h, 0.1, self.training))


class GroupingHead(nn.Module):
    """Maps features to cell embeddings: a bias, the cell's position plus a learnt offset, and its appearance."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))  # Of the features of the training images.
        self.register_buffer("std", torch.ones(channels))
        self.from_features, self.from_pixels = nn.Linear(channels, _WIDTH), nn.Linear(3 + 2, _WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)), nn.LayerNorm(_WIDTH))
        self.out = nn.Linear(_WIDTH, 1 + 2 + _APPEARANCE)
        self.out.weight.data *= 0.3
        self.position_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, features: Tensor, pixels: Tensor) -> Tensor:
        """Return embeddings (batch, CELLS, channels), given the features and the images as `square_pixels`."""
        scale = _drop_channels(self.std.reciprocal().expand(len(features), 1, -1), 0.2, self.training)
        colours, positions = to_cells(F.adaptive_avg_pool2d(pixels, GRID)), _positions(features)
        h = self.from_features((features - self.mean).mul_(scale)) + self.from_pixels(
            torch.cat([colours, positions], -1)
        )
        bias, offset, appearance = self.out(self.blocks(h)).split([1, 2, _APPEARANCE], -1)
        return torch.cat([bias + 1, self.position_scale * (positions + offset), appearance], -1)
