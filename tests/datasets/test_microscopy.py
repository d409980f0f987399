"""Images of over 8 bits, with pages or with transparency, masks in TIFFs, and masks among the images."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from samples import scene, write_folder

from noiseknob.datasets.folder import folder
from noiseknob.errors import UserError
from noiseknob.files import digest, digest_path
from noiseknob.tasks.generation.distribution import ReferenceFolder

pytestmark = pytest.mark.usefixtures("no_page")
RGB, IDS = scene(0)
GREY = RGB[..., 0]


def read(name, **options):
    data = folder(Path.cwd(), **options)
    data.check(data.ids())
    return data.input(name)


def released_key(name):
    return digest([1, digest_path(Path(name)), True])


def save(name, array, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".tif"):
        tifffile.imwrite(name, array, **options)
    elif name.endswith(".npy"):
        np.save(name, array)
    elif array.dtype == np.uint16:
        Path(name).write_bytes(imagecodecs.png_encode(np.ascontiguousarray(array)))
    else:
        Image.fromarray(array).save(name)


@pytest.mark.parametrize(
    ("name", "clean", "dtype", "white", "options"),
    [
        ("a.tif", GREY, np.uint16, 255, {}),
        ("a.tif", GREY, np.uint16, 4095, {"compression": "lzw", "byteorder": ">"}),
        ("a.tif", GREY, np.uint16, 4095, {"bigtiff": True, "tile": (16, 16)}),
        ("a.tif", GREY, np.int16, 16383, {}),
        ("a.tif", GREY, np.uint32, 1_000_000, {}),
        ("a.tif", RGB, np.uint16, 1023, {"photometric": "rgb", "compression": "zlib"}),
        ("a.tif", GREY, np.float32, 1, {}),
        ("a.tif", RGB, np.float64, 255, {"photometric": "rgb"}),
        ("a.png", GREY, np.uint16, 4095, {}),
        ("a.png", RGB, np.uint16, 3000, {}),
    ],
)
def test_an_unusual_range_needs_white_and_then_gives_the_clean_image(name, clean, dtype, white, options):
    values = clean * (white / 255)
    save(name, (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype), **options)
    with pytest.raises(UserError, match=f"{name}.*dataset.white"):
        read(name)
    assert np.array_equal(read(name, white=white), np.broadcast_to(np.atleast_3d(clean), RGB.shape))
    assert folder(Path.cwd(), white=white).input_key(name) != released_key(name)


def test_one_dark_image_among_bright_ones_is_read_as_before(run):
    save("a.tif", GREY.astype(np.uint16) * 4)
    save("b.png", RGB.astype(np.uint16) * 257)
    save("c.jpg", RGB)
    assert np.array_equal(read("a.tif")[..., 0], GREY >> 6)
    assert np.array_equal(read("b.png"), RGB)
    for white in (None, 65535):
        data = folder(Path.cwd(), white=white)
        assert [data.input_key(name) for name in data.ids()] == list(map(released_key, data.ids()))


def test_predict_and_reference_images_ask_for_white_too(cli, run):
    save("dim/a.tif", GREY.astype(np.uint16) * 16)
    save("clean/a.tif", GREY)
    run("dataset=folder", "dataset.root=dim", "evaluator=none", ok=False).refused("a.tif", "dataset.white=4095")
    quick = ["model=mini", "sampler.steps=2"]
    cli("predict", "dim", *quick).refused("dataset.white")
    assert cli("predict", "dim", *quick, "dataset.white=4095", "paths.out=one").status == 0
    assert cli("predict", "clean", *quick, "paths.out=two").status == 0
    assert Path("one/a.overlay.png").read_bytes() == Path("two/a.overlay.png").read_bytes()
    with pytest.raises(UserError, match=r"evaluator\.white"):
        ReferenceFolder(Path("dim"), None).check()
    assert np.array_equal(ReferenceFolder(Path("dim"), 4095).read(0)[..., 0], GREY)
    assert ReferenceFolder(Path("dim"), 4095).hashes != ReferenceFolder(Path("dim"), 8191).hashes


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "metadata": {"axes": "CYX"}},
        {"ome": True, "metadata": {"axes": "CYX"}, "photometric": "minisblack"},
        {"photometric": "minisblack", "metadata": None},
        {"photometric": "minisblack", "planarconfig": "separate"},
    ],
)
def test_a_page_for_each_channel_gives_the_colours(options, count):
    save("a.tif", RGB.transpose(2, 0, 1)[:count], **options)
    assert np.array_equal(read("a.tif"), RGB * (np.arange(3) < count))
    assert folder(Path.cwd()).input_key("a.tif") != released_key("a.tif")


@pytest.mark.parametrize(
    ("shape", "axes", "words"),
    [((3,), "ZYX", "stack of 3"), ((2,), "TYX", "time series"), ((2, 3), "ZCYX", "stack"), ((5,), "CYX", "5 channels")],
)
def test_stacks_time_series_and_more_channels_are_refused_by_name(run, shape, axes, words):
    save("data/a.tif", np.broadcast_to(GREY, (*shape, *GREY.shape)), imagej=True, metadata={"axes": axes})
    run("dataset=folder", "dataset.root=data", "evaluator=none", ok=False).refused("a.tif", words)


def test_a_tiff_with_a_thumbnail_is_one_image_and_a_cut_off_one_is_named():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(RGB)
        file.write(RGB[::4, ::4], subfiletype=1)
    assert np.array_equal(read("a.tif"), RGB)
    save("a.tif", GREY.astype(np.uint16) * 257, compression="lzw")
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:900])
    with pytest.raises(UserError, match=r"a\.tif is cut off"):
        read("a.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_16_bit_tiff_is_upright_like_an_8_bit_one(orientation):
    for name, array in (("a.tif", GREY), ("b.tif", GREY.astype(np.uint16) * 257)):
        save(name, array, extratags=[(274, "H", 1, orientation)], compression="zlib")
    assert np.array_equal(read("a.tif"), read("b.tif"))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "deep.png", "deep.tif", "a.webp"])
def test_transparent_pixels_are_white_whatever_they_hide(name):
    alpha = np.where(IDS > 3, 255, 0).astype(np.uint8)
    alpha[0] = 51
    rgba = np.dstack([RGB, alpha])
    if name == "a.webp":
        Image.fromarray(rgba).save(name, lossless=True, exact=True)
    else:
        save(name, rgba.astype(np.uint16) * 257 if "deep" in name else rgba)
    expected = RGB * (alpha[..., None] / 255) + (255 - alpha[..., None])
    assert np.abs(read(name) - expected).max() <= 1
    assert folder(Path.cwd()).input_key(name) != released_key(name)


def test_an_opaque_alpha_channel_keeps_the_stored_samples():
    Image.fromarray(RGB).convert("RGBA").save("a.png")
    assert folder(Path.cwd()).input_key("a.png") == released_key("a.png")


@pytest.mark.parametrize(
    ("name", "dtype", "factor"),
    [
        *(("a.tif", dtype, 1) for dtype in (np.uint8, np.uint16, np.int32, np.int64, np.float32, np.float64)),
        ("a_masks.tif", np.uint64, 10**12),
        ("a.npy", np.int64, 1),
        ("a.npy", np.float32, 1000),
    ],
)
def test_masks_of_whole_numbers_give_the_same_segments(name, dtype, factor):
    save("images/a.tif", GREY)
    ids = IDS * (IDS > 1)
    save(f"masks/{name}", ids.astype(dtype) * dtype(factor))
    truth = folder(Path.cwd(), labels=Path("masks").absolute()).truth("a.tif")
    assert np.array_equal(np.unique(truth.ids, return_inverse=True)[1], np.unique(ids, return_inverse=True)[1])
    assert sorted(truth.segments) == np.unique(truth.ids)[1:].tolist()


def test_a_mask_of_fractions_or_of_several_pages_is_refused():
    save("images/a.tif", GREY)
    for mask, words in ((IDS / 2, "no id"), (np.stack([IDS] * 2), "one number for each pixel")):
        save("labels/a.tif", mask, photometric="minisblack")
        with pytest.raises(UserError, match=rf"labels/a\.tif.*{words}"):
            folder(Path.cwd()).truth("a.tif")


def test_pngs_stay_the_labels_where_other_files_lie_beside_them(tmp_path):
    write_folder(tmp_path, 1)
    save("labels/0.tif", IDS * 0)
    Path("labels/0.txt").write_text("a note")
    assert folder(tmp_path).labels.files("0.png") == [tmp_path / "labels/0.png"]


LAYOUTS = {
    "a mask for each nucleus": (["x/images/x.png", "y/images/y.png"], ["x/masks/1.png", "x/masks/2.png"], "*/images/*"),
    "two folders": (["train/a.png", "train/b.png"], ["train_GT/a.png", "train_GT/b.png"], "train"),
    "an unusual name": (["raw/a.png", "raw/b.png"], ["drawn/a.png", "drawn/b.png"], "raw"),
    "a subfolder": (["a.png", "b.png"], ["Masks/a.jpg"], "*"),
    "a suffix": (["a.tif", "b.tif"], ["a_masks.tif", "b_masks.tif"], "*"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_among_the_images_stop_the_run_and_the_suggested_setting_works(run, layout):
    images, masks, setting = LAYOUTS[layout]
    for name in images:
        save(f"data/{name}", RGB)
    for name in masks:
        save(f"data/{name}", (IDS > 3) * np.uint8(255))
    root = Path("data").absolute()
    run("dataset=folder", "dataset.root=data", "evaluator=none", ok=False).refused(f"'dataset.images={root / setting}'")
    assert sorted(folder(root, images=root / setting).files.values()) == [root / name for name in images]
    with pytest.raises(UserError, match=r"evaluator\.reference="):
        ReferenceFolder(root, None).check()
    assert len(ReferenceFolder(root / setting, None).hashes) == len(images)


def test_photos_in_a_folder_named_mask_are_images():
    for name in ("with_mask/a.png", "without_mask/a.png", "other/a.png"):
        save(name, RGB)
    assert len(folder(Path.cwd()).ids()) == 3
