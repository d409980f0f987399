"""Stable Diffusion's networks, with classifier-free guidance."""

from pathlib import Path

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from PIL import Image
from torch import Tensor
from transformers import CLIPImageProcessorPil, CLIPTextModel, CLIPTokenizer

from noiseknob.datasets.base import Picture
from noiseknob.errors import NotFinite
from noiseknob.hub import load_component
from noiseknob.models.base import Size
from noiseknob.models.unet import prepare_unet


class TextToImage:
    """Stable Diffusion's text encoder, UNet and VAE, and its safety checker if `checker` names its folder."""

    def __init__(
        self,
        base: Path,
        checker: Path | None,
        prediction: str,
        guidance: float,
        side: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.prediction, self.guidance, self.device, self.dtype = prediction, guidance, device, dtype
        self.tokenizer = CLIPTokenizer.from_pretrained(base / "tokenizer")
        self.text_encoder = load_component(CLIPTextModel, base / "text_encoder", dtype=dtype).to(device)
        self.unet = prepare_unet(load_component(UNet2DConditionModel, base / "unet", torch_dtype=dtype), device, dtype)
        self.vae = load_component(AutoencoderKL, base / "vae", torch_dtype=dtype).to(device)
        self.checker = None
        if checker:
            from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker

            self.checker = load_component(StableDiffusionSafetyChecker, checker, dtype=dtype).to(device)
            self.feature_extractor = CLIPImageProcessorPil.from_pretrained(base / "feature_extractor")
        reduction = 2 ** (len(self.vae.config.block_out_channels) - 1)
        self.latent_shape = (self.unet.config.in_channels, side // reduction, side // reduction)
        self.empty_prompt = self.encode("")

    def encode(self, prompt: str) -> Tensor:
        """Return the prompt's embedding (tokens, width). A prompt that is too long is truncated."""
        tokens = self.tokenizer(prompt, padding="max_length", truncation=True, return_tensors="pt").to(self.device)
        mask = tokens.attention_mask if getattr(self.text_encoder.config, "use_attention_mask", False) else None
        return self.text_encoder(tokens.input_ids, attention_mask=mask)[0][0].float()

    def denoise(self, x: Tensor, t: Tensor, condition: Tensor, x0_prev: Tensor) -> Tensor:
        """Return the UNet's prediction with classifier-free guidance."""
        if self.guidance != 1:
            x, t = torch.cat([x, x]), torch.cat([t, t])
            condition = torch.cat([self.empty_prompt.expand_as(condition), condition])
        output = self.unet(x.to(self.dtype), t, condition.to(self.dtype), return_dict=False)[0].float()
        if self.guidance == 1:
            return output
        unconditional, conditional = output.chunk(2)
        return unconditional + self.guidance * (conditional - unconditional)

    def decode(self, latents: Tensor, size: Size) -> Picture | None:
        """Return the generated image, or None if the safety checker flags it."""
        pixels = self.vae.decode((latents[None] / self.vae.config.scaling_factor).to(self.dtype)).sample[0].float()
        if not pixels.isfinite().all():
            raise NotFinite("the VAE gave non-finite pixels; try a milder schedule, or runtime.precision=float32")
        image = ((pixels / 2 + 0.5).clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
        if self.checker:
            features = self.feature_extractor(Image.fromarray(image), return_tensors="pt").pixel_values
            flagged = self.checker(clip_input=features.to(self.device, self.dtype), images=image[None].copy())[1]
            if flagged[0]:
                return None
        return image
