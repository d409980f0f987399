"""`model=saved`, `dataset.subset`, and results from Python."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import edit_json, scene, write_coco, write_folder

import noiseknob
from noiseknob.datasets.images import read_ids

pytestmark = pytest.mark.usefixtures("no_page")
DATA = ["dataset=folder", "dataset.root=data"]
SAVED = [*DATA, "model=saved", "model.root=masks"]
SETTINGS = {"dataset": "folder", "dataset.root": "data", "logger": "none", "runtime.threads": 1, "runtime.workers": 1}


@pytest.fixture
def data():
    write_folder(Path("data"), 4)
    shutil.copytree("data/labels", "masks")


def test_saved_masks_sample_nothing_and_are_the_same_under_every_knob(run, data):
    knobs = ["schedule.lam=1,1.3", "sampler.ensemble=1,3", "evaluator.mask_th=0.7"]
    result = run("-m", *SAVED, *knobs)
    assert result.column("pq") == [100] * 4
    assert (result.work("sampled"), result.work("read"), result.work("scored")) == (0, 4, 4)
    assert "winner" not in result.out


def test_they_are_keyed_by_their_content(run, cli, data):
    first = run(*SAVED)
    Path("masks").rename("moved")
    assert run(*SAVED, "model.root=moved").work("scored") == 0
    Path("moved").rename("masks")
    Image.fromarray(np.zeros_like(scene(2)[1])).save("masks/2.png")
    second = run(*SAVED)
    assert second.work("scored") == 1
    assert second.column("recall")[0] < 100
    assert "different saved predictions" in cli("report", first.folder, second.folder).err


def test_every_point_is_compared_with_a_saved_baseline(run, data):
    swept = SETTINGS | {"model": "mini", "sampler.steps": 2, "schedule.lam": [1.0, 1.3], "sampler.seed": [1, 2]}
    ours = noiseknob.sweep(swept)
    theirs = noiseknob.sweep(SETTINGS | {"model": "saved", "model.root": "masks"})
    folders = [ours.attrs["folder"], theirs.attrs["folder"]]
    for baseline in ({"model": "saved"}, {"model.root": Path("masks")}):
        table = noiseknob.report(folders, baseline=baseline)
        assert list(table["delta_pq"]) == pytest.approx([*(ours["pq"] - 100), 0])
        assert (table["delta_pq_high"][:4] < 0).all()
        assert list(table["passes"]) == [2, 2, 2, 2, 0]
    assert noiseknob.load(table.attrs["folder"]).equals(table)
    assert any(line.startswith("Against model=saved") for line in noiseknob.report(folders).attrs["findings"])

    together = noiseknob.sweep(swept | {"model": ["mini", "saved"], "model.root": "masks"}, baseline={"model": "saved"})
    assert list(together.query("model == 'mini'")["delta_pq"]) == pytest.approx(list(ours["pq"] - 100))
    assert list(noiseknob.report(together.attrs["folder"])["delta_pq"]) == list(together["delta_pq"])


def test_a_baseline_that_fits_no_point_is_refused_before_sampling(run):
    run("-m", "schedule.lam=1,1.3", "--baseline", "schedule.lam=1.1", ok=False).refused("lam=1.1")
    assert run("-m", "schedule.lam=1,1.3", "--baseline", "schedule.lam=1.3").column("delta_pq")[1] == 0


def test_a_panoptic_json_pairs_by_name_or_else_by_image_id(run, cli):
    write_coco(Path("coco"))
    data = ["dataset=coco", "dataset.root=coco"]
    sampled = run(*data)
    assert cli("export", sampled.folder).status == 0
    path = sampled.folder / "export" / sampled.rows[0]["point"] / "predictions.json"
    assert run(*data, "model=saved", f"model.root={path}").counts == sampled.counts

    def keep_only_ids(document):
        del document["images"]
        for entry in document["annotations"]:
            (path.with_suffix("") / entry["file_name"]).rename(path.with_suffix("") / f"p{entry['file_name']}")
            entry["file_name"] = f"p{entry['file_name']}"

    edit_json(path, keep_only_ids)
    assert run(*data, "model=saved", f"model.root={path}").counts == sampled.counts
    edit_json(path, lambda document: document["annotations"].pop())
    assert "no prediction for 2.png" in run(*data, "model=saved", f"model.root={path}", ok=False).err


def test_saved_depth_is_scored(run):
    for folder in ("data/images", "data/depth", "made"):
        Path(folder).mkdir(parents=True)
    depth = np.linspace(1, 5, 48).reshape(6, 8)
    Image.new("RGB", (8, 6)).save("data/images/a.jpg")
    np.save("data/depth/a.npy", depth)
    np.save("made/a_pred.npy", depth / 7 + 3)
    data = ["dataset=depth_folder", "dataset.root=data", "evaluator=depth", "model=saved", "model.root=made"]
    run(*data, ok=False).refused("model.gives=depth")
    assert run(*data, "model.gives=depth").column("abs_rel") == [pytest.approx(0, abs=1e-3)]


def test_a_missing_or_resized_mask_is_refused_before_any_model_samples(run, data):
    both = ["-m", *SAVED, "model=mini,saved"]
    Image.new("L", (10, 20)).save("masks/3.png")
    run(*both, ok=False).refused("masks/3.png", "10×20", "64×56")
    Path("masks/3.png").unlink()
    run(*both, ok=False).refused("masks/3.png", "missing")
    run(*both, "model.root=nowhere", ok=False).refused("model.root", "nowhere")
    run(*SAVED, "dataset.limit=2", "evaluator=consistency", "dataset.haze=0.1", ok=False).refused("haze")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("3.png\n1.png\n", "utf-8"), (" 1 \r\n\r\n3\r\n1", "utf-16"), ("./1.png\n3.png", "utf-8-sig")],
)
def test_a_subset_takes_the_listed_items(run, data, text, encoding):
    Path("test.txt").write_bytes(text.encode(encoding))
    Path("masks/0.png").unlink()
    assert [row["id"] for row in run(*SAVED, "dataset.subset=test.txt").scores()] == ["1.png", "3.png"]
    assert [row["id"] for row in run(*SAVED, "dataset.subset=test.txt", "dataset.limit=1").scores()] == ["1.png"]


def test_a_subset_shares_samples_and_a_wrong_id_is_refused(run, data):
    Path("test.txt").write_text("1.png\n\n9.png\n")
    run(*DATA, "dataset.subset=test.txt", ok=False).refused("dataset.subset", "line 3", "9.png")
    run(*DATA, "dataset.subset=other.txt", ok=False).refused("dataset.subset", "other.txt")
    Path("test.txt").write_text("\n")
    run(*DATA, "dataset.subset=test.txt", ok=False).refused("dataset.subset", "empty")
    Path("test.txt").write_text("2.png")
    assert run(*DATA).scores()[2]["tp"] == (part := run(*DATA, "dataset.subset=test.txt")).scores()[0]["tp"]
    assert part.work("sampled") == 0


def test_a_users_data_set_keeps_its_own_argument_subset():
    class Own:
        provides = {"image"}

        def __init__(self, subset: str):
            self.subset = subset

        def ids(self):
            return [self.subset]

        def input(self, id_):
            return scene(0)[0]

    settings = {"dataset": Own, "dataset.subset": "val", "model": "mini", "evaluator": "none", "sampler.steps": 1}
    table = noiseknob.sweep(settings | {"logger": "none", "runtime.threads": 1})
    assert list(noiseknob.load_items(table.attrs["folder"])["id"]) == ["val"]


def test_items_and_predictions_load_by_id(run, data):
    result = run("-m", *DATA, "schedule.lam=1,1.3")
    items = noiseknob.load_items(result.folder)
    assert list(items["id"]) == ["0.png", "1.png", "2.png", "3.png"] * 2
    assert list(items.groupby("schedule.lam")["tp"].sum()) == result.column("tp")
    assert list(items["pq"]) == pytest.approx(list(100 * items.eval("iou_sum / (tp + fp / 2 + fn / 2)")))
    masks = noiseknob.load_predictions(result.folder, items["point"].iloc[-1])
    assert (list(masks), "9.png" in masks) == (["0.png", "1.png", "2.png", "3.png"], False)
    alone = noiseknob.predict("data/images/2.png", {"model": "mini", "sampler.steps": 4, "schedule.lam": 1.3})
    assert np.array_equal(masks["2.png"], alone)
    with pytest.raises(noiseknob.UserError, match="column `point`"):
        noiseknob.load_predictions(result.folder, 0)


@pytest.mark.parametrize("factor", [1, 1000, 1_000_000])
def test_id_maps_of_any_integer_type_are_pngs_and_keep_their_type(factor):
    class Wide:
        takes, gives, is_pipeline = "image", "segments", True

        def load(self, device, dtype):
            return self

        def generate(self, inputs, generators, schedule, sampler):
            return [np.arange(12).reshape(3, 4) * factor for _ in inputs]

    table = noiseknob.sweep({"model": Wide, "dataset.limit": 1, "evaluator": "none", "logger": "none"})
    (ids,) = noiseknob.load_predictions(table.attrs["folder"], table["point"][0]).values()
    assert (ids.dtype, ids.tolist()) == (np.int64, (np.arange(12).reshape(3, 4) * factor).tolist())
    point = Path(table.attrs["folder"], "points", table["point"][0])
    name = json.loads((point / "scores.jsonl").read_text())["file"]
    assert name.endswith(".png")
    with zipfile.ZipFile(point / "predictions.zip") as archive:
        assert np.array_equal(read_ids(Path(archive.extract(name))), ids)
