"""Times every command and Python call on the embedded model, on a small and a large input.

`pq`, `export` and the SLURM launcher have their own benchmarks. Sampling takes only 2 steps, so that it does not hide
the other costs.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import noiseknob
from scripts.bench import fixtures
from scripts.bench.timing import LAMS, NOISEKNOB, Bench, sweep

_SETTINGS = {"model": "mini", "sampler.steps": 2, "logger": "none"}


def calls(bench: Bench) -> Iterator[str]:
    sizes = (10, [1.0, 1.3]), (bench.images or 2000, LAMS)
    for scenes, lams in sizes:
        os.environ["NOISEKNOB_HOME"] = str(bench.folder())  # `ls` and `store` look there.
        yield from _time_commands(bench, scenes, lams, count=max(scenes // 10, 1))
    yield f"import noiseknob: {bench.seconds(sys.executable, '-c', 'import noiseknob'):.2f} s"
    for scenes, lams in sizes:
        os.environ["NOISEKNOB_HOME"] = str(bench.folder())
        yield from _time_python_calls(bench, scenes, lams)


def _time_commands(bench: Bench, scenes: int, lams: list[float], count: int) -> Iterator[str]:
    def timed(what: str, *arguments: Any) -> str:
        seconds = bench.seconds(*NOISEKNOB, *arguments)
        return f"{what}: {seconds:.2f} s ({bench.cpu_seconds:.1f} s of CPU, {bench.peak_mb:.0f} MB)"

    def out() -> str:
        return f"paths.out={bench.folder()}"

    settings, folder = [f"{key}={value}" for key, value in _SETTINGS.items()], bench.folder()
    job, size = [*sweep(lams)[1:], *settings, f"dataset.limit={scenes}"], f"{len(lams)} points of {scenes} scenes"
    yield timed(f"run, {size}", "run", *job, f"paths.out={folder}")
    yield timed("run, again from the store", "run", *job, out())
    yield timed("report", "report", folder)
    yield timed("tune, with the grid in the store", "tune", *job, out())
    images = fixtures.image_folder(bench.work / f"photos{count}", count, count)
    yield timed(f"predict, {count} images of 640×480", "predict", images, *settings, out())
    yield timed("predict, again from the store", "predict", images, *settings, out())
    yield timed(f"ls, {count} sweeps", "ls", _copies(folder, bench.folder(), count))
    files = sum(len(names) for _, _, names in os.walk(os.environ["NOISEKNOB_HOME"]))
    yield timed(f"store, of {files} files", "store")
    yield timed("store --prune", "store", "--prune", "--yes")


def _copies(folder: Path, parent: Path, count: int) -> Path:
    """Make `count` hard-linked copies of a folder under `parent`, and return `parent`."""
    for number in range(count):
        shutil.copytree(folder, parent / str(number), copy_function=os.link)
    return parent


def _time_python_calls(bench: Bench, scenes: int, lams: list[float]) -> Iterator[str]:
    def timed(what: str, call: Callable[[], Any]) -> str:
        began, began_cpu = time.perf_counter(), time.process_time()
        call()
        return f"{what}: {time.perf_counter() - began:.3f} s ({time.process_time() - began_cpu:.2f} s of own CPU)"

    def run(folder: Path, **options: Any) -> Callable[[], Any]:
        job = _SETTINGS | {"schedule.lam": lams, "dataset.limit": scenes, "paths.out": str(folder)}
        return lambda: noiseknob.sweep(job, **options)

    folder, images = bench.folder(), [fixtures.image(number) for number in range(2)]
    yield timed(f"sweep(), {len(lams)} points of {scenes} scenes", run(folder))
    yield timed("sweep(), again from the store", run(bench.folder()))
    yield timed("sweep(report=False), again", run(bench.folder(), report=False))
    yield timed("load()", lambda: noiseknob.load(folder))
    yield timed("predict(), an image of 640×480", lambda: noiseknob.predict(images[0], _SETTINGS))
    yield timed("predict(), another", lambda: noiseknob.predict(images[1], _SETTINGS))
    noiseknob.unload()
