"""Benchmarks of `noiseknob pq` and `noiseknob export`."""

import sys
from collections.abc import Iterator

from noiseknob.datasets.base import unlabelled
from noiseknob.tasks.segmentation.matching import match, overlaps
from scripts.bench import fixtures
from scripts.bench.timing import NOISEKNOB, Bench, median_ms, sweep

# The other libraries score one prediction file at a time, here all in one process.
_PEER = "import sys; from {} import pq_compute; [pq_compute(sys.argv[1], file) for file in sys.argv[2:]]"


def pq(bench: Bench) -> Iterator[str]:
    truth, prediction = unlabelled(fixtures.segmentation(0)), unlabelled(fixtures.segmentation(0, 1))
    pair = median_ms(lambda: match(truth, prediction, overlaps(truth.ids, prediction.ids)), 300)
    yield f"a pair in memory: {pair:.2f} ms (target: 0.5 ms)"

    count = bench.images or 5000
    files = [fixtures.panoptic_set(bench.work / f"pq{count}/{jitter}.json", count, jitter) for jitter in range(9)]
    ours = bench.seconds(*NOISEKNOB, "pq", *files[:2])
    for peer, target in (("panopticapi.evaluation", 2), ("hotcoco.panoptic", 1)):
        theirs = bench.seconds(sys.executable, "-c", _PEER.format(peer), *files[:2])
        name = peer.partition(".")[0]
        yield f"{count} pairs: {ours:.1f} s; {name}: {theirs:.1f} s, so {theirs / ours:.2f}× (target: {target}×)"
    ours = bench.seconds(*NOISEKNOB, "pq", *files)
    theirs = bench.seconds(sys.executable, "-c", _PEER.format("hotcoco.panoptic"), *files)
    yield f"eight sets, with intervals: {ours:.1f} s; hotcoco: {theirs:.1f} s, so {theirs / ours:.2f}× (target: 1.5×)"


def export(bench: Bench) -> Iterator[str]:
    count, out = bench.images or 5000, bench.folder()
    data = ["model=mini", "dataset=coco", f"dataset.root={fixtures.coco(bench.work / f'coco{count}', count)}"]
    bench.noiseknob(*sweep([1.1, 1.3]), *data, "sampler.steps=2", "logger=none", store=bench.work / "store", out=out)
    seconds = bench.seconds(*NOISEKNOB, "export", out)
    yield f"two points of {count} images, and their ground truth: {seconds:.1f} s (target for 5,000: 25 s)"
