"""Times `model=dinoseg` on real images, against its bare network passes. It needs `noiseknob download coco100`."""

import multiprocessing
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from noiseknob.files import home
from noiseknob.models.dinoseg.model import DinoSeg
from noiseknob.processes import cores, keep_freed_memory
from scripts.bench import fixtures
from scripts.bench.timing import LAMS, Bench, sweep


def _bare_seconds(images: int, passes: int, threads: int) -> float:
    """Return the seconds of DINOv2 on so many images, and of `passes` of the denoiser for each, on the CPU."""
    import torch

    from noiseknob.models.dinoseg.encoder import GRID
    from noiseknob.models.dinoseg.network import DinoSegmenter

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    keep_freed_memory()
    segmenter, batch = DinoSeg().load(torch.device("cpu"), torch.float32), DinoSeg.batch_sizes["cpu"]
    assert isinstance(segmenter, DinoSegmenter)
    condition = tuple(torch.stack([part] * batch) for part in segmenter.encode(fixtures.image(0)))
    dinov2 = segmenter.features.network
    pixels = torch.randn(1, 3, *[GRID * dinov2.config.patch_size] * 2)
    x, t = torch.randn(batch, *segmenter.latent_shape), torch.full((batch,), 500)
    start = time.perf_counter()
    for _ in range(images):
        dinov2(pixels)
    for _ in range(images * passes // batch):
        segmenter.denoise(x, t, condition, x)
    return time.perf_counter() - start


def dinoseg(bench: Bench) -> Iterator[str]:
    """Time a `lam` sweep and an ensemble of `model=dinoseg`, on the CPU."""
    if not (home() / "data/coco100").is_dir():
        yield "skipped: run `noiseknob download coco100` first"
        return
    images, steps, store = min(bench.images or 100, 100), bench.steps or 50, bench.folder()
    settings = ["dataset=coco100", f"dataset.limit={images}", "runtime.device=cpu"]
    seconds = bench.noiseknob(*sweep(LAMS), f"sampler.steps={steps}", *settings, store=store)
    yield f"8 points of {images} images: {seconds:.1f} s; peak memory {bench.peak_mb:.0f} MB a process (target: 2 GB)"

    workers = min(DinoSeg.cpu_workers, cores())  # As in the sweep.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        shares = [len(range(worker, images, workers)) for worker in range(workers)]
        bare = max(pool.map(_bare_seconds, shares, [len(LAMS) * steps] * workers, [cores() // workers] * workers))
    yield f"its bare network passes: {bare:.1f} s, so the sweep takes {seconds / bare:.2f}× (target: at most 1.5×)"

    def with_encodings_stored(*overrides: str) -> float:
        """Time one point at `lam` 1.3, since at 1 only the single sample would be scored under stricter thresholds."""
        encodings = bench.folder()
        shutil.copytree(store / "v1/encodings", encodings / "v1/encodings")
        return bench.noiseknob("run", "schedule.lam=1.3", *overrides, *settings, store=encodings)

    single = with_encodings_stored(f"sampler.steps={steps}")
    ensemble = with_encodings_stored(f"sampler.steps={max(steps // 10, 1)}", "sampler.ensemble=10")
    yield f"one sample: {single:.1f} s; an ensemble: {ensemble:.1f} s, {ensemble / single:.2f}× (target: at most 1.5×)"
