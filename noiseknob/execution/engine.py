"""A loaded network on its device. Arrays go in and out, so that threads share no tensors but the weights."""

import contextlib
import getpass
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from noiseknob.errors import NotFinite, PointError
from noiseknob.execution.conditions import Arrays, to_arrays, to_batch
from noiseknob.models.base import NOTHING, Model, Network, Size, generate_of
from noiseknob.sampling.loop import Denoise, generators_of, item_noise, solve
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule

T = TypeVar("T")
Array = NDArray[Any]
# Compiling takes a few minutes and saves a part of the time, so it is repaid from about this much work onwards.
COMPILE_FROM_SECONDS = 600
_MEMORY_SHARE = 0.7  # Of the free memory; the rest is for encoding and decoding beside the sampler.


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def attention_order(capability: tuple[int, int]) -> list[SDPBackend]:
    """cuDNN's attention is the fastest from Hopper on, and FlashAttention before."""
    fast = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    return [*(fast if capability >= (9, 0) else fast[::-1]), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Engine:
    def __init__(self, model: Model, device: str, precision: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.device = torch.device(device)
        self.cuda = self.device.type == "cuda"
        self._thread = threading.local()
        self._sampling, self._side_work = threading.Lock(), threading.Lock()
        with self._on_device():
            self.loaded = model.load(self.device, getattr(torch, precision))
        self.levels = model.levels
        if model.is_pipeline:
            self._generate = generate_of(self.loaded)
        else:
            self.network = Network(self.loaded, takes_input=model.takes != (NOTHING,))
        if self.cuda:
            torch.backends.cudnn.benchmark = True
            torch.cuda.synchronize(self.device)
        self.name = torch.cuda.get_device_name(self.device) if self.cuda else self.device.type
        self.limit: int | None = None  # The largest batch that fits, once that is known.
        self._compiled: Denoise | None = None
        self._compiled_size = 0
        self._seconds_per_item = 0.0
        self._batches = 0

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """Each thread has a stream of its own, so that decoding does not queue behind sampling."""
        if self.cuda and not hasattr(self._thread, "stream"):
            torch.cuda.set_device(self.device)
            self._thread.stream = torch.cuda.Stream(self.device)
        with torch.no_grad(), torch.cuda.stream(self._thread.stream) if self.cuda else contextlib.nullcontext():
            yield

    def encode(self, source: Any) -> Arrays:
        with self._side_work, self._on_device():
            condition = to_arrays(self.network.encode(source))
        if not all(np.isfinite(array).all() for array in condition.values()):
            raise NotFinite("the encoder gave non-finite values; check the weights, or set runtime.precision=float32")
        return condition

    def decode(self, latents: Array, size: Size, settings: Sequence[Mapping[str, float]]) -> list[Array | None]:
        """The prediction under each set of thresholds."""
        with self._side_work, self._on_device():
            decoded = self.network.decode(torch.tensor(latents, device=self.device), size)
            return [decoded(**thresholds) if callable(decoded) else decoded for thresholds in settings]

    def sample(
        self,
        seeds: Sequence[int],
        conditions: Sequence[Arrays],
        schedule: Schedule,
        sampler: Sampler,
        batch_size: int,
        compile_: bool | str = False,
        remaining: int = 0,
    ) -> Iterator[tuple[Array, float]]:
        """Final latents and the seconds that they took, in order, in batches that fit in memory."""
        plan = sampler.plan(schedule, self.network.prediction, self.levels)
        with self._sampling, self._on_device():
            if self.cuda and self.limit is None:
                self.limit = self._fitting_batch(conditions[0])

        def latents_of(some: slice, size: int) -> Array:
            condition = to_batch(conditions[some], self.device)
            noise = item_noise(seeds[some], self.network.latent_shape, self.device)
            latents = solve(self._denoiser(size, compile_, remaining), plan, condition, noise).cpu().numpy()
            if not np.isfinite(latents).all():
                raise NotFinite("the latents are not finite; choose a milder schedule, or runtime.precision=float32")
            return latents

        return self._in_batches(len(seeds), batch_size, latents_of)

    def generate(
        self, seeds: Sequence[int], inputs: Sequence[Any], schedule: Schedule, sampler: Sampler, batch_size: int
    ) -> Iterator[tuple[Sequence[Array | None], float]]:
        """Likewise a pipeline's outputs."""

        def outputs_of(some: slice, size: int) -> Sequence[Array | None]:
            outputs = self._generate(inputs[some], generators_of(seeds[some]), schedule, sampler)
            if len(outputs) != len(seeds[some]):
                raise PointError(f"the pipeline gave {len(outputs)} outputs for {len(seeds[some])} inputs")
            return outputs

        return self._in_batches(len(seeds), batch_size, outputs_of)

    def _in_batches(self, count: int, batch_size: int, run: Callable[[slice, int], T]) -> Iterator[tuple[T, float]]:
        start = 0
        while start < count:
            with self._sampling, self._on_device(), self._attention():
                size, began = min(batch_size, self.limit or batch_size), time.monotonic()
                try:
                    result = run(slice(start, start + size), size)
                except (RuntimeError, MemoryError) as error:
                    if not _out_of_memory(error):
                        raise
                    if size == 1:
                        raise PointError(f"{self.name} is out of memory for a single item; free it") from error
                    self.limit = size // 2
                    continue
                seconds = time.monotonic() - began
                self._batches += 1
                if self._batches > 1 and start + size <= count:  # The first batch includes warming up.
                    self._seconds_per_item = seconds / size
            start += size
            yield result, seconds

    def _attention(self) -> contextlib.AbstractContextManager[Any]:
        if not self.cuda:
            return contextlib.nullcontext()
        return sdpa_kernel(attention_order(torch.cuda.get_device_capability(self.device)), set_priority=True)

    def _fitting_batch(self, condition: Arrays) -> int:
        """The power of two that free memory allows, going by one step on one item."""
        x = torch.zeros((1, *self.network.latent_shape), device=self.device)
        t = torch.zeros(1, dtype=torch.long, device=self.device)
        with self._side_work:
            for _ in range(2):  # The first pass also holds cuDNN's trial workspaces.
                torch.cuda.reset_peak_memory_stats(self.device)
                self.network.denoise(x, t, to_batch([condition], self.device), x)
            each = torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)
            torch.cuda.empty_cache()
            items = int(_MEMORY_SHARE * torch.cuda.mem_get_info(self.device)[0] / max(each, 1))
        return 1 << max(items.bit_length() - 1, 0)

    def _denoiser(self, size: int, compile_: bool | str, remaining: int) -> Denoise:
        repaid = self._compiled is not None or self._seconds_per_item * remaining > COMPILE_FROM_SECONDS
        if not (compile_ is True or (compile_ == "auto" and self.cuda and repaid)):
            return self.network.denoise
        # Nodes that share one cache over NFS corrupt it, and TMPDIR may well be on NFS.
        cache = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}", socket.gethostname())
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
        compiled = self._compiled = self._compiled or torch.compile(self.network.denoise, dynamic=False)

        def padded(*inputs: Any) -> Tensor:
            """Always `size` items in one layout, since any other shape would compile again."""
            count = len(inputs[0])
            full = tree_map_only(Tensor, lambda t: torch.cat([t, t[-1:].expand(size - count, *t.shape[1:])]), inputs)
            # Tracing patches torch.nn.Module for all threads, so no other network may run meanwhile.
            with self._side_work if self._compiled_size != size else contextlib.nullcontext():
                output = compiled(*full)[:count]
            self._compiled_size = size
            return output

        return padded
