"""Benchmarks of `model=diffusers` against the stock pipelines, which this file runs in processes of their own."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch

import noiseknob
from noiseknob.models.pipelines.model import CIFAR
from noiseknob.models.pipelines.source import locate
from scripts.bench import fixtures
from scripts.bench.timing import Bench, sweep

GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if GPU else "cpu"
LAMS = [1.0, 1.1]
STOCK_BATCH = 32


def _stock_seconds(bench: Bench, **job: Any) -> float:
    return bench.seconds(sys.executable, "-m", __name__, json.dumps(job | {"out": bench.folder()}, default=str))


def cifar(bench: Bench) -> Iterator[str]:
    count, steps = bench.images or (2048 if GPU else 64), bench.steps or 20
    base = locate(CIFAR, fetch=True).folder
    batches = [{"batch_size": min(STOCK_BATCH, count - start)} for start in range(0, count, STOCK_BATCH)]
    stock = _stock_seconds(bench, kind="DDIMPipeline", base=base, dtype="float32", steps=steps, batches=batches)
    yield f"2 points of {count} pictures and {steps} steps; the stock pipeline at batch {STOCK_BATCH}: {stock:.1f} s"
    job = ["model=cifar", "dataset=seeds", f"dataset.limit={count}", "evaluator=none", "sampler.solver=ddim"]
    for precision, target in (("float32", 1.4), ("bfloat16", 2.5)):
        runtime = [f"runtime.device={DEVICE}", f"runtime.precision={precision}"]
        ours = bench.noiseknob(*sweep(LAMS), *job, f"sampler.steps={steps}", *runtime)
        yield f"{precision}: {ours:.1f} s, so {stock / ours:.2f}× the stock in float32 (target on a CPU: {target}×)"


def pipeline(bench: Bench) -> Iterator[str]:
    count, steps, batch = bench.images or (64 if GPU else 1), bench.steps or (50 if GPU else 2), 8 if GPU else 1
    base, dtype = fixtures.stable_diffusion(bench.work / "sd15"), "float16" if GPU else "float32"
    prompts, file = [f"a picture of thing {number}" for number in range(count)], bench.folder() / "prompts.txt"
    file.write_text("\n".join(prompts))
    job = ["model=diffusers", f"model.base={base}", "dataset=prompts", f"dataset.root={file}", "evaluator=none"]
    runtime = [f"runtime.device={DEVICE}", f"runtime.precision={dtype}", f"runtime.batch_size={batch}"]
    ours = bench.noiseknob(*sweep(LAMS), *job, f"sampler.steps={steps}", *runtime)
    batches = [{"prompt": prompts[start : start + batch]} for start in range(0, count, batch)]
    stock = _stock_seconds(bench, kind="DiffusionPipeline", base=base, dtype=dtype, steps=steps, batches=batches)
    yield f"2 points of {count} prompts and {steps} steps, in {dtype} at batch {batch}: {ours:.1f} s"
    yield f"the stock pipeline: {stock:.1f} s, so {stock / ours:.2f}× (target: 1×)"


def _stock(kind: str, base: str, dtype: str, steps: int, batches: list[dict[str, Any]], out: str) -> None:
    pipe = getattr(diffusers, kind).from_pretrained(base, torch_dtype=getattr(torch, dtype)).to(DEVICE)
    pipe.set_progress_bar_config(disable=True)
    for lam in LAMS:
        pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam)
        pictures = (picture for batch in batches for picture in pipe(**batch, num_inference_steps=steps).images)
        for number, picture in enumerate(pictures):
            picture.save(Path(out, f"{lam}-{number}.png"))


if __name__ == "__main__":
    _stock(**json.loads(sys.argv[1]))
