"""A model that is loaded on a device. It takes and returns NumPy arrays, and splits work into batches that fit."""

import contextlib
import functools
import gc
import multiprocessing
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from noiseknob.errors import NotFinite, PointError, UserError, is_out_of_memory, one_line
from noiseknob.models.base import Generate, Model, Network, Size
from noiseknob.plugins.members import Members, list_of
from noiseknob.run.requests import SamplingOptions
from noiseknob.sampling.loop import make_generators, make_noise_source, solve
from noiseknob.sweeps.results import COMPILE_WORKS

T = TypeVar("T")
Array = NDArray[Any]
Arrays = dict[str, Array]  # A condition between stages: a tensor, or a tuple or dict of tensors, as named arrays.
COMPILE_FROM_SECONDS = 600  # Compiling takes a few minutes, and pays off from about this much sampling.
_MEMORY_SHARE = 0.7  # How much of a GPU's free memory a batch may take.
_SINGLE, _BY_INDEX, _BY_NAME = "condition", "condition#", "condition."


class Compiler:
    """Runs functions through `torch.compile`, and falls back to eager mode once compiling has failed.

    Attributes:
        wanted: Whether to compile. The engine sets it before each batch.
        outcome: None until compiling has been tried, and then `COMPILE_WORKS` or the reason why it failed.
    """

    def __init__(self) -> None:
        self.wanted = False
        self.outcome: str | None = None

    @property
    def on(self) -> bool:
        """Whether compiling is wanted and has not failed."""
        return self.wanted and self.outcome in (None, COMPILE_WORKS)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of `function` that runs compiled while `on` is true. Each new shape compiles again."""

        @functools.cache
        def compiled() -> Callable[..., Any]:
            use_per_node_compile_cache()
            return torch.compile(function, dynamic=False)

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if not self.on:
                return function(*arguments, **options)
            try:
                output, outcome = compiled()(*arguments, **options), COMPILE_WORKS
            except Exception as error:  # From torch, Triton, the C compiler or the cache's disk.
                if is_out_of_memory(error):
                    raise
                outcome = _describe_compile_error(error)
            if outcome != COMPILE_WORKS:
                output = function(*arguments, **options)  # An error in the network itself is raised here, unchanged.
            self.outcome = outcome
            return output

        return call


def use_per_node_compile_cache() -> None:
    """Give this machine its own folder for torch's compile cache, unless the user has chosen a folder.

    Nodes that share one cache over NFS corrupt it, and TMPDIR may be on NFS. A user's choice is recognised by the value
    of TORCHINDUCTOR_CACHE_DIR, not by its presence, because importing `torch._dynamo` sets it to torch's default.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    default = Path(default_cache_dir())
    current = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default))
    if default in (current, current.parent):  # A job may also inherit the folder of the node that submitted it.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(default / socket.gethostname())


def _describe_compile_error(error: Exception) -> str:
    """Return one line on why compiling failed.

    If the error quotes a compiler's output among its command lines, this is the compiler's own `error:` line.
    """
    error = getattr(error, "inner_exception", error)
    lines = str(error).strip().splitlines() or [""]
    message = next((line[line.index("error: ") :] for line in lines if " error: " in line), lines[0])
    return f"{type(error).__name__}: {one_line(message)[:200]}"


class OutOfMemory(PointError):
    """The device had no room for some work."""


class Engine(ABC):
    """Runs a loaded model on one device, from one thread.

    Attributes:
        name: The name of the device.
        loaded: What the model's `load` returned.
        limit: The largest batch that fits in memory, once that is known.
    """

    def __init__(self, model: Model, device: str, precision: str, threads: int, offload: bool | str = "auto") -> None:
        self.device, self._threads = torch.device(device), threads
        self._cuda = self.device.type == "cuda"
        self.name = torch.cuda.get_device_name(self.device) if self._cuda else self.device.type
        extra = [offload] if model.load_takes_offload else []
        self.loaded = self._run(lambda: model.load(self.device, getattr(torch, precision), *extra), "the weights")
        self.compiler, self._compilable = Compiler(), True
        self.limit: int | None = None
        self._batches, self._seconds_per_sample = 0, 0.0

    @abstractmethod
    def _sample_batch(self, seeds: Sequence[int], conditions: Sequence[Any], options: SamplingOptions) -> Any:
        """Return one result for each seed."""

    def sample(
        self, seeds: Sequence[int], conditions: Sequence[Any], options: SamplingOptions
    ) -> Iterator[tuple[Any, float]]:
        """Yield the results of one batch after another, each with the seconds that it took.

        A batch that runs out of memory is halved.
        """
        start = 0
        while start < len(seeds):
            size = min(options.batch_size, self.limit or options.batch_size)
            rows = list(range(start, min(start + size, len(seeds))))
            self.compiler.wanted = self._wants_compiling(options)
            padded = rows + rows[-1:] * (size - len(rows)) if self.compiler.on else rows  # A new shape recompiles.
            batch = partial(self._sample_batch, [seeds[n] for n in padded], [conditions[n] for n in padded], options)
            began = time.monotonic()
            try:
                results = self._run(batch, "a batch")
            except OutOfMemory:
                self.limit = max(len(padded) // 2, 1)
                if len(padded) > 1:
                    continue
                self._free_memory()
                results = self._run(batch, "a single item")
            seconds = time.monotonic() - began
            self._batches += 1
            if self._batches > 1 and len(rows) == size:  # The first batch includes warming up.
                self._seconds_per_sample = seconds / size
            start += len(rows)
            yield results[: len(rows)], seconds

    def _wants_compiling(self, options: SamplingOptions) -> bool:
        if options.compile is True and not self._compilable:
            raise UserError("runtime.compile=true, but this pipeline has no network to compile; set it to auto")
        if options.compile != "auto":
            return bool(options.compile)
        pays_off = self._seconds_per_sample * options.remaining > COMPILE_FROM_SECONDS
        return self._cuda and self._compilable and (pays_off or self.compiler.outcome is not None)

    def _run(self, work: Callable[[], T], what: str) -> T:
        """Call `work` without gradients. If memory runs out, raise OutOfMemory once its tensors are freed."""
        on_device = torch.cuda.device(self.device) if self._cuda else contextlib.nullcontext()
        with self._global_flags(), torch.no_grad(), on_device:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                cause = one_line(error)[:120]
        raise OutOfMemory(
            f"{self.name} is out of memory for {what} ({cause}); free it, set runtime.offload=true, or choose a "
            "smaller model or image_size"
        )

    def _run_or_retry(self, work: Callable[[], T], what: str) -> T:
        """Call `work`. If memory runs out, free all cached memory and call it once more."""
        with contextlib.suppress(OutOfMemory):
            return self._run(work, what)
        self._free_memory()
        return self._run(work, what)

    def _free_memory(self) -> None:
        gc.collect()
        if self._cuda:
            torch.cuda.empty_cache()
        elif self.device.type == "mps":
            torch.mps.empty_cache()

    @contextlib.contextmanager
    def _global_flags(self) -> Iterator[None]:
        """Set torch's threads and cuDNN's benchmark mode. Only the caller's process gets its own back."""
        threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
        _set_flags(self._threads, benchmark or self._cuda)
        try:
            yield
        finally:
            if multiprocessing.parent_process() is None:
                _set_flags(threads, benchmark)


def _set_flags(threads: int, benchmark: bool) -> None:
    if torch.get_num_threads() != threads:  # Setting it drops oneDNN's cached kernels.
        torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = benchmark


class LoopEngine(Engine):
    """Runs a network through noiseknob's own loop. Its samples are final latents."""

    def __init__(self, model: Model, device: str, precision: str, threads: int, offload: bool | str = "auto") -> None:
        super().__init__(model, device, precision, threads, offload)
        self.network, self._levels = Network(self.loaded, model), model.levels
        self._denoise = self.compiler.wrap(self.network.denoise)

    def encode(self, source: Any) -> Arrays:
        condition = self._run_or_retry(lambda: _to_arrays(self.network.encode(source)), "encoding one item")
        if not all(np.isfinite(array).all() for array in condition.values()):
            raise NotFinite("the encoder gave non-finite values; check the weights, or set runtime.precision=float32")
        return condition

    def sample(
        self, seeds: Sequence[int], conditions: Sequence[Arrays], options: SamplingOptions
    ) -> Iterator[tuple[Array, float]]:
        if self._cuda and self.limit is None:
            self.limit = self._largest_batch(conditions[0])
        return super().sample(seeds, conditions, options)

    def decode(
        self, latents: Array, size: Size, thresholds: Sequence[Mapping[str, float]], image: Array | None = None
    ) -> list[Array | None]:
        """Decode one sample, and return its output under each set of thresholds."""

        def outputs() -> list[Array | None]:
            extra = [image] if self.network.decode_takes_image else []
            decoded = self.network.decode(torch.tensor(latents, device=self.device), size, *extra)
            if callable(decoded):
                return [decoded(**settings) for settings in thresholds]
            if decoded is not None and any(thresholds):
                raise UserError("the model has `thresholds`, so its decode() must return a function that takes them")
            return [decoded] * len(thresholds)

        return self._run_or_retry(outputs, "decoding one item")

    def _sample_batch(self, seeds: Sequence[int], conditions: Sequence[Arrays], options: SamplingOptions) -> Array:
        plan = options.sampler.plan(options.schedule, self.network.prediction, self._levels)
        noise = make_noise_source(seeds, self.network.latent_shape, self.device)
        latents = solve(self._denoise, plan, _to_batch(conditions, self.device), noise).cpu().numpy()
        if not np.isfinite(latents).all():
            raise NotFinite("the latents are not finite; choose a milder schedule, or runtime.precision=float32")
        return latents

    def _largest_batch(self, condition: Arrays) -> int:
        """Return the power of two that the GPU's free memory holds, going by one step on one sample."""

        def measure() -> int:
            x = torch.zeros((1, *self.network.latent_shape), device=self.device)
            t = torch.zeros(1, dtype=torch.long, device=self.device)
            for _ in range(2):  # The first pass also holds cuDNN's trial workspaces.
                torch.cuda.reset_peak_memory_stats(self.device)
                self.network.denoise(x, t, _to_batch([condition], self.device), x)
            each = torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)
            torch.cuda.empty_cache()
            return int(_MEMORY_SHARE * torch.cuda.mem_get_info(self.device)[0] / max(each, 1))

        self._free_memory()
        try:
            samples = self._run(measure, "a single item")
        except OutOfMemory:
            return 1
        return 1 << max(samples.bit_length() - 1, 0)


class PipelineEngine(Engine):
    """Runs a pipeline. Its conditions are the inputs themselves, and its samples are the outputs."""

    def __init__(self, model: Model, device: str, precision: str, threads: int, offload: bool | str = "auto") -> None:
        super().__init__(model, device, precision, threads, offload)
        members = Members("model's pipeline", self.loaded)
        self._generate: Generate = members.method("generate", "inputs", "generators", "schedule", "sampler")
        modules = list_of(lambda value: isinstance(value, torch.nn.Module))
        denoisers = members.value("denoisers", modules, "a list of torch modules", ())
        for denoiser in denoisers:
            denoiser.forward = self.compiler.wrap(denoiser.forward)
        self._compilable = bool(denoisers)

    def _sample_batch(self, seeds: Sequence[int], conditions: Sequence[Any], options: SamplingOptions) -> Any:
        outputs = self._generate(conditions, make_generators(seeds), options.schedule, options.sampler)
        if len(outputs) != len(seeds):
            raise PointError(f"the pipeline gave {len(outputs)} outputs for {len(seeds)} inputs")
        return outputs


def _to_arrays(condition: Any) -> Arrays:
    """Convert what `encode` returned to named arrays."""
    if isinstance(condition, Mapping):
        named = {f"{_BY_NAME}{name}": tensor for name, tensor in condition.items()}
    elif isinstance(condition, tuple | list):
        named = {f"{_BY_INDEX}{index:03d}": tensor for index, tensor in enumerate(condition)}
    else:
        named = {} if condition is None else {_SINGLE: condition}
    if not all(isinstance(tensor, torch.Tensor) for tensor in named.values()):
        raise UserError("the model's encode() must return a tensor, or a tuple or dict of tensors")
    # Among several tensors, token ids and masks keep their type.
    as_float = {name: t.float() if name == _SINGLE or t.is_floating_point() else t for name, t in named.items()}
    return {name: tensor.contiguous().cpu().numpy() for name, tensor in as_float.items()}


def _to_batch(conditions: Sequence[Arrays], device: torch.device) -> Any:
    """Stack the conditions of several samples, in the form that `encode` returned them."""
    if len({tuple(sorted((name, array.shape) for name, array in arrays.items())) for arrays in conditions}) > 1:
        raise UserError("the model's encode() gives another shape for some items; resize or pad them to one")
    stacked = {name: torch.tensor(np.stack([c[name] for c in conditions]), device=device) for name in conditions[0]}
    if not stacked or _SINGLE in stacked:
        return stacked.get(_SINGLE)
    if next(iter(stacked)).startswith(_BY_INDEX):
        return tuple(stacked[name] for name in sorted(stacked))
    return {name.removeprefix(_BY_NAME): stacked[name] for name in sorted(stacked)}
