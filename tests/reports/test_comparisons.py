"""Which row each row is compared with, and each score's own interval."""

import json
import re
from pathlib import Path

import pytest
from samples import edit_json

from noiseknob.analysis.comparison import Comparison
from noiseknob.reports.markup import latex
from noiseknob.reports.tables import paper_table
from noiseknob.sweeps.sweep import Sweep

pytestmark = pytest.mark.usefixtures("no_page")
TWO_SCHEDULES = ["model=mini,linear_mini", "dataset=scenes", "dataset.limit=3", "evaluator=panoptic"]
# A model that samples in no time. Its `error` is its `level` plus its distance from lam 1.3, plus 1 / steps.
LEVELS = """
import numpy as np
from noiseknob.models.mini.model import Mini
from noiseknob.stats.metrics import Metric

class Model:
    takes, gives, is_pipeline = None, "number", True
    def __init__(self, level: float = 0.0): self.level = level
    def load(self, device, dtype): return self
    def generate(self, inputs, generators, schedule, sampler):
        error = self.level + abs(schedule.lam - 1.3) + 1 / sampler.steps
        return [np.random.default_rng(g.initial_seed()).normal(error, 0.1, 1) for g in generators]

class OtherTask(Model):
    gives = "amount"

class LinearMini(Mini):
    schedule = "linear"

class Error:
    takes, needs, metrics = None, set(), [Metric("error", False)]
    def __init__(self, scale: float = 1.0): self.scale = scale
    def score(self, case): return {"error": self.scale * case.output[0]}
"""


@pytest.fixture
def sweep(run):
    files = {
        "levels.py": LEVELS,
        "model/first.yaml": "_target_: levels.Model\nlevel: 1",
        "model/second.yaml": "_target_: levels.Model\nlevel: 3",
        "model/bare.yaml": "_target_: levels.Model",
        "model/other_task.yaml": "_target_: levels.OtherTask",
        "model/linear_mini.yaml": "_target_: levels.LinearMini",
        "evaluator/error.yaml": "_target_: levels.Error",
    }
    for name, text in files.items():
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text(text)
    common = ["-m", "-cd", "mine", "model=first", "evaluator=error", "dataset=seeds", "dataset.limit=12"]
    return lambda *overrides: run(*common, *overrides)


@pytest.mark.parametrize(
    ("overrides", "deltas"),
    [
        ("model.level=2,1,4", [0, -1, 2]),
        ("model=second,first", [0, -2]),
        ("model=first,bare", [0, -1]),
        ("model=first,other_task", [None, None]),
        ("sampler.steps=2,1", [0, 0.5]),
        ("sampler.steps=2,1 schedule.lam=1.3", [0, 0.5]),
        ("sampler.steps=2,1 model.level=2,1", [0, -1, 0.5, -0.5]),
        ("sampler.seed=1,2 model.level=2,1", [0, -1, 0, -1]),
        ("dataset.limit=12,14 model.level=2,1", [0, -1, 0, -1]),
        ("evaluator.scale=1,2 model.level=2,1", [0, -1, 0, -2]),
        ("model.level=2,1 schedule.lam=1,1.3", [0, -0.3, 0, -0.3]),
        ("model=first,second schedule.lam=1,1.3", [0, -0.3, 0, -0.3]),
        ("", [None]),
        ("sampler.seed=1,2", [None, None]),
        ("dataset.limit=12,14", [None, None]),
        ("evaluator.scale=1,2", [None, None]),
    ],
)
def test_without_a_knob_rows_are_compared_with_the_first_one_typed(sweep, overrides, deltas):
    result = sweep(*overrides.split())
    assert result.column("delta_error") == pytest.approx(deltas)
    assert [low is None for low in result.column("delta_error_low")] == [delta is None for delta in deltas]
    assert bool(re.search("the lowest error is at|2 have a winner", result.out)) == (deltas[0] is not None)


def test_seeds_are_pooled_in_such_a_comparison(sweep):
    out = sweep("model.level=2,1", "sampler.seed=1,2,3").out
    assert re.search(r"1.0 +\d+ .* -1.000 \[-1.000, -1.000\]", out)
    assert "Best: the lowest error is at model.level=1.0. It differs from model.level=2.0 by -1.000" in out


@pytest.mark.parametrize("overrides", ["sampler.ensemble=1,3", "sampler.ensemble=3 evaluator.vote_th=0.3,0.9"])
def test_ensembles_and_thresholds_are_compared(run, overrides):
    result = run("-m", *overrides.split())
    first, second = result.column("pq")
    assert result.column("delta_pq") == [0, pytest.approx(second - first)]
    assert "stricter threshold" not in result.out


@pytest.mark.parametrize("from_earlier_release", [False, True])
def test_a_model_is_a_baseline_for_one_with_another_schedule(sweep, cli, from_earlier_release):
    result = sweep(*TWO_SCHEDULES, "schedule.lam=1,1.3")
    if from_earlier_release:
        edit_json(result.folder / "sweep.json", lambda sweep: [p.pop("has_own_schedule", 0) for p in sweep["points"]])
    assert cli("report", result.folder, "--baseline", "model=linear_mini").status == 0
    pq = result.column("pq")
    assert result.column("delta_pq") == pytest.approx([pq[0] - pq[2], pq[1] - pq[3], 0, 0])


def test_models_with_their_own_schedules_sweep_no_knob(sweep):
    result = sweep(*TWO_SCHEDULES)
    first, second = result.column("pq")
    assert result.column("delta_pq") == pytest.approx([0, second - first])


def test_a_schedule_is_a_baseline_by_its_name(sweep, cli):
    result = sweep("schedule=linear,cosine")
    assert cli("report", result.folder, "--baseline", "schedule.name=cosine").status == 0
    assert result.column("delta_error") == [0, 0]


@pytest.mark.parametrize("baseline", ["model=third", "lam=1.3", "dataset=seeds", "nothing=null"])
def test_a_baseline_that_gives_no_comparison_is_refused(sweep, cli, baseline):
    report = cli("report", sweep("schedule.lam=1,1.3").folder, "--baseline", baseline)
    assert report.status == 2
    assert "--baseline" in report.err


def test_each_score_has_its_own_interval(sweep):
    result = sweep("model.level=2,1", "dataset.limit=200")
    for row in result.rows:
        low, value, high = (float(row[f"error{ending}"]) for ending in ("_low", "", "_high"))
        assert [value - low, high - value] == pytest.approx([1.96 * 0.1 / 200**0.5] * 2, rel=0.2)
    for text in (result.out, latex(paper_table(Comparison([Sweep.open(result.folder)])))):
        assert f"[{low:.3f}, {high:.3f}]" in text


@pytest.mark.parametrize("items", [1, 3])
def test_with_few_items_the_closest_other_point_is_the_second_best(sweep, items):
    out = sweep("model.level=1,9,3", f"dataset.limit={items}").out
    assert re.search(r"model.level=1.0. It differs from the closest other point by -2.000", out)


def test_the_budget_names_the_best_of_the_cheapest_points(run, cli):
    sweeps = '++experiment.sweeps=[["sampler.steps=6,2"],["sampler.steps=1","sampler.ensemble=2"]]'
    result = cli("run", "logger=none", "dataset.limit=4", "experiment=budget", sweeps, "paths.out=out")
    result.folder = Path("out")
    for number, matched in enumerate([2, 3, 4]):
        rows = [row | {"tp": matched, "fp": 0, "fn": 4 - matched, "iou_sum": matched} for row in result.scores(number)]
        (result.point(number) / "scores.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = cli("report", "out").out
    assert "reached in 2 passes, at lam=1.0 sampler.steps=1 sampler.ensemble=2." in out
    assert "None of that gain is the knob's" in out
