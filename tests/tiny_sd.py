"""A Stable Diffusion pipeline of a few thousand random weights."""

import string

import torch
from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPTextConfig, CLIPTextModel, CLIPTokenizer

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


def save_pipeline(folder, prediction="epsilon", flag_above=None):
    """With `flag_above`, its safety checker blanks a picture whose similarity to any concept exceeds that."""
    torch.manual_seed(0)
    words = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in string.ascii_lowercase for end in ("", "</w>"))]
    checker = features = None
    if flag_above is not None:
        vision = SMALL | {"image_size": 16, "patch_size": 4}
        checker = StableDiffusionSafetyChecker(CLIPConfig(text_config=SMALL, vision_config=vision, projection_dim=8))
        checker.concept_embeds_weights.data.fill_(flag_above)
        features = CLIPImageProcessorPil(size=16, crop_size=16)
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    StableDiffusionPipeline(
        vae=AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        text_encoder=CLIPTextModel(CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **SMALL)),
        tokenizer=CLIPTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[], model_max_length=77),
        unet=UNet2DConditionModel(
            sample_size=64,
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            cross_attention_dim=16,
            attention_head_dim=2,
            **blocks,
        ),
        scheduler=PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", None, True, False, prediction, steps_offset=1),
        safety_checker=checker,
        feature_extractor=features,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return ["model=sd15", f"model.base={folder}", "model.image_size=16"]
