"""Where and how a point runs. Nothing here changes results beyond rounding."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal

from noiseknob.errors import UserError
from noiseknob.processes import cores
from noiseknob.run.gpus import Gpus, probe_gpus
from noiseknob.sweeps.results import COMPILE_WORKS

MAX_WORKERS = 256
ANY_AUTOMATIC_PRECISION = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Placement:
    """The workers that run a point. `devices` has one entry for each worker."""

    devices: tuple[str, ...]
    threads: int  # In each worker.
    in_flight: int  # Batches in each worker. With two, one is read while the other is sampled.
    gpus: Gpus = field(default_factory=Gpus)  # As they were probed. They have a `problem` if the CPU took their place.

    @property
    def kind(self) -> str:
        """The type of device: `cpu`, `mps` or `cuda`."""
        return self.devices[0].partition(":")[0]


def compile_warning(outcome: str | None) -> str | None:
    """Return a warning for the `compile` entry of `point.json`, or None if compiling worked or was not tried."""
    if outcome in (None, COMPILE_WORKS):
        return None
    return (
        f"torch.compile failed ({outcome}), so sampling goes on without it, to the same results. "
        "It needs gcc, g++ and Python's headers where it runs; runtime.compile=false skips the attempt."
    )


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
    offload: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise ValueError(f"runtime.device must be auto, cpu, mps, cuda or cuda:N, not {self.device}")
        for key, limit in (("batch_size", 4096), ("workers", MAX_WORKERS), ("threads", 1024)):
            if getattr(self, key) is not None and not 1 <= getattr(self, key) <= limit:
                raise ValueError(f"runtime.{key} must lie between 1 and {limit}, or be null to choose automatically")

    def placement(self, cpu_workers: int = 1, falls_back_to_cpu: bool = False) -> Placement:
        """Return the workers to use on this machine. Raise UserError if torch cannot use the GPUs.

        Args:
            cpu_workers: How many CPU processes the job could keep busy. It applies if neither `workers` nor `threads`
                is set.
            falls_back_to_cpu: Whether `device="auto"` takes the CPU if there are GPUs that torch cannot use.
        """
        probed = probe_gpus() if self.device.startswith(("auto", "cuda")) else Gpus()
        if probed.problem and not (falls_back_to_cpu and self.device == "auto"):
            raise UserError(f"{probed.problem}, or set runtime.device=cpu")
        gpus = [] if probed.problem else [f"cuda:{n}" for n in range(probed.number)]
        gpu_choices = [*gpus, "cuda"] if gpus else []
        if self.device.startswith("cuda") and self.device not in gpu_choices:
            raise UserError(f"runtime.device={self.device}, but torch sees {len(gpus)} GPUs; set runtime.device=auto")
        pool = {"auto": gpus or ["cpu"], "cuda": gpus}.get(self.device, [self.device])
        default_workers = min(cpu_workers, cores()) if pool == ["cpu"] and self.threads is None else len(pool)
        devices = tuple(pool[n % len(pool)] for n in range(self.workers or default_workers))
        overlap = bool(gpus) if self.overlap == "auto" else self.overlap
        return Placement(devices, self.threads or _default_threads(len(devices)), 2 if overlap else 1, probed)

    def precisions(self, placement: Placement, half: str = "float16") -> list[str]:
        """Return the dtypes to try, in order. `half` is the one that the model names for half precision.

        float16 is more precise, but bfloat16 has the range of float32, which some schedules need. On a GPU without
        bfloat16, float32 takes its place.
        """
        if self.precision != "half" and not (self.precision == "auto" and placement.kind == "cuda"):
            return ["float32" if self.precision == "auto" else self.precision]
        wide = "bfloat16" if placement.gpus.have_bfloat16 else "float32"
        return {"float16": ["float16", wide], "bfloat16": [wide], "float32": ["float32"]}[half]
