"""An edit that changes results is never served from the store, and one that does not costs no samples."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import QUICK, ROOT, Run, stored_keys

from noiseknob.models.mini.model import WEIGHTS

pytestmark = pytest.mark.usefixtures("no_page")
EVALUATOR = """
from noiseknob.stats.metrics import Metric
{at_top}

class Constant:
    takes, needs, metrics = None, set(), [Metric("value")]

    def score(self, case):
        {inside}
        return {{"value": case.remember("value", lambda: VALUE)}}
"""


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


@pytest.fixture(autouse=True)
def own_modules(tmp_path):
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in repr(vars(module).get("__spec__")):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("at_top", "inside", "helper"),
    [
        ("from helper import VALUE", "", "helper.py"),
        ("", "from helper import VALUE", "helper.py"),
        ("from tools.outer import VALUE", "", "tools/inner.py"),
        ("import importlib", "VALUE = importlib.import_module('tools.inner').VALUE", "tools/inner.py"),
        ("", "from tools import inner; VALUE = inner.VALUE", "tools/inner.py"),
    ],
)
def test_a_corrected_helper_module_gives_a_new_score(run, at_top, inside, helper):
    write("mine/constant.py", EVALUATOR.format(at_top=at_top, inside=inside))
    write("mine/evaluator/constant.yaml", "_target_: constant.Constant")
    write("mine/tools/outer.py", "from .inner import VALUE")
    results = []
    for value in (1, 2, 1):
        write(f"mine/{helper}", f"VALUE = {value}")
        results.append(run("-cd", "mine", "evaluator=constant", "dataset.limit=1"))
    assert [result.column("value") for result in results] == [[1], [2], [1]]
    assert [(result.work("sampled"), result.work("scored")) for result in results] == [(1, 1), (0, 1), (0, 0)]


def test_a_data_set_that_hashes_by_a_shortcut_counts_with_its_code(run):
    source = """
from noiseknob.datasets.scenes import Scenes

class Mine(Scenes):
    def input_key(self, id_):
        return id_

    def input(self, id_):
        return super().input(id_) // {}
"""
    results = []
    for divisor in (1, 4):
        write("shortcut.py", source.format(divisor))
        results.append(run("dataset._target_=shortcut.Mine"))
    assert (
        results[1].work("sampled") == 6
        and results[1].counts == run("dataset._target_=shortcut.Mine", "paths.cache=b").counts
    )


TRAINER = """
from pathlib import Path
from noiseknob.models.mini.model import Mini

def train(path):
    if Path("train").exists():
        Path("train").unlink()
        with open(path, "r+b") as file:
            file.seek(-4000, 2)
            file.write(bytes(4000))

class BeforeLoading(Mini):
    def load(self, device, dtype):
        train(self.checkpoint)
        return super().load(device, dtype)

class WhileSampling(Mini):
    def load(self, device, dtype):
        network = super().load(device, dtype)
        denoise = network.denoise
        network.denoise = lambda x, t, c, x0: train(self.checkpoint) or denoise(x, t, c, x0)
        return network

class OwnFingerprint(BeforeLoading):
    def fingerprint(self):
        return sum(self.checkpoint.read_bytes()[-4000:])
"""


@pytest.mark.parametrize("name", ["BeforeLoading", "WhileSampling", "OwnFingerprint"])
def test_weights_that_are_overwritten_in_mid_sweep_store_nothing(run, tmp_path, name):
    write("trainer.py", TRAINER)
    write("train", "")
    shutil.copyfile(WEIGHTS, "w.safetensors")
    settings = [f"model._target_=trainer.{name}", "model.checkpoint=w.safetensors"]
    stopped = run(*settings, ok=False)
    assert stopped.status == 2 and "changed while noiseknob ran" in stopped.err
    assert not stored_keys(tmp_path / "home/store", "samples")
    assert run(*settings).work("sampled") == 6


@pytest.fixture
def clone(tmp_path):
    """A copy of the source to edit, and a way to run it."""
    for folder in ("noiseknob", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / "clone" / folder, ignore=shutil.ignore_patterns("__pycache__"))

    class Clone:
        def edit(self, name, old, new):
            path = tmp_path / "clone" / name
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))

        def run(self, *overrides):
            out = tmp_path / f"out{time.monotonic_ns()}"
            environment = os.environ | {"PYTHONPATH": str(tmp_path / "clone"), "PYTHONDONTWRITEBYTECODE": "1"}
            command = [sys.executable, "-m", "noiseknob", "run", *QUICK, "runtime.threads=1", f"paths.out={out}"]
            subprocess.run([*command, *overrides], env=environment, check=True, capture_output=True)
            return Run(0, "", "", out)

    return Clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "sampled"),
    [
        ("tasks/segmentation/matching.py", "2 * shared > union", "1.2 * shared > union", 0),
        ("models/segmenter.py", "self.confidence >= mask_th", "self.confidence >= 0.99", 0),
        ("sampling/plan.py", "gains[n] * weight", "1.02 * gains[n] * weight", 6),
        ("models/segmenter.py", "/ 255 * 2 - 1", "/ 255 - 0.5", 6),
    ],
)
def test_an_edit_in_a_clone_gives_what_an_empty_store_gives(clone, name, old, new, sampled):
    before = clone.run()
    clone.edit(f"noiseknob/{name}", old, new)
    after = clone.run()
    assert after.work("sampled") == sampled
    assert after.column("pq") == clone.run("paths.cache=empty").column("pq") != before.column("pq")


@pytest.mark.slow
def test_an_upgrade_that_changes_no_sample_makes_a_few_again_once(clone):
    settings = ["dataset.limit=64", "sampler.steps=50"]
    before = clone.run(*settings)
    clone.edit("noiseknob/sampling/loop.py", "import torch\n", "import torch\n\nUNUSED = 1\n")
    after, again = clone.run(*settings, "runtime.batch_size=7"), clone.run(*settings)
    assert after.work("sampled") == 0 < after.work("rechecked") <= 8 and after.counts == before.counts
    assert again.work("rechecked") == again.work("scored") == 0


@pytest.mark.slow
def test_a_new_evaluator_in_a_clone_counts_with_its_code(clone):
    write("clone/noiseknob/constant.py", EVALUATOR.format(at_top="VALUE = 1", inside=""))
    write("clone/configs/evaluator/constant.yaml", "_target_: noiseknob.constant.Constant")
    assert clone.run("evaluator=constant").column("value") == [1]
    clone.edit("noiseknob/constant.py", "VALUE = 1", "VALUE = 1.01")
    assert clone.run("evaluator=constant").column("value") == [1.01]
