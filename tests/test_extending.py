"""A knob and a solver are each one table entry, and a task needs nothing inside the package."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import Run
from PIL import Image
from tiny_pipelines import saved

from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep

BACKENDS = {
    "loop": lambda: ["evaluator=none"],
    "pipeline": lambda: ["model=diffusers", f"model.base={saved('ddpm')}", "dataset=seeds", "evaluator=none"],
}


def predictions(folder):
    return [np.stack(list(result.predictions(range(result.point.items)))) for result in results_of(Sweep.open(folder))]


def differing_share(first, second):
    return np.mean(np.abs(first.astype(int) - second) > (first.ndim == 4))  # A pixel's colour may be rounded apart.


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_new_knob_changes_both_backends(clone, backend):
    knobs = """KNOBS = {
    "squared": Knob(levels=lambda a, value: a ** (value**2)),
    "gain": Knob(noise_scale=lambda a, gain: gain),"""
    clone.edit("noiseknob/schedules/knobs.py", "KNOBS = {", knobs)
    settings = ["-m", *BACKENDS[backend]()]
    plain, gain, squared, _ = predictions(clone.run(*settings, "schedule.squared=1,1.5", "schedule.gain=1,0.5").folder)
    _, eps_scale, lam, _ = predictions(clone.run(*settings, "schedule.lam=1,2.25", "schedule.eps_scale=1,2").folder)
    for new, equivalent in ((squared, lam), (gain, eps_scale)):
        assert differing_share(new, equivalent) == 0
        assert differing_share(new, plain) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_new_solver_changes_both_backends(clone, backend):
    solvers = """SOLVERS = {
    "ancestral": Solver(lambda a_before, a, a_next, eta: ddim_update(a_before, a, a_next, 1.0), "DDPMScheduler"),"""
    clone.edit("noiseknob/schedules/solvers.py", "SOLVERS = {", solvers)
    settings = ["-m", *BACKENDS[backend]()]
    ddim, ancestral = predictions(clone.run(*settings, "sampler.solver=ddim,ancestral").folder)
    equivalent = "sampler.eta=1" if backend == "loop" else "sampler.solver=auto"  # The tiny pipeline's own is DDPM.
    assert differing_share(ancestral, *predictions(clone.run(*settings, equivalent).folder)) == 0
    assert differing_share(ancestral, ddim) > 0.01


def test_an_unknown_knob_or_solver_is_refused(run):
    run("+schedule.squared=2", ok=False).refused("schedule.squared")
    run("sampler.solver=ancestral", ok=False).refused("sampler.solver=ancestral", "ddim")


def test_the_documented_task_is_merged_drawn_and_exported(cli, documented_plugins):
    _, run, export = documented_plugins
    assert cli(*run, "sampler.steps=4", "logger=none").status == 0
    assert all(diversity > 0 for diversity in Run(0, "", "", Path("shading")).column("diversity"))

    single = ["evaluator=none", "sampler.steps=4", "schedule.lam=1", "logger=none", "paths.out=highest"]
    assert cli(*run, *single, "evaluator.quantile=1").status == 0
    merged, highest = predictions(Path("shading"))[0], predictions(Path("highest"))[0]
    assert (merged < highest).all()

    assert "--config-dir" in cli("export", "shading").err
    assert cli(*export).status == 0
    first = json.loads(Path("shading/sweep.json").read_text())["points"][0]["name"]
    assert np.array_equal(np.load(f"shading/export/{first}/shading.npz")["ramp-00"], merged[0])

    shutil.rmtree("mine")
    Path("shading/report.html").unlink()
    assert cli("report", "shading").status == 0
    page = Path("shading/report.html").read_text()
    assert "White: lit. Black: in shadow." in page
    assert len(re.findall("data:image/jpeg", page)) > 24
    assert "shading" not in sys.modules


def test_the_documented_task_works_with_consistency_and_predict(cli, run, documented_plugins):
    settings = ["-cd", "mine", "model=shading"]
    result = run("-m", *settings, "dataset=ramps", "evaluator=consistency", "dataset.haze=0,0.2")
    assert result.column("drift")[0] == 0 < result.column("drift")[1]

    Image.new("RGB", (40, 30), "white").save("a.png")
    assert cli("predict", "a.png", *settings, "paths.out=predicted").status == 0
    assert np.load("predicted/a.shading.npy").shape == (30, 40)
    assert Image.open("predicted/a.overlay.png").size == (40, 30)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('name = "shading"', "pass", ["Shading", "`name`"]),
        ("def merge(self, outputs, quantile)", "def merge(self, outputs)", ["merge(outputs, quantile)"]),
        ("class Shading(Task)", "class Shading", ["Shading", "subclass", "Task"]),
    ],
)
def test_a_task_that_does_not_fit_is_refused_by_its_member(run, documented_plugins, old, new, words):
    Path("mine/shading.py").write_text(Path("mine/shading.py").read_text().replace(old, new))
    run("-cd", "mine", "model=shading", "dataset=ramps", "evaluator=none", ok=False).refused(*words)


def test_a_task_that_cannot_draw_keeps_its_results(run, documented_plugins):
    Path("mine/shading.py").write_text(Path("mine/shading.py").read_text().replace(".astype(np.uint8)", ""))
    result = run("-cd", "mine", "model=shading", "dataset=ramps", "evaluator=diversity", ok=False)
    assert result.status == 2
    assert "uint8" in result.err
    assert result.column("diversity")[0] > 0
