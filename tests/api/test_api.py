"""`noiseknob.sweep`, `load` and `predict`, and the command `predict`."""

import json
import os
import shutil
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from conftest import PLUGINS, stored_keys
from PIL import Image

import noiseknob
from noiseknob.datasets.scenes import Scenes
from noiseknob.models.mini.model import WEIGHTS, Mini
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep

pytestmark = pytest.mark.usefixtures("no_page")
FAST = {"model": "mini", "sampler.steps": 2, "runtime.threads": 1}
SMALL = FAST | {"logger": "none", "dataset.limit": 2}


@pytest.fixture(autouse=True)
def unloaded():
    yield
    noiseknob.unload()


@pytest.fixture
def photo():
    Path("photos").mkdir()
    scenes = Scenes()
    Image.fromarray(scenes.input(scenes.first_ids(1)[0])).save("photos/a.png")
    return Path("photos/a.png")


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def scorer(factor, guard=None):
    class Area:
        takes, needs, metrics = "segments", set(), [Metric("area")]

        def __init__(self, offset: float = 0):
            self.offset = offset

        def score(self, case):
            return {"area": factor + self.offset + bool(guard and guard.locked()), "pid": os.getpid()}

    return Area


def test_a_sweep_gives_the_commands_table_and_prints_nothing(run, capsys):
    table = noiseknob.sweep(SMALL | {"schedule": {"lam": np.arange(1.0, 1.25, 0.1)}, "paths.out": Path("2027_01")})
    assert capsys.readouterr().out == ""
    assert table["schedule.lam"].tolist() == [1.0, 1.1, 1.2]
    result = run("-m", "schedule.lam=1.0,1.1,1.2", "sampler.steps=2", "dataset.limit=2")
    assert result.work("sampled") == 0
    assert result.column("pq") == table["pq"].tolist()
    assert table.attrs["folder"] == str(Path("2027_01").absolute())
    assert "schedule.lam=1.0,1.1,1.2" in Sweep.open(Path("2027_01")).command

    pandas.testing.assert_frame_equal(noiseknob.load(result.folder), table)
    (result.folder / "results.csv").unlink()  # As when jobs finish after their command has gone.
    before = files_in(".")
    pandas.testing.assert_frame_equal(noiseknob.load(result.folder), table)
    assert files_in(".") == before


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"schedule.lma": 1}, "did you mean schedule.lam"),
        ({"schedule.lam": []}, "no value"),
        ({"schedule.lam": range(1, 10**12)}, "limit"),
        ({"schedule.lam": object()}, "schedule.lam"),
        ({"model": Mini()}, "a class"),
        ({"evaluator": scorer(1), "evaluator.ofset": 1}, "did you mean evaluator.offset"),
        ({"evaluator": scorer(1), "hydra/launcher": "submitit_local"}, "Area"),
        ("schedule.lam=1", "dict"),
    ],
)
def test_bad_input_raises(settings, word):
    with pytest.raises(noiseknob.UserError, match=word):
        noiseknob.sweep(settings)
    assert not Path("outputs").exists()


def test_a_failed_point_raises_and_the_others_are_kept():
    with pytest.raises(noiseknob.SweepError, match=r"fault=raise failed: ZeroDivisionError") as caught:
        noiseknob.sweep(SMALL | {"model": "troubled", "model.fault": ["raise", "none"]}, config_dir=PLUGINS)
    assert "troubled.py" in caught.value.__notes__[0]
    assert noiseknob.load(caught.value.table.attrs["folder"])["pq"].isna().tolist() == [True, False]


def test_a_class_from_a_function_or_from_exec_is_never_stale():
    for factor in (1, 2):
        table = noiseknob.sweep(SMALL | {"evaluator": scorer(factor), "evaluator.offset": [0, 10]})
        assert table["area"].tolist() == [factor, factor + 10]
    table = noiseknob.sweep(SMALL | {"evaluator": [scorer(3), scorer(4)]})
    assert table["area"].tolist() == [3, 4]
    assert table["evaluator"].tolist() == ["Area", "Area_"]

    names = {"Base": scorer(0), "__name__": __name__}
    for value in (5, 6):
        exec(f"class Made(Base):\n    def score(self, case): return {{'area': {value}}}", names)
        assert noiseknob.sweep(SMALL | {"evaluator": names["Made"]})["area"].tolist() == [value]
    assert len(stored_keys(Path("home/store"), "samples")) == 2


def test_a_class_that_cannot_be_sent_to_workers_runs_here():
    table = noiseknob.sweep(SMALL | {"evaluator": scorer(1, threading.Lock()), "runtime.workers": 2})
    (scores,) = Path(table.attrs["folder"]).glob("points/*/scores.jsonl")
    assert {json.loads(line)["pid"] for line in scores.read_text().splitlines()} == {os.getpid()}


def test_a_class_from_a_file_shares_the_store_with_its_choice():
    noiseknob.sweep(SMALL)
    noiseknob.sweep(SMALL | {"model": Mini, "dataset": {"_target_": "noiseknob.datasets.scenes.Scenes"}})
    assert len(stored_keys(Path("home/store"), "samples")) == 2


def test_two_config_folders_may_have_modules_of_one_name():
    for value in (1, 2, 1):
        Path(f"mine{value}/evaluator").mkdir(parents=True, exist_ok=True)
        Path(f"mine{value}/evaluator/own.yaml").write_text("_target_: namesake.Own")
        Path(f"mine{value}/namesake.py").write_text(
            "from noiseknob.stats.metrics import Metric\n"
            "class Own:\n    takes, needs, metrics = None, set(), [Metric('own')]\n"
            f"    def score(self, case): return {{'own': {value}}}\n"
        )
        assert noiseknob.sweep(SMALL | {"evaluator": "own"}, config_dir=f"mine{value}")["own"].tolist() == [value]


def test_an_edited_schedule_is_imported_anew():
    for power in (1, 2):
        source = f"from noiseknob.schedules.tables import scaled_linear\ndef table(): return scaled_linear() ** {power}"
        Path("edited_table.py").write_text(source)
        own = noiseknob.sweep(SMALL | {"schedule.name": "edited_table.table"})
        assert own["pq"].item() == pytest.approx(noiseknob.sweep(SMALL | {"schedule.lam": power})["pq"].item())


def test_the_callers_process_is_left_as_it_was(photo):
    def state():
        torchs = torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled()
        return torchs, list(warnings.filters), dict(os.environ), list(sys.path), Path.cwd()

    before = state()
    noiseknob.sweep(SMALL | {"runtime.threads": torch.get_num_threads() + 1}, config_dir=PLUGINS)
    noiseknob.predict(photo, FAST)
    assert state() == before


def test_predict_gives_what_a_sweep_on_the_image_gives(photo):
    settings = FAST | {"schedule.lam": 1.3, "dataset.haze": 0.05, "evaluator.count_th": 4}
    ids = noiseknob.predict(photo, settings)
    assert not Path("outputs").exists()
    assert ids.flags.writeable
    assert len(np.unique(ids)) > 1
    on_folder = {"dataset": "folder", "dataset.root": "photos", "evaluator": "none", "logger": "none"}
    for store in ("home/store", "other"):
        table = noiseknob.sweep(on_folder | settings | {"paths.cache": store})
        (result,) = results_of(Sweep.open(Path(table.attrs["folder"])))
        assert np.array_equal(next(result.predictions([0])), ids)
        assert result.facts["work"].get("sampled", 0) == (store == "other")

    with Image.open(photo) as image:
        assert np.array_equal(noiseknob.predict(image, settings), ids)
        assert np.array_equal(noiseknob.predict(np.asarray(image.convert("RGBA")), settings, name="a.png"), ids)
        image.getexif()[0x0112] = 6
        image.crop((0, 0, 40, 24)).save("turned.jpg", exif=image.getexif())
    turned = [noiseknob.predict(given, FAST) for given in ("turned.jpg", Image.open("turned.jpg"))]
    assert turned[0].shape == (40, 24)
    assert np.array_equal(*turned)


def test_a_second_predict_loads_nothing_again_unless_the_weights_change(photo, monkeypatch):
    from safetensors.torch import load_file, save_file

    loads, load = [], Mini.load
    monkeypatch.setattr(Mini, "load", lambda *arguments: loads.append(1) or load(*arguments))
    settings = FAST | {"model.checkpoint": shutil.copy(WEIGHTS, "weights.safetensors")}
    first = noiseknob.predict(photo, settings)
    noiseknob.predict(np.zeros((20, 30, 3), np.uint8), settings | {"schedule.lam": 1.3})
    assert len(loads) == 1
    save_file({name: 0.5 * tensor for name, tensor in load_file(WEIGHTS).items()}, "weights.safetensors")
    assert not np.array_equal(noiseknob.predict(photo, settings), first)
    assert len(loads) == 2


@pytest.mark.parametrize(
    ("given", "settings", "word"),
    [
        ("nowhere.jpg", {}, "nowhere.jpg"),
        (__file__, FAST, "JPEG"),
        (np.zeros((8, 8, 3)), {}, "uint8"),
        (np.zeros((3, 8, 8), np.uint8), {}, "rows, cols, 3"),
        (None, {"schedule.lam": [1, 2]}, "one value"),
        (None, {"dataset": "coco"}, "dataset"),
        (None, {"model": "sd15"}, "takes no images"),
    ],
)
def test_predict_refuses(photo, given, settings, word):
    with pytest.raises(noiseknob.UserError, match=word):
        noiseknob.predict(photo if given is None else given, settings)


def test_the_command_writes_overlays_and_overwrites_nothing(cli, photo):
    Path("others").mkdir()
    Image.open(photo).rotate(90).save("others/a.png")
    Path("photos/a.overlay.png").write_bytes(mine := photo.read_bytes())
    command = [
        "predict",
        photo,
        "others/a.png",
        "model=mini",
        "sampler.steps=2",
        "runtime.threads=1",
        "paths.out=photos",
    ]
    for _ in range(2):
        assert cli(*command).status == 0
        names = {path.name for path in Path("photos").glob("*.png")} - {"a.png", "a.overlay.png"}
        assert names == {"a-2.overlay.png", "a-2.ids.png", "a-3.overlay.png", "a-3.ids.png"}
    assert Path("photos/a.overlay.png").read_bytes() == mine
    assert np.array_equal(Image.open("photos/a-2.ids.png"), noiseknob.predict(photo, FAST))
    overlay = np.asarray(Image.open("photos/a-2.overlay.png"))
    assert overlay.shape == np.asarray(Image.open(photo)).shape
    assert overlay.mean() > 40

    assert cli("predict", "photos", "-m", "schedule.lam=1,1.3", *command[3:-1]).status == 0
    stems = {path.name.removesuffix(".ids.png") for path in Path("outputs").rglob("*.ids.png")}
    assert stems == {"a.lam=1.0", "a.lam=1.3", "a.overlay.lam=1.0", "a.overlay.lam=1.3"}


def test_the_command_refuses_a_missing_image_and_fails_with_its_model(cli, photo):
    cli("predict", "schedule.lam=1.3").refused("name an image")
    cli("predict", photo, "b.jpg").refused("b.jpg")
    result = cli("predict", photo, "-cd", PLUGINS, "model=troubled", "model.fault=raise")
    assert result.status == 1
    assert "ZeroDivisionError" in result.err
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_predict_with_ldmseg(tiny, photo):
    ids = noiseknob.predict(Image.open(photo).convert("P"), [*tiny, "sampler.steps=1", "evaluator.count_th=1"])
    assert ids.shape == Image.open(photo).size[::-1]
    assert ids.any()
