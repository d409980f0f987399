"""An edit that changes results is never served from the store, and one that does not costs no samples."""

import importlib
import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from conftest import ROOT, Run, stored_keys
from samples import write_folder

import noiseknob
from noiseknob.models.mini.model import WEIGHTS
from noiseknob.plugins.source import VERSIONS
from scripts.record_sources import source_versions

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
    assert results[1].work("sampled") == 6
    assert results[1].counts == run("dataset._target_=shortcut.Mine", "paths.cache=b").counts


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
    assert stopped.status == 2
    assert "changed while noiseknob ran" in stopped.err
    assert not stored_keys(tmp_path / "home/store", "samples")
    assert run(*settings).work("sampled") == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "sampled"),
    [
        ("tasks/segmentation/matching.py", "2 * shared > union", "1.2 * shared > union", 0),
        ("models/masks.py", "self.confidence >= mask_th", "self.confidence >= 0.99", 0),
        ("sampling/plan.py", "noise_scales[n] * weight", "1.02 * noise_scales[n] * weight", 6),
        ("models/pixels.py", "/ 255 * 2 - 1", "/ 255 - 0.5", 6),
    ],
)
def test_an_edit_in_a_clone_gives_what_an_empty_store_gives(clone, name, old, new, sampled):
    before = clone.run()
    clone.edit(f"noiseknob/{name}", old, new)
    after = clone.run()
    assert after.work("sampled") == sampled
    assert after.column("pq") == clone.run("paths.cache=empty").column("pq") != before.column("pq")


@pytest.mark.slow
def test_an_edit_to_the_haze_model_is_seen_beside_a_clean_point(clone):
    settings = ["-m", "dataset.haze=0,0.1"]
    before = clone.run(*settings)
    clone.edit("noiseknob/datasets/haze.py", "np.exp(-beta * depth)", "np.exp(-3 * beta * depth)")
    after = clone.run(*settings)
    assert after.work("sampled") == 6
    assert after.column("pq") == clone.run(*settings, "paths.cache=empty").column("pq")
    assert after.column("pq")[0] == before.column("pq")[0]
    assert after.column("pq")[1] != before.column("pq")[1]


@pytest.mark.slow
def test_an_edit_to_a_knob_is_seen_in_half_precision(clone):
    settings = ["schedule.lam=1.1", "runtime.precision=float16"]
    before = clone.run(*settings)
    clone.edit("noiseknob/schedules/knobs.py", "a**lam", "a ** (2 * lam - 1)")
    after = clone.run(*settings)
    assert after.work("sampled") == 6
    assert after.column("pq") == clone.run(*settings, "paths.cache=empty").column("pq") != before.column("pq")
    assert "different versions of noiseknob's code" in clone.command("report", before.folder, after.folder).stderr


@pytest.mark.slow
def test_an_edit_to_the_image_reader_is_seen(clone, tmp_path):
    settings = ["dataset=folder", f"dataset.root={write_folder(tmp_path / 'data')}"]
    before = clone.run(*settings)
    clone.edit("noiseknob/datasets/images.py", '.convert("RGB"))', '.convert("L").convert("RGB"))')
    after = clone.run(*settings)
    assert after.column("pq") == clone.run(*settings, "paths.cache=empty").column("pq") != before.column("pq")


@pytest.mark.slow
def test_comments_and_an_upgrade_sample_nothing_again_unless_it_changes_the_samples(clone):
    before = clone.run()
    clone.edit("noiseknob/sampling/loop.py", "import torch\n", 'import torch  # A comment.\n\n"""A docstring."""\n')
    assert clone.run().work("scored") == 0

    clone.edit("noiseknob/sampling/loop.py", "# A comment.\n", "\n\nUNUSED = 1\n")
    clone.record_sources()
    upgraded = clone.run()
    assert upgraded.work("sampled") == 0
    assert upgraded.counts == before.counts
    clone.record_sources("--changed", "sampling.loop")
    assert clone.run().work("sampled") == 6


@pytest.mark.slow
def test_an_old_store_is_not_used_for_results_that_a_release_changes(clone, tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/release-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    settings = [*json.loads(Path("commands.json").read_text())["ensemble"].split(), "sampler.ensemble=1"]
    assert clone.run(*settings).work("sampled") == 0
    clone.record_sources("--changed", "datasets.images")
    assert clone.run(*settings).work("sampled") == 8


def test_the_table_of_released_sources_is_current():
    hint = "run `python -m scripts.record_sources`, with --changed if an edit changes results"
    assert source_versions() == json.loads(VERSIONS.read_text()), hint


def test_a_comment_in_a_users_file_samples_nothing_again(run):
    write("commented.py", "from noiseknob.models.mini.model import Mini\nclass Mine(Mini):\n    x = 1")
    run("model._target_=commented.Mine")
    write("commented.py", 'from noiseknob.models.mini.model import Mini\nclass Mine(Mini):\n  "Mine."\n  x = 1  # One.')
    assert run("model._target_=commented.Mine").work("sampled") == 0


def test_the_arguments_of_a_data_set_that_hashes_by_a_shortcut_count(run):
    source = """
from noiseknob.datasets.scenes import Scenes

class Dim(Scenes):
    def __init__(self, divisor: int):
        self.divisor = divisor

    def input_key(self, id_):
        return id_

    def input(self, id_):
        return super().input(id_) // self.divisor
"""
    write("dim.py", source)
    bright, dim = (run("dataset._target_=dim.Dim", f"dataset.divisor={divisor}") for divisor in (1, 4))
    assert dim.counts == run("dataset._target_=dim.Dim", "dataset.divisor=4", "paths.cache=b").counts != bright.counts


IMAGES = """
from PIL import Image
from noiseknob.datasets.scenes import Scenes

class Opaque:
    pass

class Images(Scenes):
    def input(self, id_):
        pixels = super().input(id_)
        Image.fromarray(pixels).save(f"{{id_}}.png")
        return {}

    def truth(self, id_):
        return {}
"""


@pytest.mark.parametrize(
    "image",
    [
        "Image.fromarray(pixels)",
        "Image.open(f'{id_}.png')",
        "Image.open(f'{id_}.png').convert('RGBA')",
        "__import__('torch').from_numpy(pixels)",
    ],
)
def test_pil_images_and_tensors_count_by_their_pixels(run, image):
    write("images.py", IMAGES.format(image, "super().truth(id_)"))
    result = run("dataset._target_=images.Images")
    assert result.work("encoded") == 6
    assert result.column("pq") == run("paths.cache=empty").column("pq")


@pytest.mark.parametrize(
    ("image", "truth", "words"),
    [
        ("Opaque()", "None", ["input()", "Opaque"]),
        ("__import__('pathlib').Path(f'{id_}.png')", "None", ["input()", "Path"]),
        ("pixels", "Opaque()", ["truth()", "Opaque"]),
        ("pixels", "{'mask': [Opaque()]}", ["truth()", "Opaque"]),
    ],
)
def test_a_type_whose_content_cannot_be_hashed_is_refused_by_name(run, image, truth, words):
    write("images.py", IMAGES.format(image, truth))
    run("dataset._target_=images.Images", ok=False).refused("cannot be hashed", *words)


STATEFUL = """
import torch
from noiseknob.models.mini.model import Mini

NET = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
NET.weight.fill_(1)

class Stateful(Mini):
    def load(self, device, dtype):
        network = super().load(device, dtype)
        denoise = network.denoise
        network.denoise = lambda x, t, c, x0: NET.weight.item() * denoise(x, t, c, x0)
        return network

class Fingerprinted(Stateful):
    def fingerprint(self):
        return NET.weight
"""


@pytest.fixture
def sweep():
    """`noiseknob.sweep` on a few scenes, from a caller that can import modules of the current folder."""
    write("stateful.py", STATEFUL)
    sys.path.append(str(Path.cwd()))

    def call(settings):
        small = {"logger": "none", "sampler.steps": 4, "dataset.limit": 6, "runtime.threads": 1}
        return Run(0, "", "", Path(noiseknob.sweep(small | settings).attrs["folder"]))

    yield call
    noiseknob.unload()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("name", ["Stateful", "Fingerprinted"])
@pytest.mark.slow
def test_a_module_level_network_that_is_trained_between_calls(sweep, name, workers):
    stateful = importlib.import_module("stateful")
    settings = {"model": getattr(stateful, name), "runtime.workers": workers}
    before = sweep(settings)
    stateful.NET.weight.fill_(0.8)
    after = sweep(settings)
    assert after.column("pq") == sweep(settings | {"paths.cache": "empty", "runtime.workers": 1}).column("pq")
    assert after.column("pq") != before.column("pq")
    assert sweep(settings).work("sampled") == (0 if name == "Fingerprinted" else 6)


def test_a_module_that_the_caller_imports_after_a_call_may_hold_state_too(sweep):
    settings = {"model": {"_target_": "stateful.Stateful"}}
    before = sweep(settings)
    assert sweep(settings).work("sampled") == 0
    importlib.import_module("stateful").NET.weight.fill_(0.8)
    assert sweep(settings).column("pq") != before.column("pq")


def test_code_that_is_edited_after_the_caller_imported_it_is_not_stored_under_the_new_file(sweep):
    stateful = importlib.import_module("stateful")
    write("stateful.py", STATEFUL.replace("NET.weight.item() *", "0.8 * NET.weight.item() *"))
    old_code = sweep({"model": stateful.Fingerprinted})
    assert sweep({"model": importlib.reload(stateful).Fingerprinted}).column("pq") != old_code.column("pq")


@pytest.mark.slow
def test_a_class_that_the_caller_imported_runs_through_a_launcher(sweep):
    settings = {"model": importlib.import_module("stateful").Stateful}
    assert sweep(settings | {"hydra/launcher": "submitit_local"}).counts == sweep(settings).counts


def test_sweeps_under_an_edited_schedule_function_are_not_compared(run, cli):
    folders = []
    for power, lam in ((1, 1.0), (2, 1.3)):
        write("levels.py", f"from noiseknob.schedules.tables import *\ndef table(): return scaled_linear() ** {power}")
        result = run("schedule.name=levels.table", f"schedule.lam={lam}")
        assert result.counts == run("schedule.name=levels.table", f"schedule.lam={lam}", f"paths.cache={lam}").counts
        folders.append(result.folder)
    report = cli("report", *folders)
    assert report.status == 2
    assert "schedule's function changed" in report.err


@pytest.mark.slow
def test_a_new_evaluator_in_a_clone_counts_with_its_code(clone):
    write("clone/noiseknob/constant.py", EVALUATOR.format(at_top="VALUE = 1", inside=""))
    write("clone/configs/evaluator/constant.yaml", "_target_: noiseknob.constant.Constant")
    assert clone.run("evaluator=constant").column("value") == [1]
    clone.edit("noiseknob/constant.py", "VALUE = 1", "VALUE = 1.01")
    assert clone.run("evaluator=constant").column("value") == [1.01]
