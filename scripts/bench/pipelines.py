"""Benchmarks of `model=diffusers` against the stock pipelines. Run as a script, this file runs a stock pipeline."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch

import noiseknob
from noiseknob.models.pipelines.model import CIFAR
from noiseknob.models.pipelines.source import locate
from scripts.bench import weights
from scripts.bench.jobs import DEVICE, GPU, STOCK_DTYPE, Job, rate_of, run_points
from scripts.bench.timing import Baseline, Bench

LAMS = [1.0, 1.1]
POINTS = [{"schedule.lam": lam} for lam in LAMS]
STOCK_BATCH = 32


def cifar(bench: Bench) -> Iterator[str]:
    count, steps = bench.images or (2048 if GPU else 64), bench.steps or 20
    base = locate(CIFAR, fetch=True).folder
    batches = [{"batch_size": min(STOCK_BATCH, count - start)} for start in range(0, count, STOCK_BATCH)]
    stock = _time_baseline(bench, kind="DDIMPipeline", base=base, dtype="float32", steps=steps, batches=batches).seconds
    yield f"2 points of {count} images and {steps} steps; the stock pipeline at batch {STOCK_BATCH}: {stock:.1f} s"
    job = Job(["model=cifar", "dataset=seeds", f"dataset.limit={count}", "evaluator=none", "sampler.solver=ddim"], {})
    for precision, target in (("float32", 1.4), ("bfloat16", 2.5)):
        ours, _ = run_points(bench, job, POINTS, f"sampler.steps={steps}", f"runtime.precision={precision}")
        yield f"{precision}: {ours:.1f} s, so {stock / ours:.2f}× the stock in float32 (target on a CPU: {target}×)"


def pipeline(bench: Bench) -> Iterator[str]:
    """Time a pipeline of Stable Diffusion 1.5's architecture. The rates include encoding and decoding, not loading."""
    count, steps, batch = bench.images or (64 if GPU else 1), bench.steps or (50 if GPU else 2), 8 if GPU else 1
    size: weights.Size = "tiny" if bench.small else "full"
    base, side = weights.stable_diffusion(bench.work, size), weights.SIDES[size]
    prompts, file = [f"a picture of thing {number}" for number in range(count)], bench.folder() / "prompts.txt"
    file.write_text("\n".join(prompts))
    model = ["model=diffusers", f"model.base={base}", f"model.image_size={side}", f"sampler.steps={steps}"]
    job = Job([*model, "dataset=prompts", f"dataset.root={file}", "evaluator=none"], {})
    ours, results = run_points(bench, job, POINTS, f"runtime.precision={STOCK_DTYPE}", f"runtime.batch_size={batch}")
    rate = rate_of(results[-1])
    yield f"2 points of {count} prompts and {steps} steps, {STOCK_DTYPE}, batch {batch}: {ours:.1f} s"
    batches = [{"prompt": prompts[n : n + batch], "height": side, "width": side} for n in range(0, count, batch)]
    stock = _time_baseline(bench, kind="DiffusionPipeline", base=base, dtype=STOCK_DTYPE, steps=steps, batches=batches)
    yield f"the stock pipeline: {stock.seconds:.1f} s, so {stock.seconds / ours:.2f}×"
    yield f"{rate:.3g} image-steps/s against {stock.rate:.3g}, so {rate / stock.rate:.2f}× (target: 1×)"


def _time_baseline(bench: Bench, **job: Any) -> Baseline:
    """Time `_run_stock_pipeline` with these arguments, in a new process."""
    out = bench.folder()
    seconds = bench.seconds(sys.executable, "-m", __name__, json.dumps(job | {"out": out}, default=str))
    each = float((out / "each.txt").read_text())
    return Baseline(seconds, each, job["steps"] / each)


def _run_stock_pipeline(kind: str, base: str, dtype: str, steps: int, batches: list[dict[str, Any]], out: str) -> None:
    pipe = getattr(diffusers, kind).from_pretrained(base, torch_dtype=getattr(torch, dtype)).to(DEVICE)
    pipe.set_progress_bar_config(disable=True)
    for lam in LAMS:
        pipe.scheduler, began = noiseknob.rescale(pipe.scheduler, lam), time.perf_counter()
        images = [image for batch in batches for image in pipe(**batch, num_inference_steps=steps).images]
        Path(out, "each.txt").write_text(str((time.perf_counter() - began) / len(images)))
        for number, image in enumerate(images):
            image.save(Path(out, f"{lam}-{number}.png"))


if __name__ == "__main__":
    _run_stock_pipeline(**json.loads(sys.argv[1]))
