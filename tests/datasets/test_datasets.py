"""Files as users save them give the same result as clean ones, or a message."""

import json
import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask
from samples import ROWS, edit_json, resave, scene, write_coco, write_folder

from noiseknob.datasets.ade20k import ade20k
from noiseknob.datasets.folder import folder
from noiseknob.datasets.haze import add_haze
from noiseknob.datasets.images import ids_to_image, read_image

pytestmark = pytest.mark.usefixtures("no_page")
JSON, PNGS = "annotations/panoptic_val2017.json", "annotations/panoptic_val2017"


def segments(document):
    return [segment for annotation in document["annotations"] for segment in annotation["segments_info"]]


def string_ids(document):
    for entry in [*document["images"], *document["categories"], *segments(document)]:
        entry["id"] = str(entry["id"])
    for annotation in document["annotations"]:
        annotation["image_id"] = str(annotation["image_id"])


def category_0(document):
    for entry, key in [*((s, "category_id") for s in segments(document)), *((c, "id") for c in document["categories"])]:
        entry[key] -= 1


def upper_case(folder):
    for path in list(folder.iterdir()):
        path.rename(path.with_suffix(path.suffix.upper()))


def strays(root):
    for parent in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt", "__MACOSX/0.png"):
            (parent / name).parent.mkdir(exist_ok=True)
            (parent / name).write_text("stray")


def palette(image):
    colours, index = np.unique(np.asarray(image.convert("RGB")).reshape(-1, 3), axis=0, return_inverse=True)
    result = Image.fromarray(index.reshape(image.height, image.width).astype(np.uint8))
    result.putpalette(colours.tobytes())
    return result


COCO_FORMS = {
    "detectron2": lambda root: (root / PNGS).rename(root / "panoptic_val2017"),
    "mmdet": lambda root: (root / "annotations/instances_val2017.json").write_text("{}"),
    "string ids": lambda root: edit_json(root / JSON, string_ids),
    "float ids": lambda root: edit_json(
        root / JSON, lambda d: [a.update(image_id=float(a["image_id"])) for a in d["annotations"]]
    ),
    "category 0": lambda root: edit_json(root / JSON, category_0),
    "any order": lambda root: edit_json(root / JSON, lambda d: d["annotations"].reverse()),
    "wrong areas": lambda root: edit_json(root / JSON, lambda d: [s.update(area=1) for s in segments(d)]),
    "byte-order mark": lambda root: (root / JSON).write_text((root / JSON).read_text(), "utf-8-sig"),
    "RGBA labels": lambda root: resave(root / PNGS, lambda image: image.convert("RGBA")),
    "palette labels": lambda root: resave(root / PNGS, palette),
    "transparent void": lambda root: [
        Image.open(png).save(png, transparency=(0, 0, 0)) for png in (root / PNGS).iterdir()
    ],
    "upper-case extensions": lambda root: [upper_case(root / name) for name in ("val2017", PNGS)],
    "stray files": strays,
}
FOLDER_FORMS = {
    "a link to the folder above": lambda root: (root / "images/all").symlink_to(root),
    "RGBA photos": lambda root: resave(root / "images", lambda image: image.convert("RGBA")),
    "RGB labels": lambda root: resave(root / "labels", lambda image: ids_to_image(np.asarray(image, np.uint32) * 999)),
    "RGBA labels": lambda root: resave(root / "labels", lambda image: image.convert("RGBA")),
    "16-bit labels": lambda root: resave(
        root / "labels", lambda image: Image.fromarray(np.asarray(image, np.uint16) * 256)
    ),
    "palette labels": lambda root: resave(root / "labels", lambda image: image.convert("P")),
    "upper-case extensions": lambda root: upper_case(root / "labels"),
    "stray files": strays,
}


@pytest.mark.parametrize(("kind", "form"), [*(("coco", f) for f in COCO_FORMS), *(("folder", f) for f in FOLDER_FORMS)])
def test_saved_forms_give_the_clean_result(run, tmp_path, kind, form):
    write, forms = (write_coco, COCO_FORMS) if kind == "coco" else (write_folder, FOLDER_FORMS)
    clean = run(f"dataset={kind}", f"dataset.root={write(tmp_path / 'clean')}", "schedule.lam=1.1")
    root = write(tmp_path / "mes photos (été), 写真")
    forms[form](root)
    saved = run(f"dataset={kind}", f"dataset.root={root}", "schedule.lam=1.1")
    assert saved.counts == clean.counts
    assert saved.column("pq") == pytest.approx(clean.column("pq"))
    assert clean.column("pq")[0] > 20


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.png", lambda grey: grey),
        ("grey.tif", lambda grey: grey.convert("LA")),
        ("cmyk.tif", lambda grey: grey.convert("RGB").convert("CMYK")),
        ("cmyk.jpg", lambda grey: grey.convert("RGB").convert("CMYK")),
        ("palette.png", palette),
        ("16-bit.png", lambda grey: Image.fromarray(np.asarray(grey, np.uint16) * 257)),
    ],
)
def test_image_modes_give_the_same_pixels(tmp_path, name, save):
    grey = Image.fromarray(scene(0)[0]).convert("L")
    save(grey).save(tmp_path / name, **{"quality": 100} if name.endswith("jpg") else {})
    difference = read_image(tmp_path / name).astype(int) - np.asarray(grey)[..., None]
    assert difference.shape == (ROWS, 64, 3)
    assert np.abs(difference).max() <= 2 * name.endswith("jpg")


def test_phone_images_are_rotated_upright_unless_they_have_labels(run, tmp_path):
    root, exif = write_folder(tmp_path / "data", 1), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(scene(0)[0]).save(root / "images/0.png", exif=exif)
    assert np.array_equal(folder(root).input("0.png"), scene(0)[0])
    shutil.rmtree(root / "labels")
    (root / "images/0.png").rename(root / "images/Café 1.PNG")
    assert np.array_equal(folder(root).input("Café 1.PNG"), np.rot90(scene(0)[0], -1))
    result = run("dataset=folder", "dataset.root=data", "evaluator=none")
    with zipfile.ZipFile(result.point() / "predictions.zip") as archive:
        assert Image.open(archive.open(result.scores()[0]["file"])).size == (ROWS, 64)


def huge_png(path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0)
    content = path.read_bytes()
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda root: (root / "val2017/2.png").unlink(), ["val2017/2.png", "missing", "noiseknob download coco"]),
        (lambda root: (root / PNGS / "2.png").unlink(), [f"{PNGS}/2.png", "missing"]),
        (
            lambda root: resave(root / PNGS, lambda image: image.resize((32, 32), 0)),
            [f"{PNGS}/0.png", "32×32", "64×56"],
        ),
        (
            lambda root: edit_json(root / JSON, lambda d: d["annotations"][2]["segments_info"].pop()),
            ["2.png", JSON, "lacks"],
        ),
        (
            lambda root: edit_json(root / JSON, lambda d: d["images"][1].update(id=100)),
            [JSON, "duplicate image id 100"],
        ),
        (
            lambda root: edit_json(root / JSON, lambda d: d["annotations"].append(d["annotations"][0])),
            [JSON, "duplicate"],
        ),
        (lambda root: edit_json(root / JSON, lambda d: segments(d)[1].update(id=70_001)), [JSON, "duplicate segment"]),
        (lambda root: (p := root / "val2017/2.png").write_bytes(p.read_bytes()[:3000]), ["val2017/2.png", "cut off"]),
        (lambda root: huge_png(root / "val2017/2.png"), ["val2017/2.png", "80,000,000 pixels"]),
        (lambda root: edit_json(root / JSON, lambda d: d.pop("images")), [JSON, "images"]),
    ],
)
def test_bad_files_are_named_before_any_sampling(run, tmp_path, damage, words):
    damage(write_coco(tmp_path / "coco"))
    run("dataset=coco", "dataset.root=coco", "runtime.batch_size=1", ok=False).refused(*words)


def test_folders_that_cannot_be_scored_are_named(run, tmp_path):
    (tmp_path / "data").mkdir()
    strays(tmp_path / "data")
    run("dataset=folder", "dataset.root=data", "evaluator=none", ok=False).refused(tmp_path / "data", "empty")
    write_folder(tmp_path / "data")
    run("dataset=folder", "dataset.root=data/images", ok=False).refused("evaluator=none")
    (tmp_path / "data/labels/1.png").unlink()
    run("dataset=folder", "dataset.root=data", ok=False).refused("labels/1.png", "missing")


def test_images_with_only_crowds_are_left_out_and_limit_goes_by_name(run, tmp_path):
    root = write_coco(tmp_path / "coco", 4)
    edit_json(root / JSON, lambda d: [s.update(iscrowd=1) for s in d["annotations"][1]["segments_info"]])
    result = run("dataset=coco", "dataset.root=coco", "dataset.limit=2")
    assert [row["id"] for row in result.scores()] == ["0.png", "2.png"]
    assert "Left out" in result.out


def test_instance_json_is_painted_largest_first(run, tmp_path):
    root = write_folder(tmp_path / "data", 1)
    shutil.rmtree(root / "labels")
    small, crowd = np.zeros((2, ROWS, 64), np.uint8)
    small[12:16, 12:18], crowd[:, 63] = 1, 1
    rle = mask.encode(np.asfortranarray(small))
    shapes = [
        {"segmentation": rle | {"counts": rle["counts"].decode()}, "area": 9999},
        {"segmentation": [[10, 10, 40, 10, 40, 30, 10, 30], [1, 2]], "area": 1},
        {"segmentation": {"size": [ROWS, 64], "counts": [63 * ROWS, ROWS]}, "iscrowd": 1},
    ]
    annotations = [{"id": number, "image_id": 0, "category_id": 0, **shape} for number, shape in enumerate(shapes)]
    images = [{"id": 0, "file_name": "0.png", "height": ROWS, "width": 64}]
    (root / "annotations.json").write_text(json.dumps({"images": images, "annotations": annotations}))

    truth, expected = folder(root, crowds="ignore").truth("0.png"), np.zeros((ROWS, 64))
    expected[10:30, 10:40], expected[crowd == 1], expected[small == 1] = 1, 2, 3
    assert np.array_equal(truth.ids, expected)
    assert [s.crowd for s in truth.segments.values()] == [False, True, False]
    result = run("dataset=folder", "dataset.root=data", "dataset.crowds=ignore")
    assert result.column("tp")[0] + result.column("fn")[0] == 2


@pytest.fixture
def challenge(reference, tmp_path):
    """The real ADE20K files, with an instance for each class of things but the first."""
    root = tmp_path / "ade/ADEChallengeData2016"
    for name in ("images/validation", "annotations/validation", "annotations_instance/validation"):
        (root / name).mkdir(parents=True)
        for path in (reference / "ade20k/ADEChallengeData2016" / name).glob("*"):
            shutil.copyfile(path, root / name / path.name)
    classes = json.loads((reference / "ade20k/categories.json").read_text())["categories"]
    things, expected = {c["semantic_png_value"]: c["instance_png_red"] for c in classes if c["isthing"]}, {}
    for path in (root / "annotations/validation").iterdir():
        semantic = np.asarray(Image.open(path))
        instances, masks = np.zeros((*semantic.shape, 3), np.uint8), []
        masks += [semantic == value for value in np.unique(semantic) if value and value not in things]
        for number, value in enumerate([v for v in np.unique(semantic) if v in things][1:], start=1):
            instances[semantic == value] = things[value], number, 0
            masks.append(semantic == value)
        Image.fromarray(instances).save(root / "annotations_instance/validation" / path.name)
        expected[f"{path.stem}.jpg"] = masks
    return root, expected


@pytest.mark.slow
def test_ade20k_forms_agree(run, tiny, challenge):
    root, expected = challenge
    archives = ade20k(root.parent)
    settings = ["experiment=table6", *tiny, f"dataset.root={root.parent}", "sampler.steps=1"]
    scored = run(*settings)
    (root / "ade20k_panoptic_val").mkdir()
    document = {"images": [], "annotations": []}
    for name, masks in expected.items():
        truth = archives.truth(name)
        assert all(np.array_equal(truth.ids == id_, m) for id_, m in zip(truth.segments, masks, strict=True))
        assert np.array_equal(truth.ids != 0, np.any(masks, 0))
        ids_to_image(truth.ids.astype(np.uint32) * 9973).save(root / f"ade20k_panoptic_val/{name[:-4]}.png")
        listed = [{"id": id_ * 9973, "category_id": 0, "iscrowd": 0} for id_ in truth.segments]
        document["images"].append({"id": name[:-4], "file_name": name})
        document["annotations"].append(
            {"image_id": name[:-4], "file_name": f"{name[:-4]}.png", "segments_info": listed}
        )
    (root / "ade20k_panoptic_val.json").write_text(json.dumps(document))
    shutil.rmtree(root / "annotations_instance")
    converted = run(*settings)
    assert converted.counts == scored.counts
    assert "converted" in converted.out
    assert converted.work("sampled") == 0


def test_ade20k_keeps_the_first_128_instances(challenge):
    root, _ = challenge
    png = root / "annotations_instance/validation/ADE_val_00000001.png"
    instances = np.zeros_like(np.asarray(Image.open(png)))
    instances[0, :200, 1] = np.arange(200, 0, -1)
    Image.fromarray(instances).save(png)
    truth = ade20k(root).truth("ADE_val_00000001.jpg")
    things = sum(segment.thing for segment in truth.segments.values())
    assert len(truth.segments) == 128 > things > 100
    assert np.array_equal(truth.ids[0, :200] != 0, np.arange(200, 0, -1) <= things)


def test_ade20k_2021_and_a_root_without_instances(run, reference):
    data = ade20k(reference / "ade20k/ADE20K_2021_17_01")
    assert [len(data.truth(id_).segments) for id_ in data.ids()] == [24]
    run("dataset=ade20k", f"dataset.root={reference}/ade20k/ADEChallengeData2016", ok=False).refused(
        "annotations_instance"
    )


def test_haze_matches_the_reference(reference):
    for case in json.loads((reference / "haze.json").read_text())["cases"]:
        picture = np.tile(np.uint8(case["input"]), (case["rows"], case["cols"], 1))
        assert add_haze(picture, case["beta"])[case["row"], case["col"]].tolist() == case["output"]


def test_haze_0_and_consistency_reuse_samples(run, tmp_path):
    root = f"dataset.root={write_coco(tmp_path / 'coco')}"
    clean = run("dataset=coco", root)
    assert run("dataset=hazy_coco", root, "dataset.haze=0").work("sampled") == 0
    hazy = run("dataset=hazy_coco", root)
    assert hazy.work("sampled") == 3
    assert hazy.column("pq") != clean.column("pq")
    both = run("-m", "dataset=folder", "dataset.root=coco/val2017", "evaluator=consistency", "dataset.haze=0,0.1")
    assert [both.column(name)[0] for name in ("miou", "dice", "pooled_iou", "pooled_dice")] == [1, 1, 1, 1]
    assert 0 < both.column("miou")[1] < both.column("dice")[1] < 1
    assert run("dataset=hazy_coco", root, "evaluator=consistency").work("sampled") == 0


def test_consistency_ignores_which_id_a_segment_has():
    from noiseknob.tasks.evaluator import Case
    from noiseknob.tasks.segmentation.agreement import SegmentConsistency

    clean, hazy = np.uint8([[1, 1, 1, 1, 2, 2, 0, 0]]), np.uint8([[7, 7, 7, 1, 1, 1, 0, 3]])
    row = SegmentConsistency().score(Case("", hazy, clean, None, None, None))
    values = [
        metric.value({key: np.array([value]) for key, value in row.items()}) for metric in SegmentConsistency.metrics
    ]
    assert values == pytest.approx([(2 * 3 / 4 + 2 * 2 / 3) / 5, (2 * 6 / 7 + 2 * 4 / 5) / 5, 6 / 7, 12 / 13])
