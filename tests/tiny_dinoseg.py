"""A checkpoint of `model=dinoseg` on a tiny random DINOv2, from a few steps of the real training script."""

import torch
from samples import write_coco
from transformers import Dinov2Config, Dinov2Model

from scripts import train_dinoseg

STEPS = ["--head-steps=3", "--denoiser-steps=3", "--upsampler-steps=3", "--batch-size=2", "--device=cpu"]


def save_dinov2(folder, width=8):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 1, "patch_size": 2, "image_size": 64}
    Dinov2Model(Dinov2Config(**sizes, initializer_range=0.5)).save_pretrained(folder)
    return folder


def train(folder, name, *options):
    arguments = [folder / "coco", folder / name, "--split=val2017", f"--features={folder / 'dinov2'}", *STEPS, *options]
    train_dinoseg.main(list(map(str, arguments)))
    torch.set_flush_denormal(False)
    return folder / name


def save_dinoseg(folder):
    """Returns the overrides that choose it."""
    write_coco(folder / "coco")
    save_dinov2(folder / "dinov2")
    return [f"model.checkpoint={train(folder, 'weights.safetensors')}", f"model.features={folder / 'dinov2'}"]
