"""A DINOv2 with random weights and 8 features."""

import functools
import tempfile

import numpy as np
import torch
from PIL import Image
from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model


@functools.cache
def _saved():
    torch.manual_seed(0)
    folder = tempfile.TemporaryDirectory()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    Dinov2Model(Dinov2Config(**sizes, initializer_range=0.5)).save_pretrained(folder.name)
    return folder


def folder():
    return _saved().name


def features(paths, name=None):
    """Of picture files, by transformers' own preprocessing and model."""
    processor = BitImageProcessorPil(
        size={"height": 224, "width": 224},
        resample=Image.Resampling.BICUBIC,
        do_center_crop=False,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    inputs = processor([Image.open(path) for path in paths], return_tensors="pt")
    with torch.no_grad():
        tokens = Dinov2Model.from_pretrained(name or folder())(**inputs).last_hidden_state
    return tokens[:, 0].numpy().astype(np.float64)
