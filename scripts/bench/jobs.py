"""Describes the same work on a full-size network twice: as a noiseknob command, and as a baseline's arguments."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from noiseknob.sweeps.results import Result, results_of
from noiseknob.sweeps.sweep import Sweep
from scripts.bench import fixtures, weights
from scripts.bench.timing import Bench

GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if GPU else "cpu"
STOCK_DTYPE = "float16" if GPU else "float32"


class Job(NamedTuple):
    """The overrides for `noiseknob run`, and the arguments of `Bench.baseline` for the same work."""

    overrides: list[str]
    baseline: dict[str, Any]


def ldmseg_job(bench: Bench, images: int) -> Job:
    size: weights.Size = "tiny" if bench.small else "full"
    (checkpoint, base), side = weights.ldmseg(bench.work, size), weights.SIDES[size]
    root = fixtures.coco(bench.work / f"coco{images}", images, images)
    model = ["model=ldmseg", f"model.checkpoint={checkpoint}", f"model.base={base}", f"model.image_size={side}"]
    return Job(
        [*model, "dataset=coco", f"dataset.root={root}"],
        {"function": "ldmseg", "checkpoint": checkpoint, "base": base, "side": side, "root": root},
    )


def sd15_job(bench: Bench, count: int) -> Job:
    size: weights.Size = "tiny" if bench.small else "full"
    base, file = weights.stable_diffusion(bench.work, size), bench.folder() / "prompts.txt"
    prompts = [f"a picture of thing {number}" for number in range(count)]
    file.write_text("\n".join(prompts))
    model = ["model=sd15", f"model.base={base}", f"model.image_size={weights.SIDES[size]}"]
    return Job(
        [*model, "dataset=prompts", f"dataset.root={file}", "evaluator=none"],
        {"function": "stable_diffusion", "base": base, "prompts": prompts, "out": bench.folder()},
    )


def run_points(bench: Bench, job: Job, points: Sequence[dict[str, Any]], *more: str) -> tuple[float, list[Result]]:
    """Run one sweep on one device, with these settings for its points. Return its seconds and its results."""
    out, sweeps = bench.folder(), [[f"{key}={value}" for key, value in point.items()] for point in points]
    settings = [*job.overrides, f"++experiment.sweeps={json.dumps(sweeps)}", f"runtime.device={DEVICE}", *more]
    return bench.noiseknob("run", *settings, out=out), results_of(Sweep.open(out))


def ten_samples(bench: Bench, job: Job, steps: int) -> tuple[dict[str, Any], str]:
    """Return the settings and a description of an ensemble of ten that has as many passes as one sample of `steps`.

    Random weights give speckled maps, which take 200 times as long to merge as real ones. That is negligible beside
    full-size passes on a CPU. Elsewhere the maps are decoded and then emptied, and `--only merge` times the merge.
    """
    short = max(steps // 10, 1)
    settings, name = {"sampler.steps": short, "sampler.ensemble": 10}, f"Ten samples of {short} steps"
    if (GPU or bench.small) and job.baseline["checkpoint"].is_relative_to(bench.work):
        return settings | {"evaluator.count_th": fixtures.ROWS * fixtures.COLS}, f"{name}, with empty maps to merge"
    return settings, name


def rate_of(result: Result) -> float:
    """Return a point's image-steps per second, for sampling alone."""
    return result.point.setting("sampler.steps") / result.facts["timing"]["seconds_per_item"]
