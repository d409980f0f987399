"""The rows of the GPU table: the time per item in a long sweep, once the network is loaded and warmed up.

Each command begins with a point of one step, which loads, encodes, tunes and compiles, and is not counted.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from noiseknob.errors import NotFinite
from noiseknob.models.base import Model
from noiseknob.models.ldmseg.model import LDMSeg
from noiseknob.run.engine import LoopEngine
from noiseknob.run.placement import COMPILE_WORKS, Runtime
from noiseknob.run.requests import SamplingOptions
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TABLES
from noiseknob.sweeps.results import Result
from scripts.bench import fixtures, weights
from scripts.bench.baselines import BATCH, StockLDMSeg, stock_scheduler
from scripts.bench.jobs import DEVICE, GPU, STOCK_DTYPE, ldmseg_job, rate_of, run_points, sd15_job, ten_samples
from scripts.bench.timing import Baseline, Bench, Row

TABLE_1_STEPS = 8 * 5000 * 50


def _point(lam: float, steps: int, compiled: bool) -> dict[str, Any]:
    return {"schedule.lam": lam, "sampler.steps": steps, "runtime.compile": compiled}


def _seconds_per_item(result: Result) -> float:
    """Return the seconds to sample, decode, score, store and write one item."""
    return result.facts["seconds"] / result.point.items


def _describe_speedup(result: Result, baseline: Baseline, name: str) -> str:
    seconds = _seconds_per_item(result)
    return (
        f"{seconds:.3g} s; {name} {baseline.each:.3g} s, so {baseline.each / seconds:.2f}×. "
        f"One pass: {rate_of(result) / baseline.rate:.2f}×"
    )


def unet(bench: Bench) -> Iterator[Row]:
    """Time LDMSeg, eager and compiled, against baselines (a) and (b)."""
    thorough = GPU or bench.small  # At full size a CPU would take an hour over compiling and the ensemble.
    cpu_steps = 10 if bench.small else 2
    images, steps = bench.images or (64 if GPU else 1), bench.steps or (50 if GPU else cpu_steps)
    job = ldmseg_job(bench, images)
    ten, ten_name = ten_samples(bench, job, steps)
    points = [_point(0.8, 1, False), _point(1.3, steps, False)]
    if thorough:
        points += [_point(0.9, 1, True), _point(1.2, steps, True), _point(1.2, steps, True) | ten]
    _, (_, eager, *others) = run_points(bench, job, points, "logger=none")
    yield Row("LDMSeg's UNet, not compiled", "", f"{rate_of(eager):.3g} image-steps a second")
    best = eager
    if thorough:
        compiling, best, ensemble = others
        hours, outcome = TABLE_1_STEPS / rate_of(best) / 3600, compiling.facts["compile"]
        measured = (
            f"{rate_of(best):.3g} image-steps a second, so Table 1 in {hours:.2g} hours. "
            f"Compiling: {compiling.facts['seconds']:.0f} s"
        )
        if outcome != COMPILE_WORKS:
            measured = f"Compiling failed ({outcome}), so the rows below are not compiled either"
        yield Row("LDMSeg's UNet, compiled", "500 a second on an H100", measured)
        work = f"{ten_name}, against one of {steps}"
        yield Row(work, "At most 1.15× the time", f"{_seconds_per_item(ensemble) / _seconds_per_item(best):.2f}×")

    stock: dict[str, Any] = ldmseg_job(bench, min(images, BATCH)).baseline | {"points": [(0.8, 1), (1.3, steps)]}
    work = f"An image of {steps} steps, end to end"
    yield Row(work, "5× (a)", _describe_speedup(best, bench.baseline(**stock, official=True), "(a)"))
    yield Row(work, "2× (b)", _describe_speedup(best, bench.baseline(**stock, official=False), f"(b) in {STOCK_DTYPE}"))


def guided(bench: Bench) -> Iterator[Row]:
    """Time Stable Diffusion with guidance against baseline (c)."""
    count, steps = bench.images or (32 if GPU else 1), bench.steps or (50 if GPU else 2)
    points = [_point(0.8, 1, False), _point(1.3, steps, False)]
    _, (_, ours) = run_points(bench, sd15_job(bench, count), points, "logger=none")
    stock = bench.baseline(**sd15_job(bench, min(count, 2)).baseline, points=[(0.8, 1), (1.3, steps)])
    yield Row(
        f"A Stable Diffusion image of {steps} steps, not compiled", "2× (c)", _describe_speedup(ours, stock, "(c)")
    )


def precision(bench: Bench) -> Iterator[Row]:
    """Measure how far half precision is from float32, for noiseknob and for baseline (b)."""
    size: weights.Size = "full" if GPU else "narrow"
    if bench.small:
        size = "tiny"
    (checkpoint, base), side = weights.ldmseg(bench.work, size), weights.SIDES[size]
    sampler = Sampler(bench.steps or (10 if bench.small else 50), noise="shared")
    images, shape = [fixtures.image(number) for number in range(2)], (fixtures.ROWS, fixtures.COLS)
    model = Model(LDMSeg(checkpoint, str(base), side))
    stock = StockLDMSeg(str(checkpoint), str(base), torch.float16, side)
    engine_in = functools.cache(lambda dtype: LoopEngine(model, DEVICE, dtype, torch.get_num_threads()))

    def ours(schedule: Schedule, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        engine = engine_in(dtype)
        conditions = [engine.encode(image) for image in images]
        latents = np.concatenate(
            [x for x, _ in engine.sample([sampler.seed] * 2, conditions, SamplingOptions(schedule, sampler, 2))]
        )
        return latents, np.array([engine.decode(x, shape, [model.thresholds])[0] for x in latents])

    def gap(result: tuple[np.ndarray, np.ndarray], exact: tuple[np.ndarray, np.ndarray]) -> str:
        if not np.isfinite(result[0]).all():
            return "not finite"
        latents = np.abs(result[0] - exact[0]).max() / np.abs(exact[0]).max()
        return f"latents {latents:.1e}, pixels {100 * np.mean(result[1] != exact[1]):.2f}%"

    for schedule in map(Schedule, TABLES):
        exact, runtime, half = ours(schedule, "float32"), Runtime(DEVICE, "half"), "not finite"
        for dtype in runtime.precisions(runtime.placement()):
            with contextlib.suppress(NotFinite):
                half = gap(ours(schedule, dtype), exact)
                break
        latents = stock.sample(images, stock_scheduler(1.0, schedule.table()), sampler.steps)
        theirs = latents.float().cpu().numpy(), np.array([stock.id_map(x, shape, on_host=False) for x in latents])
        work = f"Half precision against float32, `{schedule.name}`, {size} network"
        yield Row(work, "No further than (b)", f"{dtype}: {half}; (b) {gap(theirs, exact)}")
