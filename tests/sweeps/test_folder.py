"""A sweep's folder never loses a file that cannot be made again, and never holds two sweeps' files mixed."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import COMMAND, PLUGINS, QUICK, Run, wait_for
from PIL import Image
from samples import resave, write_folder

SAME = Run(0, "", "", Path("same"))


def contents(folder):
    return {path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["results.csv", "report.html", "figures/mine.pdf"])
def test_a_folder_with_a_users_own_results_is_refused(run, name):
    Path("same", name).parent.mkdir(parents=True)
    Path("same", name).write_text("mine")
    run("paths.out=same", ok=False).refused("paths.out", name.partition("/")[0])
    assert contents("same") == {b"mine"}


def test_a_users_table_is_set_aside_by_a_report(run, cli, no_page):
    run("paths.out=same")
    Path("elsewhere").mkdir()
    for out in ("same", "elsewhere"):
        Path(out, "results.csv").write_text("my notes")
        assert cli("report", "same", "--out", out).status == 0
        assert b"my notes" in contents(f"{out}/replaced")


def test_the_same_command_on_changed_data_keeps_the_earlier_sweep_whole(run, cli, tmp_path, no_page):
    write_folder(tmp_path / "data")
    settings = ["-m", "dataset=folder", "dataset.root=data", "schedule.lam=1,1.3", "paths.out=same"]
    run(*settings)
    run(*settings)
    earlier, files = SAME.rows, contents("same/points")
    assert not Path("same/replaced").exists()
    resave(tmp_path / "data/labels", lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM))
    run(*settings)
    (kept,) = Path("same/replaced").iterdir()
    assert SAME.rows != earlier
    assert contents(kept / "points") == files
    assert cli("report", kept).status == 0
    assert Run(0, "", "", kept).rows == earlier


def test_another_sweep_leaves_nothing_of_the_earlier_one_beside_its_own(run, cli):
    run("paths.out=same", "dataset.limit=2")
    cli("report", "same")
    cli("export", "same")
    earlier = contents("same")
    run("paths.out=same", "schedule.lam=1.2", "dataset.limit=2")
    assert not any(Path("same", name).exists() for name in ("table.tex", "table.md", "figures", "export"))
    assert len(list(Path("same/points").iterdir())) == 1
    assert earlier <= contents("same")


def test_a_report_of_other_sweeps_leaves_no_earlier_view_beside_its_own(run, cli, no_page):
    first, second = run(), run("schedule.lam=1.2")
    cli("report", first.folder, "--out", "same")
    earlier = Path("same/results.csv").read_bytes()
    cli("report", second.folder, "--out", "same")
    assert SAME.column("schedule.lam") == [1.2]
    assert earlier in contents("same/replaced")


def test_a_table_whose_points_are_gone_is_not_blanked(run, cli, no_page):
    run("-m", "paths.out=same", "schedule.lam=1,1.3")
    earlier = Path("same/results.csv").read_bytes()
    shutil.rmtree(SAME.point(1))
    assert cli("report", "same").status == 1
    assert earlier in contents("same/replaced")
    partial = SAME.rows
    shutil.rmtree("same/points")
    assert cli("report", "same").status == 1
    assert SAME.rows == partial


def test_a_stopped_run_without_the_store_loses_no_finished_point(run, cli, no_page):
    settings = ["-m", "-cd", PLUGINS, "model=troubled", "model.fault=interrupt", "schedule.lam=1,1.3", "paths.out=same"]
    Path("interrupted").touch()
    run(*settings, "runtime.batch_size=3")
    earlier = SAME.rows
    shutil.rmtree("home/store")
    Path("interrupted").unlink()
    assert run(*settings, "runtime.batch_size=3", ok=False).status == 130
    assert cli("report", "same").status == 0
    assert SAME.rows == earlier


def test_a_second_sweep_into_a_folder_in_use_is_refused(run, no_page):
    slow = ["-cd", str(PLUGINS), "model=troubled", "model.pause=30", "runtime.threads=1", "paths.out=same"]
    with subprocess.Popen([*COMMAND, "run", *QUICK, *slow]) as first:
        try:
            wait_for(Path("same/sweep.json").exists)
            run("paths.out=same", "schedule.lam=1.2", ok=False).refused("another sweep is running", "paths.out")
            assert json.loads(Path("same/sweep.json").read_text())["points"][0]["config"]["schedule"]["lam"] == 1
        finally:
            first.kill()
    run("paths.out=same", "schedule.lam=1.2")
    assert SAME.column("schedule.lam") == [1.2]
