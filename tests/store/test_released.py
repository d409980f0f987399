"""What earlier releases stored still opens, and is still found. See tests/fixtures/README.md."""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, Run, stored_keys
from safetensors.numpy import load, save

from noiseknob.datasets.images import read_ids
from noiseknob.files import digest

WRITTEN_IN = {"0.1.0": "/tmp/format1", "0.2.0": "/tmp/release020"}
SWEEPS = [
    *(("0.1.0", name) for name in ("scenes", "photos", "pictures", "plugin")),
    *(("0.2.0", name) for name in ("ensemble", "sets", "depth", "pictures", "plugin", "tune")),
]


@pytest.fixture(autouse=True)
def unpacked(release, tmp_path, isolated):
    with tarfile.open(ROOT / f"tests/fixtures/release-{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")


def table(folder):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def assert_same_figures(rows, earlier, but=()):
    for row, before in zip(rows, earlier, strict=True):
        for column in before.keys() - set(but):
            if row[column] != before[column]:
                assert float(row[column]) == pytest.approx(float(before[column]), 1e-4), column


def again(cli, name, *overrides):
    upgrade = ["model=mini"] if name in ("photos", "ensemble") else []  # As CHANGELOG.md says for 0.3.0.
    result = cli(
        "run", *upgrade, *json.loads(Path("commands.json").read_text())[name].split(), "paths.out=new", *overrides
    )
    result.folder = Path("new")
    assert result.status == 0, result.err
    return result


def move_data_here(release, name):
    """Rewrites the paths in a sweep's folder, as if its data had never moved."""
    path = Path("sweeps", name, "sweep.json")
    path.write_text(path.read_text().replace(WRITTEN_IN[release], str(Path.cwd())))


@pytest.mark.parametrize(("release", "name"), SWEEPS)
@pytest.mark.slow
def test_report_gives_the_same_figures(cli, name):
    earlier = table(f"sweeps/{name}")
    Path(f"sweeps/{name}/results.csv").unlink()
    assert cli("report", f"sweeps/{name}").status == 0
    assert_same_figures(table(f"sweeps/{name}"), earlier)


@pytest.mark.parametrize(("release", "name"), [("0.1.0", "scenes"), ("0.1.0", "photos"), ("0.2.0", "ensemble")])
def test_export_gives_the_same_segments(cli, release, name):
    move_data_here(release, name)
    assert cli("export", f"sweeps/{name}").status == 0
    earlier, now = Path("exports", name), Path("sweeps", name, "export")
    for path in earlier.glob("*/instances.json"):
        assert json.loads((now / path.relative_to(earlier)).read_text()) == json.loads(path.read_text())
    for png in earlier.glob("*/predictions/*.png"):
        assert np.array_equal(read_ids(now / png.relative_to(earlier)), read_ids(png))
    (truth,) = now.glob("truth-*.json")
    for row in table(f"sweeps/{name}"):
        scored = json.loads(cli("pq", truth, now / row["point"] / "predictions.json", "--json").out)
        assert scored["pq"] == pytest.approx(float(row["pq"]))


@pytest.mark.parametrize("release", ["0.2.0"])
def test_an_old_tune_folder_leads_with_its_choice_and_its_samples_are_found(cli, no_page):
    assert "Chosen: schedule.lam=1.3 evaluator.count_th=64. " in cli("report", "sweeps/tune").out
    before = len(stored_keys(Path("store"), "samples"))
    overrides = json.loads(Path("commands.json").read_text())["tune"].split()
    assert cli("run", *overrides, "paths.out=new").status == 0  # `tune` itself now splits the items differently.
    assert len(stored_keys(Path("store"), "samples")) == before


@pytest.mark.parametrize("release", ["0.2.0-steps"])
def test_samples_whose_timesteps_have_changed_are_made_again_and_not_compared(cli, no_page):
    assert again(cli, "30").work("sampled") == 0
    assert cli("report", "sweeps/30", "new", "--out", "both").status == 0
    result = again(cli, "60")
    assert (result.work("encoded"), result.work("sampled")) == (0, 2)
    assert "cannot be compared" in cli("report", "sweeps/60", "new", "--out", "both").err


@pytest.mark.parametrize("release", ["0.2.0-steps"])
def test_scores_of_a_class_with_a_secret_are_found(cli, no_page, restored_environment):
    Path("offline").touch()
    assert again(cli, "secret").column("answer") == [42]


@pytest.mark.parametrize(("release", "name"), [sweep for sweep in SWEEPS if sweep[1] != "tune"])
def test_the_same_command_takes_samples_and_judgements_from_the_store(cli, name, no_page):
    result = again(cli, name)  # No judge is listening.
    assert result.work("encoded") == result.work("sampled") == 0
    assert_same_figures(result.rows, table(f"sweeps/{name}"), but=["point"])


@pytest.mark.parametrize("release", ["0.2.0"])
def test_features_are_taken_from_the_store(cli, no_page):
    before = stored_keys(Path("store"), "features")
    again(cli, "sets")
    assert sorted(stored_keys(Path("store"), "features")) == sorted(before) != []


@pytest.mark.parametrize("release", ["0.2.0"])
def test_samples_that_an_edited_clone_of_the_release_stored_are_made_again(cli, no_page):
    for path in Path("store").glob("v1/samples/*/*.safetensors"):
        content = save(load(path.read_bytes()), metadata={"noiseknob_format": "1", "code": digest("an edit")})
        path.unlink()
        path.with_stem(digest(content)).write_bytes(content)
    assert again(cli, "plugin").work("sampled") == 36


@pytest.mark.parametrize("release", ["0.2.0"])
def test_an_old_sweep_is_not_compared_with_one_of_other_model_code(cli, no_page):
    path = Path("mine/depth.py")
    path.write_text(path.read_text().replace("mean(2) / 255", "mean(2) / 128"))
    again(cli, "plugin", "schedule.lam=1.1")
    assert "different weights or model code" in cli("report", "sweeps/plugin", "new").err


@pytest.mark.parametrize(("release", "name"), [("0.1.0", "scenes"), ("0.2.0", "plugin"), ("0.2.0", "ensemble")])
def test_an_old_sweep_merges_with_a_new_one(cli, release, name, no_page):
    move_data_here(release, name)
    again(cli, name, "schedule.lam=1.1")
    merging = cli("report", f"sweeps/{name}", "new", "--out", "both")
    assert merging.status == 0, merging.err
    merged = Run(0, "", "", Path("both"))
    swept = ["schedule.lam", "sampler.ensemble", "passes"] if name == "ensemble" else ["schedule.lam"]
    assert list(merged.rows[0])[: len(swept) + 1] == [*swept, "items"]
    assert None not in merged.column("delta_abs_rel" if name == "plugin" else "delta_pq")
