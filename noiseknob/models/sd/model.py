"""`model=sd15`: Stable Diffusion 1.5, or any checkpoint of its architecture in diffusers' layout."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from noiseknob.errors import UserError
from noiseknob.files import read_json
from noiseknob.hub import HubFiles, component_digest, local_folder
from noiseknob.models.base import Fingerprint, check_image_size
from noiseknob.models.pipelines.source import INDEX, PipelineSource
from noiseknob.models.prompts import TokenLimits
from noiseknob.schedules.tables import BETA_END, BETA_START, TRAIN_STEPS

if TYPE_CHECKING:
    import torch

BASE = HubFiles(
    key="model.base",
    download="sd15",
    default="stable-diffusion-v1-5/stable-diffusion-v1-5",
    patterns=("*.json", "tokenizer/*", "*/model.safetensors", "*/diffusion_pytorch_model.safetensors"),
    required=(
        "model_index.json",
        "scheduler/scheduler_config.json",
        "tokenizer/*",
        "text_encoder/*model*",
        "unet/diffusion_pytorch_model*",
        "vae/diffusion_pytorch_model*",
    ),
    file_hint=", or choose model=diffusers",
)
_COMPONENTS = {"unet", "vae", "text_encoder", "tokenizer", "scheduler", "safety_checker", "feature_extractor"}
_COMPONENTS |= {"image_encoder"}  # It is unused without an IP-Adapter.
# The scheduler config of Stable Diffusion 1.5's training. A checkpoint that has other values is rejected.
_TRAINING_CONFIG = {
    "beta_schedule": "scaled_linear",
    "beta_start": BETA_START,
    "beta_end": BETA_END,
    "num_train_timesteps": TRAIN_STEPS,
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
}


@dataclass
class StableDiffusion:
    """Stable Diffusion 1.5, sampled by noiseknob's own loop.

    Attributes:
        base: The folder or Hub id of the checkpoint.
        guidance: The scale of classifier-free guidance. 1 means no guidance.
        image_size: The side of the generated images, in pixels.
        safety_checker: Whether to run the checkpoint's safety checker, if it has one.
    """

    base: str = BASE.default
    guidance: float = 7.5
    image_size: int = 512
    safety_checker: bool = True

    takes: ClassVar = "prompt"
    gives: ClassVar = "picture"
    batch_sizes: ClassVar = {"cpu": 1, "cuda": 16}

    def __post_init__(self) -> None:
        check_image_size(self.image_size)
        if not (math.isfinite(self.guidance) and self.guidance >= 1):
            raise ValueError(f"model.guidance must be a finite number, 1 (no guidance) or more, not {self.guidance}")

    def check(self, fetch: bool) -> None:
        hint = "choose model=diffusers, or use noiseknob.rescale on that model's own pipeline"
        # Check the architecture first, or `locate` would report another kind of pipeline as missing its UNet.
        if (on_disk := local_folder(self.base)) and (on_disk / INDEX).is_file():
            self._check_architecture(on_disk, hint)
        base = BASE.locate(self.base, fetch)
        self._check_architecture(base, hint)
        scheduler = self._scheduler_config(base)
        for key, value in _TRAINING_CONFIG.items():
            if scheduler.get(key, value) != value:
                raise UserError(f"model.base={self.base} was trained with another {key} than SD 1.5; {hint}")
        if self._prediction_type(base) not in ("epsilon", "v_prediction"):
            raise UserError(f"model.base={self.base} predicts neither epsilon nor v; {hint}")
        if (checker := self._safety_checker_folder(base)) and not any(checker.glob("*model*")):
            raise UserError(
                f"{checker} has no weights; run `noiseknob download sd15`, or set model.safety_checker=false"
            )

    def weight_count(self) -> int:
        return PipelineSource(f"model.base={self.base}", BASE.locate(self.base)).weight_count()

    def cuts_short(self, prompt: str) -> bool:
        return self._token_limits.truncates(prompt)

    def fingerprint(self) -> Fingerprint:
        base = BASE.locate(self.base)
        decoders = [base / "vae"]
        if checker := self._safety_checker_folder(base):
            decoders += [checker, base / "feature_extractor"]
        return Fingerprint(
            encode=[component_digest(base / "tokenizer"), component_digest(base / "text_encoder")],
            sample=[
                component_digest(base / "unet"),
                len(read_json(base / "vae/config.json")["block_out_channels"]),
                [self._prediction_type(base), self.guidance, self.image_size],
            ],
            decode=[component_digest(folder) for folder in decoders],
        )

    def load(self, device: "torch.device", dtype: "torch.dtype") -> object:
        from noiseknob.models.sd.network import TextToImage

        base = BASE.locate(self.base)
        settings = self._prediction_type(base), self.guidance, self.image_size
        return TextToImage(base, self._safety_checker_folder(base), *settings, device, dtype)

    @cached_property
    def _token_limits(self) -> TokenLimits:
        return TokenLimits([BASE.locate(self.base) / "tokenizer"])

    def _check_architecture(self, base: Path, hint: str) -> None:
        """Raise UserError unless the checkpoint has the architecture of Stable Diffusion 1.5.

        A component that this model does not load would otherwise be ignored silently.
        """
        source = PipelineSource(f"model.base={self.base}", base)
        pipeline, unsupported = source.index["_class_name"], sorted(set(source.components) - _COMPONENTS)
        if {"controlnet", "adapter"} & set(unsupported):
            raise UserError(
                f"{source.name} is a {pipeline}, whose ControlNet or adapter needs a control image, which noiseknob "
                "does not give; name its base model, or use noiseknob.rescale on that pipeline"
            )
        unet = read_json(base / "unet/config.json") if (base / "unet/config.json").is_file() else {}
        has_extra_condition = any(
            unet.get(key) for key in ("class_embed_type", "num_class_embeds", "time_cond_proj_dim")
        )
        uses_clip = source.components.get("text_encoder", ("", ""))[1] == "CLIPTextModel"
        if unsupported or has_extra_condition or not uses_clip or unet.get("in_channels") != unet.get("out_channels"):
            raise UserError(f"{source.name}, a {pipeline}, is not of Stable Diffusion 1.5's architecture; {hint}")

    def _scheduler_config(self, base: Path) -> Any:
        return read_json(base / "scheduler/scheduler_config.json")

    def _prediction_type(self, base: Path) -> str:
        return str(self._scheduler_config(base).get("prediction_type", "epsilon"))

    def _safety_checker_folder(self, base: Path) -> Path | None:
        """Return the safety checker's folder, or None if the checkpoint has none or it is switched off."""
        listed = (read_json(base / "model_index.json").get("safety_checker") or [None])[0]
        return base / "safety_checker" if listed and self.safety_checker else None
