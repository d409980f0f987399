"""Benchmarks for a fixed budget of network passes: ensembles, their merge, and the tuner. See docs/ensembles.md."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from noiseknob.analysis.comparison import Comparison
from noiseknob.datasets.base import IdMap
from noiseknob.stats.bootstrap import Interval, simultaneous_differences
from noiseknob.stats.metrics import Floats
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.tasks.segmentation.merge import merge as merge_segments
from noiseknob.tasks.segmentation.panoptic import METRICS
from noiseknob.tune.race import doubtful_lead, race, round_sizes
from scripts.bench.fixtures import COLS, ROWS
from scripts.bench.timing import Bench, median_ms

PQ = METRICS[0]
PASSES, SHUFFLES = 50, 20
LAMS, STEPS, ENSEMBLES = (0.8, 1.0, 1.3, 1.6), (5, 10, 25, 50), (1, 2, 5, 10)


class Setting(NamedTuple):
    lam: float
    steps: int
    ensemble: int

    @classmethod
    def of(cls, point: PointSpec) -> "Setting":
        return cls(*map(point.setting, ("schedule.lam", "sampler.steps", "sampler.ensemble")))


def _ensemble_member(number: int) -> IdMap:
    """Return a synthetic id map. All have the same regions, about 25 of them visible, with different ragged borders."""
    fields = np.random.default_rng(0).normal(size=(27, 4, 5))
    details = np.random.default_rng([0, number]).normal(0, 0.12, (27, 30, 40))

    def smooth(field: Any) -> Any:
        return np.asarray(Image.fromarray(field.astype(np.float32)).resize((COLS, ROWS), Image.Resampling.BICUBIC))

    heights = [smooth(field) + smooth(detail) for field, detail in zip(fields, details, strict=True)]
    return np.argmax(heights, 0).astype(np.uint8) + 1


def merge(bench: Bench) -> Iterator[str]:
    """Time the merge of ten COCO-size id maps."""
    members = [_ensemble_member(number) for number in range(10)]
    yield f"ten 640×480 maps of 25 segments: {median_ms(lambda: merge_segments(members, 0.5)):.0f} ms (target: 30 ms)"


def budget(bench: Bench) -> Iterator[str]:
    """Measure the PQ that ensembles gain for the same number of passes."""
    out = bench.folder()
    bench.noiseknob("run", "experiment=budget", f"dataset.limit={bench.images or 512}", "logger=none", out=out)
    rows = {Setting.of(row.point): row for row in Comparison([Sweep.open(out)]).rows}
    baseline, most = rows[Setting(1.0, 50, 1)], rows[Setting(1.3, 5, 10)]
    gain, of_lam = most.difference(baseline, PQ), most.difference(rows[Setting(1.0, 5, 10)], PQ)
    yield f"PQ at 50 passes: {gain.text(1)} over {baseline.value(PQ):.1f} (target: +11); lam's part: {of_lam.text(1)}"
    fewest = min(row.point.passes for row in rows.values() if row.value(PQ) >= baseline.value(PQ))
    yield f"passes that reach the baseline's PQ: {fewest} (target: 10)"


def _grid_overrides(lams: Iterable[float], steps: Iterable[int], ensembles: Iterable[int]) -> list[str]:
    lists = {"schedule.lam": lams, "sampler.steps": steps, "sampler.ensemble": ensembles}
    return [f"{key}={','.join(map(str, values))}" for key, values in lists.items()]


def _sampled_passes(folders: Iterable[Path]) -> int:
    """Return the network passes that these sweeps ran, without those whose samples were in the store."""
    results = [result for folder in folders for result in results_of(Sweep.open(folder))]
    return sum(result.facts["work"].get("sampled", 0) * result.point.setting("sampler.steps") for result in results)


def _passes_needed(items: Mapping[Setting, int]) -> int:
    """Return the network passes for the given number of items of each setting. Ensembles share their members."""
    members: dict[Setting, int] = {}
    for setting, count in items.items():
        for member in (setting._replace(ensemble=number) for number in range(setting.ensemble)):
            members[member] = max(members.get(member, 0), count)
    return sum(member.steps * count for member, count in members.items())


def _replay_tuner(terms: Mapping[Setting, Floats], order: Any) -> tuple[Setting | None, int]:
    """Replay the tuner's choice on stored scores, with the items in this order. Return the winner and the passes."""
    reached = dict.fromkeys(terms, 0)

    def scores(settings: Sequence[Setting], size: int) -> dict[Setting, float]:
        reached.update({setting: max(reached[setting], size) for setting in settings})
        return {setting: float(PQ.ratio(terms[setting][order[:size]].sum(0))) for setting in settings}

    def difference(one: Setting, other: Setting, size: int, comparisons: int = 1) -> Interval:
        scores([one, other], size)
        pair = terms[one][order[:size]], terms[other][order[:size]]
        return simultaneous_differences(PQ, [pair], np.arange(size), comparisons)[0]

    sizes = round_sizes(len(order))
    winner = race(list(terms), sizes, scores, difference, True).winner
    if winner and winner.lam != 1:
        without_lam = race([setting for setting in terms if setting.lam == 1], sizes, scores, difference, True).winner
        assert without_lam
        start, other_lams = min(reached[winner], reached[without_lam]), {setting.lam for setting in terms} - {1}
        if doubtful_lead(partial(difference, winner, without_lam), sizes, start, len(other_lams), 1):
            winner = without_lam
    return winner, _passes_needed(reached)


def tune(bench: Bench) -> Iterator[str]:
    """Compare the tuner's cost and winner with those of the full grid."""
    store, out, common = bench.folder(), bench.folder(), [f"dataset.limit={bench.images or 1024}", "logger=none"]
    bench.noiseknob("tune", "--passes", PASSES, *_grid_overrides(LAMS, STEPS, ENSEMBLES), *common, store=store, out=out)
    searching, reporting = _sampled_passes(out.glob("search/*")), _sampled_passes([out])
    chosen = Setting(*json.loads((out / "tune.json").read_text())["winner"].values())

    terms: dict[Setting, Floats] = {}
    for steps in STEPS:
        grid, out = (
            _grid_overrides(LAMS, [steps], [size for size in ENSEMBLES if size * steps <= PASSES]),
            bench.folder(),
        )
        bench.noiseknob("run", "-m", *grid, *common, "dataset.part=search", store=store, out=out)
        terms |= {Setting.of(result.point): PQ.terms(result.scores.columns) for result in results_of(Sweep.open(out))}
    items, values = len(terms[chosen]), {setting: float(PQ.ratio(each.sum(0))) for setting, each in terms.items()}
    whole, best = _passes_needed(dict.fromkeys(terms, items)), max(values.values())
    yield (
        f"the search took {searching / whole:.0%} of the grid's {whole:,} passes (target: 50%), and the report "
        f"{reporting / whole:.0%}; {chosen} is {best - values[chosen]:.2f} PQ below the best"
    )

    replays = [_replay_tuner(terms, np.random.default_rng(seed).permutation(items)) for seed in range(SHUFFLES)]
    near = sum(winner is not None and values[winner] >= best - 0.5 for winner, _ in replays)
    shares = [cost / whole for _, cost in replays]
    yield (
        f"{near} of {SHUFFLES} shuffles end within 0.5 PQ of the best (target: 19), "
        f"for {np.mean(shares):.0%} of the passes on average and {max(shares):.0%} at most"
    )
