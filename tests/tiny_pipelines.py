"""diffusers pipelines of a few thousand random weights, each built on first use."""

import functools
import re
import shutil
import string
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from samples import edit_json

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


def sana():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_cross_attention_heads": 2, "caption_channels": 8}
    network = diffusers.SanaTransformer2DModel(
        4, 4, **sizes, num_layers=1, cross_attention_head_dim=4, cross_attention_dim=8, sample_size=8
    )
    blocks = {f"{side}_block_types": ("ResBlock",) * 2 for side in ("encoder", "decoder")}
    for side in ("encoder", "decoder"):
        blocks |= {
            f"{side}_block_out_channels": (8, 8),
            f"{side}_layers_per_block": (1, 1),
            f"{side}_qkv_multiscales": ((), ()),
        }
    autoencoder = diffusers.AutoencoderDC(latent_channels=4, attention_head_dim=2, **blocks)
    gemma = transformers.Gemma2Config(
        **TEXT | {"hidden_size": 8}, head_dim=4, num_key_value_heads=2, vocab_size=len(WORDS)
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.SanaPipeline(tokenizer(), transformers.Gemma2Model(gemma), autoencoder, network, scheduler)


def schnell():
    parts = flux().components
    parts["transformer"] = loud(
        type(parts["transformer"]).from_config(parts["transformer"].config, guidance_embeds=False)
    )
    return diffusers.FluxPipeline(**parts | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()})


def class_conditional():
    network = diffusers.UNet2DModel.from_config(ddpm().unet.config, sample_size=8, num_class_embeds=10)
    return diffusers.ConsistencyModelPipeline(network, diffusers.CMStochasticIterativeScheduler())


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


def with_scheduler(name, kind, folder="copy", **config):
    """A copy of a pipeline with another scheduler."""
    shutil.copytree(saved(name), folder)
    edit_json(Path(folder, "model_index.json"), lambda index: index.update(scheduler=["diffusers", f"{kind}Scheduler"]))
    edit_json(Path(folder, "scheduler/scheduler_config.json"), lambda own: own.update(config))
    return folder


def save_lora(name, folder):
    """A LoRA for the denoiser of the pipeline of this name, in diffusers' format."""
    torch.manual_seed(1)
    pipe, weights = stock(saved(name)), {}
    prefix = "unet" if hasattr(pipe, "unet") else "transformer"
    for key, layer in getattr(pipe, prefix).named_modules():
        if key.endswith(("to_q", "to_v")):
            weights[f"{prefix}.{key}.lora_A.weight"] = torch.randn(2, layer.in_features)
            weights[f"{prefix}.{key}.lora_B.weight"] = torch.randn(layer.out_features, 2)
    folder.mkdir()
    save_file(weights, folder / "style.safetensors")
    return folder / "style.safetensors"


def save_kohya_lora(file):
    """One for the UNet and the text encoder of `sd2`, in the format of kohya's trainer."""
    torch.manual_seed(1)
    pipe, weights = stock(saved("sd2")), {}
    for prefix, network in (("lora_unet_", pipe.unet), ("lora_te_text_model_", pipe.text_encoder)):
        for key, layer in network.named_modules():
            if key.endswith(("to_q", "proj_in", "q_proj", "out_proj", "fc1")):
                name, (rows, columns, *kernel) = key.removeprefix("text_model.").replace(".", "_"), layer.weight.shape
                weights[f"{prefix}{name}.lora_down.weight"] = torch.randn(2, columns, *kernel)
                weights[f"{prefix}{name}.lora_up.weight"] = torch.randn(rows, 2, *kernel)
                weights[f"{prefix}{name}.alpha"] = torch.tensor(1.0)
    Path(file).parent.mkdir()
    save_file(weights, file)
    return file


# From diffusers' names to those of Stable Diffusion's original checkpoints, for networks of two blocks.
_UNET_NAMES = {
    r"(resnets\.\d\.)norm1": r"\1in_layers.0",
    r"(resnets\.\d\.)conv1": r"\1in_layers.2",
    r"(resnets\.\d\.)norm2": r"\1out_layers.0",
    r"(resnets\.\d\.)conv2": r"\1out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"down_blocks.(\d).(res|att)\w+.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'att')}",
    r"mid_block.(res|att)\w+.(\d)": lambda m: f"middle_block.{2 * int(m[2]) + (m[1] == 'att')}",
    "up_blocks.0.upsamplers.0": "output_blocks.1.1",
    r"up_blocks.(\d).(res|att)\w+.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'att')}",
    "^": "model.diffusion_model.",
}
_VAE_NAMES = {
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
    r"up_blocks.(\d)": lambda m: f"up.{1 - int(m[1])}",
    "down_blocks": "down",
    "samplers.0": "sample",
    r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
    "resnets": "block",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    r"to_(\w)": r"\1",
    "^": "first_stage_model.",
}
_CLIP_NAMES = {"^(text_model.)?": "cond_stage_model.transformer.text_model."}


def original_weights():
    """Those of `sd2`, as one checkpoint file would hold them."""
    pipe, weights = stock(saved("sd2")), {}
    for network, names in ((pipe.unet, _UNET_NAMES), (pipe.vae, _VAE_NAMES), (pipe.text_encoder, _CLIP_NAMES)):
        for key, tensor in network.state_dict().items():
            for old, new in names.items():
                key = re.sub(old, new, key)
            weights[key] = tensor
    return weights


def settings_only(folder):
    """A copy of `sd2` without its weights."""
    return shutil.copytree(saved("sd2"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
