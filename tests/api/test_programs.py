"""The API inside whole programs: a notebook, a script, a Hydra app. And that no process outlives a command."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import COMMAND, PLUGINS, QUICK, ROOT, batches, wait_for

pytestmark = pytest.mark.slow
SMALL = {"sampler.steps": 2, "dataset.limit": 4, "runtime.threads": 1}

# What `wandb.agent` does for each run that the controller sends.
CONTROLLER = """
import os, wandb, yaml

def agent(search, function, count):
    bounds = search["parameters"]["schedule"]["parameters"]["lam"]
    for number in range(count):
        with open("run.yaml", "w") as file:
            yaml.dump({"wandb_version": 1, "schedule": {"value": {"lam": bounds["max"] - number / 10}}}, file)
        os.environ.update(WANDB_RUN_ID=f"run{number}", WANDB_SWEEP_ID="local", WANDB_SWEEP_PARAM_PATH="run.yaml")
        wandb.teardown()
        function()

wandb.sweep, wandb.agent = lambda search, project: search, agent
"""


def python(source, *arguments):
    Path("program.py").write_text(source)
    done = subprocess.run([sys.executable, "program.py", *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


def test_the_docs_page_runs_in_a_notebook(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    cells = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    checks = """
assert again.equals(table) and table["pq"].min() > 0 and ids.shape == image.shape[:2] and ids.any()
assert covered["covered"].between(1, 100).all() and len(study.trials) == 4 and final["items"].eq(8).all()
Coverage.score = lambda self, case: {"covered": -1}
assert noiseknob.sweep(trials | {"evaluator": Coverage}, report=False)["covered"].item() == -1
"""
    python(f"""
from IPython import InteractiveShell
for cell in {[CONTROLLER, *cells, checks]!r}:
    InteractiveShell.instance().run_cell(cell).raise_error()
""")
    logged = [path.read_bytes() for path in sorted(Path("wandb").glob("offline-run-*/*.wandb"))]
    assert len(logged) == 2
    assert all(b"pq" in content for content in logged)
    commands = " ".join(path.read_text() for path in Path("outputs").rglob("sweep.json"))
    assert '"schedule.lam=1.6"' in commands
    assert '"schedule.lam=1.5"' in commands


def test_a_script_without_a_guard_runs_once_with_its_classes_in_the_workers():
    output = python(f"""
import json, multiprocessing, os, pathlib, noiseknob, wandb
from noiseknob.stats.metrics import Metric
from noiseknob.schedules.tables import scaled_linear
print("started")

class Where:
    takes, needs, metrics = "segments", set(), [Metric("factor"), Metric("elsewhere")]
    def score(self, case):
        return {{"factor": FACTOR, "elsewhere": float(os.getpid() != PID)}}

def own_table():
    return scaled_linear() ** 1.1

def children():
    return {{child.pid for child in multiprocessing.active_children()}}

PID, settings = os.getpid(), {SMALL | {"runtime.workers": 2, "logger": "none"}}
os.mkdir("evaluator")
pathlib.Path("evaluator/where.yaml").write_text("_target_: __main__.Where")
for FACTOR, evaluator, schedule in ((1, Where, own_table), (2, "where", "__main__.own_table")):
    own = {{"evaluator": evaluator, "schedule.name": schedule}}
    table = noiseknob.sweep(settings | own, config_dir=".", report=False)
    assert table[["factor", "elsewhere"]].values.tolist() == [[FACTOR, 1]]

noiseknob.sweep(settings, report=False)
workers = children()
os.environ["WANDB_RUN_ID"] = "theirs"
with wandb.init() as run:
    table = noiseknob.sweep(settings | {{"schedule.lam": 1.2, "logger": "wandb"}}, report=False)
    run.log({{"still": 1}})
assert len(workers) == 2 and children() == workers
assert len(list(pathlib.Path(table.attrs["folder"]).glob("wandb/offline-run-*"))) == 2
""")
    assert output == "started\n"


def test_inside_a_hydra_app_whose_state_stays_as_it_was():
    python(
        f"""
import hydra, noiseknob
from dataclasses import dataclass
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

@dataclass
class Theirs:
    lams: tuple[float, ...] = (1.0, 1.3)
    where: str = "${{hydra:job.name}}"

ConfigStore.instance().store("config", Theirs)
ConfigStore.instance().store("mini", {{"theirs": 1}}, "model")

@hydra.main(None, "config", "1.2")
def main(config):
    before = OmegaConf.to_yaml(HydraConfig.get()), hydra.version.getbase()
    table = noiseknob.sweep({SMALL} | {{"logger": "none", "schedule.lam": config.lams}}, report=False)
    assert table["schedule.lam"].tolist() == [1.0, 1.3]
    assert (OmegaConf.to_yaml(HydraConfig.get()), hydra.version.getbase()) == before
    assert config.where == "program" and hydra.compose("config").lams == [1.0, 1.3]
    assert not OmegaConf.has_resolver("noiseknob")

main()
""",
        "hydra.job.chdir=true",
    )
    assert len(list(Path("outputs").rglob("results.csv"))) == 1


def started_by(folder):
    """The command lines of the live processes that inherited this test's environment, by process id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"STARTED_BY={folder}\0".encode() in (process / "environ").read_bytes():
                found[int(process.name)] = (process / "cmdline").read_text()
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("phase", ["runtime.workers=2", "hydra/launcher=submitit_local", "report"])
def test_sigterm_leaves_no_child_behind(tmp_path, phase):
    sampling = ["-cd", str(PLUGINS), "model=troubled", "model.pause=1", "sampler.steps=100", "model.log=log", phase]
    settings = ["logger=wandb", "dataset.limit=2"] if phase == "report" else sampling
    environment = os.environ | {"STARTED_BY": str(tmp_path)}
    process = subprocess.Popen([*COMMAND, "run", *QUICK, *settings], env=environment, stdout=subprocess.DEVNULL)
    try:
        if phase == "report":
            wait_for(lambda: any("wandb-core" in line for line in started_by(tmp_path).values()))
        else:
            wait_for(lambda: batches(tmp_path / "log"))
        process.terminate()
        assert process.wait() != 0
        wait_for(lambda: not started_by(tmp_path), seconds=15)
    finally:
        for pid in started_by(tmp_path):
            os.kill(pid, signal.SIGKILL)


def test_workers_that_are_kept_do_not_run_a_module_that_was_replaced():
    Path("evaluator").mkdir()
    Path("evaluator/own.yaml").write_text("_target_: kept_scorer.Own")
    Path("kept_scorer.py").write_text(
        "import kept_value\nfrom noiseknob.stats.metrics import Metric\n"
        "class Own:\n    takes, needs, metrics = None, set(), [Metric('own')]\n"
        "    def score(self, case): return {'own': kept_value.VALUE}\n"
    )
    python(f"""
import os, pathlib, noiseknob
settings = {SMALL | {"evaluator": "own", "logger": "none", "runtime.overlap": True}}
for value in (1, 2):
    pathlib.Path("kept_value.py").write_text(f"VALUE = {{value}}")
    os.utime("kept_value.py", (1e9, 1e9))  # As when an older copy is moved into place.
    assert noiseknob.sweep(settings, config_dir=".", report=False)["own"].item() == value
""")
