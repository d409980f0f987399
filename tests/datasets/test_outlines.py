"""YOLO, labelme, SA-1B, Roboflow and LVIS; patterns; and what is said when no labels are found."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask

from noiseknob.datasets.folder import folder
from noiseknob.errors import UserError

pytestmark = pytest.mark.usefixtures("no_page")
BOXES = [(2, 4, 22, 16), (10, 6, 14, 10), (30, 0, 40, 20)]  # Left, top, right and bottom. The second lies in the first.
EXPECTED = np.zeros((20, 40), int)
for number, (left, top, right, bottom) in enumerate(BOXES, start=1):
    EXPECTED[top:bottom, left:right] = number


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def write(name, content=None):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 40, 3), dtype=np.uint8)).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def read(**options):
    data = folder(Path.cwd(), **{k: Path(v).absolute() if k in ("images", "labels") else v for k, v in options.items()})
    data.check(data.ids())
    return data


def same_segments(truth, expected=EXPECTED):
    pairs = set(zip(truth.ids.flat, expected.flat, strict=True))
    return len(pairs) == len(np.unique(expected)) == len(truth.segments) + 1 and (0, 0) in pairs


def yolo(end="", newline="\n"):
    lines = [" ".join(f"{v:.6g}" for v in np.ravel(np.divide(corners(*box), (40, 20)))) for box in BOXES]
    return "".join(f"{number} {line}{end}{newline}" for number, line in enumerate(lines))


@pytest.mark.parametrize(
    "text", [yolo(), "\ufeff" + yolo(" ", "\r\n\r\n"), yolo(" 0.93"), yolo() + "0 0.5 0.5 0.1 0.1"]
)
def test_yolo(text):
    write("images/val/a.jpg")
    write("images/val/empty.jpg")
    write("labels/val/a.txt", text)
    write("labels/classes.txt", "cat\ndog\nfox")
    data = read()
    assert same_segments(data.truth("val/a.jpg"))
    assert data.truth("val/empty.jpg").segments == {}
    assert same_segments(read(images="images/val").truth("a.jpg"))
    write("data.yaml", "names:\n  0: cat\n  1: dog\n  2: fox")
    data = read(truth_kind="classes")
    assert data.class_names == ["background", "cat", "dog", "fox"]
    assert np.array_equal(data.truth("val/a.jpg"), EXPECTED)


@pytest.mark.parametrize(
    ("text", "words"),
    [("0 0.5 0.5 0.1 0.1", "only boxes"), ("0 2 4 22 4 22 16", "line 1.*0 to 1"), (f"{yolo()}cat 1 1", "line 4")],
)
def test_bad_yolo_files_are_named(text, words):
    write("images/a.jpg")
    write("labels/a.txt", text)
    with pytest.raises(UserError, match=rf"a\.txt.*{words}"):
        read().truth("a.jpg")


def test_outlines_lie_on_the_upright_image():
    exif = Image.Exif()
    exif[274] = 6
    write("labels/a.txt", yolo())
    Path("images").mkdir()
    Image.new("RGB", (20, 40)).save("images/a.jpg", exif=exif)
    data = read()
    assert same_segments(data.truth("a.jpg"))
    assert data.input("a.jpg").shape == (20, 40, 3)


def test_labelme_with_each_kind_of_shape():
    png = io.BytesIO()
    Image.new("1", (4, 4), 1).save(png, "PNG")
    shapes = [
        {"label": "cat", "shape_type": "rectangle", "points": [[22, 16], [2, 4]], "group_id": None},
        {
            "label": "dog",
            "shape_type": "mask",
            "points": [[10, 6], [13, 9]],
            "mask": base64.b64encode(png.getvalue()).decode(),
        },
        {"label": "fox", "points": corners(30, 0, 40, 9), "group_id": 0},
        {"label": "fox", "shape_type": "polygon", "points": corners(30, 9, 40, 20), "group_id": 0},
        {"label": "fox", "shape_type": "linestrip", "points": corners(0, 0, 9, 9)},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[0, 18], [2, 20]]},
    ]
    circle = {"label": "cat", "shape_type": "circle", "points": [[20, 10], [20, 2]]}
    for name, found in (("a", shapes), ("sub/b", [circle]), ("unlabelled", None)):
        write(f"{name}.jpg")
        if found:
            write(f"{name}.json", {"shapes": found, "imagePath": "..\\old.jpg", "imageHeight": 20, "imageWidth": 40})
    data = read()
    assert sorted(data.ids()) == sorted(read(labels=".").ids()) == ["a.jpg", "sub/b.jpg"]
    assert same_segments(data.truth("a.jpg"))
    assert (data.truth("sub/b.jpg").ids > 0).sum() == pytest.approx(np.pi * 64, rel=0.05)
    classes = read(truth_kind="classes").truth("a.jpg")
    assert (classes[18:, :2] == -1).all()
    assert np.array_equal(classes.clip(0), EXPECTED)


def test_sa1b():
    masks = [np.isin(EXPECTED, ids) for ids in ([2], [1, 2], [3])]
    rles = [mask.encode(np.asfortranarray(each, np.uint8)) for each in masks]
    entries = [{"id": n, "segmentation": rle | {"counts": rle["counts"].decode()}} for n, rle in enumerate(rles)]
    write("sa_1.jpg")
    write("sa_1.json", {"image": {"image_id": 1, "width": 40, "height": 20}, "annotations": entries})
    assert same_segments(read().truth("sa_1.jpg"))


def coco_json(**image):
    entries = [
        {"id": n, "image_id": 7, "category_id": 1, "segmentation": [np.ravel(corners(*box)).tolist()]}
        for n, box in enumerate(BOXES)
    ]
    return {"images": [{"id": 7, "width": 40, "height": 20, **image}], "annotations": entries}


def test_roboflow_and_lvis():
    write("val2017/7.jpg")
    write("train2017/7.jpg")
    write("lvis.json", coco_json(coco_url="http://images.cocodataset.org/val2017/7.jpg"))
    assert same_segments(read(labels="lvis.json").truth("val2017/7.jpg"))
    assert same_segments(read(labels="lvis.json", images="val2017").truth("7.jpg"))
    write("val2017/_annotations.coco.json", coco_json(file_name="7.jpg"))
    assert same_segments(folder(Path("val2017").absolute()).truth("7.jpg"))


def test_labels_that_were_not_read_before_change_no_run_without_them(run):
    for name in "ab":
        write(f"data/{name}.jpg")
    unlabelled = ["dataset=folder", "dataset.root=data", "evaluator=none"]
    run(*unlabelled)
    write("data/a.json", {"shapes": [{"label": "cat", "points": corners(*BOXES[0])}]})
    assert run(*unlabelled[:2]).work("sampled") == 0
    write("data/_annotations.coco.json", coco_json(file_name="a.jpg"))
    again = run(*unlabelled)
    assert (again.column("items"), again.work("sampled")) == ([2], 0)


@pytest.mark.parametrize(
    ("image", "label", "images", "labels"),
    [
        ("x/d1_image_5_cam2.jpg", "y/d1_ids_5_cam2.png", "x/*_image_*", "y/*_ids_*"),
        ("t07.png", "man_seg07.png", "t*.png", "man_seg*.png"),
        ("p1/scan.png", "p1/drawn.png", "*/scan.png", "*/drawn.png"),
        ("images/a (1).jpg", "masks/mask [a (1)].png", None, "masks/mask [*].png"),
    ],
)
def test_files_pair_when_their_stars_match_the_same_text(image, label, images, labels):
    write(image)
    Path(label).parent.mkdir(exist_ok=True)
    Image.fromarray(EXPECTED.astype(np.uint8)).save(label)
    data = read(labels=labels, **({"images": images} if images else {}))
    (id_,) = data.ids()
    assert same_segments(data.truth(id_))


def test_a_message_says_where_it_looked_what_it_saw_and_which_key_helps(run):
    data = ["dataset=folder", "dataset.root=data"]
    write("data/images/a.jpg")
    write("data/images/a.json", {"caption": "a cat"})
    write("data/drawn/a.xml", "<annotation/>")
    run(*data, ok=False).refused("labels/", "annotations.json", "drawn/", "dataset.labels")
    run(*data, "dataset.labels=data/drawn", ok=False).refused("data/drawn", "a.xml", "dataset.labels", "dataset.images")
    run(*data, "dataset.labels=data/*/*_x.png", ok=False).refused("2 `*`s", "dataset.images")
    run(*data, "dataset.images=data/*.tif", ok=False).refused("dataset.images", "images/")
