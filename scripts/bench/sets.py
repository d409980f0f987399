"""Times the metrics over sets, on random features."""

import resource
import time
from collections.abc import Iterator

import numpy as np

from noiseknob.stats.sets import FeatureSet, frechet, reference_metrics, vendi
from scripts.bench.timing import Bench

WIDTH, K = 1024, 5


def sets(bench: Bench) -> Iterator[str]:
    count = bench.images or 50_000
    features = np.random.default_rng(0).standard_normal((2, count, WIDTH), np.float32)
    began, began_cpu = time.perf_counter(), time.process_time()
    samples, reference = (FeatureSet(rows, K) for rows in features)
    reference_metrics(samples, reference)
    frechet(samples, reference)
    vendi(samples)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    yield (
        f"all seven metrics of {count:,} against {count:,} features of {WIDTH:,} numbers: "
        f"{time.perf_counter() - began:.0f} s, {time.process_time() - began_cpu:.0f} s of CPU, "
        f"at most {peak_gb:.2f} GB (target: under 4 GB)"
    )
