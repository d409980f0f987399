"""`model=dinoseg`: a small segmenter for real images, trained on COCO by scripts/train_dinoseg.py."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from safetensors import SafetensorError, safe_open

from noiseknob.errors import UserError
from noiseknob.files import digest_path
from noiseknob.hub import component_digest
from noiseknob.models.base import Fingerprint
from noiseknob.models.dinov2 import dinov2_files, read_dinov2_config

if TYPE_CHECKING:
    import torch

WEIGHTS = Path(__file__).with_name("weights.safetensors")
FEATURES = dinov2_files("model.features", download="dinoseg", default="facebook/dinov2-small")
_FORMAT = "dinoseg 1"
_DINOV2_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "patch_size")


def checkpoint_metadata(dinov2_config: Mapping[str, Any]) -> dict[str, str]:
    """Return what a checkpoint records: its format, and the architecture of the DINOv2 that it was trained on."""
    return {"format": _FORMAT} | {key: str(dinov2_config.get(key)) for key in _DINOV2_KEYS}


@dataclass
class DinoSeg:
    """The embedded segmenter on frozen DINOv2 features.

    Attributes:
        checkpoint: Weights from scripts/train_dinoseg.py, in place of the embedded ones.
        features: The folder or Hub id of the DINOv2 model that the checkpoint was trained on.
    """

    checkpoint: Path | None = None
    features: str = FEATURES.default

    takes: ClassVar = "image"
    gives: ClassVar = "segments"
    thresholds: ClassVar = {"mask_th": 0.45, "count_th": 2048}
    batch_sizes: ClassVar = {"cpu": 8, "cuda": 128}
    cpu_workers: ClassVar = 4  # A denoiser this small gains more from processes than from threads.
    falls_back_to_cpu: ClassVar = True

    def check(self, fetch: bool) -> None:
        trained_on = self._read_metadata()
        for key, value in checkpoint_metadata(read_dinov2_config(FEATURES, self.features, fetch)).items():
            if value != trained_on.get(key):
                raise UserError(
                    f"model.features={self.features} has {key} {value}, but the checkpoint was trained on a DINOv2 "
                    f"with {key} {trained_on.get(key)}; name that model"
                )

    def _read_metadata(self) -> dict[str, str]:
        """Return the checkpoint's metadata. Raise UserError if it is not a checkpoint of this model."""
        path = self.checkpoint or WEIGHTS
        if not path.is_file():
            raise UserError(f"model.checkpoint={path} is not a file; check the path")
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
        except SafetensorError:
            metadata = {}
        if metadata.get("format") != _FORMAT:
            raise UserError(
                f"model.checkpoint={path} is damaged, or is not a checkpoint of model=dinoseg; name a file from "
                "scripts/train_dinoseg.py, or choose the model that it belongs to"
            )
        return metadata

    def fingerprint(self) -> Fingerprint:
        return Fingerprint([digest_path(self.checkpoint or WEIGHTS), component_digest(FEATURES.locate(self.features))])

    def load(self, device: "torch.device", dtype: "torch.dtype") -> object:
        from noiseknob.models.dinoseg.network import DinoSegmenter

        return DinoSegmenter(self.checkpoint or WEIGHTS, FEATURES.locate(self.features), device, dtype)
