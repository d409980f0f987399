"""GPUs as torch describes them: old drivers, old cards and little memory. Their description stands in for them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import PLUGINS

from noiseknob.run.gpus import Gpus, probe_gpus
from noiseknob.run.placement import Placement, Runtime
from noiseknob.run.point import Components
from scripts import gpu_check

pytestmark = pytest.mark.usefixtures("no_page")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"


@pytest.fixture
def card(monkeypatch):
    def install(major=8, error=None, built_for=("sm_70", "sm_90a", "compute_120")):
        def init():
            if error:
                raise RuntimeError(error)

        properties = SimpleNamespace(major=major, minor=0, name="Card", total_memory=24 * 2**30)
        monkeypatch.setattr("noiseknob.run.gpus.torch_is_cpu_only", lambda: False)
        members = {"device_count": lambda: 2, "init": init, "get_arch_list": lambda: list(built_for)}
        for name, value in (members | {"get_device_properties": lambda index: properties}).items():
            monkeypatch.setattr(torch.cuda, name, value)

    return install


def test_with_an_old_driver_only_the_embedded_models_take_the_cpu(run, card, sd, prompts, monkeypatch, capsys):
    card(error=OLD_DRIVER)
    run(*sd, *prompts, "evaluator=none", ok=False).refused("driver", "pip install", "runtime.device=cpu")
    run("runtime.device=cuda", ok=False).refused("driver", "pip install")
    result = run("-m", "schedule.lam=1,1.3")
    assert result.err.count("warning: running on the CPU") == 1
    assert result.counts == run("-m", "schedule.lam=1,1.3", "runtime.device=cpu").counts
    monkeypatch.setattr("sys.argv", ["gpu_check"])
    assert gpu_check.main() == 1
    assert "driver" in capsys.readouterr().err


def test_a_card_that_torch_has_no_kernels_for_cannot_be_used(card):
    card(major=7, built_for=["sm_75", "sm_100f"])
    assert "no kernels for the Card" in probe_gpus().problem


@pytest.mark.parametrize(
    ("major", "half", "expected"),
    [
        (8, "float16", ["float16", "bfloat16"]),
        (8, "bfloat16", ["bfloat16"]),
        (7, "float16", ["float16", "float32"]),
        (7, "bfloat16", ["float32"]),
    ],
)
def test_float32_takes_the_place_of_bfloat16_on_a_card_without_it(card, major, half, expected):
    card(major)
    placement = Runtime().placement()
    assert placement.devices == ("cuda:0", "cuda:1")
    assert Runtime().precisions(placement, half) == expected


def test_that_is_said_once(run, monkeypatch):
    monkeypatch.setattr(Runtime, "placement", lambda *arguments: Placement(("cpu",), 1, 1, Gpus(1, 1, False)))
    result = run(
        "-m", "-cd", PLUGINS, "model=troubled", "model.fault=float16", "runtime.precision=half", "schedule.lam=1,2"
    )
    assert result.err.count("has no bfloat16, so the model runs in float32") == 1


def test_an_overflow_is_remembered_for_other_points_and_later_commands(run):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/loud.yaml").write_text("_target_: loud.Loud")
    Path("mine/loud.py").write_text("""
import torch

class Loud:
    takes, gives, latent_shape = None, "number", (1,)
    def load(self, device, dtype):
        print(dtype, file=open("loads", "a"))
        self.dtype = dtype
        return self
    def denoise(self, x, t, condition, x0_prev): return (x * 1e9).to(self.dtype).float() / 1e9
    def decode(self, latents, size): return latents.numpy()
""")
    settings = ["-m", "-cd", "mine", "model=loud", "dataset=seeds", "evaluator=none", "runtime.precision=half"]
    result = run(*settings, "schedule.lam=1,1.1,1.2")
    assert Path("loads").read_text().split() == ["torch.float16", "torch.bfloat16"]
    assert {json.loads((result.point(n) / "point.json").read_text())["precision"] for n in range(3)} == {"bfloat16"}
    run(*settings, "schedule.lam=1.2")
    assert len(Path("loads").read_text().split()) == 2


TURNS = """
import weakref
from noiseknob.stats.metrics import Metric

def log(text): print(text, file=open("log", "a"))

class Network:
    latent_shape = (1,)
    def denoise(self, x, t, condition, x0_prev): return x
    def decode(self, latents, size): return latents.numpy()

class Model:
    takes, gives, batch_sizes = None, "number", {"cpu": 2}
    def weight_count(self): return 3_500_000_000
    def load(self, device, dtype):
        log("+model")
        network = Network()
        weakref.finalize(network, log, "-model").atexit = False
        return network

class Judge:
    takes, needs, metrics, needs_samples = None, set(), [Metric("value")], 2
    def weight_count(self): return 8_500_000_000
    def prepare(self, device): log("+judge")
    def release(self): log("-judge")
    def score(self, case): return {"value": float(case.outputs[1][0])}
"""


def test_the_model_and_the_judge_take_turns_where_both_do_not_fit(run):
    for name, text in (
        ("turns.py", TURNS),
        ("model/a.yaml", "_target_: turns.Model"),
        ("evaluator/a.yaml", "_target_: turns.Judge"),
    ):
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text(text)
    settings = ["-m", "-cd", "mine", "model=a", "evaluator=a", "dataset=seeds", "schedule.lam=1,1.2"]
    result = run(*settings, "runtime.offload=true")
    turn = ["-judge", "+model", "-model", "+judge"]
    assert Path("log").read_text().split() == ["+judge", *turn, *turn]
    assert result.work("sampled") == 2 * 6 * 2
    assert run(*settings, "paths.cache=other").column("value") == result.column("value")

    config = json.loads((result.point() / "config.json").read_text())
    point = Components().point(config | {"runtime": {}})
    on_card = {gib: Placement(("cuda:0",), 1, 2, Gpus(1, gib * 2**30)) for gib in (24, 40)}
    assert point.scores_after_sampling(on_card[24], "float16")
    assert not point.scores_after_sampling(on_card[40], "float16")
