"""noiseknob tune."""

import json
import math
import shlex
from pathlib import Path

import numpy as np
import pytest
from conftest import PLUGINS
from samples import write_folder

from noiseknob.datasets.selection import Dataset, Items, Selection
from noiseknob.stats.bootstrap import metric_difference, simultaneous_differences
from noiseknob.stats.metrics import Metric
from noiseknob.tune.race import doubtful_lead, race, round_sizes

pytestmark = pytest.mark.usefixtures("no_page")

# A model that samples in no time. Its `error` is least at lam 1.3 and falls with the steps.
TOY = """
import numpy as np
from noiseknob.stats.metrics import Metric, SetMetric, SetScore

class Model:
    takes, gives, is_pipeline, batch_sizes = None, "number", True, {"cpu": 256}
    def __init__(self, label: str, extra: int = 0): pass
    def load(self, device, dtype): return self
    def generate(self, inputs, generators, schedule, sampler):
        if schedule.lam > 2 or (schedule.lam == 1.31 and len(inputs) != 26):
            raise ZeroDivisionError("a bug in the model")
        error = abs(schedule.lam - 1.3) + 1 / sampler.steps
        rngs = [np.random.default_rng([g.initial_seed(), int(1e4 * error)]) for g in generators]
        return [rng.normal(error, 0.05, 1) for rng in rngs]

class Abstaining(Model):
    # Every third item is hard. `label` says which errors it leaves unscored.
    def __init__(self, label: str): self.label = label
    def generate(self, inputs, generators, schedule, sampler):
        seeds = [g.initial_seed() for g in generators]
        return [np.array([self.error(seed, np.random.default_rng([seed, len(self.label)]).random())]) for seed in seeds]
    def error(self, seed, luck):
        error = (10 if seed % 3 == 0 else 1) * (0.5 + luck)
        if self.label == "noisy_and_skips_hard":
            return np.nan if seed % 3 == 0 else 2 * error
        if self.label == "skips_its_failures":
            return np.nan if luck > 0.5 else error
        if self.label == "better_but_skips_a_few":
            return np.nan if seed % 50 == 0 else error / 2
        return error

class Indifferent(Model):
    def generate(self, inputs, generators, schedule, sampler):
        key = int(1e4 * schedule.lam)
        return [np.random.default_rng([g.initial_seed(), key]).normal(1 / sampler.steps, 0.05, 1) for g in generators]

class Error:
    takes, needs = "number", set()
    metrics = [Metric("error", False), SetMetric("median", False), SetMetric("mean", False)]
    def score(self, case): return {"error": case.output[0], "features": case.output}
    def score_set(self, features, remember):
        mean = SetScore(float(features.mean()), by_item=features[:, 0])
        return {"median": np.median(features) if len(features) > 30 else None, "mean": mean}
"""


@pytest.fixture
def tune(run):
    def call(*overrides, ok=True):
        result = run(*overrides, command="tune", ok=ok)
        if (path := result.folder / "tune.json").exists():
            result.record = json.loads(path.read_text())
        return result

    return call


@pytest.fixture
def toy():
    files = {
        "tuned_toy.py": TOY,
        "model/toy.yaml": "_target_: tuned_toy.Model\nlabel: plain",
        "model/abstaining.yaml": "_target_: tuned_toy.Abstaining",
        "model/indifferent.yaml": "_target_: tuned_toy.Indifferent\nlabel: plain",
        "evaluator/error.yaml": "_target_: tuned_toy.Error",
    }
    for name, text in files.items():
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text(text)
    return ["-cd", "mine", "model=toy", "evaluator=error", "dataset=seeds", "dataset.limit=200"]


def reused(result):
    return shlex.split(result.out.rpartition("To reuse the chosen setting:")[2])


def test_tune_never_sees_the_reporting_half_while_it_chooses(tune, monkeypatch):
    from noiseknob.datasets.scenes import Scenes
    from noiseknob.run.runner import Runner

    seen, phases = set(), []
    for method in ("input", "truth"):
        monkeypatch.setattr(Scenes, method, lambda self, id_, f=getattr(Scenes, method): seen.add(id_) or f(self, id_))  # noqa: B008

    def watched(*arguments, execute=Runner.execute):
        execute(*arguments)
        phases.append(seen.copy())
        seen.clear()

    monkeypatch.setattr(Runner, "execute", watched)
    result = tune("dataset.limit=10", "--metric", "precision")
    searched, reported = set().union(*phases[:-1]), {row["id"] for row in result.scores()}
    assert len(searched) + len(reported) == 10
    assert not searched & reported
    assert phases[-1] == reported

    record = result.record
    assert record["lam"] == 1  # So few items show no significant gain.
    assert len(record["search"]) > 5
    assert result.column("schedule.lam") == [1]
    assert result.column("precision_low")[-1] is not None


def test_tune_refuses_what_it_cannot_search(tune):
    tune("--metric", "fid", ok=False).refused("--metric", "precision")
    for question in ("dataset.haze=0,0.1", "sampler.seed=1,2", "evaluator=panoptic,consistency", "dataset.limit=4,6"):
        tune(question, ok=False).refused(question.partition("=")[0], "one value")
    tune("--passes", "3", ok=False).refused("--passes 3", "sampler.steps")
    tune("--passes", "0", ok=False).refused("--passes")
    tune("dataset.limit=1", ok=False).refused("dataset.limit")
    assert "a bug in the model" in tune("-cd", PLUGINS, "model=troubled", "model.fault=raise", ok=False).err


def test_a_budget_is_spent_on_any_keys(tune, run):
    keys = ["sampler.steps=3,12,50", "sampler.ensemble=1,4", "evaluator.vote_th=0.5,0.9", "evaluator.count_th=40,60"]
    result = tune("--passes", "12", "dataset.limit=12", *keys)
    tried = [entry["settings"] for entry in result.record["tried"]]
    assert len(tried) == 8
    assert {s["sampler.steps"] * s["sampler.ensemble"] for s in tried} == {3, 12}
    assert list(result.record["baseline"].values()) == [1, 12, 1, 0.5, None]
    assert result.column("delta_pq")[0] == 0
    assert result.column("delta_pq_low")[-1] is not None

    again = run("dataset.limit=12", "dataset.part=report", *reused(result))
    assert again.work("sampled") == 0
    assert again.counts == result.counts[-1:]


def test_a_rival_is_reported_against_the_knobs_at_their_defaults(tune):
    result = tune("schedule.eps_scale=0.9,0.95", "schedule=linear,model")
    assert result.record["baseline"] == {"schedule.lam": 1, "schedule.eps_scale": 1, "schedule": "scaled_linear"}
    assert len(result.record["tried"]) == 4
    assert result.column("delta_pq_low")[1] is not None


def test_the_race_drops_losers_and_lam_gets_its_own_share(tune, toy, cli):
    result = tune(*toy, "--passes", "20", "schedule.lam=0.8,1.3,1.6", "sampler.steps=2,10,50")
    assert reused(result) == result.record["overrides"] == ["schedule.lam=1.3", "sampler.steps=10"]
    assert result.record["without_lam"] == {"schedule.lam": 1, "sampler.steps": 10}
    assert [entry["items"] for entry in result.record["tried"]] == [26] * 8
    assert result.column("sampler.steps") == [20, 10, 10]
    assert result.column("items") == [97] * 3
    assert result.column("delta_error") == pytest.approx([0, 0.05, -0.25], abs=0.03)
    share = f"lam changes error by {result.column('error')[2] - result.column('error')[1]:+.3f} ["
    assert share in result.out
    assert share in cli("report", result.folder).out


def test_lam_alone_is_refined_and_every_value_keeps_a_score(tune, toy):
    record = tune(*toy).record
    assert record["lam"] == 1.3
    assert len(record["search"]) == len(record["tried"]) == 9
    for lam, error in record["search"]:
        assert error == pytest.approx(abs(lam - 1.3) + 1 / 4, abs=0.04)
    assert {entry["items"] for entry in record["tried"]} == {26, 103}


@pytest.mark.slow
def test_a_set_metric_waits_for_enough_items(tune, toy):
    result = tune(*toy, "--metric", "median", "schedule.lam=1.3,1.6", "model.label='a b',c", "+model.extra=1,2")
    assert result.record["lam"] == 1.3
    assert {entry["items"] for entry in result.record["tried"]} == {103}
    assert reused(result) == ["schedule.lam=1.3", "model.label='a b'", "+model.extra=1"]


@pytest.mark.slow
def test_settings_that_fail_are_left_out_by_name(tune, toy):
    result = tune(*toy, "schedule.lam=1.31,1.5,3", "model.label=a,b", ok=False)
    assert result.status == 1
    assert result.record["lam"] == 1.5
    assert result.column("delta_error_high")[-1] < 0
    for lam in ("1.31", "3.0"):  # The first leads a round, and fails in the next.
        assert f"lam={lam} model.label=a failed" in result.err


@pytest.mark.parametrize("metric", ["error", *(pytest.param(m, marks=pytest.mark.slow) for m in ("mean", "median"))])
@pytest.mark.parametrize(
    ("label", "wins"),
    [("noisy_and_skips_hard", False), ("skips_its_failures", False), ("better_but_skips_a_few", True)],
)
@pytest.mark.slow
def test_missing_scores_are_never_rewarded(tune, toy, metric, label, wins):
    result = tune(*toy, "model=abstaining", f"model.label={label},plain", "--metric", metric)
    wins &= metric != "median"  # It has no influences, which could show what the missing items cost.
    assert result.record["winner"]["model.label"] == (label if wins else "plain")


def test_lam_stays_at_1_if_its_gain_may_be_chance(tune, toy):
    result = tune(*toy, "model=indifferent", "schedule.lam=1.2,1.4,1.6", "sampler.steps=2,100")
    assert min(result.record["search"], key=lambda entry: entry[1])[0] != 1
    assert reused(result) == ["schedule.lam=1.0", "sampler.steps=100"]
    assert "lam stays at 1" in result.out
    assert "widen" not in result.out


def test_the_chosen_setting_leads_whatever_the_other_half_shows(tune, toy, cli):
    result = tune(*toy, "schedule.lam=1.3,1.6", "sampler.steps=2,100")
    rows = [row | {"error": 9 + number % 2} for number, row in enumerate(result.scores(2))]
    (result.point(2) / "scores.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = cli("report", result.folder).out
    assert [line.split()[:2] for line in out.splitlines() if "* " in line] == [["1.3", "100"]]
    assert "\nChosen: schedule.lam=1.3 sampler.steps=100. On the reporting half it changes error by +9." in out
    assert "Best" not in out
    assert "at lam=1.3 sampler.steps=100" in cli("ls").out


class Named:
    provides = {"image"}

    def __init__(self, ids):
        self.ids, self.input = lambda: ids, lambda id_: None

    def describe(self, id_):
        return {"group": id_.partition("/")[0]}


@pytest.mark.parametrize("seed", range(20))
def test_no_id_or_group_is_ever_in_both_halves(seed):
    rng = np.random.default_rng(seed)
    ids = list({f"{rng.integers(300):x}{rng.choice(['', '/a', '/b'])}" for _ in range(200)})
    seen = {"search": set(), "report": set()}
    for _ in range(10):
        dataset = Dataset(Named(rng.permutation(sorted(ids))[: rng.integers(60, len(ids))].tolist()))
        limit = int(rng.integers(40, 200))
        halves = {part: Items(dataset, Selection(limit, part=part)).ids for part in seen}
        assert sorted(halves["search"] + halves["report"]) == Items(dataset, Selection(limit)).ids
        for part, half in halves.items():
            seen[part] |= {id_.partition("/")[0] for id_ in half}
    assert not seen["search"] & seen["report"]


def test_the_frames_of_a_subfolder_stay_in_one_half(run, tmp_path):
    for video in range(6):
        write_folder(tmp_path / "frames")
        for kind in ("images", "labels"):
            Path("data", kind).mkdir(parents=True, exist_ok=True)
            Path("frames", kind).rename(f"data/{kind}/video{video}")
    settings = ["dataset=folder", "dataset.groups=subfolders", "dataset.limit=null", "sampler.steps=1"]
    write_folder(tmp_path / "flat")
    run(*settings, "dataset.root=flat", ok=False).refused("dataset.groups", "subfolder")
    settings.append("dataset.root=data")
    run(*settings, "dataset.limit=3", command="tune", ok=False).refused("half is empty", "dataset.limit")
    result = run("-m", *settings, "dataset.part=search,report")
    search, report = ({row["id"].partition("/")[0] for row in result.scores(number)} for number in (0, 1))
    assert not search & report
    assert len(search | report) == 6
    assert {row["group"] for row in result.scores()} == search


def test_another_tune_sets_the_first_aside_whole(tune, toy, cli):
    first = tune(*toy, "sampler.steps=2,3")
    assert cli("tune", *toy, "logger=none", "sampler.steps=5,6", f"paths.out={first.folder}").status == 0
    (kept,) = first.folder.glob("replaced/*")
    assert json.loads((kept / "tune.json").read_text()) == first.record
    assert (kept / "search/round-1").is_dir()


@pytest.mark.slow
def test_it_works_through_a_launcher(tune, toy):
    keys = ["schedule.lam=1.3,3", "sampler.steps=2,10", "dataset.limit=40"]
    launched = tune(*toy, *keys, "hydra/launcher=submitit_local", "paths.cache=another", ok=False)
    assert launched.record == tune(*toy, *keys, ok=False).record
    assert launched.record["lam"] == 1.3


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_race_finds_the_best_at_a_fraction_of_the_cost(higher_is_better):
    metric, rng, costs, regrets = Metric("x"), np.random.default_rng(0), [], []
    for _ in range(10):
        merits = rng.normal(size=400) + rng.normal(np.linspace(0, 1, 12)[:, None], 0.5, (12, 400))
        terms, reached = metric.terms({"x": merits if higher_is_better else -merits}), {}

        def scores(entrants, size, terms=terms, reached=reached):
            reached.update(dict.fromkeys(entrants, size))
            return {entrant: terms[entrant, :size, 0].mean() for entrant in entrants}

        def difference(one, other, size, terms=terms):
            return metric_difference(metric, terms[one, :size], terms[other, :size], np.arange(size))

        winner = race(range(12), round_sizes(400), scores, difference, higher_is_better).winner
        costs.append(sum(reached.values()) / merits.size)
        regrets.append(merits.mean(1).max() - merits[winner].mean())
    assert np.mean(costs) < 0.3
    assert np.mean(regrets) < 0.02


@pytest.mark.slow
def test_chance_seldom_moves_lam_from_1():
    metric, rng, sizes, moved = Metric("x"), np.random.default_rng(0), round_sizes(100), []
    for _ in range(150):
        terms = metric.terms({"x": rng.normal(size=(9, 100))})  # The first has lam 1, and none is better.
        leader = 1 + terms[1:, :, 0].mean(1).argmax()

        def lead(size, comparisons, pair=terms[[leader, 0]]):
            return simultaneous_differences(metric, [tuple(pair[:, :size])], np.arange(size), comparisons)[0]

        moved.append(doubtful_lead(lead, sizes, sizes[0], 8, 1) is None)
    assert np.mean(moved) <= 0.05


@pytest.mark.parametrize("units", [1, 47, 48, 512, 2500, 500_000])
def test_rounds_double_up_to_the_whole_half(units):
    sizes = round_sizes(units)
    assert sizes[-1] == units
    assert len(sizes) <= 6
    assert sizes[0] >= min(units, 24)
    assert sizes[:-1] == [math.ceil(size / 2) for size in sizes[1:]]
