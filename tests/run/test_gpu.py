"""For `make gpu-check`: the CUDA paths, on small networks. Without a GPU those that can run on the CPU do."""

import gc
import json
from pathlib import Path

import numpy as np
import pytest
import tiny_pipelines
import torch
from PIL import Image
from tiny_ldmseg import SIDE, save_ldmseg
from torch._dynamo.utils import counters

from noiseknob.models.base import Model
from noiseknob.models.dinoseg.model import DinoSeg
from noiseknob.models.ldmseg.model import LDMSeg
from noiseknob.models.pipelines.model import Diffusers
from noiseknob.models.sd.model import StableDiffusion
from noiseknob.models.unet import optimize_for_cuda
from noiseknob.run.engine import LoopEngine, PipelineEngine
from noiseknob.run.requests import SamplingOptions
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule

GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if GPU else "cpu"
# On CUDA, float32 convolutions are TensorFloat-32, which rounds as float16 does.
FLOAT32 = 2e-2 if GPU else 1e-4
POINTS = [(Schedule(), Sampler(4)), (Schedule(lam=1.3), Sampler(5, eta=0.5))]
GIB = 2**30

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_page")]
needs_a_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(scope="module")
def models(tmp_path_factory, sd, dinoseg):
    folder = tmp_path_factory.mktemp("ldmseg")
    save_ldmseg(folder)
    return {
        "ldmseg": Model(LDMSeg(folder / "ldmseg.pt", str(folder), SIDE)),
        "dinoseg": Model(DinoSeg(Path(dinoseg[0].partition("=")[2]), dinoseg[1].partition("=")[2])),
        "sd15": Model(StableDiffusion(sd[1].partition("=")[2], image_size=16)),
        "pipeline": Model(Diffusers(str(tiny_pipelines.saved("ddpm")))),
    }


def engine_of(model, device, precision="float32"):
    return (PipelineEngine if model.is_pipeline else LoopEngine)(model, device, precision, 2)


def samples(model, engine, compile_=False):
    """Five items under two points, in batches of two."""
    photos = np.random.default_rng(0).integers(256, size=(5, 40, 50, 3), dtype=np.uint8)
    if model.is_pipeline:
        points, conditions = [(schedule, Sampler(sampler.steps)) for schedule, sampler in POINTS], [None] * 5
    else:
        points, conditions = (
            POINTS,
            [engine.encode(source) for source in (photos if "image" in model.takes else "abcde")],
        )
    options = [SamplingOptions(*point, 2, compile_) for point in points]
    batches = [x for each in options for x, _ in engine.sample(range(5), conditions, each)]
    return np.concatenate(batches).astype(np.float32)


def gap(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["ldmseg", "sd15", "pipeline"])
@pytest.mark.parametrize(
    ("precision", "allowed"),
    [pytest.param("float32", FLOAT32, marks=needs_a_gpu), ("float16", 3e-2), ("bfloat16", 0.15)],
)
def test_the_device_agrees_with_float32_on_the_cpu(models, name, precision, allowed):
    model = models[name]
    expected = samples(model, engine_of(model, "cpu"))
    assert gap(samples(model, engine_of(model, DEVICE, precision)), expected) <= allowed


@pytest.mark.parametrize("name", ["ldmseg", "dinoseg", "sd15", "pipeline"])
def test_compiled_sampling_is_equal_and_compiles_once(models, name):
    model = models[name]
    engine = engine_of(model, DEVICE)
    eager = samples(model, engine)
    if not GPU and name in ("ldmseg", "sd15"):
        optimize_for_cuda(engine.loaded.unet)
    torch.compiler.reset()
    counters.clear()
    compiled = samples(model, engine, compile_=True)
    assert engine.compiler.outcome == "works"
    if model.is_pipeline:  # Generated images have 8 bits.
        assert gap(compiled, eager) <= max(FLOAT32, 1e-3)
    else:
        assert np.abs(compiled - eager).max() <= FLOAT32 * np.abs(eager).max()
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]


@needs_a_gpu
def test_masks_on_the_device_are_the_cpus(models):
    latents = np.random.default_rng(0).normal(size=(4, 8, 8)).astype(np.float32)
    thresholds = [{"mask_th": 0.5, "count_th": 64, "overlap_th": 0.5}]
    ids, expected = (
        engine_of(models["ldmseg"], device).decode(latents, (480, 640), thresholds)[0] for device in (DEVICE, "cpu")
    )
    assert len(np.unique(expected)) > 2
    assert np.mean(ids != expected) < 0.01


def test_a_sweep_with_overlap_in_half_precision_scores_as_on_the_cpu(run):
    settings = ["-m", "schedule.lam=1,1.3", "dataset.limit=32", "runtime.batch_size=4"]
    expected = run(*settings, "runtime.device=cpu", "paths.cache=own")
    result = run(*settings, "runtime.precision=half", "runtime.overlap=true")  # On all GPUs.
    facts = json.loads((result.point() / "point.json").read_text())
    assert facts["precision"] == "float16"
    assert (facts["timing"]["device"] != "cpu") == GPU
    assert result.column("pq") == pytest.approx(expected.column("pq"), abs=1.5)


def test_dinoseg_runs_on_the_device_in_half_precision(run, dinoseg):
    result = run("model=dinoseg", *dinoseg, f"runtime.device={DEVICE}", "runtime.precision=half", "sampler.ensemble=3")
    assert result.work("decoded") == 6 * 3
    assert result.column("items") == [6]


def test_images_are_generated_on_the_device(run, sd, prompts):
    result = run(*sd, *prompts, "evaluator=none", f"runtime.device={DEVICE}", "runtime.precision=half")
    assert [image.std() > 0 for image in generated(result)] == [True, True]


def generated(result):
    return np.stack([np.asarray(Image.open(path), float) for path in sorted((result.point() / "images").iterdir())])


def pipeline(name):
    return ["model=diffusers", f"model.base={tiny_pipelines.saved(name)}", "model.image_size=16", "evaluator=none"]


@needs_a_gpu
def test_a_transformer_pipeline_never_starts_in_float16(run, prompts):
    result = run(*pipeline("flux"), *prompts)
    expected = "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float32"
    assert json.loads((result.point() / "point.json").read_text())["precision"] == expected


@needs_a_gpu
@pytest.mark.parametrize("offloading", ["networks", "layers"])
def test_an_offloaded_pipeline_gives_the_same_images(run, prompts, monkeypatch, offloading):
    settings = [*pipeline("sdxl"), *prompts, f"runtime.device={DEVICE}"]
    expected = generated(run(*settings, "runtime.offload=false"))
    monkeypatch.setattr("noiseknob.models.pipelines.run.offloading_for", lambda *arguments: offloading)
    assert gap(generated(run(*settings, "runtime.offload=true", "paths.cache=other")), expected) <= FLOAT32


@needs_a_gpu
def test_minigpt4_in_half_precision_agrees_with_the_cpu(reference):
    from noiseknob.tasks.generation.judges import minigpt4, minigpt4_files

    image = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    files = minigpt4_files.locate(str(reference / "minigpt4"))
    judge, on_cpu = (minigpt4.MiniGPT4(files, device, 8, 0.1) for device in (DEVICE, "cpu"))
    (embedded,) = judge.embed_images([image])
    assert gap(embedded.float().cpu().numpy(), on_cpu.embed_images([image])[0].numpy()) <= 3e-2
    replies = judge.replies([minigpt4.Conversation(embedded, [text], 0) for text in ("Why?", "What is it?", "Why?")])
    assert replies[0] == replies[2]


class Hungry:
    """A model that takes `need[stage](items)` bytes of the GPU for a moment."""

    takes, gives, latent_shape = "image", "segments", (2,)

    def __init__(self, **need):
        self.need = need

    def take(self, stage, items=1):
        return torch.zeros(self.need.get(stage, lambda items: 1)(items), dtype=torch.uint8, device=DEVICE)[0]

    def load(self, device, dtype):
        return self

    def encode(self, source):
        return torch.zeros(2)

    def denoise(self, x, t, condition, x0_prev):
        return x.sin() + self.take("denoise", len(x))

    def decode(self, latents, size):
        return (latents + self.take("decode")).cpu().numpy()


def sample_hungry(engine, count):
    return [
        x
        for x, _ in engine.sample(
            range(count), [engine.encode(0)] * count, SamplingOptions(Schedule(), Sampler(20), count)
        )
    ]


@pytest.fixture
def one_free_gib():
    """Lets torch use 1 GiB beyond what it holds now."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + GIB) / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@needs_a_gpu
def test_a_batch_that_does_not_fit_is_halved(one_free_gib):
    engine = engine_of(Model(Hungry(denoise=lambda items: items * GIB // 6)), DEVICE)
    engine.limit = 16  # As if the probe had been too hopeful.
    assert [len(batch) for batch in sample_hungry(engine, 16)] == [4] * 4


@needs_a_gpu
def test_sampling_and_decoding_that_only_fit_in_turn_both_finish(one_free_gib):
    model = Hungry(denoise=lambda items: items * GIB // 6, decode=lambda items: GIB * 2 // 3)
    engine = engine_of(Model(model), DEVICE)

    decoded = [engine.decode(x, (1, 1), [{}])[0] for batch in sample_hungry(engine, 4) for x in batch]
    assert len(decoded) == 4


@needs_a_gpu
def test_the_probe_leaves_room():
    gc.collect()
    torch.cuda.empty_cache()
    each, before = torch.cuda.mem_get_info()[0] // 8, torch.cuda.memory_reserved()
    engine = engine_of(Model(Hungry(denoise=lambda items: items * each)), DEVICE)
    for _ in range(4):
        sample_hungry(engine, 2)
    assert engine.limit == 4
    assert torch.cuda.memory_reserved() - before < 3 * each
