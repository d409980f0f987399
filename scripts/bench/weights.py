"""Networks for the benchmarks: of full size or tiny, with random weights."""

import string
from pathlib import Path
from typing import Any, Literal

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel

from noiseknob.files import atomic, home, write_json
from noiseknob.models.ldmseg.model import BASE
from noiseknob.models.ldmseg.network import build_decoder, build_unet

Size = Literal["full", "narrow", "tiny"]
_UNET = {"block_out_channels": [320, 640, 1280, 1280], "cross_attention_dim": 768, "sample_size": 64}
_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "sample_size": 512,
}
_NARROW = {"block_out_channels": [32, 32, 64, 64]}
_SHALLOW = {
    "block_out_channels": [32, 32],
    "down_block_types": ["DownBlock2D"] * 2,
    "up_block_types": ["UpBlock2D"] * 2,
    "layers_per_block": 1,
    "sample_size": 8,
}
UNETS: dict[Size, dict[str, Any]] = {"full": _UNET, "narrow": _UNET | _NARROW, "tiny": _UNET | _SHALLOW}
VAES: dict[Size, dict[str, Any]] = {"full": _VAE, "narrow": _VAE | _NARROW, "tiny": _VAE | _NARROW}
SIDES: dict[Size, int] = {"full": 512, "narrow": 64, "tiny": 64}


def ldmseg(work: Path, size: Size) -> tuple[Path, Path]:
    """Return an LDMSeg checkpoint and its base folder. At full size they are the real ones, if those are on disk."""
    if size == "full" and (real := home() / "weights/ldmseg.pt").exists():
        return real, BASE.locate(BASE.default)
    folder = work / f"ldmseg-{size}"
    if not (checkpoint := folder / "ldmseg.pt").exists():
        torch.manual_seed(0)
        write_json(folder / "unet/config.json", UNETS[size])
        AutoencoderKL(**VAES[size]).save_pretrained(folder / "vae")
        decoder = build_decoder().state_dict(prefix="decoder.")
        decoder["decoder.10.weight"] *= 30  # Confident enough that post-processing has segments to work on.
        decoder["decoder.10.bias"] -= 25
        with atomic(checkpoint) as file:
            torch.save({"unet": build_unet(UNETS[size]).state_dict(), "vae_semseg": decoder}, file)
    return checkpoint, folder


def stable_diffusion(work: Path, size: Size) -> Path:
    """Return the folder of a Stable Diffusion pipeline with random weights. It is written on first use."""
    folder = work / f"sd15-{size}"
    if not (folder / "model_index.json").exists():
        from diffusers import StableDiffusionPipeline
        from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

        torch.manual_seed(0)
        words = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in string.ascii_lowercase for end in ("", "</w>"))]
        text = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
        if size != "full":
            text.num_hidden_layers = 1
        StableDiffusionPipeline(
            vae=AutoencoderKL(**VAES[size]),
            text_encoder=CLIPTextModel(text),
            tokenizer=CLIPTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[], model_max_length=77),
            unet=UNet2DConditionModel(**UNETS[size]),
            scheduler=DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        ).save_pretrained(folder)
    return folder
