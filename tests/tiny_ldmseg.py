"""A small random checkpoint, laid out as LDMSeg's trainer saves it, beside its base folder."""

import json

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel

UNET = {
    "block_out_channels": [16, 32],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "in_channels": 4,
    "cross_attention_dim": 16,
    "attention_head_dim": 2,
    "norm_num_groups": 4,
    "layers_per_block": 1,
}
VAE = {
    "block_out_channels": [8] * 4,
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "norm_num_groups": 4,
}
SIDE = 64


def plain_unet():
    unet = UNet2DConditionModel(**UNET | {"in_channels": 12})
    for module in unet.modules():
        if hasattr(module, "attn2"):
            module.attn2 = module.norm2 = None
    return unet.eval()


def _label_coder():
    """Its layers differ in width, as they may in a real one."""
    shapes = {0: (24, 4, 3, 3), 2: (24, 40, 2, 2), 3: (40,), 5: (40, 32, 2, 2), 6: (32,), 8: (32,), 10: (12, 32, 3, 3)}
    state = {"encoder.0.weight": torch.ones(32, 7, 3, 3)}
    for layer, shape in shapes.items():
        weight = torch.randn(shape) / 4 + (len(shape) == 1)
        if layer in (2, 5):  # The same for a cell's four pixels, so that segments are larger than that.
            weight = weight[..., :1, :1].repeat(1, 1, 2, 2)
        state[f"decoder.{layer}.weight"] = weight
        state[f"decoder.{layer}.bias"] = torch.randn(shape[layer in (2, 5)]) / 4
    # As in a trained one, no label wins everywhere, and each claims about the pixels that it wins.
    last = state["decoder.10.weight"]
    last -= last.mean(1, keepdim=True)
    state["decoder.10.bias"] -= 4
    return state


def save_ldmseg(folder):
    """Gives the overrides that choose it."""
    torch.manual_seed(0)
    (folder / "unet").mkdir(parents=True)
    (folder / "unet/config.json").write_text(json.dumps(UNET))
    AutoencoderKL(**VAE).save_pretrained(folder / "vae")
    unet = plain_unet().state_dict()
    unet |= {f"new_conv.{name}": unet[f"conv_in.{name}"] for name in ("weight", "bias")}
    training = {"step": 1, "epoch": 0, "vae_image": {}, "ema": None, "opt": None, "p": {"lr": 1e-4}, "scaler": {}}
    torch.save({"unet": unet, "vae_semseg": _label_coder(), **training}, folder / "ldmseg.pt")
    return ["model=ldmseg", f"model.checkpoint={folder}/ldmseg.pt", f"model.base={folder}", f"model.image_size={SIDE}"]
