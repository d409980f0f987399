"""What the engine does when memory runs out or compiling fails, on a CPU. test_gpu.py has the real device."""

import contextlib
import functools
import os
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from noiseknob.errors import PointError, UserError
from noiseknob.models.base import Model
from noiseknob.run.engine import LoopEngine, PipelineEngine, use_per_node_compile_cache
from noiseknob.run.requests import SamplingOptions
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule

NO_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("FIND was unable to find an engine to execute this computation after trying 0 plans."),
    RuntimeError("GET was unable to find an engine to execute this computation"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
    MemoryError(),
]


class Toy:
    """A model and its own network. `on(stage, items)` is called wherever it works."""

    takes, gives, latent_shape = "image", "segments", (2,)

    def __init__(self, on=lambda stage, items: None):
        self.on = on

    def load(self, device, dtype):
        self.on("load", 1)
        return self

    def encode(self, source):
        self.on("encode", 1)
        return torch.full((2,), float(source))

    def denoise(self, x, t, condition, x0_prev):
        self.on("denoise", len(x))
        return (x + condition).sin()

    def decode(self, latents, size):
        self.on("decode", 1)
        return latents.numpy()


class ToyPipeline(Toy):
    gives, is_pipeline = "picture", True

    def generate(self, inputs, generators, schedule, sampler):
        self.on("denoise", len(inputs))
        return [source + torch.randn(2, generator=g).numpy() for source, g in zip(inputs, generators, strict=True)]


def engine_of(model, threads=1):
    kind = PipelineEngine if isinstance(model, ToyPipeline) else LoopEngine
    return kind(Model(model), "cpu", "float32", threads)


def batches_of(engine, count=8, size=8, compile_=False):
    conditions = range(count) if isinstance(engine.loaded, ToyPipeline) else [engine.encode(n) for n in range(count)]
    options = SamplingOptions(Schedule(), Sampler(2), size, compile_)
    return [results for results, _ in engine.sample(range(count), conditions, options)]


def failing(stage, error=NO_MEMORY[0], above=0, times=10**6):
    left = [times]

    def on(now, items):
        if now == stage and items > above and left[0]:
            left[0] -= 1
            raise error

    return on


@pytest.mark.parametrize("kind", [Toy, ToyPipeline])
@pytest.mark.parametrize("error", NO_MEMORY, ids=str)
def test_a_batch_that_does_not_fit_is_halved(kind, error):
    batches = batches_of(engine_of(kind(failing("denoise", error, above=2))))
    assert [len(batch) for batch in batches] == [2] * 4
    np.testing.assert_allclose(np.concatenate(batches), batches_of(engine_of(kind()))[0], rtol=1e-5)


def test_another_error_is_not_taken_for_memory():
    with pytest.raises(RuntimeError, match="illegal memory access"):
        batches_of(engine_of(Toy(failing("denoise", RuntimeError("CUDA error: an illegal memory access"), above=2))))


@pytest.mark.parametrize("stage", ["encode", "decode"])
def test_encoding_or_decoding_without_room_is_done_again(stage):
    engine = engine_of(Toy())
    (latents,) = batches_of(engine)
    engine.loaded.on = failing(stage, times=1)
    assert engine.encode(3)["condition"].tolist() == [3, 3]
    assert np.array_equal(engine.decode(latents[0], (1, 1), [{}])[0], latents[0])


@pytest.mark.parametrize(
    ("stage", "what"),
    [("load", "the weights"), ("encode", "encoding"), ("denoise", "a single item"), ("decode", "decoding")],
)
def test_no_room_at_all_fails_the_point_in_one_line(stage, what):
    with pytest.raises(PointError, match=f"^cpu is out of memory for {what}.*free it"):
        engine = engine_of(Toy(failing(stage)))
        engine.decode(batches_of(engine)[0][0], (1, 1), [{}])


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Makes engines that take the CUDA branches, with tensors on the CPU."""
    stand_ins = {
        "get_device_name": lambda device: "a GPU",
        "device": lambda device: contextlib.nullcontext(),
        "max_memory_allocated": lambda device: 300,
        "memory_allocated": lambda device: 200,
        "mem_get_info": lambda device: (700, 1000),
    } | dict.fromkeys(["empty_cache", "reset_peak_memory_stats"], lambda *device: None)
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)

    def make(model):
        engine = LoopEngine(Model(model), "cuda:0", "float32", 1)
        engine.device = torch.device("cpu")
        return engine

    return SimpleNamespace(engine=make)


def test_the_probe_sets_the_batch_and_may_run_out_of_memory_itself(as_on_cuda):
    assert [len(batch) for batch in batches_of(as_on_cuda.engine(Toy()))] == [4, 4]  # 70% of 700 holds 4 of 100.
    assert [len(batch) for batch in batches_of(as_on_cuda.engine(Toy(failing("denoise", times=1))))] == [1] * 8


def flags():
    attention = torch.backends.cuda.cudnn_sdp_enabled(), torch._C._get_sdp_priority_order()
    return torch.get_num_threads(), torch.backends.cudnn.benchmark, attention


def test_torch_chooses_the_attention_and_the_caller_keeps_its_flags(as_on_cuda):
    before, during = flags(), []
    torch.set_num_threads(3)
    try:
        batches_of(as_on_cuda.engine(Toy(lambda stage, items: during.append(flags()))))
        assert all(seen == (1, True, before[2]) for seen in during)
        assert flags() == (3, *before[1:])
    finally:
        torch.set_num_threads(before[0])


@pytest.fixture
def backend(monkeypatch):
    """torch traces as ever, and hands each graph to `backend.compile` in place of Inductor."""
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return backend.compile(graph)

    backend = SimpleNamespace(compile=lambda graph: graph, graphs=graphs)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=count))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", cache_dir())
    torch.compiler.reset()
    return backend


def no_headers(graph):
    raise RuntimeError("C++ compile error\n\nCommand:\ng++ a.cpp\na.cpp:1:10: fatal error: Python.h: No such file\n")


def test_a_short_last_batch_does_not_compile_again(backend):
    engine = engine_of(Toy())
    compiled = np.concatenate(batches_of(engine, 5, 2, True))
    assert len(backend.graphs) == 1
    assert engine.compiler.outcome == "works"
    np.testing.assert_allclose(compiled, batches_of(engine, 5)[0], rtol=1e-5)


def test_a_failed_compile_is_not_tried_again_and_changes_no_result(backend, as_on_cuda, monkeypatch):
    backend.compile = no_headers
    monkeypatch.setattr("noiseknob.run.engine.COMPILE_FROM_SECONDS", -1)
    engine = as_on_cuda.engine(Toy())
    latents = np.concatenate(batches_of(engine, 5, 2, "auto"))
    assert len(backend.graphs) == 1
    assert engine.compiler.outcome == "RuntimeError: error: Python.h: No such file"
    np.testing.assert_allclose(latents, batches_of(engine_of(Toy()), 5)[0], rtol=1e-5)


def test_a_models_own_bug_is_not_blamed_on_the_compiler(backend):
    class Broken(Toy):
        def denoise(self, x, t, condition, x0_prev):
            return x @ torch.ones(7)

    engine = engine_of(Broken())
    with pytest.raises(RuntimeError, match=r"^size mismatch"):
        batches_of(engine, compile_=True)
    assert engine.compiler.outcome is None


def test_a_pipeline_without_a_denoiser_refuses_to_compile():
    with pytest.raises(UserError, match=r"runtime\.compile=true"):
        batches_of(engine_of(ToyPipeline()), compile_=True)


@pytest.mark.parametrize("inherited", ["", "login-node"])
def test_each_node_has_its_own_compile_cache_unless_the_user_chose_one(monkeypatch, tmp_path, inherited):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{default_cache_dir()}/{inherited}")  # As torch's import leaves it.
    use_per_node_compile_cache()
    assert cache_dir() == f"{default_cache_dir()}{os.sep}{socket.gethostname()}"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    use_per_node_compile_cache()
    assert cache_dir() == str(tmp_path)
