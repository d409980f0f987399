"""The networks of `model=dinoseg`, put together."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from noiseknob.datasets.base import Picture
from noiseknob.models.base import Size
from noiseknob.models.dinoseg.decoder import GUIDE_SIZE, SegmentMasks, Upsampler, segment_probabilities
from noiseknob.models.dinoseg.denoiser import BITS, Denoiser
from noiseknob.models.dinoseg.encoder import CELLS, Condition, GroupingHead, PatchFeatures, cluster_cells
from noiseknob.models.pixels import square_pixels
from noiseknob.models.weights import load_weights


class DinoSegNetwork(nn.Module):
    """The three trained networks in one module, as they are saved. `channels` is that of `PatchFeatures`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head, self.denoiser, self.upsampler = GroupingHead(channels), Denoiser(), Upsampler()


class DinoSegmenter:
    """The networks on a device. `dtype` applies to DINOv2 alone, since the others compare small distances."""

    latent_shape = (CELLS, BITS)

    def __init__(self, weights: Path, features: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.features, self.device = PatchFeatures(features, device, dtype), device
        self.net = DinoSegNetwork(self.features.channels)
        load_weights(self.net, weights, "scripts/train_dinoseg.py", device)
        self._last_guide: tuple[Picture, Tensor] | None = None

    def encode(self, image: Picture) -> tuple[Tensor, ...]:
        cells = self.net.head(self.features([image]), square_pixels(image, GUIDE_SIZE, self.device))
        return tuple(tensor[0] for tensor in cluster_cells(cells))

    def denoise(self, x: Tensor, t: Tensor, condition: tuple[Tensor, ...], x0_prev: Tensor) -> Tensor:
        return self.net.denoiser(x, t, Condition(*condition), x0_prev)

    def decode(self, latents: Tensor, size: Size, image: Picture) -> SegmentMasks:
        probabilities = self.net.upsampler.upsample(segment_probabilities(latents), self._upsampling_weights(image))
        return SegmentMasks(probabilities.cpu().numpy(), size)

    def _upsampling_weights(self, image: Picture) -> Tensor:
        """Return the upsampler's weights for an image. The last image's are kept, for the members of an ensemble."""
        if self._last_guide is None or not np.array_equal(self._last_guide[0], image):
            self._last_guide = image.copy(), self.net.upsampler(square_pixels(image, GUIDE_SIZE, self.device))[0]
        return self._last_guide[1]
