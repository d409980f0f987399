"""Times whole commands on the full-size networks, against their baselines. On a CPU they take only a few steps.

Each line also gives the rate of the network's passes alone, so that faster loading is not mistaken for faster sampling.
"""

from collections.abc import Iterator, Sequence

from scripts.bench.jobs import GPU, STOCK_DTYPE, ldmseg_job, rate_of, run_points, sd15_job, ten_samples
from scripts.bench.timing import LAMS, Baseline, Bench


def _describe_run(seconds: float, rate: float) -> str:
    return f"{seconds:.1f} s; one pass: {rate:.3g} image-steps/s"


def _describe_baseline(runs: Sequence[Baseline], seconds: float, rate: float, target: int) -> str:
    whole, best = sum(run.seconds for run in runs), max(run.rate for run in runs)
    return (
        f"{whole:.1f} s, so {whole / seconds:.2f}× (target on a GPU: {target}×); "
        f"one pass: {best:.3g} image-steps/s, so {rate / best:.2f}×"
    )


def ldmseg(bench: Bench) -> Iterator[str]:
    images, steps = bench.images or (512 if GPU else 1), bench.steps or (50 if GPU else 3)
    job = ldmseg_job(bench, images)
    seconds, results = run_points(bench, job, [{"schedule.lam": lam} for lam in LAMS], f"sampler.steps={steps}")
    rate = max(map(rate_of, results))
    timing = _describe_run(seconds, rate)
    yield f"8 points of {images} images and {steps} steps: {timing}; host memory {bench.peak_mb:.0f} MB"
    official = [bench.baseline(**job.baseline, points=[(lam, steps)], official=True) for lam in LAMS]
    yield f"(a) the official recipe: {_describe_baseline(official, seconds, rate, 5)}"
    stock = bench.baseline(**job.baseline, points=[(lam, steps) for lam in LAMS], official=False)
    yield f"(b) stock diffusers in {STOCK_DTYPE}: {_describe_baseline([stock], seconds, rate, 2)}"


def sd15(bench: Bench) -> Iterator[str]:
    count, steps = bench.images or (200 if GPU else 1), bench.steps or (50 if GPU else 2)
    job, lams = sd15_job(bench, count), [1.0, 1.1, 1.2]
    seconds, results = run_points(bench, job, [{"schedule.lam": lam} for lam in lams], f"sampler.steps={steps}")
    rate = max(map(rate_of, results))
    yield f"3 points of {count} prompts and {steps} steps: {_describe_run(seconds, rate)}"
    stock = bench.baseline(**job.baseline, points=[(lam, steps) for lam in lams])
    yield f"(c) the stock pipeline: {_describe_baseline([stock], seconds, rate, 2)}"


def ensemble(bench: Bench) -> Iterator[str]:
    """Compare the time of an ensemble with that of one sample with as many passes.

    Both use `lam` 1.3, since a single sample at `lam` 1 would also be scored under stricter thresholds.
    """
    images, steps = bench.images or (512 if GPU else 1), bench.steps or 50
    job = ldmseg_job(bench, images)
    ensembled, name = ten_samples(bench, job, steps)
    settings = {"schedule.lam": 1.3, "runtime.compile": False}
    alone, (one,) = run_points(bench, job, [settings | {"sampler.steps": steps}])
    yield f"one sample of {steps} steps, for {images} images: {_describe_run(alone, rate_of(one))}"
    merged, (ten,) = run_points(bench, job, [settings | ensembled])
    yield f"{name}: {_describe_run(merged, rate_of(ten))}; {merged / alone:.2f}× the time (target: at most 1.15×)"
