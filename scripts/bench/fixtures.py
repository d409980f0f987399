"""Inputs for the benchmarks: full-size networks with random weights, and COCO-size photos with labels."""

import json
import os
import string
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from noiseknob.datasets.base import IdMap, Picture, present
from noiseknob.datasets.images import id_colours
from noiseknob.files import write_json

ROWS, COLS = 480, 640
DISTINCT = 100  # Larger sets link to these files, which costs a reader the same.
UNET = {"block_out_channels": [320, 640, 1280, 1280], "cross_attention_dim": 768, "sample_size": 64}
VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "sample_size": 512,
}


def segmentation(number: int, jitter: int = 0) -> IdMap:
    """About a dozen ragged regions with 24-bit ids, and some void. `jitter` gives an imperfect prediction."""
    rng = np.random.default_rng(number)
    ids = np.append(rng.integers(1, 2**24, 13, np.uint32), np.uint32(0))
    fields = rng.normal(size=(len(ids), 3, 4))
    detail = np.random.default_rng([number, jitter]).normal(0, 0.12, (len(ids), 30, 40))

    def smooth(field: Any) -> Any:
        return np.asarray(Image.fromarray(field.astype(np.float32)).resize((COLS, ROWS), Image.Resampling.BICUBIC))

    return ids[np.argmax([smooth(coarse) + smooth(fine) for coarse, fine in zip(fields, detail, strict=True)], 0)]


def photo(number: int) -> Picture:
    noise = np.random.default_rng(number).integers(0, 32, (ROWS, COLS, 3), np.uint8)
    return np.asarray(id_colours(segmentation(number))) // 8 * 7 + noise


def panoptic_set(path: Path, count: int, jitter: int = 0) -> Path:
    if path.exists():
        return path
    pngs, listed = path.with_suffix(""), []
    pngs.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        if number < DISTINCT:
            ids = segmentation(number, jitter)
            id_colours(ids).save(pngs / f"{number:06d}.png")
            areas = {id_: int((ids == id_).sum()) for id_ in present(ids)}
            listed.append([{"id": i, "category_id": i % 133, "iscrowd": 0, "area": area} for i, area in areas.items()])
        else:
            os.link(pngs / f"{number % DISTINCT:06d}.png", pngs / f"{number:06d}.png")
    document = {
        "images": [{"id": n, "file_name": f"{n:06d}.jpg"} for n in range(count)],
        "annotations": [
            {"image_id": n, "file_name": f"{n:06d}.png", "segments_info": listed[n % DISTINCT]} for n in range(count)
        ],
        "categories": [{"id": n, "isthing": int(n < 80)} for n in range(133)],
    }
    path.write_text(json.dumps(document))
    return path


def photos(folder: Path, count: int, distinct: int = DISTINCT) -> Path:
    if not folder.exists():
        folder.mkdir(parents=True)
        for number in range(count):
            if number < distinct:
                Image.fromarray(photo(number)).save(folder / f"{number:06d}.jpg", quality=95)
            else:
                os.link(folder / f"{number % distinct:06d}.jpg", folder / f"{number:06d}.jpg")
    return folder


def coco(root: Path, count: int, distinct: int = DISTINCT) -> Path:
    photos(root / "val2017", count, distinct)
    panoptic_set(root / "annotations/panoptic_val2017.json", count)
    return root


def ldmseg(folder: Path, narrow: bool = False) -> tuple[Path, Path]:
    """A checkpoint and its base folder."""
    checkpoint = folder / "ldmseg.pt"
    if not checkpoint.exists():
        import torch
        from diffusers import AutoencoderKL

        from noiseknob.models.ldmseg.network import build_decoder, build_unet

        torch.manual_seed(0)
        small = {"block_out_channels": [32, 32, 64, 64]} if narrow else {}
        write_json(folder / "unet/config.json", UNET | small)
        AutoencoderKL(**VAE | small).save_pretrained(folder / "vae")
        decoder = build_decoder().state_dict(prefix="decoder.")
        decoder["decoder.10.weight"] *= 30  # Confident enough that post-processing has segments to work on.
        decoder["decoder.10.bias"] -= 25
        torch.save({"unet": build_unet(UNET | small).state_dict(), "vae_semseg": decoder}, checkpoint)
    return checkpoint, folder


def stable_diffusion(folder: Path) -> Path:
    if not (folder / "model_index.json").exists():
        import torch
        from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
        from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

        torch.manual_seed(0)
        words = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in string.ascii_lowercase for end in ("", "</w>"))]
        StableDiffusionPipeline(
            vae=AutoencoderKL(**VAE),
            text_encoder=CLIPTextModel(CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)),
            tokenizer=CLIPTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[], model_max_length=77),
            unet=UNet2DConditionModel(**UNET),
            scheduler=DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        ).save_pretrained(folder)
    return folder
