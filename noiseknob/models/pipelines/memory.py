"""Fits a pipeline into a GPU's memory, and lets it recover from running out."""

import functools
from typing import Any, Literal

import torch

from noiseknob.models.base import WORKING_BYTES
from noiseknob.models.pipelines.loading import networks_of

Offloading = Literal["none", "networks", "layers"]


def choose_offloading(sizes: list[int], free: int, offload: bool | str) -> Offloading:
    """Return what to keep in host memory, given the bytes of each network and the GPU's free bytes.

    With `"networks"` one network at a time is on the GPU, and with `"layers"` one layer, which is much slower.
    """
    if offload is False or (offload == "auto" and sum(sizes) + WORKING_BYTES <= free):
        return "none"
    return "networks" if max(sizes) + WORKING_BYTES <= free else "layers"


def offloading_for(pipe: Any, device: torch.device, offload: bool | str) -> Offloading:
    """Return `choose_offloading` for a pipeline that is still in host memory. Only CUDA offloads."""
    if device.type != "cuda":
        return "none"
    sizes = [sum(tensor.nbytes for tensor in network.state_dict().values()) for network in networks_of(pipe)]
    return choose_offloading(sizes, torch.cuda.mem_get_info(device)[0], offload)


def guard_decoding(vae: Any) -> None:
    """Make a VAE decode one image at a time, and report a lack of memory in a way that no pipeline swallows."""
    if hasattr(vae, "use_slicing"):  # Decoding a whole batch at once takes more memory than sampling it.
        vae.enable_slicing()
    decode = vae.decode

    @functools.wraps(decode)
    def guarded(*arguments: Any, **options: Any) -> Any:
        try:
            return decode(*arguments, **options)
        except torch.OutOfMemoryError as error:  # Sana's pipeline catches this type, and goes on without an image.
            raise MemoryError(error) from error

    vae.decode = guarded
