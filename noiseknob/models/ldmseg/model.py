"""`model=ldmseg`: Van Gansbeke and De Brabandere's latent-diffusion segmenter (arXiv:2401.10227)."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from noiseknob.files import digest_path
from noiseknob.hub import HubFiles, component_digest
from noiseknob.models.base import Fingerprint, check_image_size
from noiseknob.models.ldmseg.checkpoint import check_checkpoint

if TYPE_CHECKING:
    import torch

BASE = HubFiles(
    key="model.base",
    download="ldmseg",
    default="CompVis/stable-diffusion-v1-4",
    patterns=("unet/config.json", "vae/config.json", "vae/diffusion_pytorch_model.safetensors"),
    required=("unet/config.json", "vae/config.json", "vae/diffusion_pytorch_model*"),
)


@dataclass
class LDMSeg:
    """The pretrained LDMSeg segmenter.

    Attributes:
        checkpoint: The official `ldmseg.pt`, which has the UNet and the label decoder.
        base: The folder or Hub id of Stable Diffusion, for the image VAE and the UNet's config.
        image_size: The side to which input images are resized.
    """

    checkpoint: Path
    base: str = BASE.default
    image_size: int = 512

    takes: ClassVar = "image"
    gives: ClassVar = "segments"
    thresholds: ClassVar = {"mask_th": 0.5, "count_th": 512, "overlap_th": 0.5}
    batch_sizes: ClassVar = {"cpu": 1, "cuda": 32}

    def __post_init__(self) -> None:
        check_image_size(self.image_size)

    def check(self, fetch: bool) -> None:
        check_checkpoint(self.checkpoint)
        BASE.locate(self.base, fetch)

    def fingerprint(self) -> Fingerprint:
        base = BASE.locate(self.base)
        return Fingerprint(
            encode=[component_digest(base / "vae"), self.image_size],
            sample=[digest_path(self.checkpoint), digest_path(base / "unet/config.json")],
        )

    def load(self, device: "torch.device", dtype: "torch.dtype") -> object:
        from noiseknob.models.ldmseg.network import LDMSegNetwork

        return LDMSegNetwork(self.checkpoint, BASE.locate(self.base), self.image_size, device, dtype)
