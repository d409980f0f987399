"""Faster CPU versions of the layers of a UNet or VAE. Each computes the same function, up to rounding."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

_FEW_PIXELS = 1024  # Up to this many pixels, the whole attention matrix is small enough to compute at once.


def optimize_for_cpu(network: Any) -> None:
    """Replace a network's upsampling, attention and group norm computations with faster ones, in place.

    Layers that a LoRA wraps have other types, and are left unchanged.
    """
    for layer in network.modules():
        if type(layer) is Upsample2D and layer.interpolate and layer.norm is None:
            _fold_upsampling(layer)
        elif type(layer) is Attention and _is_single_head_attention(layer):
            layer.set_processor(_PixelAttention(layer))
        elif type(layer) is nn.GroupNorm and layer.affine and layer.weight.dtype != torch.float32:
            layer.forward = functools.partial(_norm_in_float32, layer)  # type: ignore[method-assign]


def _fold_upsampling(layer: Any) -> None:
    """Make an upsampling layer run as one transposed 4×4 convolution.

    That equals doubling each pixel followed by a 3×3 convolution, with 4/9 of the multiplications.
    """
    conv, original_forward = getattr(layer, "conv", None), layer.forward
    if type(conv) is not nn.Conv2d or (conv.kernel_size, conv.padding) != ((3, 3), (1, 1)):
        return
    weight = F.avg_pool2d(conv.weight.float(), 2, stride=1, padding=1, divisor_override=1)
    weight = weight.flip(2, 3).transpose(0, 1).to(conv.weight.dtype).contiguous(memory_format=torch.channels_last)

    def forward(x: Tensor, output_size: Any = None) -> Tensor:
        if output_size is not None:
            return original_forward(x, output_size)
        return F.conv_transpose2d(x, weight, conv.bias, stride=2, padding=1)

    layer.forward = forward


def _is_single_head_attention(layer: Any) -> bool:
    """Return whether the layer is single-head self-attention over pixels, as in DDPM's UNet."""
    projections = layer.to_q, layer.to_k, layer.to_v, layer.to_out[0]
    return (
        type(layer.processor) is AttnProcessor2_0
        and layer._from_deprecated_attn_block
        and layer.heads == 1
        and layer.group_norm is not None
        and layer.spatial_norm is None
        and all(type(linear) is nn.Linear and linear.bias is not None for linear in projections)
    )


class _PixelAttention:
    """An attention processor that computes the projections as 1×1 convolutions.

    Those use oneDNN's kernels, and need no transposing.
    """

    def __init__(self, layer: Any) -> None:
        self.weight = torch.cat([layer.to_q.weight, layer.to_k.weight, layer.to_v.weight])[..., None, None]
        self.bias = torch.cat([layer.to_q.bias, layer.to_k.bias, layer.to_v.bias])
        self.original_processor = layer.processor

    def __call__(self, layer: Any, x: Tensor, temb: Any = None, **unused: Any) -> Tensor:
        if x.shape[2] * x.shape[3] > _FEW_PIXELS:
            return self.original_processor(layer, x)
        query, key, value = F.conv2d(layer.group_norm(x), self.weight, self.bias).flatten(2).mT.chunk(3, dim=2)
        attended = torch.softmax((query * layer.scale) @ key.mT, dim=2) @ value
        to_out = layer.to_out[0]
        output = F.conv2d(
            attended.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2), to_out.weight[..., None, None], to_out.bias
        )
        return (output + x if layer.residual_connection else output) / layer.rescale_output_factor


def _norm_in_float32(layer: nn.GroupNorm, x: Tensor) -> Tensor:
    """Apply a half-precision group norm, in float32 if the input has few pixels.

    On such inputs, torch's channels-last kernel for half precision takes several times as long.
    """
    if x[0, 0].numel() >= _FEW_PIXELS:
        return nn.GroupNorm.forward(layer, x)
    return F.group_norm(x.float(), layer.num_groups, layer.weight.float(), layer.bias.float(), layer.eps).to(x.dtype)
