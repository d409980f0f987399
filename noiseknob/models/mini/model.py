"""`model=mini`: a small segmenter, trained on generated scenes by scripts/train_mini.py."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from noiseknob.files import digest_path
from noiseknob.models.base import Fingerprint

if TYPE_CHECKING:
    import torch

WEIGHTS = Path(__file__).with_name("weights.safetensors")


@dataclass
class Mini:
    """The embedded segmenter, which needs no download."""

    checkpoint: Path | None = None  # Weights from scripts/train_mini.py, in place of the embedded ones.

    takes: ClassVar = "image"
    gives: ClassVar = "segments"
    thresholds: ClassVar = {"mask_th": 0.5, "count_th": 16, "overlap_th": 0.5}
    batch_sizes: ClassVar = {"cpu": 32, "cuda": 256}
    cpu_workers: ClassVar = 4  # A network this small gains more from processes than from threads.
    falls_back_to_cpu: ClassVar = True

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(digest_path(self.checkpoint or WEIGHTS))

    def load(self, device: "torch.device", dtype: "torch.dtype") -> object:
        from noiseknob.models.mini.network import MiniSegmenter

        return MiniSegmenter(self.checkpoint or WEIGHTS, device, dtype)
