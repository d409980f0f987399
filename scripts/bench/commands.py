"""Benchmarks of everything but the full-size networks."""

import os
import subprocess
import time
from collections.abc import Iterator

import numpy as np
from PIL import Image

from noiseknob.analysis.comparison import Comparison
from noiseknob.datasets.ade20k import ChallengeLabels
from noiseknob.datasets.haze import add_haze
from noiseknob.sweeps.sweep import Sweep
from scripts.bench import fixtures
from scripts.bench.timing import LAMS, NOISEKNOB, Bench, median_ms, sweep


def default(bench: Bench) -> Iterator[str]:
    """Time the default sweep, from an empty and from a full store, and `--help`."""
    store = bench.folder()
    first, again = (bench.noiseknob(*sweep(LAMS), store=store) for _ in range(2))
    yield f"first: {first:.1f} s (target: 120 s); again: {again:.1f} s, so {first / again:.0f}× (target: 10×)"
    fresh = sum(
        bench.noiseknob(*sweep([lam]), "runtime.batch_size=16", "runtime.workers=1", "logger=none") for lam in LAMS
    )
    yield f"as in (a), each lam a fresh run of one process at batch 16: {fresh:.1f} s, so {fresh / first:.2f}×"
    yield f"--help: {min(bench.seconds(*NOISEKNOB, '--help') for _ in range(3)):.2f} s (target: 0.5 s)"


def workers(bench: Bench) -> Iterator[str]:
    """Compare one worker process with two."""
    job = [*sweep(LAMS), "runtime.device=cpu", "runtime.threads=1"]
    one, two = (bench.noiseknob(*job, f"runtime.workers={count}") for count in (1, 2))
    yield f"one one-thread worker: {one:.1f} s; two: {two:.1f} s, so {one / two:.2f}× (target: 1.7×)"


def memory(bench: Bench) -> Iterator[str]:
    """Measure how peak memory grows with the number of items."""
    for scenes in (500, 5000):
        bench.noiseknob(*sweep(LAMS), f"dataset.limit={scenes}", "sampler.steps=1", "runtime.workers=1")
        yield f"peak memory for 8 points of {scenes} scenes: {bench.peak_mb:.0f} MB"


def data(bench: Bench) -> Iterator[str]:
    """Time haze, ADE20K's ground truth, and the first sample from a large folder."""
    image, folder = fixtures.image(0), bench.folder()
    yield f"haze on 640×480: {median_ms(lambda: add_haze(image, 0.1)):.1f} ms (target: 15 ms)"
    for name, mode, modulus in (("semantic", "L", 151), ("instances", "RGB", 20)):
        (folder / name).mkdir()
        Image.fromarray((fixtures.segmentation(0) % modulus).astype(np.uint8)).convert(mode).save(
            folder / name / "a.png"
        )
    labels = ChallengeLabels(folder / "semantic", folder / "instances")
    yield f"ADE20K ground truth of 640×480: {median_ms(lambda: labels.read('a.jpg')):.1f} ms (target: 15 ms)"

    root, store = fixtures.image_folder(bench.work / "photos", 50_000), bench.folder()
    job = ["run", "model=mini", "dataset=folder", f"dataset.root={root}", "evaluator=none", "runtime.batch_size=1"]
    start = time.perf_counter()
    with subprocess.Popen(
        [*NOISEKNOB, *job, f"paths.cache={store}", f"paths.out={folder}"], stderr=subprocess.DEVNULL
    ) as run:
        while not any(store.glob("*/samples/*/*.safetensors")) and run.poll() is None:
            time.sleep(0.05)
        run.kill()
    yield f"first sample from a folder of 50,000 images: {time.perf_counter() - start:.1f} s"


def submit(bench: Bench) -> Iterator[str]:
    """Time the submission of a sweep to a fake SLURM."""
    folder = bench.folder()
    for name in ("sbatch", "srun"):  # Stand-ins, so that nothing is really queued.
        (folder / name).write_text("#!/bin/sh\necho Submitted batch job 1\n")
        (folder / name).chmod(0o755)
    for label, job in (
        ("scenes", []),
        ("5,000 images", ["model=mini", "dataset=coco", f"dataset.root={fixtures.coco(bench.work / 'coco', 5000)}"]),
    ):
        command = [
            *NOISEKNOB,
            *sweep(LAMS),
            *job,
            "hydra/launcher=a100_node",
            f"paths.cache={folder}",
            f"paths.out={bench.folder()}",
        ]
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
        ) as run:
            assert run.stdout
            assert run.stdout.readline().startswith(b"Submitted")
            run.kill()
        yield f"submitting 8 points of {label}: {time.perf_counter() - start:.1f} s (target: 3 s)"


def report(bench: Bench) -> Iterator[str]:
    """Time a large sweep from the store, its intervals, and its report."""
    count, out = bench.images or 5000, bench.folder()
    root = fixtures.coco(bench.work / "coco", 5000)
    job = [
        *sweep(LAMS),
        "model=mini",
        "dataset=coco",
        f"dataset.root={root}",
        f"dataset.limit={count}",
        "sampler.steps=2",
        "logger=none",
    ]
    bench.noiseknob(*job, store=bench.work / "store", out=bench.folder())
    seconds = bench.noiseknob(*job, store=bench.work / "store", out=out)
    yield f"8 points of {count} images from the store: {seconds:.1f} s, peak memory {bench.peak_mb:.0f} MB"
    rows = Comparison([Sweep.open(out)]).rows
    intervals = median_ms(lambda: [row.differences(rows[2], row.point.metrics) for row in rows], 3) / 1000
    yield f"their intervals: {intervals:.2f} s (target: 2 s)"
    seconds = bench.seconds(*NOISEKNOB, "report", out)
    yield f"report: {seconds:.1f} s and {(out / 'report.html').stat().st_size / 1e6:.1f} MB (targets: 15 s, 15 MB)"
