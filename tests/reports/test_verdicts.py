"""A verdict holds, or is not given."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import edit_json, resave, write_folder

from noiseknob.analysis.comparison import Comparison
from noiseknob.models.mini.model import WEIGHTS
from noiseknob.reports.markup import latex, markdown
from noiseknob.reports.tables import paper_table
from noiseknob.sweeps.sweep import Sweep

pytestmark = pytest.mark.usefixtures("no_page")
DATA = ["dataset=folder", "dataset.root=data"]
SCRIPTED = """
import json, pathlib
from noiseknob.stats.metrics import Metric

class Scripted:
    takes, needs, metrics = None, set(), [Metric("quality")]

    def score(self, case):
        return {"quality": 0}
"""


def change_labels():
    resave(Path("data/labels"), lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))


def change_images():
    resave(Path("data/images"), lambda image: image.point(lambda value: value // 2))


def change_weights():
    Path("w.safetensors").write_bytes(WEIGHTS.read_bytes()[:-4] + bytes(4))


def drop_an_item():
    Path("data/images/2.png").unlink()


@pytest.mark.parametrize("lams", ["1.0001", "1,1.0001"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [(change_labels, "ground truth"), (change_images, "inputs"), (change_weights, "weights"), (drop_an_item, "items")],
)
def test_sweeps_of_other_files_are_not_compared(run, cli, tmp_path, change, cause, lams):
    write_folder(tmp_path / "data")
    shutil.copyfile(WEIGHTS, "w.safetensors")
    settings = [*DATA, "model.checkpoint=w.safetensors", "sampler.steps=1"]
    first = run(*settings)
    change()
    second = run("-m", *settings, f"schedule.lam={lams}")
    report = cli("report", first.folder, second.folder)
    assert report.status == 2
    assert len(report.err.splitlines()) == 1
    assert "Best" not in report.out
    assert f"different {cause}" in report.err
    assert str(first.folder) in report.err
    assert str(second.folder) in report.err


def test_other_weights_are_compared_when_that_is_the_question(run, cli):
    change_weights()
    result = run("-m", f"model.checkpoint={WEIGHTS},w.safetensors")
    assert cli("report", result.folder, "--baseline", f"model.checkpoint={WEIGHTS}").status == 0
    assert None not in result.column("delta_pq")


def test_folders_that_recorded_nothing_say_so_and_keep_their_own_baselines(run, cli, tmp_path):
    write_folder(tmp_path / "data")
    first = run(*DATA)
    change_labels()
    second = run("-m", *DATA, "schedule.lam=1,1.0001")
    for path in tmp_path.glob("out*/points/*/point.json"):
        edit_json(path, lambda facts: facts.pop("made_from"))
    report = cli("report", first.folder, second.folder, "--out", "both")
    report.folder = Path("both")
    assert "cannot be checked" in report.out
    assert report.column("pq") == first.column("pq") + second.column("pq")
    assert report.column("delta_pq")[-1] == pytest.approx(0, abs=0.1)


@pytest.fixture
def scored(run, cli):
    """Reports a sweep whose points have these per-item scores."""

    def report(*points, overrides=None):
        Path("scripted.py").write_text(SCRIPTED)
        Path("mine/evaluator").mkdir(parents=True, exist_ok=True)
        Path("mine/evaluator/scripted.yaml").write_text("_target_: scripted.Scripted")
        lams = ",".join(str(1 + n / 10) for n in range(len(points)))
        settings = ["-m", "-cd", "mine", "evaluator=scripted", "sampler.steps=1", f"dataset.limit={len(points[0])}"]
        result = run(*settings, *(overrides or [f"schedule.lam={lams}"]))
        for number, values in enumerate(points):
            rows = [row | {"quality": value} for row, value in zip(result.scores(number), values, strict=True)]
            (result.point(number) / "scores.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        result.out = cli("report", result.folder).out
        return result

    return report


def marked(result):
    return [line.split() for line in result.out.splitlines() if "* best" in line]


def test_rows_are_ranked_by_their_paired_difference(scored):
    rng = np.random.default_rng(0)
    base = np.linspace(0, 10, 30)
    worse = [None if value < 6 else value - 0.1 + rng.normal(0, 0.3) for value in base]
    result = scored(base.tolist(), worse, (base + 1 + rng.normal(0, 0.1, 30)).tolist())
    assert result.column("quality")[1] > result.column("quality")[2]
    assert [line[0] for line in marked(result)] == ["1.2"]
    assert "Best: the highest quality is at lam=1.2" in result.out


def test_a_mark_says_what_it_is_best_of(scored):
    noise = np.random.default_rng(0).normal(0, 0.1, (4, 12))
    points = (noise + np.array([[0], [1], [5], [5]])).tolist()
    result = scored(*points, overrides=["dataset.haze=0.1,0", "schedule.lam=1,1.3"])
    assert [line[-4:] for line in marked(result)] == [["*", "best", "for", "dataset.haze=0.1"]]


def test_one_of_many_intervals_that_excludes_0_makes_no_winner(scored):
    noise = np.random.default_rng(0).normal(0, 1, (8, 40))
    noise = (noise - noise.mean(1, keepdims=True)) / noise.std(1, keepdims=True)
    noise[0], noise[3] = 0, noise[3] + 2.35 / 40**0.5
    result = scored(*noise.tolist())
    assert result.column("delta_quality_low")[3] > 0
    assert not marked(result)
    assert "corrected for multiple comparisons" in result.out


def test_without_a_winner_it_says_how_many_items_would_do(scored):
    noise = np.random.default_rng(0).normal(0, 1, 100)
    result = scored([0] * 100, ((noise - noise.mean()) / noise.std() + 0.1).tolist())
    smallest, needed = re.search(
        r"100 items, the smallest detectable gain is (\S+)\. .* about (\d+) items", result.out
    ).groups()
    assert float(smallest) == pytest.approx(0.28, abs=0.02)
    assert int(needed) == pytest.approx(784, rel=0.12)


def test_the_threshold_search_goes_on_until_the_curve_turns(run, cli):
    result = run("-m", "schedule.lam=1,1.3", "dataset.limit=24", "sampler.steps=10")
    controls = json.loads((result.point() / "point.json").read_text())["controls"]
    curve = [control for control in controls if control["key"] == "count_th"]
    best = max(controls, key=lambda control: control["pq"])
    assert max(curve, key=lambda control: control["pq"]) not in curve[-2:]
    assert curve[-1]["value"] > 64

    default = {"count_th": 16, "mask_th": 0.5}[best["key"]]
    key = f"evaluator.{best['key']}"
    direct = run("-m", f"{key}={default},{best['value']}", "dataset.limit=24", "sampler.steps=10")
    cli("report", direct.folder, "--baseline", f"{key}={default}")
    gain = "{:+.2f} [{:+.2f}, {:+.2f}]".format(*(direct.column(f"delta_pq{end}")[1] for end in ("", "_low", "_high")))
    assert f"({best['key']}={best['value']}) changes pq by {gain}." in result.out


def test_a_point_in_another_precision_than_its_baseline_is_shown(run, cli):
    result = run("-m", "schedule.lam=1,1.3")
    edit_json(result.point(1) / "point.json", lambda facts: facts.update(precision="bfloat16"))
    assert "lam=1.3 ran in bfloat16 and its baseline in float32" in cli("report", result.folder).out
    assert [row["dtype"] for row in result.rows] == ["float32", "bfloat16"]


@pytest.mark.parametrize(
    ("gains", "clauses"),
    [
        (
            [1, 2, 3, 2.02],
            "(lam=1.1 apply=x0; +1.000 at lam=1.3 alone), which is clearly behind eps_scale=0.9 (+3.000), "
            "and within chance of tsr_k=1.2 (+2.020).",
        ),
        ([2, 1, 0.5, 0], "(lam=1.3), which is clearly ahead of eps_scale=0.9 (+0.500) and tsr_k=1.2 (+0.000)."),
    ],
)
def test_one_sentence_sets_the_best_form_of_lam_against_each_other_knob(scored, gains, clauses):
    noise = np.random.default_rng(0).normal(0, 0.3, (5, 20))
    points = noise - noise.mean(1, keepdims=True) + np.array([0, *gains])[:, None]
    knobs = '["schedule.lam=1.1","schedule.apply=x0"],["schedule.eps_scale=0.9"],["schedule.tsr_k=1.2"]'
    result = scored(*points.tolist(), overrides=[f'++experiment.sweeps=[["schedule.lam=1,1.3"],{knobs}]'])
    assert result.out.strip().splitlines()[0] == f"At its best, lam changes quality by +2.000 {clauses}"


def test_passes_is_a_column_where_it_varies(run):
    assert run("-m", "sampler.steps=1,2", "sampler.ensemble=1,3").column("passes") == [1, 3, 2, 6]
    assert "passes" not in run("-m", "schedule.lam=1,1.1").rows[0]


def test_the_papers_table_has_lambda_a_bold_winner_and_the_columns_asked_for(scored):
    noise = np.random.default_rng(0).normal(0, 1, (2, 12))
    points = noise - noise.mean(1, keepdims=True) + np.array([[50], [52.71]])
    comparison = Comparison([Sweep.open(scored(*points.tolist()).folder)])
    head, baseline, winner = [line for line in latex(paper_table(comparison)).splitlines() if line.endswith("\\\\")]
    assert head == r"$\lambda$ & Quality & 95\% CI & $\Delta$ Quality \\"
    assert "textbf" not in baseline
    assert re.fullmatch(r"1.1 & \\textbf\{52.7\} & \{\}\[5\d\.\d, 5\d\.\d\] & \+2.7 \[\S+ \+3\.\d\] \\\\", winner)
    assert r"$\lambda$ & Items \\" in latex(paper_table(comparison, ["items"]))
    assert "**52.7**" in markdown(paper_table(comparison))


def test_a_papers_table_keeps_the_digits_that_a_small_difference_needs(scored):
    noise = np.random.default_rng(0).normal(0, 0.01, 12)
    comparison = Comparison([Sweep.open(scored([50] * 12, (50.02 + noise - noise.mean()).tolist()).folder)])
    assert "+0.020 [" in latex(paper_table(comparison))


def test_verify_says_what_table_1_could_show_and_tries_an_ensemble(run):
    result = run("experiment=verify", "model=mini", "dataset=scenes", "dataset.limit=8", "sampler.steps=2")
    here, in_full = re.search(
        r"8 items could show a gain of (\S+), and Table 1's 5,000 one of (\S+);", result.out
    ).groups()
    assert float(in_full) == pytest.approx(float(here) * (8 / 5000) ** 0.5, abs=0.01)
    gain = result.column("pq")[-1] - result.column("pq")[-2]
    assert f"(20 passes, against 2) changes pq by {gain:+.2f} [" in result.out
