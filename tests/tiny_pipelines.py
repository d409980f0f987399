"""diffusers pipelines of a few thousand random weights, each built on first use."""

import functools
import string
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers

TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
WORDS = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in string.ascii_lowercase for end in ("", "</w>"))]


def tokenizer():
    return transformers.CLIPTokenizer(vocab={word: n for n, word in enumerate(WORDS)}, merges=[], model_max_length=77)


def clip(kind=transformers.CLIPTextModel):
    config = transformers.CLIPTextConfig(
        vocab_size=len(WORDS), bos_token_id=0, eos_token_id=1, projection_dim=16, **TEXT
    )
    return kind(config)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(WORDS), **sizes))


def vae(**more):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(**blocks, **BLOCKS, **more)


def unet(**more):
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    settings = {"sample_size": 8, "cross_attention_dim": 16, "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(**blocks, **BLOCKS, **settings | more)


def loud(transformer):
    """As first drawn, its output is so near 0 that a knob which does nothing would pass."""
    for name, parameter in transformer.named_parameters():
        if parameter.ndim > 1 and "embed" not in name:
            parameter.data *= 3
    return transformer


def ddpm():
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "attention_head_dim": 4}
    return diffusers.DDPMPipeline(diffusers.UNet2DModel(8, **blocks, **BLOCKS), diffusers.DDPMScheduler())


def sd2():
    scheduler = diffusers.DDIMScheduler(
        **BETAS, prediction_type="v_prediction", clip_sample=False, set_alpha_to_one=False
    )
    return diffusers.StableDiffusionPipeline(vae(), clip(), tokenizer(), unet(), scheduler, None, None, None, False)


def controlnet():
    parts = sd2().components
    control = diffusers.ControlNetModel.from_unet(parts["unet"], conditioning_embedding_out_channels=(4, 8))
    return diffusers.StableDiffusionControlNetPipeline(**parts, controlnet=control, requires_safety_checker=False)


def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    network = unet(**added, projection_class_embeddings_input_dim=28, cross_attention_dim=32)
    encoders = clip(), clip(transformers.CLIPTextModelWithProjection), tokenizer(), tokenizer()
    scheduler = diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="leading")
    return diffusers.StableDiffusionXLPipeline(vae(), *encoders, network, scheduler)


def sd3():
    sizes = {"joint_attention_dim": 32, "caption_projection_dim": 16, "pooled_projection_dim": 32, "out_channels": 4}
    network = diffusers.SD3Transformer2DModel(8, 1, 4, 1, 8, 2, **sizes, pos_embed_max_size=16)
    first, second = (clip(transformers.CLIPTextModelWithProjection) for _ in range(2))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    parts = vae(shift_factor=0.06, scaling_factor=1.5), first, tokenizer(), second, tokenizer(), None, None
    return diffusers.StableDiffusion3Pipeline(loud(network), scheduler, *parts)


def flux():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 16}
    layers = {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 2, 2)}
    network = diffusers.FluxTransformer2DModel(**sizes, **layers, guidance_embeds=True)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    autoencoder = vae(shift_factor=0.1, scaling_factor=0.36)
    return diffusers.FluxPipeline(scheduler, autoencoder, clip(), tokenizer(), t5(), tokenizer(), loud(network))


def pixart():
    sizes = {"in_channels": 4, "out_channels": 8, "cross_attention_dim": 16, "caption_channels": 32, "sample_size": 8}
    network = diffusers.PixArtTransformer2DModel(2, 8, num_layers=1, **sizes)
    return diffusers.PixArtSigmaPipeline(tokenizer(), t5(), vae(), network, diffusers.DPMSolverMultistepScheduler())


def marigold():
    zero_snr = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing", "prediction_type": "v_prediction"}
    scheduler = diffusers.DDIMScheduler(**BETAS, **zero_snr, clip_sample=False, set_alpha_to_one=False)
    parts = unet(in_channels=8), vae(), scheduler, clip(), tokenizer()
    return diffusers.MarigoldDepthPipeline(*parts, "depth", default_denoising_steps=4, default_processing_resolution=16)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def saved(name):
    """The folder of the pipeline that the function of this name builds. Copy it before changing it."""
    torch.manual_seed(0)
    folder = Path(_scratch().name, name)
    globals()[name]().save_pretrained(folder)
    return folder


def stock(folder):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, **_absent(folder))
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _absent(folder):
    index = diffusers.DiffusionPipeline.load_config(folder)
    return {name: None for name, value in index.items() if value == [None, None]}
