"""Expensive work is done once, and never served for other settings."""

import errno
import json
import os
import random
import shutil

import pytest
from conftest import PLUGINS, stored_keys
from samples import write_folder

from noiseknob.models.mini.model import WEIGHTS

pytestmark = pytest.mark.usefixtures("no_page")
STAGES = ("encoded", "sampled", "decoded", "scored")


def work(result):
    return tuple(result.work(stage) for stage in STAGES)


def test_each_setting_redoes_its_own_stage_and_the_later_ones(run):
    base = ["dataset.limit=2", "schedule.lam=1.2"]
    assert work(run(*base)) == (2, 2, 2, 2)
    shutil.copyfile(WEIGHTS, "moved.safetensors")
    for changes, expected in {
        "runtime.batch_size=1 model.checkpoint=moved.safetensors evaluator.mask_th=0.5 dataset.haze=0": (0, 0, 0, 0),
        "evaluator=none": (0, 0, 0, 2),
        "evaluator.mask_th=0.6 evaluator.count_th=3 evaluator.overlap_th=0.1": (0, 0, 2, 2),
        "schedule=cosine schedule.lam=1.21 schedule.apply=x0 schedule.t_min=400 schedule.t_max=400": (0, 2, 2, 2),
        "schedule.eps_scale=1.01 schedule.tsr_k=0.9": (0, 2, 2, 2),
        "sampler.steps=3 sampler.eta=0.5 sampler.seed=1 sampler.noise=shared": (0, 2, 2, 2),
        "dataset.haze=0.1 runtime.precision=bfloat16": (2, 2, 2, 2),
        "dataset.limit=3": (1, 1, 1, 1),
    }.items():
        for change in changes.split():
            assert work(run(*base, change)) == expected, change


def test_a_files_content_counts_even_with_its_size_and_time_unchanged(run, tmp_path):
    root = write_folder(tmp_path / "data", 3, ".bmp")
    data = ["dataset=folder", "dataset.root=data"]
    first = run(*data)
    shutil.copytree(root, "elsewhere")
    assert work(run(*data, "dataset.root=elsewhere")) == (0, 0, 0, 0)

    photo = root / "images/1.bmp"
    before = photo.stat()
    photo.write_bytes(photo.read_bytes()[:-300] + bytes(300))
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert work(run(*data)) == (1, 1, 1, 1)

    shutil.copyfile(root / "labels/0.png", root / "labels/2.png")
    relabelled = run(*data)
    assert work(relabelled) == (0, 0, 0, 1)
    assert relabelled.scores()[2] != first.scores()[2]


def test_an_edit_to_the_users_model_is_not_served_from_the_store(run, tmp_path, monkeypatch):
    shutil.copytree(PLUGINS, "mine")
    (tmp_path / "mine/troubled.py").rename("mine/edited.py")
    settings = ["-cd", "mine", "model=troubled", "model._target_=edited.Troubled"]
    assert [run(*settings).work("sampled") for _ in range(2)] == [6, 0]
    with (tmp_path / "mine/edited.py").open("a") as file:
        file.write("SCALE = 2\n")
    assert run(*settings).work("sampled") == 6


def test_a_subclass_that_inherits_a_fingerprint_counts_with_its_own_arguments(run, tmp_path):
    source = (
        "from noiseknob.models.mini.model import Mini\nclass Sub(Mini):\n    def __init__(self, checkpoint, n): ..."
    )
    (tmp_path / "subclass.py").write_text(source)
    assert [run("model._target_=subclass.Sub", f"+model.n={n}").work("sampled") for n in (1, 2, 1)] == [6, 6, 0]


def test_batch_size_and_order_change_nothing_beyond_rounding(run):
    whole = run("dataset.limit=9", "paths.cache=a")
    run("dataset.limit=9", "+dataset.part=report", "paths.cache=b", "runtime.batch_size=3")
    pieces = run("dataset.limit=9", "paths.cache=b", "runtime.batch_size=2")
    assert pieces.counts == whole.counts
    assert pieces.column("pq") == pytest.approx(whole.column("pq"), abs=0.02)


def test_ctrl_c_keeps_what_was_finished(run, tmp_path):
    settings = [
        "-m",
        "-cd",
        PLUGINS,
        "model=troubled",
        "model.fault=interrupt",
        "schedule.lam=1,1.3",
        "runtime.batch_size=3",
    ]
    stopped = run(*settings, ok=False)
    assert stopped.status == 130
    assert stopped.column("items") == [6, None]
    assert run(*settings).work("sampled") == 6
    keys = stored_keys(tmp_path / "home/store", "samples")
    assert len(keys) == len(set(keys)) == 12


@pytest.mark.parametrize("seed", range(3))
def test_damaged_files_are_made_again(run, tmp_path, seed):
    rng, first = random.Random(seed), run("runtime.batch_size=2")
    for path in tmp_path.glob("home/store/v1/*/*/*.safetensors"):
        content = bytearray(path.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(rng.choice([content, content, content[: len(content) // 2], b""]))
    again = run("runtime.batch_size=2")
    assert work(again) == (6, 6, 6, 6)
    assert again.rows == first.rows
    assert work(run("runtime.batch_size=2")) == (0, 0, 0, 0)


def test_a_full_disk_is_one_line_and_leaves_no_half_file(run, tmp_path, monkeypatch):
    run()
    sync, calls = os.fsync, []

    def filling(descriptor):
        calls.append(descriptor)
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        full = run("schedule.lam=1.2", ok=False)
    assert full.status == 2
    assert "disk or quota is full" in full.err.splitlines()[-1]
    assert "Traceback" not in full.err
    assert not list(tmp_path.rglob("*.partial"))
    assert run().work("sampled") == 0


def test_stored_files_carry_a_format_version(run, cli, tmp_path):
    result = run()
    assert json.loads((result.point() / "point.json").read_text())["format"] == 1
    assert all(b'"noiseknob_format":"1"' in path.read_bytes() for path in tmp_path.glob("home/store/v1/*/*/*"))
    path = result.folder / "sweep.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    assert "later noiseknob" in cli("report", result.folder).err
