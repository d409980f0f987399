"""`torch.compile` as a gain in speed that may be lost: where it fails, the network runs as it is."""

import functools
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from noiseknob.errors import one_line
from noiseknob.models.memory import out_of_memory
from noiseknob.sweeps.results import COMPILES


class Compiler:
    """Runs functions through `torch.compile` while `wanted` is set, and without it once compiling has failed."""

    def __init__(self) -> None:
        self.wanted = False
        self.outcome: str | None = None  # Once compiling was tried: COMPILES, or why it failed.

    @property
    def on(self) -> bool:
        return self.wanted and self.outcome in (None, COMPILES)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, which runs compiled while the compiler is on. Each new shape compiles again."""

        @functools.cache
        def compiled() -> Callable[..., Any]:
            use_node_cache()
            return torch.compile(function, dynamic=False)

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if not self.on:
                return function(*arguments, **options)
            try:
                output, outcome = compiled()(*arguments, **options), COMPILES
            except Exception as error:  # From torch, Triton, the C compiler or the cache's disk.
                if out_of_memory(error):
                    raise
                outcome = _cause(error)
            if outcome != COMPILES:
                output = function(*arguments, **options)  # A fault of the network's own is raised here, as itself.
            self.outcome = outcome
            return output

        return call


def use_node_cache() -> None:
    """Nodes that share one cache over NFS corrupt it, and TMPDIR may well be on NFS. A user's own choice stands.

    That the variable is set tells nothing: importing `torch._dynamo` fills it with torch's default.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    usual = Path(default_cache_dir())
    current = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", usual))
    if usual in (current, current.parent):  # A job may also inherit the folder of the node that submitted it.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(usual / socket.gethostname())


def _cause(error: Exception) -> str:
    """A compiler's own complaint, if the message quotes one among its command lines."""
    error = getattr(error, "inner_exception", error)
    lines = str(error).strip().splitlines() or [""]
    complaint = next((line[line.index("error: ") :] for line in lines if " error: " in line), lines[0])
    return f"{type(error).__name__}: {one_line(complaint)[:200]}"
