"""One device, shared by the sampler and by the encoding and decoding that go on beside it."""

import contextlib
import gc
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from noiseknob.errors import PointError, one_line
from noiseknob.models.memory import out_of_memory

T = TypeVar("T")
_MEMORY_SHARE = 0.7  # Of the free memory; the rest is for encoding and decoding beside the sampler.


class NoMemory(PointError):
    """The device had no room for some work."""


class Device:
    """Sampling and side work each have a lock and a stream, so that neither queues behind the other.

    torch caches freed memory for each stream apart. So a stream belongs to a kind of work and not to a thread: two
    threads that sampled in turn would each keep a working set. Whoever needs both locks takes sampling's first.
    """

    def __init__(self, name: str, threads: int) -> None:
        self.torch, self._threads = torch.device(name), threads
        self.cuda = self.torch.type == "cuda"
        self.name = torch.cuda.get_device_name(self.torch) if self.cuda else self.torch.type
        self.sampling, self.side = threading.RLock(), threading.RLock()
        # Side work goes first: it is short, and waits for its results several times for each item.
        priorities = {self.sampling: 0, self.side: -1} if self.cuda else {}
        self._streams = {lock: torch.cuda.Stream(self.torch, priority) for lock, priority in priorities.items()}

    def run(self, work: Callable[[], T], lock: threading.RLock, what: str) -> T:
        """`lock` is `sampling` or `side`. Raises NoMemory once the failed work's tensors are freed."""
        with lock, self._flags(), torch.no_grad(), self._stream(lock):
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                cause = one_line(error)[:120]
        raise NoMemory(
            f"{self.name} is out of memory for {what} ({cause}); free it, or choose a smaller model or image_size"
        )

    def run_alone(self, work: Callable[[], T], lock: threading.RLock, what: str) -> T:
        """With all the memory that there is: nothing runs beside it, and nothing is cached."""
        with self.sampling, self.side:
            gc.collect()
            if self.cuda:
                torch.cuda.empty_cache()
            elif self.torch.type == "mps":
                torch.mps.empty_cache()
            return self.run(work, lock, what)

    def synchronize(self) -> None:
        if self.cuda:
            torch.cuda.synchronize(self.torch)

    def fitting_batch(self, one_item: Callable[[], object]) -> int:
        """The power of two that a GPU's free memory allows, going by one step on one item."""

        def measure() -> int:
            for _ in range(2):  # The first pass also holds cuDNN's trial workspaces.
                torch.cuda.reset_peak_memory_stats(self.torch)
                one_item()
            each = torch.cuda.max_memory_allocated(self.torch) - torch.cuda.memory_allocated(self.torch)
            torch.cuda.empty_cache()
            return int(_MEMORY_SHARE * torch.cuda.mem_get_info(self.torch)[0] / max(each, 1))

        try:
            items = self.run_alone(measure, self.sampling, "a single item")
        except NoMemory:
            return 1
        return 1 << max(items.bit_length() - 1, 0)

    @contextlib.contextmanager
    def _stream(self, lock: threading.RLock) -> Iterator[None]:
        if not self.cuda:
            yield
            return
        with torch.cuda.device(self.torch), torch.cuda.stream(self._streams[lock]):
            yield

    @contextlib.contextmanager
    def _flags(self) -> Iterator[None]:
        """They hold for the whole process. A worker's keeps them, for its evaluator too; a caller gets its own back."""
        threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
        _set_flags(self._threads, benchmark or self.cuda)
        try:
            yield
        finally:
            if multiprocessing.parent_process() is None:
                _set_flags(threads, benchmark)


def _set_flags(threads: int, benchmark: bool) -> None:
    if torch.get_num_threads() != threads:  # Setting it drops oneDNN's cached kernels.
        torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = benchmark
