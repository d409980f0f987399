"""Depth with a far sky, with masks, as disparity, and under names that differ in the middle."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

pytestmark = pytest.mark.usefixtures("no_page")
DEPTH = np.linspace(2, 60, 12 * 16).reshape(12, 16)
SKY = np.arange(12)[:, None].repeat(16, 1) < 8
DATA = [
    "dataset=depth_folder",
    "dataset.root=data",
    "evaluator=depth",
    "model=saved",
    "model.root=made",
    "model.gives=depth",
]


@pytest.fixture
def score(run):
    def call(truth, *overrides, prediction=DEPTH, ok=True):
        for folder in ("data/images", "data/depth", "made"):
            Path(folder).mkdir(parents=True, exist_ok=True)
        for name in "ab":
            Image.new("RGB", (16, 12)).save(f"data/images/{name}.png")
            tifffile.imwrite(f"data/depth/{name}.tif", truth)
            np.save(f"made/{name}.npy", prediction)
        return run(*DATA, *overrides, ok=ok)

    return call


def is_perfect(result):
    return result.column("abs_rel")[0] < 0.05 and result.column("delta1") == [100]


@pytest.mark.parametrize(
    "truth",
    [
        np.where(SKY, 1e10, DEPTH).astype(np.float32),
        np.where(SKY, 65504, DEPTH).astype(np.float16),
        np.where(SKY, 1000, DEPTH),
        np.where(SKY, 1e6 * DEPTH, DEPTH),
        np.where(DEPTH == 2, 3e38, DEPTH),
    ],
)
def test_a_far_sky_needs_max_depth(score, truth):
    score(truth, ok=False).refused("depth/a.tif", "dataset.max_depth")
    assert is_perfect(score(truth, "dataset.max_depth=100"))
    assert score(truth, "dataset.max_depth=inf", ok=False).status != 2


def test_a_wide_range_without_a_gap_needs_none(score):
    assert is_perfect(score(DEPTH**2, prediction=DEPTH**2))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("depth/{}_mask.npy", "depth/*_mask.npy"),
        ("depth/{}_valid.png", "depth/*_valid.png"),
        ("valid_masks/{}.png", "valid_masks"),
    ],
)
def test_masks_beside_the_depths_must_be_named(score, name, setting):
    for path in (Path("data", name.format(image)) for image in "ab"):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, ~SKY * 1.0) if path.suffix == ".npy" else Image.fromarray(~SKY).save(path)
    truth = np.where(SKY, DEPTH**0.2, DEPTH)
    score(truth, ok=False).refused(f"'dataset.masks={Path('data', setting).absolute()}'")
    assert is_perfect(score(truth, f"dataset.masks=data/{setting}"))
    assert not is_perfect(score(truth, "dataset.masks=none"))


@pytest.mark.parametrize(
    ("truth", "prediction", "key"),
    [(90 / DEPTH, DEPTH, "dataset.disparity"), (DEPTH, 3 / DEPTH + 1, "evaluator.disparity"), (DEPTH, -DEPTH, None)],
)
def test_swapped_near_and_far_fail_the_point(score, truth, prediction, key):
    result = score(truth, prediction=prediction, ok=False)
    assert (result.status, result.column("abs_rel")) == (1, [None])
    assert all(word in result.err for word in ("2 of 2", "dataset.disparity", "evaluator.disparity"))
    assert key is None or is_perfect(score(truth, f"{key}=true", prediction=prediction))


def test_kittis_names_pair_by_patterns(run):
    for folder in ("data/image", "data/groundtruth_depth", "made"):
        Path(folder).mkdir(parents=True)
    Image.new("RGB", (16, 12)).save("data/image/d1_sync_image_07_image_02.png")
    Image.fromarray((DEPTH * 256).round().astype(np.uint16)).save(
        "data/groundtruth_depth/d1_sync_groundtruth_depth_07_image_02.png"
    )
    np.save("made/d1_sync_image_07_image_02.npy", DEPTH)
    run(*DATA, ok=False).refused("groundtruth_depth/", "dataset.labels")
    run(*DATA, "dataset.root=data/image", "dataset.labels=data/groundtruth_depth", ok=False).refused("dataset.images")
    patterns = [
        "dataset.images=data/image/*_image_*_image_*",
        "dataset.labels=data/groundtruth_depth/*_groundtruth_depth_*_image_*",
    ]
    assert is_perfect(run(*DATA, *patterns, "dataset.scale=256"))
