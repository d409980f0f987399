"""Where and how a point runs. Nothing here changes results beyond rounding."""

import os
import re
import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from noiseknob.errors import UserError
from noiseknob.processes import cores
from noiseknob.sweeps.results import COMPILE_WORKS

MAX_WORKERS = 256


@dataclass(frozen=True)
class Placement:
    """The workers that run a point. `devices` has one entry for each worker."""

    devices: tuple[str, ...]
    threads: int  # In each worker.
    in_flight: int  # Batches in each worker. With two, one is read while the other is sampled.

    @property
    def kind(self) -> str:
        """The type of device: `cpu`, `mps` or `cuda`."""
        return self.devices[0].partition(":")[0]


def torch_is_cpu_only() -> bool:
    """Return whether the installed torch has no CUDA support, without importing it."""
    return version("torch").endswith("+cpu") or sys.platform == "darwin"


def compile_warning(outcome: str | None) -> str | None:
    """Return a warning for the `compile` entry of `point.json`, or None if compiling worked or was not tried."""
    if outcome in (None, COMPILE_WORKS):
        return None
    return (
        f"torch.compile failed ({outcome}), so sampling goes on without it, to the same results. "
        "It needs gcc, g++ and Python's headers where it runs; runtime.compile=false skips the attempt."
    )


def _gpu_count() -> int:
    """Return the number of CUDA devices that torch sees."""
    if torch_is_cpu_only():  # A sweep whose results are all stored then never imports torch.
        return 0
    import torch

    return torch.cuda.device_count()


def _default_threads(workers: int) -> int:
    """Return each worker's share of the cores, but no more than `OMP_NUM_THREADS`."""
    share = max(1, cores() // workers)
    # The variable may be a list, with a number for each nesting level.
    requested = re.match(r"\s*[1-9]\d*", os.environ.get("OMP_NUM_THREADS", ""))
    return min(share, int(requested[0])) if requested else share


@dataclass(frozen=True)
class Runtime:
    """The `runtime` config group. `None` and `"auto"` leave a choice to noiseknob."""

    device: str = "auto"
    precision: Literal["auto", "half", "float32", "float16", "bfloat16"] = "auto"
    batch_size: int | None = None
    workers: int | None = None
    threads: int | None = None
    compile: bool | Literal["auto"] = "auto"
    overlap: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise ValueError(f"runtime.device must be auto, cpu, mps, cuda or cuda:N, not {self.device}")
        for key, limit in (("batch_size", 4096), ("workers", MAX_WORKERS), ("threads", 1024)):
            if getattr(self, key) is not None and not 1 <= getattr(self, key) <= limit:
                raise ValueError(f"runtime.{key} must lie between 1 and {limit}, or be null to choose automatically")

    def placement(self, cpu_workers: int = 1) -> Placement:
        """Return the workers to use on this machine. Raise UserError if `device` names a GPU that torch does not see.

        Args:
            cpu_workers: How many CPU processes the job could keep busy. It applies if neither `workers` nor `threads`
                is set.
        """
        gpus = [f"cuda:{n}" for n in range(_gpu_count())] if self.device.startswith(("auto", "cuda")) else []
        gpu_choices = [*gpus, "cuda"] if gpus else []
        if self.device.startswith("cuda") and self.device not in gpu_choices:
            raise UserError(f"runtime.device={self.device}, but torch sees {len(gpus)} GPUs; set runtime.device=auto")
        pool = {"auto": gpus or ["cpu"], "cuda": gpus}.get(self.device, [self.device])
        default_workers = min(cpu_workers, cores()) if pool == ["cpu"] and self.threads is None else len(pool)
        devices = tuple(pool[n % len(pool)] for n in range(self.workers or default_workers))
        overlap = bool(gpus) if self.overlap == "auto" else self.overlap
        return Placement(devices, self.threads or _default_threads(len(devices)), 2 if overlap else 1)

    def precisions(self, placement: Placement) -> list[str]:
        """Return the dtypes to try, in order.

        float16 is more precise, but bfloat16 has the range of float32, which some schedules need.
        """
        if self.precision == "half" or (self.precision == "auto" and placement.kind == "cuda"):
            return ["float16", "bfloat16"]
        return ["float32" if self.precision == "auto" else self.precision]
