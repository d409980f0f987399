"""What the page plots and holds, read from its data without a browser."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, completion, respond

from noiseknob.analysis.comparison import Comparison
from noiseknob.reports.examples import Examples
from noiseknob.reports.viewer import viewer
from noiseknob.sweeps.sweep import Sweep
from noiseknob.tasks.drawing import Example
from noiseknob.tasks.registry import task_of

STANDINS = ["--config-dir", Path(__file__).with_name("standins")]


def data_of(folder, name):
    html = (folder / "report.html").read_text()
    found = re.search(f'<script id="{name}" type="application/json">(.*?)</script>', html)
    return found and json.loads(found[1])


def charts_of(folder):
    return {chart["name"]: chart for chart in data_of(folder, "charts")}


def curves_of(chart):
    return {trace["name"]: (trace["x"], trace["y"]) for trace in chart["traces"]}


def test_the_budget_has_a_curve_for_single_samples_and_for_ensembles(cli, tmp_path):
    settings = ["dataset.limit=1", "logger=none", "runtime.threads=1", "paths.out=out"]
    result = cli("run", "experiment=budget", *settings)
    chart = data_of(tmp_path / "out", "charts")[0]
    rows = Comparison([Sweep.open(tmp_path / "out")]).rows
    pq = {tuple(row.labels.values()): row.value(row.point.metrics[0]) for row in rows}
    curves = curves_of(chart)
    assert "passes" in chart["x_title"]
    assert len(curves) == 6
    assert curves["one sample, lam=1.0"] == ([2, 5, 10, 25, 50], [pq[1.0, steps, 1] for steps in (2, 5, 10, 25, 50)])
    assert curves["ensemble of 5-step samples, lam=1.3"] == ([5, 25, 50], [pq[1.3, 5, size] for size in (1, 5, 10)])
    best = max(pq, key=pq.get)
    assert f"lam={best[0]} sampler.steps={best[1]} sampler.ensemble={best[2]}: " in result.out
    assert f"{pq[best] - pq[1.0, 50, 1]:+.2f} against one sample of 50 steps" in result.out


@pytest.mark.slow
def test_guidance_and_lam_share_a_plot_of_alignment_against_diversity(run, sd, prompts, judge):
    import tiny_dino

    def reply(handler):
        top = [{"token": "Yes", "logprob": -len(judge.requests) / 20}, {"token": "No", "logprob": -1}]
        respond(handler, completion("Yes", logprobs={"content": [top[0] | {"top_logprobs": top}]}))

    judge.usual = reply
    result = run("experiment=guidance", *sd, *prompts, *judge[1:], f"evaluator.features={tiny_dino.folder()}")
    chart = data_of(result.folder, "charts")[0]
    lam, guidance = chart["traces"]
    assert (chart["x_title"], chart["y_title"]) == ("diversity", "vqascore")
    assert (lam["name"], guidance["name"]) == ("lam, model.guidance=3.0", "model.guidance, lam=1.0")
    for axis, metric in (("x", "diversity"), ("y", "vqascore")):
        rows = sorted((row for row in result.rows if row[metric]), key=lambda row: float(row["model.guidance"]))
        assert lam[axis] == [float(row[metric]) for row in rows if row["model.guidance"] == "3.0"]
        assert guidance[axis] == [float(row[metric]) for row in rows if row["schedule.lam"] == "1.0"]
    assert result.work("sampled") == 7 * 2 * 4  # The judge's images are among those of diversity.


def test_two_evaluators_meet_on_one_plot(run, prompts):
    plot = ["+experiment.plot.x=blueness", "+experiment.plot.y=redness"]
    sweep = ["evaluator=redness,blueness", "schedule.lam=1.0,1.2", "sampler.steps=2,3,4"]
    result = run("-m", *STANDINS, "model=blots", *prompts, *sweep, *plot)
    chart = data_of(result.folder, "charts")[0]

    def column(name, key, value):
        return [float(row[name]) for row in result.rows if row[name] and row[key] == value]

    curves = curves_of(chart)
    assert (chart["x_title"], chart["y_title"], len(curves)) == ("blueness", "redness", 5)
    for name, fixed in (
        ("lam, sampler.steps=3", ("sampler.steps", "3")),
        ("sampler.steps, lam=1.2", ("schedule.lam", "1.2")),
    ):
        assert curves[name] == (column("blueness", *fixed), column("redness", *fixed))


def test_a_plot_that_names_nothing_is_refused(run):
    run("+experiment.plot.y=qp", ok=False).refused("experiment.plot.y=qp", "pq")
    run("+experiment.plot=pq", ok=False).refused("experiment.plot", "x and y")


def test_choices_get_a_plot_and_only_known_levels_are_drawn(run, cli, tmp_path):
    result = run("-m", "schedule=cosine,linear", "dataset.limit=2")
    charts = charts_of(result.folder)
    assert curves_of(charts["curve_pq"]) == {"measured": (["cosine", "linear"], result.column("pq"))}
    assert [trace["name"] for trace in charts["alpha_bar"]["traces"] if trace["line"] == "solid"] == [
        "cosine",
        "linear",
    ]

    (tmp_path / "trap.py").write_text("open('imported', 'w').close()")
    sys.path.append(str(tmp_path))
    frozen = result.folder / "sweep.json"
    document = json.loads(frozen.read_text())
    for point, name in zip(document["points"], ("model", "trap.table"), strict=True):
        point["config"]["schedule"] |= {"name": name, "lam": 2.0}
    frozen.write_text(json.dumps(document))
    assert cli("report", result.folder).status == 0
    charts = charts_of(result.folder)
    assert not {"alpha_bar", "snr"} & charts.keys()
    assert not (tmp_path / "imported").exists()
    before, after = curves_of(charts["snr_shift"])["lam=2.0"]
    assert after[before.index(0)] == pytest.approx(np.log10(1 / 3), abs=1e-4)  # 0.5 squared, over the rest.


def test_the_page_keeps_the_most_changed_images_that_fit_its_size(run, monkeypatch):
    folder = run("-m", "schedule.lam=1.0,1.5", "dataset.limit=12").folder
    monkeypatch.setattr("noiseknob.reports.viewer.MAX_BYTES", 40_000)
    data = viewer(Examples(Comparison([Sweep.open(folder)]), on_input=True))
    assert 2 <= len(data["entries"]) < data["total"] == 12
    assert sum(map(len, data["texts"].values())) <= 40_000
    assert {1, -1} <= {rank for _, rank in data["curves"][0]["stops"][1]["changes"]["pq"]["entries"]}


def test_generated_images_without_an_input_are_shown_across_lam_under_a_metric_over_sets(run):
    model = ["model=blots", "model.takes=nothing", "dataset=seeds"]
    result = run("-m", *STANDINS, *model, "evaluator=spread", "schedule.lam=1.0,1.2")
    pictures = data_of(result.folder, "pictures-data")
    assert [item["title"] for item in pictures["entries"]] == [f"{number:07d}" for number in range(6)]
    assert [stop["value"] for stop in pictures["curves"][0]["stops"]] == ["1.0", "1.2"]
    views = [view for entry in pictures["entries"] for view in entry["items"][0].values()]
    assert len({view["panels"][0]["picture"] for view in views}) == 12
    assert curves_of(charts_of(result.folder)["curve_spread"])["measured"][1] == result.column("spread")
    assert (result.folder / "grid.png").exists()


def test_the_depth_plugin_of_the_docs_gets_error_maps(run, tmp_path):
    for name, text in re.findall(r"`(mine/\S+)`\n\n```\w+\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    plugin = ["model=depth", "dataset=ramps", "evaluator=depth_error"]
    result = run("--config-dir", "mine", *plugin)
    (view,) = data_of(result.folder, "data")["entries"][0]["items"][0].values()
    assert [panel["name"] for panel in view["panels"]] == ["prediction", "error", "truth"]

    source = tmp_path / "mine/depth.py"
    source.with_name("floats.py").write_text(source.read_text().replace(".astype(np.uint8)", ""))
    result = run("--config-dir", "mine", *plugin, "dataset._target_=floats.Ramps")
    assert data_of(result.folder, "data") is None
    assert result.column("abs_rel")[0] > 0


def test_an_error_map_is_of_the_aligned_depth_and_leaves_out_invalid_pixels():
    task = task_of("depth")
    truth = np.array([[1, 2, 4], [0, np.nan, np.inf]], np.float32)
    output = np.array([[0, 0.5, 3], [1, 1, 1]], np.float32)
    _, error, _ = task.draw(Example(output, (2, 3), truth, {"scale": 2, "shift": 1}, {}))
    right, also_right, wrong = error.pixels[0].tolist()
    assert right == also_right
    assert max(right) < 50
    assert min(wrong) > 150
    assert (error.pixels[1] == 128).all()
    assert task.draw(Example(np.zeros((2, 3, 4)), (2, 3), None, None, {})) == []
    assert task.thumbnail({"points": []}, (2, 3)) is None


def test_an_overlay_tints_each_segment_and_leaves_void_grey():
    photo, ids = np.full((8, 12, 3), 100, np.uint8), np.repeat([[0, 7, 70_000]], 4, 1).repeat(8, 0)
    void, first, second = task_of("segments").overlay(photo, ids)[4, 1::4].tolist()
    assert void == [100] * 3
    assert len({tuple(void), tuple(first), tuple(second)}) == 3


def test_the_page_of_a_sweep_needs_neither_matplotlib_nor_the_runner():
    script = "import sys, noiseknob.reports.page; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not [name for name in modules if name.startswith(("matplotlib", "torch", "noiseknob.run"))]


def test_the_prompt_grid_labels_best_and_worst_cases_and_writes_no_boxes(run, recwarn):
    from noiseknob.reports import figures, fonts

    prompts = ["\U00013000 glyph", "猫", "café", *"abcde"]  # Few machines have a font of Egyptian hieroglyphs.
    Path("p.txt").write_text("\n".join(prompts), "utf-8")
    settings = ["model=blots", "evaluator=redness", "dataset=prompts", "dataset.root=p.txt", "dataset.limit=null"]
    result = run("-m", *STANDINS, *settings, "schedule.lam=1.3,0.8,1.0")
    figure = figures.prompt_grid(Examples(Comparison([Sweep.open(result.folder)]), on_input=False))
    assert [axes.get_title() for axes in figure.axes[:3]] == ["lam=0.8", "lam=1.0", "lam=1.3"]
    verbs = [axes.texts[0].get_text().split("\n")[1].split()[0] for axes in figure.axes[::3]]
    assert verbs == sorted(verbs)
    assert set(verbs) == {"Helped", "Hurt"}
    assert fonts.families_for("café") == ["DejaVu Sans"]
    assert fonts.families_for("\U0010fffd") is None
    figures.render(figure, "pdf")
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_the_page_says_why_a_metric_has_no_interval(run):
    result = run("-m", *STANDINS, "model=blots", "model.takes=nothing", "dataset=seeds", "evaluator=spread")
    assert "There is no interval for spread, because such a metric is" in (result.folder / "report.html").read_text()
