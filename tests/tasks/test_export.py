"""`noiseknob export`, and the processes that it and `pq` start."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import COMMAND, wait_for
from PIL import Image
from pycocotools import mask
from samples import edit_json, resave, write_folder

from noiseknob.datasets.images import ids_to_image, read_ids
from noiseknob.processes import cores
from noiseknob.tasks.base import ExportedItems
from noiseknob.tasks.segmentation.export import write_predictions

pytestmark = pytest.mark.usefixtures("no_page")


def test_pngs_and_masks_are_those_of_pillow_and_pycocotools(tmp_path):
    rng = np.random.default_rng(0)
    values = np.uint32([0, 1, 300, 2**24 - 1])
    maps = [rng.choice(values, shape) for shape in ((1, 1), (1, 9), (7, 1), (20, 31))]
    maps += [np.zeros((3, 4), np.uint8), np.ones((3, 4), np.uint8), np.eye(5, dtype=bool)]
    ids = [f"{row}.jpg" for row in range(len(maps))]
    write_predictions(tmp_path, ExportedItems(ids, [None] * len(ids), lambda rows: ((maps[row], {}) for row in rows)))
    instances = iter(json.loads((tmp_path / "instances.json").read_text()))
    for ids, annotation in zip(
        maps, json.loads((tmp_path / "predictions.json").read_text())["annotations"], strict=True
    ):
        assert np.array_equal(Image.open(tmp_path / "predictions" / annotation["file_name"]), ids_to_image(ids))
        assert [segment["id"] for segment in annotation["segments_info"]] == np.unique(ids[ids != 0]).tolist()
        for segment in annotation["segments_info"]:
            rle = mask.encode(np.asfortranarray(ids == segment["id"], np.uint8))
            assert next(instances)["segmentation"] == rle | {"counts": rle["counts"].decode()}
            assert (segment["area"], segment["bbox"]) == (mask.area(rle), mask.toBbox(rle).tolist())


def test_labels_that_changed_since_the_run_are_not_exported(run, cli, tmp_path):
    root = write_folder(tmp_path / "data")
    result = run("dataset=folder", "dataset.root=data")
    first = cli("export", result.folder)
    (png,) = result.folder.glob("export/truth-*/0.png")
    scored = read_ids(png)
    assert first.status == 0
    assert "cannot be checked" not in first.out

    resave(root / "labels", lambda image: image.transpose(Image.FLIP_LEFT_RIGHT))
    second = cli("export", result.folder)
    assert second.status == 1
    assert f"labels in {root} have changed" in second.err
    assert len(list(result.folder.glob("export/truth-*.json"))) == 1

    edit_json(result.point() / "point.json", lambda facts: facts.update(made_from=None, controls=[]))
    third = cli("export", result.folder)
    assert third.status == 0
    assert "cannot be checked" in third.out
    assert np.array_equal(read_ids(png), scored)


def test_an_ensemble_exports_its_votes_as_scores(run, cli):
    result = run("sampler.ensemble=3", "dataset.limit=3")
    assert cli("export", result.folder).status == 0
    (path,) = result.folder.glob("export/*/instances.json")
    assert {round(3 * instance["score"], 1) for instance in json.loads(path.read_text())} == {2, 3}


@pytest.mark.slow
def test_several_processes_export_the_same_files(run, cli, tmp_path, monkeypatch):
    def exported():
        assert cli("export", result.folder).status == 0
        return {path: path.read_bytes() for path in result.folder.glob("export/**/*.*")}

    result = run("dataset=folder", f"dataset.root={write_folder(tmp_path / 'data', 5)}")
    alone = exported()
    for name, value in {
        "_ROWS_PER_PROCESS": 1,
        "_ROWS_AT_ONCE": 2,
        "cores": lambda: 2,
    }.items():
        monkeypatch.setattr(f"noiseknob.processes.{name}", value)
    assert exported() == alone


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or cores() < 2, reason="it needs /proc and two cores")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("command", ["pq", "export"])
def test_no_process_outlives_the_command(run, tmp_path, command, number):
    """The processes are caught at work: a file that they read is a pipe which nobody writes to."""
    if command == "pq":
        (tmp_path / "gt").mkdir()
        annotations = [{"image_id": n, "file_name": "0.png", "segments_info": []} for n in range(1000)]
        (tmp_path / "gt.json").write_text(json.dumps({"annotations": annotations}))
        arguments, pipe = ["gt.json", "gt.json"], tmp_path / "gt/0.png"
    else:
        result = run("dataset.limit=1000", "sampler.steps=1", "evaluator=none", "runtime.workers=1")
        arguments, pipe = [result.folder], result.point() / "predictions.zip"
        pipe.unlink()
    os.mkfifo(pipe)
    with subprocess.Popen([*COMMAND, command, *arguments]) as process:
        listed = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        try:
            wait_for(lambda: len(listed.read_text().split()) >= 3, 30)  # One is the resource tracker.
            children = listed.read_text().split()
            process.send_signal(number)
            process.wait(20)
        finally:
            process.kill()
    wait_for(lambda: not any(map(is_running, children)), 10)
