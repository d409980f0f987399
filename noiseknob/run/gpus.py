"""Finds out which GPUs this machine has, and whether torch can use them."""

import sys
import warnings
from importlib.metadata import version
from typing import NamedTuple

from noiseknob.errors import one_line

_INSTALL_HINT = (
    "install a build of torch that fits this GPU and its driver, as in `pip install --force-reinstall torch "
    "--index-url https://download.pytorch.org/whl/cu126`"
)


class Gpus(NamedTuple):
    """The CUDA devices that torch sees.

    Attributes:
        number: How many there are.
        memory: The bytes of the smallest one.
        have_bfloat16: Whether all of them compute in bfloat16 natively.
        problem: Why torch cannot use them, and how to fix that. None if it can.
    """

    number: int = 0
    memory: int = 0
    have_bfloat16: bool = True
    problem: str | None = None


def torch_is_cpu_only() -> bool:
    """Return whether the installed torch has no CUDA support, without importing it."""
    return version("torch").endswith("+cpu") or sys.platform == "darwin"


def probe_gpus() -> Gpus:
    """Start CUDA and describe its devices. `device_count` alone also counts GPUs whose driver is too old.

    It allocates nothing, so this process takes no GPU memory from the workers.
    """
    if torch_is_cpu_only():  # A sweep whose results are all stored then never imports torch.
        return Gpus()
    import torch

    with warnings.catch_warnings(action="ignore"):  # They repeat the problem.
        if not (number := torch.cuda.device_count()):
            return Gpus()
        try:
            torch.cuda.init()
            devices = [torch.cuda.get_device_properties(index) for index in range(number)]
        except Exception as error:  # RuntimeError for the driver, and others from torch's deferred checks.
            return Gpus(number, problem=_problem(one_line(error).partition(" Please ")[0][:200]))
    oldest = min(devices, key=lambda device: (device.major, device.minor))
    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    if 10 * oldest.major + oldest.minor < min(built_for, default=0):
        return Gpus(number, problem=_problem(f"it has no kernels for the {oldest.name}"))
    return Gpus(number, min(device.total_memory for device in devices), oldest.major >= 8)


def _problem(cause: str) -> str:
    return f"torch {version('torch')} cannot use this machine's GPUs ({cause.rstrip('.')}); {_INSTALL_HINT}"
