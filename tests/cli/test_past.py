"""`noiseknob ls` and `noiseknob store`, and what a sweep records for them."""

import json
import os
import shutil
import sys
import tarfile
import time
from pathlib import Path

import pytest
from conftest import PLUGINS, QUICK, ROOT, stored_keys

from noiseknob.plugins.secrets import without_secrets
from noiseknob.sweeps.folder import lock_folder
from noiseknob.sweeps.sweep import Sweep

pytestmark = pytest.mark.usefixtures("no_page")
TINY = ["dataset.limit=2", "sampler.steps=2"]
TROUBLED = ["-cd", PLUGINS, "model=troubled", *TINY]
STORE = Path("home/store")


def line_of(listing, word):
    (line,) = [line for line in listing.out.splitlines() if f" {word} " in f" {line} "]
    return line


def test_ls_shows_when_what_state_and_best(cli, run):
    assert "No sweeps" in cli("ls").out
    good = run("-m", "schedule.lam=1,3", *TINY)
    failed = run("-m", *TROUBLED, "model.fault=none,raise", ok=False)
    for name in ("stopped", "running", "damaged"):  # These are known only by lying in ./outputs.
        shutil.copytree(good.folder, f"outputs/day/{name}")
    shutil.rmtree(Path("outputs/day/stopped/points", good.point(1).name))
    Path("outputs/day/damaged/sweep.json").write_text("{")
    with lock_folder(Sweep.open(Path("outputs/day/running"))):
        listing = cli("ls")

    line, (best, lam) = line_of(listing, "out0"), max(zip(good.column("pq"), good.column("schedule.lam"), strict=True))
    assert line.startswith(time.strftime("%Y-"))
    assert " finished " in line
    assert "-m schedule.lam=1,3" in line
    assert f"pq {best:.2f} at lam={lam}" in line
    assert " failed 1/2 " in line_of(listing, failed.folder.name)
    assert " stopped 1/2 " in line_of(listing, "outputs/day/stopped")
    assert " running " in line_of(listing, "outputs/day/running")
    assert listing.status == 0
    assert "damaged" in listing.err

    shutil.rmtree(failed.folder)
    assert "failed" not in cli("ls").out
    assert "out0" not in cli("ls", "outputs").out


def test_a_point_that_had_finished_and_now_fails_fails_the_command(cli, run, monkeypatch):
    run("paths.out=same", *TINY)
    shutil.rmtree(STORE)
    monkeypatch.setattr("noiseknob.models.mini.model.Mini.load", lambda self, device, dtype: 1 / 0)
    result = run("paths.out=same", *TINY, ok=False)
    assert result.status == 1
    assert "ZeroDivisionError" in result.err
    assert " failed " in line_of(cli("ls"), "same")


def test_report_names_no_table_that_it_did_not_write(cli, run):
    folder = run(*TROUBLED, "model.fault=raise", ok=False).folder
    (folder / "table.md").write_text("mine")
    result = cli("report", folder)
    assert result.status == 1
    assert "Tables" not in result.out


def test_the_command_is_recorded_without_secrets(run, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789")
    command = json.loads((run(*TINY).folder / "sweep.json").read_text())["command"]
    assert command[: len(QUICK) + 2] == ["noiseknob", "run", *QUICK]
    harmless = ["evaluator.max_tokens=400", "evaluator.api_key_env=MY_API_KEY", "evaluator.base_url=http://host/v1"]
    assert without_secrets(harmless) == harmless
    secrets = [
        "+model.api_key=hush",
        "+model.hf_token='hush,hush'",
        "+model.options={size:1,token:hush}",
        "model.base=https://me:hush@host/x?signature=hush",
        "hydra.launcher.setup=['login hush']",
        "+model.other=sk-0123456789",
    ]
    recorded = " ".join(without_secrets(secrets))
    assert "hush" not in recorded
    assert "sk-0" not in recorded
    assert "size:1" in recorded


@pytest.fixture
def two_models(run):
    run(*TINY)
    run(*TROUBLED)


def test_store_shows_sizes_and_prunes_only_when_told(cli, run, two_models, monkeypatch):
    rows = [line.split() for line in cli("store").out.splitlines()]
    assert {("mini", "samples"), ("mini", "scores"), ("troubled", "samples")} <= {tuple(row[:2]) for row in rows}
    size = sum(path.stat().st_size for path in STORE.rglob("*.safetensors"))
    assert rows[-1][0] == "total"
    assert float(rows[-1][1].removesuffix("kB")) == pytest.approx(size / 1000, rel=0.01)

    prune = ["store", "--prune", "--model", "troubled", "--stage", "samples"]
    unasked = cli(*prune)
    assert unasked.status == 2
    assert "--yes" in unasked.err
    assert "troubled" in unasked.out
    assert "mini" not in unasked.out
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    for answer, left in (("", 4), ("no", 4), ("y", 2)):
        monkeypatch.setattr("builtins.input", lambda question, answer=answer: answer)
        assert cli(*prune).status == 0
        assert len(stored_keys(STORE, "samples")) == left
    assert len(stored_keys(STORE, "encodings")) == 4
    assert run(*TINY, "evaluator.count_th=7").work("sampled") == 0
    assert "mini, troubled" in cli("store", "--prune", "--yes", "--model", "mimi").err


def test_pruning_one_model_keeps_what_another_uses(cli, run, sd, prompts, judge):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/twin.yaml").write_text((ROOT / "configs/model/sd15.yaml").read_text())
    settings = [*sd, *prompts, *judge, "sampler.steps=1", "-cd", "mine"]
    run(*settings)
    run(*settings, "model=twin", "sampler.seed=1")
    asked, encodings = len(judge.requests), stored_keys(STORE, "encodings")
    assert cli("store", "--prune", "--yes", "--model", "sd15").status == 0
    assert stored_keys(STORE, "encodings") == encodings
    assert len(stored_keys(STORE, "samples")) == 2
    assert cli("store", "--prune", "--yes", "--model", "twin", "--stage", "scores").status == 0
    assert run(*settings, "model=twin", "sampler.seed=1").work("scored") == 2
    assert len(judge.requests) == asked


def test_age_is_the_time_since_a_sweep_used_it(cli, run, two_models):
    for path in STORE.rglob("*"):
        os.utime(path, (time.time() - 40 * 24 * 3600,) * 2)
    run(*TINY)
    assert "Nothing" in cli("store", "--prune", "--yes", "--older-than", "50").out
    assert cli("store", "--prune", "--yes", "--older-than", "30").status == 0
    left = cli("store").out
    assert "troubled" not in left
    assert len(stored_keys(STORE, "samples")) == 2


def test_pruning_deletes_nothing_but_the_stores_caches(cli, run):
    result = run(*TINY)
    (cache,) = STORE.glob("v1/samples/*")
    shutil.copytree(cache, "elsewhere")
    (cache.parent / ("0" * 32)).symlink_to(Path("elsewhere").absolute())
    kept = [cache / "notes.txt", STORE / "v1/mine.safetensors", STORE / "mine.safetensors"]
    for path in kept:
        path.write_text("mine")
    kept += [*Path("elsewhere").iterdir(), result.point() / "scores.jsonl"]
    assert cli("store", "--prune", "--yes").status == 0
    assert all(path.exists() for path in kept)
    assert "empty" in cli("store").out


def test_the_first_releases_folders_and_store_are_listed(cli):
    with tarfile.open(ROOT / "tests/fixtures/release-0.1.0.tar.xz") as archive:
        archive.extractall("old", filter="data")
    sweeps, listing = list(Path("old").rglob("sweep.json")), cli("ls", "old")
    assert listing.out.count(" finished ") == len(sweeps) > 0
    assert "model=mini dataset=scenes" in listing.out
    assert "unknown" in cli("store", "--cache", next(Path("old").rglob("v1")).parent).out
