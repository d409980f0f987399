"""Benchmarks of the full-size networks against their baselines. On a CPU they shrink to a few steps."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from noiseknob.errors import NotFinite
from noiseknob.execution.engine import Engine
from noiseknob.execution.placement import Runtime
from noiseknob.files import home
from noiseknob.machine import keep_freed_memory
from noiseknob.models.base import Model
from noiseknob.models.ldmseg.model import BASE, LDMSeg
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TABLES
from scripts.bench import fixtures
from scripts.bench.timing import LAMS, Bench, sweep

GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if GPU else "cpu"
ONE_DEVICE = f"runtime.device={DEVICE}"
TABLE_1_STEPS = 8 * 5000 * 50


def _weights(bench: Bench) -> tuple[Path, Path]:
    real = home() / "weights/ldmseg.pt"
    return (real, BASE.locate(BASE.default)) if real.exists() else fixtures.ldmseg(bench.work / "ldmseg")


def ldmseg(bench: Bench) -> Iterator[str]:
    images, steps = bench.images or (512 if GPU else 1), bench.steps or (50 if GPU else 3)
    (checkpoint, base), root = _weights(bench), fixtures.coco(bench.work / f"coco{images}", images, images)
    model = [
        "model=ldmseg",
        f"model.checkpoint={checkpoint}",
        f"model.base={base}",
        "dataset=coco",
        f"dataset.root={root}",
    ]
    ours = bench.noiseknob(*sweep(LAMS), *model, f"sampler.steps={steps}", ONE_DEVICE)
    yield f"8 points of {images} photos and {steps} steps: {ours:.1f} s, peak host memory {bench.peak_mb:.0f} MB"
    job = {"checkpoint": checkpoint, "base": base, "root": root, "steps": steps}
    official = sum(bench.baseline("ldmseg", **job, lams=[lam], official=True) for lam in LAMS)
    yield f"(a) the official recipe: {official:.1f} s, so {official / ours:.2f}× (target on a GPU: 5×)"
    stock = bench.baseline("ldmseg", **job, lams=LAMS, official=False)
    dtype = "float16" if GPU else "float32"
    yield f"(b) stock diffusers in {dtype}: {stock:.1f} s, so {stock / ours:.2f}× (target on a GPU: 2×)"


def unet(bench: Bench) -> Iterator[str]:
    checkpoint, base = _weights(bench)
    batch, steps = (32, 50) if GPU else (1, 2)
    if not GPU:
        keep_freed_memory()
    engine = Engine(
        Model(LDMSeg(checkpoint, str(base))), DEVICE, "float16" if GPU else "float32", torch.get_num_threads()
    )
    yield f"on {engine.name}"
    conditions = [engine.encode(fixtures.photo(0))] * 2 * batch
    for compiled in (False, True) if GPU else (False,):
        start = time.perf_counter()
        *_, (latents, seconds) = engine.sample([0] * 2 * batch, conditions, Schedule(), Sampler(steps), batch, compiled)
        rate = len(latents) * steps / seconds
        name, warm_up = "compiled" if compiled else "eager", time.perf_counter() - start - 2 * seconds
        yield f"{name}, batch {len(latents)}: {rate:.3g} image-steps/s (target on an H100: 500)"
        yield f"{name}: Table 1 in {TABLE_1_STEPS / rate / 3600:.3g} hours, after {warm_up:.0f} s of warming up"


def precision(bench: Bench) -> Iterator[str]:
    from scripts.bench.baselines import StockLDMSeg, stock_scheduler

    checkpoint, base = _weights(bench) if GPU else fixtures.ldmseg(bench.work / "narrow", narrow=True)
    side, sampler = 512 if GPU else 64, Sampler(bench.steps or 50, noise="shared")
    pictures, size = [fixtures.photo(number) for number in range(2)], (fixtures.ROWS, fixtures.COLS)
    model, stock = (
        Model(LDMSeg(checkpoint, str(base), side)),
        StockLDMSeg(str(checkpoint), str(base), torch.float16, side),
    )

    def ours(schedule: Schedule, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        engine = Engine(model, DEVICE, dtype, torch.get_num_threads())
        conditions = [engine.encode(picture) for picture in pictures]
        latents = next(engine.sample([sampler.seed] * 2, conditions, schedule, sampler, 2))[0]
        return latents, np.array([engine.decode(x, size, [model.thresholds])[0] for x in latents])

    def gap(result: tuple[np.ndarray, np.ndarray], exact: tuple[np.ndarray, np.ndarray]) -> str:
        if not np.isfinite(result[0]).all():
            return "not finite"
        latents = np.abs(result[0] - exact[0]).max() / np.abs(exact[0]).max()
        return f"latents {latents:.1e}, pixels {100 * np.mean(result[1] != exact[1]):.2f}%"

    yield f"{'full-size' if GPU else 'narrow'} network at {side} pixels, against float32:"
    for schedule in map(Schedule, TABLES):
        exact, runtime, half = ours(schedule, "float32"), Runtime(DEVICE, "half"), "not finite"
        for dtype in runtime.precisions(runtime.placement()):
            with contextlib.suppress(NotFinite):
                half = gap(ours(schedule, dtype), exact)
                break
        latents = stock.sample(pictures, stock_scheduler(1.0, schedule.table()), sampler.steps)
        theirs = latents.float().cpu().numpy(), np.array([stock.id_map(x, size, on_host=False) for x in latents])
        yield f"{schedule.name}: {dtype} {half}; (b) {gap(theirs, exact)}"


def sd15(bench: Bench) -> Iterator[str]:
    count, steps = bench.images or (200 if GPU else 1), bench.steps or (50 if GPU else 2)
    base, lams = fixtures.stable_diffusion(bench.work / "sd15"), [1.0, 1.1, 1.2]
    prompts, file = [f"a picture of thing {number}" for number in range(count)], bench.folder() / "prompts.txt"
    file.write_text("\n".join(prompts))
    job = ["model=sd15", f"model.base={base}", "dataset=prompts", f"dataset.root={file}", "evaluator=none"]
    ours = bench.noiseknob(*sweep(lams), *job, f"sampler.steps={steps}", ONE_DEVICE)
    stock = bench.baseline("stable_diffusion", base=base, prompts=prompts, lams=lams, steps=steps, out=bench.folder())
    yield f"3 points of {count} prompts and {steps} steps: {ours:.1f} s"
    yield f"(c) the stock pipeline: {stock:.1f} s, so {stock / ours:.2f}× (target on a GPU: 2×)"
