"""Is the gain real?"""

import json

import numpy as np
import pytest

from noiseknob.stats.bootstrap import metric_difference
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.segmentation.panoptic import METRICS

pytestmark = pytest.mark.usefixtures("no_page")
PQ = METRICS[0]


def simulated(rng, images):
    """Two segmenters on the same images, of which the second finds more and errs less."""
    segments, ease, luck = 1 + rng.poisson(rng.gamma(2, 4, images)), rng.beta(4, 3, images), rng.random(images)
    tp, fp = rng.binomial(segments, ease), rng.poisson(2 * (1 - ease))
    better_tp = tp + rng.binomial(segments - tp, 0.15) - rng.binomial(tp, 0.05)
    sides = ((better_tp, rng.binomial(fp, 0.8)), (tp, fp))
    return [PQ.terms({"tp": t, "fp": f, "fn": segments - t, "iou_sum": t * (0.6 + 0.3 * luck)}) for t, f in sides]


@pytest.mark.parametrize("images", [30, 200])
def test_the_interval_covers_the_true_difference(images):
    rng = np.random.default_rng(0)
    truth = np.subtract(*(PQ.ratio(terms.sum(0)) for terms in simulated(rng, 2_000_000)))
    intervals = [metric_difference(PQ, *simulated(rng, images), np.arange(images)) for _ in range(1000)]
    assert 0.93 <= np.mean([interval.low <= truth <= interval.high for interval in intervals]) <= 0.97


def test_a_run_against_itself_gives_exactly_0():
    terms = simulated(np.random.default_rng(0), 77)[0]
    assert metric_difference(PQ, terms, terms.copy(), np.arange(77))[:3] == (0, 0, 0)


def test_copies_within_a_group_add_no_confidence():
    metric, rng = Metric("x"), np.random.default_rng(0)
    sides = [metric.terms({"x": rng.random(40)}) for _ in range(2)]
    once = metric_difference(metric, *sides, np.arange(40))
    assert metric_difference(metric, *(side.repeat(5, 0) for side in sides), np.arange(40).repeat(5)) == pytest.approx(
        once
    )


def test_only_a_gain_beyond_chance_is_crowned(run):
    clear = run("-m", "dataset.limit=12", "sampler.steps=10", "schedule.apply=x0", "schedule.lam=0.6,1.0")
    (line,) = [line for line in clear.out.splitlines() if "* best" in line]
    assert line.split()[0] == "1.0"
    assert clear.column("delta_pq_high")[0] < 0
    unclear = run("-m", "dataset.limit=12", "sampler.steps=10", "schedule.lam=1.0,1.0000001")
    assert "* best" not in unclear.out
    assert "No winner" in unclear.out
    few = run("-m", "dataset.limit=3", "sampler.steps=10", "schedule.apply=x0", "schedule.lam=0.6,1.0")
    assert "* best" not in few.out
    assert "too few" in few.out


def test_seeds_keep_their_rows_and_are_pooled_in_the_table(run):
    result = run("-m", "sampler.seed=1,2", "schedule.lam=1,1.4")
    assert result.column("sampler.seed") == [1, 1, 2, 2]
    assert result.column("delta_pq")[2] == 0

    def pooled(*points):
        rows = [row for point in points for row in result.scores(point)]
        return 100 * sum(r["iou_sum"] for r in rows) / sum(r["tp"] + (r["fp"] + r["fn"]) / 2 for r in rows)

    assert ["1.4", "2", "6", f"{pooled(1, 3):.2f}"] in [line.split()[:4] for line in result.out.splitlines()]
    assert f"{pooled(1, 3) - pooled(0, 2):+.2f} [" in result.out


def test_the_threshold_control_equals_a_run_with_that_threshold(run):
    controls = json.loads((run().point() / "point.json").read_text())["controls"]
    assert {control["key"] for control in controls} == {"mask_th", "count_th"}
    for control in (controls[2], controls[-1]):
        direct = run(f"evaluator.{control['key']}={control['value']}")
        assert direct.work("sampled") == 0
        assert [direct.column(name)[0] for name in ("precision", "recall")] == [control["precision"], control["recall"]]


@pytest.mark.slow
def test_mini_reaches_its_quality_on_unseen_scenes(run):
    assert run("dataset.limit=128", "sampler.steps=50").column("pq")[0] >= 55
