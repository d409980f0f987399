"""What the first release stored still opens, and is still found."""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, Run

from noiseknob.datasets.images import read_ids

SWEEPS = ["scenes", "photos", "pictures", "plugin"]


@pytest.fixture(autouse=True)
def released(tmp_path, isolated):
    with tarfile.open(ROOT / "tests/fixtures/format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")


def table(folder):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def assert_same_figures(rows, earlier, but=()):
    for row, before in zip(rows, earlier, strict=True):
        for column in before.keys() - set(but):
            assert row[column] == before[column] or float(row[column]) == pytest.approx(float(before[column]), 1e-4)


def again(cli, name, *overrides):
    result = cli("run", *json.loads(Path("commands.json").read_text())[name].split(), "paths.out=new", *overrides)
    result.folder = Path("new")
    assert result.status == 0, result.err
    return result


@pytest.mark.parametrize("name", SWEEPS)
def test_report_gives_the_same_figures(cli, name):
    earlier = table(f"sweeps/{name}")
    Path(f"sweeps/{name}/results.csv").unlink()
    assert cli("report", f"sweeps/{name}").status == 0
    assert_same_figures(table(f"sweeps/{name}"), earlier)


@pytest.mark.parametrize("name", ["scenes", "photos"])
def test_export_gives_the_same_segments(cli, name, tmp_path):
    for path in Path("sweeps", name).glob("sweep.json"):  # As if the data had never moved.
        path.write_text(path.read_text().replace("/tmp/format1", str(tmp_path)))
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


@pytest.mark.parametrize("name", SWEEPS)
def test_the_same_command_takes_samples_and_judgements_from_the_store(cli, name, no_page):
    result = again(cli, name)  # No judge is listening.
    assert result.work("encoded") == result.work("sampled") == 0 < result.work("rechecked")
    assert_same_figures(result.rows, table(f"sweeps/{name}"), but=["point"])
    assert again(cli, name).work("rechecked") == 0


def test_an_old_sweep_merges_with_a_new_one(cli, no_page):
    again(cli, "scenes", "schedule.lam=1.1")
    assert cli("report", "sweeps/scenes", "new", "--out", "both").status == 0
    merged = Run(0, "", "", Path("both"))
    assert list(merged.rows[0])[:2] == ["schedule.lam", "items"] and None not in merged.column("delta_pq")
