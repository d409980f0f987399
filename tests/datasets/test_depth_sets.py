"""Depth files, and the folders that hold them."""

import numpy as np
import pytest
from PIL import Image

from noiseknob.datasets.depth import depth_folder, nyu
from noiseknob.errors import UserError

METRES = np.float32([[1.5, 0.25, 40], [np.nan, 2, 3]])
MILLIMETRES = np.uint16([[1500, 250, 40_000], [0, 2000, 3000]])


def write_pair(root, name, save=lambda path: np.save(path, METRES), ending=".npy"):
    for folder in ("images", "depth"):
        (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (3, 2), "red").save(root / f"images/{name}.jpg")
    save(root / f"depth/{name}{ending}")
    return root


def holed(value):
    return np.nan_to_num(METRES, nan=value)


@pytest.mark.parametrize(
    ("ending", "save", "scale"),
    [
        (".png", lambda path: Image.fromarray(MILLIMETRES).save(path), None),
        (".png", lambda path: Image.fromarray((holed(0) * 256).astype(np.uint16)).save(path), 256),
        ("_depth.PNG", lambda path: Image.fromarray(np.where(MILLIMETRES, MILLIMETRES, 65535)).save(path), None),
        (".npy", lambda path: np.save(path, METRES), None),
        (".npy", lambda path: np.save(path, holed(np.inf).astype(">f8")[..., None] * 100), 100),
        (".npy", lambda path: np.save(path, np.asfortranarray(holed(-1), np.float16)[None]), None),
        (".tiff", lambda path: Image.fromarray(holed(0)).save(path), None),
        (".tif", lambda path: Image.fromarray(MILLIMETRES).save(path), None),
        (".pfm", lambda path: Image.fromarray(holed(np.inf)).save(path), None),
    ],
)
def test_every_form_gives_metres_with_nan_for_invalid(tmp_path, ending, save, scale):
    data = depth_folder(write_pair(tmp_path, "a", save, ending), scale=scale)
    data.check(data.ids())
    truth = data.truth("a.jpg")
    assert truth.dtype == np.float32
    assert np.array_equal(truth, METRES, equal_nan=True)
    assert data.provides == {"image", "depth"}
    assert data.depth_range == (1e-5, np.inf)
    assert data.truth_key("a.jpg") != depth_folder(tmp_path, scale=7).truth_key("a.jpg")


@pytest.mark.parametrize(
    ("ending", "save", "words"),
    [
        (".png", lambda path: Image.new("RGB", (3, 2)).save(path), "colour"),
        (".png", lambda path: Image.new("L", (3, 2), 9).save(path), "8 bits"),
        (".npy", lambda path: np.save(path, np.array([[{}] * 3] * 2)), "not a numeric array"),
        (".npy", lambda path: path.write_bytes(b"\x93NUMPY"), "cut off"),
        (".npy", lambda path: np.save(path, np.ones((2, 3, 3))), "one number for each pixel"),
        (".npy", lambda path: np.save(path, np.ones((3, 2))), "2×3 but its image"),
    ],
)
def test_files_that_hold_no_depths_are_named(tmp_path, ending, save, words):
    with pytest.raises(UserError, match=f"a{ending}.*{words}"):
        depth_folder(write_pair(tmp_path, "a", save, ending)).truth("a.jpg")


def test_subfolders_are_scenes_unless_one_holds_all(tmp_path):
    def groups():
        data = depth_folder(tmp_path)
        return [data.describe(id_).get("group", id_) for id_ in sorted(data.ids())]

    for name in ("hall/0", "hall/1"):
        write_pair(tmp_path, name)
    assert groups() == ["hall/0.jpg", "hall/1.jpg"]
    for name in ("yard/0", "z"):
        write_pair(tmp_path, name)
    assert groups() == ["hall", "hall", "yard", "z.jpg"]
    (tmp_path / "depth/z.npy").unlink()
    with pytest.raises(UserError, match=r"z\.npy is missing"):
        depth_folder(tmp_path).check(["z.jpg"])


def test_depth_files_beside_the_images_are_named_by_their_ending(tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "a_rgb.png")
    Image.fromarray(MILLIMETRES).save(tmp_path / "a_depth.png")
    data = depth_folder(tmp_path, tmp_path / "*_depth.png")
    assert data.ids() == ["a_rgb.png"]
    assert data.truth("a_rgb.png")[0, 0] == 1.5


def test_nyu_is_the_raw_test_depth_inside_the_range_and_the_eigen_crop(tmp_path):
    depth = np.full((480, 640), 2500, np.uint16)
    depth[100, 100:105] = 0, 1, 2, 9999, 10_000
    for scene in ("test/office_0003", "train/office_0004"):
        (tmp_path / scene).mkdir(parents=True)
        Image.new("RGB", (640, 480)).save(tmp_path / scene / "rgb_0007.png")
        Image.fromarray(depth).save(tmp_path / scene / "depth_0007.png")
        Image.fromarray(depth + 1).save(tmp_path / scene / "filled_0007.png")
    data = nyu(tmp_path)
    (id_,) = data.ids()
    truth = data.truth(id_)
    assert data.describe(id_) == {"group": "office_0003"}
    assert data.depth_range == (0.001, 10)
    assert truth[100, 100:105].tolist() == pytest.approx([np.nan, np.nan, 0.002, 9.999, np.nan], nan_ok=True)
    assert np.isfinite(truth).sum() == np.isfinite(truth[45:471, 41:601]).sum() == 426 * 560 - 3
    with pytest.raises(UserError, match="noiseknob download nyu"):
        nyu(tmp_path / "elsewhere")
