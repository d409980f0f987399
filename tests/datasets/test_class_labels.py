"""Each form of labels, read as class maps."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import edit_json, scene, write_coco
from test_labelling_tools import VOC_COLOURS, packed_grey, stripes, voc, write_labels

from noiseknob.datasets.ade20k import ade20k
from noiseknob.datasets.coco import coco
from noiseknob.datasets.folder import folder


def classes(root, **options):
    data = folder(Path(root).absolute(), truth_kind="classes", **options)
    return data, [data.truth(id_) for id_ in sorted(data.ids())]


@pytest.mark.parametrize(
    "save",
    [
        lambda ids: Image.fromarray(ids.astype(np.uint8)),
        lambda ids: Image.fromarray(ids.astype(np.uint16)),
        lambda ids: Image.fromarray(ids.astype(np.uint8)).convert("RGB"),
        lambda ids: Image.fromarray(ids.astype(np.uint8)).convert("RGBA"),
        lambda ids: Image.fromarray(VOC_COLOURS[ids]),
        voc,
        packed_grey,
    ],
)
def test_values_are_class_ids_and_255_is_void(tmp_path, save):
    _, truths = classes(write_labels(tmp_path, [stripes(0, 3, 255), stripes(2, 1, 2)], save))
    assert [truth.tolist() for truth in truths] == [stripes(0, 3, -1).tolist(), stripes(2, 1, 2).tolist()]


def test_a_colour_of_vocs_palette_that_is_grey_keeps_its_class(tmp_path):
    colours = VOC_COLOURS.copy()
    colours[7] = 128
    _, truths = classes(
        write_labels(tmp_path, [stripes(0, 7), stripes(0, 1)], lambda ids: Image.fromarray(colours[ids]))
    )
    assert truths[0].tolist() == stripes(0, 7).tolist()


def test_voc_gives_its_class_pngs_and_not_its_objects(tmp_path):
    for name, value in (("JPEGImages/a.jpg", 0), ("SegmentationObject/a.png", 1), ("SegmentationClass/a.png", 3)):
        (tmp_path / name).parent.mkdir()
        Image.new("L", (8, 8), value).save(tmp_path / name)
    assert classes(tmp_path)[1][0].max() == 3


def test_a_panoptic_json_numbers_its_categories_by_id(tmp_path):
    def renumber(document):
        document["categories"] = [{"id": 92, "name": "sky", "isthing": 0}, {"id": 8, "name": "car", "isthing": 1}]
        for segment in (segment for entry in document["annotations"] for segment in entry["segments_info"]):
            segment.update(category_id={1: 8, 2: 92}[segment["category_id"]], iscrowd=1)

    edit_json(write_coco(tmp_path) / "annotations/panoptic_val2017.json", renumber)
    data = coco(tmp_path, truth_kind="classes")
    assert data.class_names == ["car", "sky"]
    assert np.array_equal(data.truth("1.png"), scene(1)[1] <= 3)


@pytest.mark.parametrize(("used", "names"), [(1, ["background", "cell"]), (0, ["background", "all", "cell"])])
def test_an_instance_json_has_a_background_and_keeps_empty_images(tmp_path, used, names):
    for name in "ab":
        Image.new("RGB", (8, 6)).save(tmp_path / f"{name}.png")
    document = {
        "images": [{"id": n, "file_name": f"{name}.png", "width": 8, "height": 6} for n, name in enumerate("ab")],
        "categories": [{"id": 0, "name": "all"}, {"id": 1, "name": "cell"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": used, "segmentation": [[0, 0, 4, 0, 4, 6, 0, 6]]}],
    }
    (tmp_path / "annotations.json").write_text(json.dumps(document))
    data, (first, second) = classes(tmp_path)
    assert data.class_names == names
    assert (first.tolist(), second.max()) == ([[1, 1, 1, 1, 0, 0, 0, 0]] * 6, 0)


def test_cityscapes_gives_its_19_classes(tmp_path):
    for name in ("leftImg8bit/val/ulm", "gtFine/val/ulm"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGB", (32, 8)).save(tmp_path / "leftImg8bit/val/ulm/ulm_1_leftImg8bit.png")
    ids = stripes(7, 4, 26001, 26).astype(np.uint16)
    Image.fromarray(ids).save(tmp_path / "gtFine/val/ulm/ulm_1_gtFine_instanceIds.png")
    data, (truth,) = classes(tmp_path)
    assert (len(data.class_names), data.class_names[13]) == (19, "car")
    assert truth.tolist() == stripes(0, -1, 13, 13).tolist()


def test_ade20k_gives_its_150_classes_without_the_instance_archive(tmp_path):
    for name, ids in (
        ("images/validation/a.jpg", stripes(0, 0, 0)),
        ("annotations/validation/a.png", stripes(0, 1, 150)),
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(ids.astype(np.uint8)).save(tmp_path / name)
    data = ade20k(tmp_path, truth_kind="classes")
    assert (len(data.class_names), data.class_names[1]) == (150, "building")
    assert data.truth("a.jpg").tolist() == stripes(-1, 0, 149).tolist()


def test_cocos_own_class_maps_score_100_against_it(run, reference, no_page):
    data = coco(reference / "coco_photos", truth_kind="classes")
    Path("saved").mkdir()
    for id_ in sorted(data.ids())[:6]:
        Image.fromarray(data.truth(id_).astype(np.uint8)).save(Path("saved", id_).with_suffix(".png"))
    settings = ["dataset=coco", f"dataset.root={reference}/coco_photos", "evaluator=semantic"]
    result = run(*settings, "model=saved", "model.root=saved", "model.gives=classes")
    assert result.column("miou") == result.column("boundary_iou") == [100]
    rows = (result.folder / "classes.csv").read_text().splitlines()
    assert (len(rows), rows[1].partition(",")[0]) == (1 + 133, "person")
    assert (
        "has 133"
        in run(*settings, "evaluator.classes=2", "model=saved", "model.root=saved", "model.gives=classes", ok=False).err
    )
