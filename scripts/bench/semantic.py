"""Benchmarks of `evaluator=semantic`, and of starting on a large data set with YOLO's labels."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.tasks.semantic.counts import boundary_areas, class_areas
from noiseknob.tasks.semantic.evaluator import Semantic, overlap_scores, scored_prediction
from scripts.bench.timing import NOISEKNOB, Bench, median_ms

_COMPARE = """
import sys, tempfile
from pathlib import Path
from noiseknob.reports.gather import report_sweeps
from noiseknob.sweeps.sweep import Sweep
report_sweeps([Sweep.open(Path(sys.argv[1]))], Path(tempfile.mkdtemp()), {"mode": "disabled"}, print, page=False)
"""


def _blocks(rng: np.random.Generator, classes: Any, shape: tuple[int, int], side: int) -> NDArray[np.uint8]:
    """Return a map of squares, each of one of these classes."""
    return rng.choice(classes, (shape[0] // side, shape[1] // side)).repeat(side, 0).repeat(side, 1).astype(np.uint8)


def _time_one_map(side: int) -> str:
    import torch
    from torchmetrics.functional.classification import multiclass_jaccard_index

    torch.set_num_threads(1)
    rng, evaluator, info = np.random.default_rng(0), Semantic(19), {"class_names": None, "ignore": 255}
    labels, output = (_blocks(rng, ids, (1024, 2048), side) for ids in ([*range(19), 255], range(19)))

    def score(count: Any) -> None:
        truth = evaluator.convert_truth(labels, info)
        count(truth, scored_prediction(output, truth, 19, "a"), 19)

    ours, miou, edges = (median_ms(partial(score, count)) for count in (overlap_scores, class_areas, boundary_areas))
    tensors = torch.tensor(output).long(), torch.tensor(labels).long()
    theirs = median_ms(lambda: multiclass_jaccard_index(*tensors, 19, ignore_index=255, validate_args=False), 10)
    return (
        f"a 2048×1024 map of 19 classes, in squares of {side}: {ours:.1f} ms (target: 50 ms), and {edges:.1f} ms for "
        f"boundary IoU; mIoU alone {miou:.1f} ms, torchmetrics {theirs:.1f} ms, so {theirs / miou:.1f}× (target: 2×)"
    )


def _write_class_maps(root: Path, count: int) -> None:
    """Write images with labels of 150 classes, and the ids and the probabilities of two methods for each."""
    rng = np.random.default_rng(0)
    for folder in ("images", "labels", "ids_a", "ids_b", "probabilities_a", "probabilities_b"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        truth = _blocks(rng, rng.choice(150, 12), (16, 16), 4)
        for folder in ("images", "labels"):
            Image.fromarray(truth).save(root / folder / f"{number}.png")
        for method in "ab":
            scores = np.exp(rng.normal(size=(150, 16, 16)) + 3 * (truth == np.arange(150)[:, None, None]))
            np.save(root / f"probabilities_{method}/{number}.npy", (scores / scores.sum(0)).astype(np.float16))
            Image.fromarray(scores.argmax(0).astype(np.uint8)).save(root / f"ids_{method}/{number}.png")


def semantic(bench: Bench) -> Iterator[str]:
    count, root = bench.images or 2000, bench.folder()
    _write_class_maps(root, count)
    settings = ["dataset=folder", f"dataset.root={root}", "evaluator=semantic", "evaluator.classes=150", "logger=none"]
    for form in ("ids", "probabilities"):
        out, model = (
            bench.folder(),
            ["model=saved", "model.gives=classes", f"model.root={root}/{form}_a,{root}/{form}_b"],
        )
        whole = bench.noiseknob("run", "-m", *settings, *model, out=out)
        seconds = bench.seconds(sys.executable, "-c", _COMPARE, out)
        yield (
            f"two points of {count:,} items and 150 classes, from {form}: compared in {seconds:.1f} s and "
            f"{bench.peak_mb:.0f} MB (target: 5 s and 1 GB); read, scored and reported in {whole:.1f} s"
        )
    yield from map(_time_one_map, (32, 1))


def yolo(bench: Bench) -> Iterator[str]:
    count = bench.images or 50_000
    root, store = bench.work / f"yolo{count}", bench.folder()
    if not root.exists():
        for folder in ("images", "labels"):
            (root / folder).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (64, 48), number).save(root / f"images/frame_{number:06d}.jpg")
            if number % 10:  # The others have no objects.
                (root / f"labels/frame_{number:06d}.txt").write_text("0 0.1 0.1 0.6 0.2 0.5 0.7\n" * 8)
    settings = [
        "model=mini",
        "dataset=folder",
        f"dataset.root={root}",
        f"paths.cache={store}",
        f"paths.out={store}/out",
    ]
    began = time.perf_counter()
    with subprocess.Popen([*NOISEKNOB, "run", *settings], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(store.glob("v1/encodings/*/*.safetensors")):
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        if process.poll() is not None:
            raise RuntimeError("the command ended before it sampled")
        process.terminate()
    yield f"the first sample of {count:,} images with YOLO's labels starts after {seconds:.1f} s (target: 10 s)"
