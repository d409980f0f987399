"""The mini model, with faults to order."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch

from noiseknob.models.mini.model import Mini


class Troubled(Mini):
    def __init__(self, fault: str = "none", pause: float = 0.0, log: str | None = None, gate: str | None = None):
        super().__init__()
        self.fault, self.pause, self.log = fault, pause, log
        self.gate = gate  # The third batch waits until this file exists.

    def fingerprint(self):
        return [super().fingerprint(), self.fault]

    def load(self, device, dtype):
        network = super().load(device, dtype)
        denoise, batches = network.denoise, []

        def troubled(x, t, condition, x0_prev):
            time.sleep(self.pause)
            if self.fault == "memory" and len(x) > 2:
                raise torch.OutOfMemoryError("out of memory")
            if t[0] == 999:
                batches.append(len(x))
                if self.log:
                    with Path(self.log).open("a") as file:
                        file.write(f"{os.getpid()} {len(x)}\n")
            while self.gate and len(batches) == 3 and not Path(self.gate).exists():
                time.sleep(0.1)
            if self.fault == "raise":
                raise ZeroDivisionError("a bug in the model")
            if self.fault == "second_worker_dies" and multiprocessing.current_process().name.endswith("-2"):
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "interrupt" and len(batches) == 3 and not Path("interrupted").exists():
                Path("interrupted").touch()
                raise KeyboardInterrupt
            overflows = self.fault == "nan" or (self.fault == "float16" and dtype == torch.float16)
            return denoise(x, t, condition, x0_prev) * (torch.nan if overflows else 1)

        network.denoise = troubled
        return network
