"""What noiseknob wrote under a data root is never data."""

import shutil
import sys
from pathlib import Path

import psutil
import pytest
from PIL import Image
from samples import edit_json, scene

from noiseknob.datasets.folder import folder
from noiseknob.files import digest_path


def test_outputs_under_the_root_are_not_inputs(run, cli, tmp_path):
    names = ["0.png", "day/1.png", "trip/figures/2.png"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene(number)[0]).save(name)
    settings = ["-m", "dataset=folder", "dataset.root=.", "evaluator=consistency", "dataset.haze=0.1"]
    run(*settings, "schedule.lam=1,1.3", "paths.out=my runs/a", "paths.cache=store")
    assert cli("export", "my runs/a").status == cli("report", "my runs/a", "--out", "paper").status == 0
    assert list(tmp_path.glob("my runs/a/export/*/*/*.png"))
    assert list(tmp_path.glob("paper/figures/*"))

    # The same files with paths.out=., among the user's images, under names of the layout, and without a marker.
    for place in (".", "day", "images", "labels", "first release"):
        shutil.copytree("my runs/a", place, dirs_exist_ok=True)
    (tmp_path / "first release/.noiseknob").unlink()
    assert sorted(folder(tmp_path).ids()) == names
    assert len(folder(next(tmp_path.glob("export/*/predictions"))).ids()) == 3  # Unless they are asked for.


def test_predictions_beside_the_images_are_not_inputs(cli, tmp_path):
    Image.fromarray(scene(0)[0]).save("0.png")
    for place in (".", "masks"):
        assert cli("predict", "0.png", "model=mini", "sampler.steps=1", f"paths.out={place}").status == 0
    assert len(list(tmp_path.rglob("*.png"))) > 2
    assert folder(tmp_path).ids() == ["0.png"]


def save_scenes(*names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene(number)[0]).save(name)


@pytest.mark.parametrize("command", ["predict", "report"])
def test_a_users_folders_stay_data_whatever_is_written_beside_them(run, cli, command):
    names = ["0.png", "export/1.png", "figures/2.png", "grid.png", "points/3.png", "search/4.png"]
    save_scenes(*(f"ph/{name}" for name in names))
    if command == "predict":
        assert cli("predict", "ph/0.png", "model=mini", "sampler.steps=1", "paths.out=ph").status == 0
    else:
        assert cli("report", run().folder, "--out", "ph").status == 0
    assert sorted(folder(Path("ph")).ids()) == names
    assert "which no sweep wrote" in run("paths.out=ph", ok=False).err


@pytest.mark.parametrize("as_earlier_release", [False, True])
def test_a_sweep_leaves_the_predictions_in_its_folder_alone(run, cli, no_page, as_earlier_release):
    save_scenes("same/0.png")
    settings = ["-m", "schedule.lam=1,1.3", "paths.out=same"]
    run(*settings)
    shutil.rmtree(next(Path("same/points").iterdir()))  # As if the sweep had been stopped.
    cli("report", "same")
    cli("predict", "same/0.png", "model=mini", "sampler.steps=1", "paths.out=same")
    written = {path: path.read_bytes() for path in Path("same").glob("0.*.png")}
    assert len(written) == 2
    if as_earlier_release:
        views = {path.name: digest_path(path) for path in written}
        edit_json(Path("same/.noiseknob"), lambda marker: marker["views"].update(views))
        Path("same/.noiseknob.predictions").unlink(missing_ok=True)
    for overrides in ([], ["schedule.lam=1.1"]):
        run(*settings, *overrides)
        assert {path: path.read_bytes() for path in written} == written
        assert folder(Path("same")).ids() == ["0.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes written in /proc")
def test_predict_writes_no_more_for_an_image_when_its_folder_is_full(cli):
    def bytes_written(images, out):
        before = psutil.Process().io_counters().write_chars
        settings = ["model=mini", "sampler.steps=1", "runtime.workers=1"]
        assert cli("predict", images, *settings, f"paths.out={out}").status == 0
        return psutil.Process().io_counters().write_chars - before

    save_scenes("one.png")
    bytes_written("one.png", "stored")
    Path("many").mkdir()
    for number in range(30):
        Image.new("RGB", (8, 8)).save(f"many/{number:0150}.png")
    bytes_written("many", "full")
    assert bytes_written("one.png", "full") < bytes_written("one.png", "empty") + 2000
