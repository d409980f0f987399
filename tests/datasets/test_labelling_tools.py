"""What labelling tools and published data sets write gives the truth of a clean file, or a question."""

import json
import pickle
import shutil

import kornia_rs
import numpy as np
import pytest
from PIL import Image, ImageFilter
from samples import ROWS, edit_json, resave, scene, write_coco, write_folder

from noiseknob.datasets.coco import coco
from noiseknob.datasets.folder import folder
from noiseknob.datasets.images import ids_to_image
from noiseknob.errors import UserError
from noiseknob.files import digest, digest_path

pytestmark = pytest.mark.usefixtures("no_page")
VOC_COLOURS = np.zeros((256, 3), np.uint8)
VOC_COLOURS[[1, 2, 3, 255]] = (128, 0, 0), (0, 128, 0), (128, 128, 0), (224, 224, 192)


def stripes(*values):
    return np.repeat(np.array([values] * 8), 8, 1)


def write_labels(root, maps, save=lambda ids: Image.fromarray(ids.astype(np.uint8))):
    for name in ("images", "labels"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for number, ids in enumerate(maps):
        Image.new("RGB", ids.shape[::-1]).save(root / f"images/{number}.png")
        save(ids).save(root / f"labels/{number}.png")
    return root


def segment_counts(data):
    data.check(data.ids())
    data = pickle.loads(pickle.dumps(data))  # A large export sends the data set to other processes.
    truths = [data.truth(id_) for id_ in sorted(data.ids())]
    assert all(set(truth.ids.flat) - {0} == set(truth.segments) for truth in truths)
    return [len(truth.segments) for truth in truths]


def voc(ids):
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(VOC_COLOURS.tobytes())
    return image


def packed_grey(ids):
    levels, index = np.unique(ids, return_inverse=True)
    image = Image.fromarray(index.astype(np.uint8))
    image.putpalette(levels.astype(np.uint8).repeat(3).tobytes())
    return image


@pytest.mark.parametrize(
    "save",
    [
        lambda ids: Image.fromarray(ids.astype(np.uint8)),
        lambda ids: Image.fromarray(ids.astype(np.uint8)).convert("RGBA"),
        lambda ids: Image.fromarray(ids.astype(np.uint16)),
        lambda ids: Image.fromarray(np.where(ids == 255, 65535, ids).astype(np.uint16)),
        voc,
        lambda ids: voc(ids).convert("RGB"),
        packed_grey,
    ],
)
def test_255_among_small_ids_is_void_in_every_image(tmp_path, save):
    data = folder(write_labels(tmp_path, [stripes(0, 255), stripes(0, 1, 255, 3), stripes(0, 2)], save))
    assert segment_counts(data) == [0, 2, 1]
    assert "void" in data.notes[0]
    assert segment_counts(folder(tmp_path, ignore="none")) == [1, 3, 1]
    assert folder(tmp_path, ignore="none").truth_key("1.png") != data.truth_key("1.png")


def test_255_is_a_segment_in_masks_colours_and_long_runs_of_ids(tmp_path):
    assert segment_counts(folder(write_labels(tmp_path / "masks", [stripes(0, 255), stripes(0, 0)]))) == [1, 0]
    colours = [stripes(0, 0xFFFFFF, 0xFF, 0xFF00), stripes(0, 0xFF)]
    assert segment_counts(folder(write_labels(tmp_path / "colours", colours, ids_to_image))) == [3, 1]
    write_labels(tmp_path / "cells", [stripes(*range(301))], lambda ids: Image.fromarray(ids.astype(np.uint16)))
    assert segment_counts(folder(tmp_path / "cells")) == [300]


@pytest.mark.parametrize("maps", [[stripes(0, 128), stripes(0, 128, 255)], [stripes(0, 1, 2), stripes(0, 255)]])
def test_any_other_255_is_asked_about_whatever_the_limit(run, tmp_path, maps):
    settings = ["dataset=folder", f"dataset.root={write_labels(tmp_path / 'data', maps)}"]
    run(*settings, "dataset.limit=1", ok=False).refused("labels/1.png", "dataset.ignore=255", "dataset.ignore=none")
    run(*settings, "dataset.ignore=white", ok=False).refused("dataset.ignore")
    result = run("-m", *settings, "dataset.ignore=255,none")
    assert [int(tp) + int(fn) for tp, _, fn in result.counts] == [2, 3]
    assert result.work("sampled") == 2


def test_files_beyond_the_survey_follow_its_outcome_or_are_asked_about(tmp_path, monkeypatch):
    monkeypatch.setattr("noiseknob.datasets.label_files._SURVEY_FILES", (1, 1))
    data = folder(write_labels(tmp_path / "ids", [stripes(0, 1), stripes(2, 255), stripes(200, 255)]))
    assert list(data.truth("1.png").segments) == [2]
    masks = folder(write_labels(tmp_path / "masks", [stripes(0, 255), stripes(0, 0), stripes(1, 255)]))
    for late in (data, masks):
        with pytest.raises(UserError, match=r"2\.png.*dataset\.ignore"):
            late.truth("2.png")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda image, path: image.resize((32, 28), 0).resize(image.size, Image.BILINEAR).save(path), "smoothed"),
        (lambda image, path: image.convert("L").filter(ImageFilter.GaussianBlur(1)).save(path), "smoothed"),
        (lambda image, path: image.save(path, "JPEG"), "JPEG"),
        (lambda image, path: [image.save(path, "JPEG", quality=95), Image.open(path).copy().save(path)], "smoothed"),
        (
            lambda image, path: Image.merge("LA", [Image.new("L", image.size), image.convert("1").convert("L")]).save(
                path
            ),
            "alpha",
        ),
    ],
)
def test_label_files_that_hold_no_ids_are_named(run, tmp_path, spoil, words):
    root = write_folder(tmp_path / "data")
    spoil(ids_to_image(scene(1)[1].astype(np.uint32) * 1_777_777), root / "labels/1.png")
    run("dataset=folder", "dataset.root=data", ok=False).refused("labels/1.png", words)


def test_specks_and_thin_lines_are_no_smoothing(tmp_path):
    ids = np.ones((40, 40), np.uint8)
    ids[2:20:2, 1:39], ids[30, 2:38:3] = np.arange(2, 11)[:, None], np.arange(11, 23)
    assert segment_counts(folder(write_labels(tmp_path, [ids]))) == [22]


def test_16_bit_colour_labels_are_read_or_named(tmp_path):
    ids, path = stripes(0, 1, 2, 3), write_labels(tmp_path, [stripes(0, 0, 0, 0)]) / "labels/0.png"

    def save(*factors):
        kornia_rs.io.write_image_png_u16(str(path), (ids[..., None] * factors).astype(np.uint16), "rgb")

    for factors in ((1, 1, 1), (1, 0, 7), (257, 514, 0), (256, 0, 0), (1000, 1000, 1000)):
        save(*factors)
        assert segment_counts(folder(tmp_path)) == [3]
    save(1, 1000, 0)
    with pytest.raises(UserError, match=r"0\.png has several channels of 16 bits"):
        segment_counts(folder(tmp_path))


def store_rotated(path, orientation):
    """Store an image as a phone does: rotated, with an EXIF tag that restores it."""
    exif, upright = Image.Exif(), np.asarray(Image.open(path))
    exif[0x0112] = orientation
    stored = upright[:, ::-1] if orientation == 2 else np.rot90(upright, {1: 0, 3: 2, 6: 1, 8: 3}[orientation])
    Image.fromarray(stored).save(path, exif=exif)


def test_one_image_that_fits_only_upright_rotates_them_all(run, tmp_path):
    root = write_folder(tmp_path / "data", 4)
    clean = run("dataset=folder", "dataset.root=data", "dataset.limit=3")
    for number, orientation in enumerate((3, 1, 2, 8)):
        store_rotated(root / f"images/{number}.png", orientation)
    rotated = run("dataset=folder", "dataset.root=data", "dataset.limit=3")
    assert rotated.column("pq") == clean.column("pq")
    assert "rotated upright" in rotated.out
    assert folder(root).input_key("1.png") == digest([1, digest_path(root / "images/1.png"), False])
    assert folder(root).input_key("0.png") != folder(root, exif="ignore").input_key("0.png")

    store_rotated(root / "images/1.png", 6)
    Image.fromarray(np.rot90(scene(1)[1])).save(root / "labels/1.png")
    with pytest.raises(UserError, match=r"3\.png.*dataset\.exif=apply"):
        segment_counts(folder(root))


def test_a_180_degree_rotation_is_asked_about_except_in_coco_itself(run, tmp_path):
    root = write_coco(tmp_path / "coco")
    store_rotated(root / "val2017/2.png", 3)
    own = ["dataset=coco", "dataset.root=coco", "dataset.annotations=coco/annotations/panoptic_val2017.json"]
    run(*own, "dataset.limit=1", ok=False).refused("2.png", "dataset.exif=apply", "dataset.exif=ignore")
    path, upright = root / "annotations/panoptic_val2017.json", scene(2)[0]
    assert np.array_equal(coco(root, annotations=path, exif="apply").input("2.png"), upright)
    edit_json(path, lambda d: d["images"][0].update(coco_url="http://images.cocodataset.org/val2017/0.jpg"))
    for data in (coco(root), folder(root / "val2017", path), folder(root / "val2017", exif="ignore")):
        assert np.array_equal(data.input("2.png"), np.rot90(upright, 2))


SQUARE = [8, 8, 24, 8, 24, 24, 8, 24]


def write_instances(root, shapes, names=("0.png",)):
    (root / "images").mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene(0)[0]).save(root / "images/0.png")
    images = [{"id": n, "file_name": name, "height": ROWS, "width": 64} for n, name in enumerate(names)]
    annotations = [{"image_id": n, "category_id": 1, **shape} for n in range(len(names)) for shape in shapes]
    (root / "annotations.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return root


def squares(count, crowds):
    corners = [[x, 2, x + 2, 2, x + 2, 9, x, 9] for x in range(0, 3 * count, 3)]
    return [{"segmentation": [corner], "iscrowd": int(n < crowds)} for n, corner in enumerate(corners)]


def test_over_a_tenth_of_crowds_is_asked_about(run, tmp_path):
    few = folder(write_instances(tmp_path / "few", squares(10, 1)))
    assert sum(segment.crowd for segment in few.truth("0.png").segments.values()) == 1
    assert "iscrowd" in few.notes[0]
    settings = ["dataset=folder", f"dataset.root={write_instances(tmp_path / 'many', squares(10, 2))}"]
    run(*settings, ok=False).refused("annotations.json", "iscrowd", "dataset.crowds=score")
    result = run("-m", *settings, "dataset.crowds=score,ignore")
    assert [int(tp) + int(fn) for tp, _, fn in result.counts] == [10, 8]


@pytest.mark.parametrize("shape", [SQUARE, [SQUARE, []], np.reshape(SQUARE, (4, 2)), np.reshape(SQUARE, (1, 4, 2))])
def test_polygons_are_read_in_any_brackets_and_boxes_are_skipped(tmp_path, shape):
    blanks = [{"segmentation": value} for value in ([], [[]], None, [[1, 1, 5, 5]], {"counts": [], "size": []})]
    blanks.append({"bbox": [1, 1, 4, 4], "iscrowd": 1})
    data = folder(write_instances(tmp_path, [*blanks, {"segmentation": np.asarray(shape, object).tolist()}]))
    assert np.array_equal(data.truth("0.png").ids, np.pad(np.ones((16, 16)), ((8, ROWS - 24), (8, 40))))
    assert "6 of the 7 annotations" in data.notes[0]
    with pytest.raises(UserError, match="no polygon or mask"):
        folder(write_instances(tmp_path, blanks))


@pytest.mark.parametrize(
    "name",
    [
        "images/0.png",
        "images\\1/0.png",
        "../../label-studio/data/media/upload/3/0.png",
        "C:\\Users\\me\\AppData\\Local\\label-studio\\media\\upload\\3\\0.png",
        "/data/upload/3/90fbb0c7-0.png",
        "/data/local-files/?d=my%20photos%5C0.png",
    ],
)
def test_file_names_as_label_studio_writes_them(tmp_path, name):
    data = folder(write_instances(tmp_path, squares(2, 0), [name]))
    assert data.ids() == ["0.png"]
    assert segment_counts(data) == [2]


def test_a_file_name_that_could_be_another_image_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"up/1/0\.png and up/2/0\.png"):
        folder(write_instances(tmp_path, squares(1, 0), ["up/1/0.png", "up/2/0.png"]))
    for name in ("a", "b"):
        (tmp_path / "images" / name).mkdir()
        shutil.copy(tmp_path / "images/0.png", tmp_path / f"images/{name}/1.png")
    with pytest.raises(UserError, match=r"a/1\.png or b/1\.png"):
        folder(write_instances(tmp_path, squares(1, 0), ["1.png"]))
    with pytest.raises(UserError, match=r"c/1\.png is missing"):
        segment_counts(folder(write_instances(tmp_path, squares(1, 0), ["c/1.png"])))


def rename(place, ending):
    for path in list(place.iterdir()):
        path.rename(place / f"{path.stem}{ending}")


@pytest.mark.parametrize(
    ("photo", "label"),
    [("", "_mask"), ("", "-Label"), ("", ".png"), ("", "seg"), ("_sat", "_mask"), ("_0000", ""), ("_img", "_gt_ids")],
)
def test_label_names_may_differ_by_a_suffix(tmp_path, photo, label):
    root = write_folder(tmp_path, 12)
    rename(root / "images", f"{photo}.png")
    rename(root / "labels", f"{label}.png")
    data = folder(root)
    assert all(np.array_equal(data.truth(f"{n}{photo}.png").ids, scene(n)[1]) for n in range(12))
    (root / f"labels/1{label}.png").unlink()
    with pytest.raises(UserError, match=f"labels/1{label}.png is missing"):
        segment_counts(folder(root))


def test_of_several_labels_for_each_image_the_user_names_one(run, tmp_path):
    root = write_folder(tmp_path / "data")
    clean = run("dataset=folder", "dataset.root=data")
    rename(root / "labels", "_ids.png")
    for number in range(3):
        shutil.copy(root / f"images/{number}.png", root / f"labels/{number}_view.png")
    with pytest.raises(UserError, match=r"\*_ids\.png, \*_view\.png.*dataset\.labels"):
        folder(root)
    assert run("dataset=folder", "dataset.root=data", "dataset.labels=data/labels/*_ids.png").counts == clean.counts


def test_cityscapes_is_read_as_its_own_converter_reads_it(tmp_path):
    ids, name = stripes(1, 7, 9, 24, 24_000, 26_001, 29_000, 23), "ulm/ulm_000003_000019"
    for split in ("val", "train"):
        for place in ("leftImg8bit", "gtFine"):
            (tmp_path / place / split / "ulm").mkdir(parents=True)
        Image.new("RGB", (64, 8)).save(tmp_path / f"leftImg8bit/{split}/{name}_leftImg8bit.png")
        for kind in ("color", "labelIds", "instanceIds"):
            values = ids if kind == "instanceIds" and split == "val" else stripes(*[26_000] * 8)
            Image.fromarray(values.astype(np.uint16)).save(tmp_path / f"gtFine/{split}/{name}_gtFine_{kind}.png")
    truth = folder(tmp_path).truth(f"{name}_leftImg8bit.png")
    assert np.array_equal(truth.ids, stripes(0, 7, 0, 24, 24_000, 26_001, 0, 23))
    kinds = {id_: (segment.thing, segment.crowd) for id_, segment in truth.segments.items()}
    assert kinds == {7: (0, 0), 23: (0, 0), 24: (1, 1), 24_000: (1, 0), 26_001: (1, 0)}
    assert segment_counts(folder(tmp_path, tmp_path / "gtFine/train")) == [1]

    path, base = tmp_path / "gtFine/cityscapes_panoptic_val.json", "ulm_000003_000019"
    path.with_suffix("").mkdir()
    ids_to_image(truth.ids).save(path.with_suffix("") / f"{base}_gtFine_panoptic.png")
    listed = [{"id": id_, "category_id": 1} for id_ in truth.segments]
    annotation = {"image_id": base, "file_name": f"{base}_gtFine_panoptic.png", "segments_info": listed}
    image = {"id": base, "file_name": f"{base}_gtFine_leftImg8bit.png"}
    path.write_text(json.dumps({"images": [image], "annotations": [annotation]}))
    assert segment_counts(folder(tmp_path / "leftImg8bit/val", path)) == [5]


@pytest.mark.parametrize("name", ["panoptic/panoptic_2018.json", "v2.0/panoptic/panoptic_2020.json"])
def test_mapillary_has_its_pngs_beside_the_json_and_a_segment_may_be_listed_twice(tmp_path, name):
    root, path = write_coco(tmp_path / "coco"), tmp_path / "vistas/validation" / name
    expected = segment_counts(coco(root))
    shutil.copytree(root / "annotations/panoptic_val2017", path.parent)
    shutil.copytree(root / "val2017", tmp_path / "vistas/validation/images")
    shutil.copy(root / "annotations/panoptic_val2017.json", path)
    edit_json(path, lambda d: (listed := d["annotations"][0]["segments_info"]).append(listed[0] | {"category_id": 1}))
    data = folder(tmp_path / "vistas")
    assert segment_counts(data) == expected
    assert "more than once" in data.notes[0]
    assert data.truth("0.png").segments[70_001].thing
    shutil.copy(path, root / "val2017/ids.json")  # The PNGs beside this one are its input images.
    with pytest.raises(UserError, match="ids is missing"):
        folder(root / "val2017", root / "val2017/ids.json")


def test_voc_has_labels_for_some_of_its_images(tmp_path):
    root = write_labels(tmp_path, [stripes(0, 1, 255), stripes(0, 1, 2), stripes(0, 1, 1)], voc)
    (root / "images").rename(root / "JPEGImages")
    shutil.copytree(root / "labels", root / "SegmentationClass")
    resave(root / "SegmentationClass", lambda image: image.point(lambda value: min(value, 1)))
    ((root / "labels").rename(root / "SegmentationObject") / "2.png").unlink()
    data = folder(root)
    assert segment_counts(data) == [1, 2]
    assert "Left out" in data.notes[0]
