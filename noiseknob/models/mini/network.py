"""The networks of the embedded segmenter: image encoder, latent denoiser and label decoder."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from noiseknob.datasets.base import Picture
from noiseknob.datasets.scenes import SIZE
from noiseknob.models.base import Size
from noiseknob.models.masks import Masks
from noiseknob.models.pixels import square_pixels
from noiseknob.models.weights import load_weights
from noiseknob.schedules.tables import scaled_linear

BITS = 4  # A label latent is the 4 bits of the segment id, averaged over 4×4 pixels.
LATENT_SCALE = 0.5
LATENT_SIZE = 16  # The side of the latent grid. One position in it is called a cell.
EMBEDDING, FEATURES = 12, 20  # The channels of an image's encoding.
_TIME_WIDTH = 64  # The width of the timestep embedding.


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def _to_tokens(grid: Tensor) -> Tensor:
    """Reshape (batch, channels, rows, cols) to (batch, cells, channels)."""
    return grid.permute(0, 2, 3, 1).flatten(1, 2)


def _to_grid(tokens: Tensor, like: Tensor) -> Tensor:
    """Reshape (batch, cells, channels) to (batch, channels, rows, cols), with the rows and columns of `like`."""
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def affinity(encoding: Tensor) -> Tensor:
    """Return the log-likelihood (batch, cells, cells) that two cells are in the same segment.

    It is minus the squared distance between their embeddings.
    """
    points = _to_tokens(encoding[:, :EMBEDDING])
    norms, ones = points.square().sum(-1, keepdim=True), torch.ones_like(points[..., :1])
    return torch.cat([2 * points, -norms, -ones], -1) @ torch.cat([points, ones, norms], -1).mT


class Residual(nn.Module):
    """A residual block of two convolutions. If `timed`, the time embedding scales and shifts between them."""

    def __init__(self, width: int, timed: bool = False) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first, self.second = _conv(width, width), nn.Conv2d(width, width, 1)
        self.film = nn.Linear(_TIME_WIDTH, 2 * width) if timed else None

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        h = self.first(self.norm(x))
        if self.film is not None:
            scale, shift = self.film(time)[..., None, None].chunk(2, 1)
            h = torch.addcmul(shift, h, 1 + scale)
        return x + self.second(F.silu(h))


class Attention(nn.Module):
    """A residual block of two-headed self-attention over all cells."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(_to_tokens(x))).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + _to_grid(self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)), x)


class ImageEncoder(nn.Module):
    """Encodes images (batch, 3, 64, 64) in [-1, 1] as (batch, 32, 16, 16).

    The first `EMBEDDING` channels group the cells into segments, through `affinity`. The others are free features.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            nn.Conv2d(3, 32, 4, 2, 1), nn.SiLU(), nn.Conv2d(32, 64, 4, 2, 1), Residual(64), Residual(64)
        )
        self.position = nn.Parameter(0.02 * torch.randn(1, 64, LATENT_SIZE, LATENT_SIZE))
        self.coarse = nn.Sequential(
            _conv(64, 96, 2), Residual(96), Attention(96), Residual(96), nn.ConvTranspose2d(96, 64, 2, 2)
        )
        self.head = nn.Sequential(Residual(64), Residual(64), nn.Conv2d(64, EMBEDDING + FEATURES, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        h = self.fine(pixels) + self.position
        return self.head(h + self.coarse(h))


class Denoiser(nn.Module):
    """A two-level UNet that predicts the noise, and averages over cells that the encoder groups."""

    alpha_bar: Tensor

    def __init__(self, width: int = 48, deep: int = 64) -> None:
        super().__init__()
        self.register_buffer("alpha_bar", torch.tensor(scaled_linear(), dtype=torch.float32), persistent=False)
        self.time = nn.Sequential(nn.Linear(16, _TIME_WIDTH), nn.SiLU(), nn.Linear(_TIME_WIDTH, _TIME_WIDTH), nn.SiLU())
        self.stem = nn.Conv2d(5 * BITS + 1 + FEATURES, width, 1)
        self.blocks = nn.ModuleList(Residual(w, timed=True) for w in (width, deep, deep, width, width))
        self.down, self.up = nn.Conv2d(width, deep, 2, 2), nn.ConvTranspose2d(deep, width, 2, 2)
        self.attention = nn.ModuleList([Attention(deep), Attention(deep)])
        self.share, self.shared = nn.Linear(width, 16), nn.Linear(16, width)
        self.out = _conv(width, BITS)

    def forward(self, x: Tensor, t: Tensor, encoding: Tensor, x0_prev: Tensor) -> Tensor:
        a = self.alpha_bar[t].view(-1, 1, 1, 1)
        variance = a * LATENT_SCALE**2 + 1 - a
        phase = torch.logit(a.view(-1, 1)) * 2.0 ** torch.linspace(-3, 1.5, 8, device=x.device)
        time = self.time(torch.cat([phase.sin(), phase.cos()], 1))

        same_segment = affinity(encoding).clamp(-30, 0).exp()  # The clamp avoids slow denormal numbers.
        segment_size = same_segment.sum(-1, keepdim=True)
        inputs = torch.cat([x / variance.sqrt(), x0_prev / LATENT_SCALE], 1)
        sums, size_grid = _to_grid(same_segment @ _to_tokens(inputs), x), _to_grid(segment_size, x)
        # If the grouping were right, this would be the posterior mean of each bit.
        bits = torch.tanh(sums[:, :BITS] * (LATENT_SCALE * (a * variance).sqrt() / (1 - a)))
        h = torch.cat([inputs, sums / size_grid, bits, size_grid.log() / 2 - 1.5, encoding[:, EMBEDDING:]], 1)

        h = self.blocks[0](self.stem(h.contiguous(memory_format=torch.channels_last)), time)
        low = self.attention[0](self.blocks[1](self.down(h), time))
        h = h + self.up(self.blocks[2](self.attention[1](low), time))
        h = self.blocks[3](h, time)
        h = h + _to_grid(self.shared(same_segment @ self.share(_to_tokens(h)) / segment_size), h)
        residual = self.out(self.blocks[4](h, time)) - bits * ((1 - a) / variance).sqrt()
        # The first term is the best guess for Gaussian latents, so the network's target has unit scale.
        return (1 - a).sqrt() / variance * x + (a * LATENT_SCALE**2 / variance).sqrt() * residual


class MiniNetwork(nn.Module):
    """The three networks in one module, as they are trained and saved."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = ImageEncoder()
        self.denoiser = Denoiser()
        self.decoder = nn.Sequential(  # Latents to logits at half the image's size, as in LDMSeg.
            _conv(BITS, 64),
            nn.SiLU(),
            _conv(64, 64),
            nn.SiLU(),
            nn.ConvTranspose2d(64, 32, 2, 2),
            nn.SiLU(),
            _conv(32, 2**BITS),
        )


class MiniSegmenter:
    """The trained networks on a device."""

    latent_shape = (BITS, LATENT_SIZE, LATENT_SIZE)

    def __init__(self, weights: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.net, self.device, self.dtype = MiniNetwork(), device, dtype
        load_weights(self.net, weights, "scripts/train_mini.py", device)

    def encode(self, image: Picture) -> Tensor:
        return self.net.encoder(square_pixels(image, SIZE, self.device))[0]

    def denoise(self, x: Tensor, t: Tensor, condition: Tensor, x0_prev: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.net.denoiser(x, t, condition, x0_prev)

    def decode(self, latents: Tensor, size: Size) -> Masks:
        return Masks(self.net.decoder(latents[None])[0], size)
