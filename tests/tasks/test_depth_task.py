"""evaluator=depth, and depth's ensembles and consistency."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from PIL import Image
from scipy.ndimage import gaussian_filter

from noiseknob.tasks.registry import task_of

pytestmark = pytest.mark.usefixtures("no_page")
merge = task_of("depth").merge
INVALID = [0, np.nan, np.inf, -1]

# Classes that give back the arrays in prediction.npy and truth.npy.
REPLAY = """
import numpy as np

class Model:
    takes, gives, latent_shape = "image", "depth", (1,)
    def __init__(self, file: str): self.file = file
    def load(self, device, dtype): return self
    def encode(self, picture): return None
    def denoise(self, x, t, condition, x0_prev): return x
    def decode(self, latents, size): return np.load(self.file)

class Data:
    provides = {"image", "depth"}
    def ids(self): return ["a"]
    def input(self, id_): return np.zeros((*self.truth(id_).shape, 3), np.uint8)
    def truth(self, id_): return np.load("truth.npy")
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def depth_folder(photo, truth):
    for folder in ("images", "depth"):
        Path("frames", folder).mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo).save("frames/images/a.png")
    np.save("frames/depth/a.npy", truth)
    return ["dataset=depth_folder", "dataset.root=frames"]


@pytest.fixture
def score(run):
    write("mine/replay.py", REPLAY)
    write("mine/model/replay.yaml", "_target_: replay.Model\nfile: prediction.npy")
    write("mine/dataset/replay.yaml", "_target_: replay.Data\nlimit: null")

    def call(prediction, truth=None, data=("dataset=replay",), ok=True):
        np.save("prediction.npy", np.atleast_2d(np.array(prediction, np.float32)))
        np.save("truth.npy", np.atleast_2d(np.array(truth, np.float32)))
        return run("-cd", "mine", "model=replay", *data, "evaluator=depth", ok=ok)

    return call


@pytest.fixture
def example():
    """The plug-in of docs/extending.md."""
    page = (ROOT / "docs/extending.md").read_text()
    for name, content in re.findall(r"^`(mine/\S+)`\n\n```\w+\n(.*?)```", page, re.DOTALL | re.MULTILINE):
        write(name, content)
    return ["-cd", "mine", "model=depth", "dataset=ramps"]


@pytest.fixture(scope="module")
def middlebury():
    """The left image, and its depth in metres, which is infinite where the pair has none."""
    from skimage.data import stereo_motorcycle

    photo, _, disparity = stereo_motorcycle()
    return photo, np.where(np.isfinite(disparity), 0.994978 * 193.001 / (disparity + 31.086), np.inf)


def metrics(result):
    return [result.column(name)[0] for name in ("abs_rel", "delta1")]


@pytest.mark.parametrize(
    ("prediction", "truth", "abs_rel", "delta1"),
    [
        ([0, 0, 1, 1], [1, 3, 4, 6], (1 + 1 / 3 + 1 / 4 + 1 / 6) / 4, 1 / 4),  # Fitted: 2, 2, 5, 5. 5/4 is no hit.
        ([7, 7, 7, 7], [1, 2, 2, 3], (1 + 1 / 3) / 4, 2 / 4),  # Fitted: 2 everywhere.
        ([1, 3, 5, 9], [1, 2, 3, 5], 0, 1),
        ([0, 1, 2, 3], [1, 1, 1, 11], (1 + 1 + 4 + 3 / 11) / 4, 0),  # Fitted: -1, 2, 5, 8, and -1 is clipped to 0.
    ],
)
def test_hand_worked_metrics_whatever_lies_on_invalid_pixels(score, prediction, truth, abs_rel, delta1):
    result = score([prediction, [50, -3, np.nan, 0]], [truth, INVALID])
    assert metrics(result) == pytest.approx([100 * abs_rel, 100 * delta1], abs=1e-4)


def test_nyu_is_cropped_and_clipped_to_ten_metres(score):
    prediction, millimetres = np.zeros((480, 640)), np.zeros((480, 640), np.uint16)
    prediction[100, 100:104], millimetres[100, 100:104] = [0, 1, 2, 3], [1000, 9000, 9000, 9000]
    millimetres[0, 0] = 5000
    Path("nyu/test/hall").mkdir(parents=True)
    Image.new("RGB", (640, 480)).save("nyu/test/hall/rgb_0001.png")
    Image.fromarray(millimetres).save("nyu/test/hall/depth_0001.png")
    abs_rel = (2.4 + 3.2 / 9 + 0.8 / 9 + 1 / 9) / 4  # Fitted: 3.4, 5.8, 8.2, and 10 for 10.6.
    assert metrics(score(prediction, data=["dataset=nyu", "dataset.root=nyu"])) == pytest.approx([100 * abs_rel, 50])


def test_what_cannot_be_scored_says_why(score):
    for prediction, truth, reason in ([[1, 2, 3, 4], INVALID, "no valid pixel"], [[1, np.nan], [1, 2], "not finite"]):
        result = score(prediction, truth)
        assert metrics(result) == [None, None]
        assert reason in result.out
    assert "must have the input image's size" in score([1, 2, 3], [1, 2], ok=False).err


def test_the_middlebury_pair(score, middlebury):
    photo, truth = middlebury
    valid = np.isfinite(truth)
    assert 0.07 < 1 - valid.mean() < 0.08
    data = depth_folder(photo, truth)
    assert metrics(score(np.where(valid, 0.3 * truth - 0.5, 0), data=data)) == pytest.approx([0, 100], abs=1e-4)

    blurred = gaussian_filter(np.where(valid, truth, 3), 15)
    fitted = np.polyval(np.polyfit(blurred[valid], truth[valid], 1), blurred[valid]) / truth[valid]
    expected = [100 * np.abs(fitted - 1).mean(), 100 * ((fitted > 0.8) & (fitted < 1.25)).mean()]
    assert metrics(score(blurred, data=data)) == pytest.approx(expected, abs=1e-3)
    assert 2 < expected[0] < 10


def test_the_median_is_marigolds_but_for_the_fit(middlebury):
    import torch
    from diffusers import MarigoldDepthPipeline

    truth, rng = np.nan_to_num(middlebury[1], posinf=3)[::5, ::5], np.random.default_rng(0)
    noisy = truth + 3 * gaussian_filter(rng.normal(size=(7, *truth.shape)), (0, 5, 5))
    members = (noisy * rng.uniform(0.1, 0.3, (7, 1, 1)) + rng.uniform(-0.2, 0, (7, 1, 1))).astype(np.float32)
    ours = merge(list(members)).output
    theirs = MarigoldDepthPipeline.ensemble_depth(torch.tensor(members)[:, None])[0].numpy()

    def unexplained(one, other):
        return 1 - np.corrcoef(one.ravel(), other.ravel())[0, 1] ** 2

    assert unexplained(ours, theirs) < 0.01
    assert unexplained(ours, truth) < min(1.05 * unexplained(theirs, truth), unexplained(members[0], truth) / 3)
    np.testing.assert_allclose(merge(list(members[::-1])).output, ours, atol=1e-6)


def test_the_median_keeps_the_models_units():
    depth = np.array([[1, 2], [4, 8]], np.float32)
    for members in ([depth] * 3, [depth / 2 - 1, depth, 3 * depth + 2], [depth, np.full_like(depth, 9), depth]):
        np.testing.assert_allclose(merge(members).output, depth, rtol=1e-6)
    holed = np.where(depth == 8, np.nan, depth)
    np.testing.assert_allclose(merge([depth, holed]).output, holed, rtol=1e-6)


def test_a_plug_in_keeps_its_metric_and_files_and_gains_ours(run, example):
    own = run("-m", *example, "evaluator=depth_error", "sampler.steps=20", "sampler.ensemble=1,5")
    assert own.column("abs_rel")[1] < own.column("abs_rel")[0] < 1
    assert "delta1" not in own.rows[0]
    with zipfile.ZipFile(own.point() / "predictions.zip") as archive:
        assert {Path(name).suffix for name in archive.namelist()} == {".npy"}
    ours = run(*example, "evaluator=depth", "sampler.steps=20")
    assert ours.work("sampled") == 0
    assert 1 < ours.column("abs_rel")[0] < 100

    write("mine/evaluator/depth.yaml", Path("mine/evaluator/depth_error.yaml").read_text())
    assert run(*example, "evaluator=depth", "sampler.steps=20").column("abs_rel") == own.column("abs_rel")[:1]


def test_haze_moves_depth(run, example):
    none, some, more = run("-m", *example, "evaluator=consistency", "dataset.haze=0,0.1,0.3").column("drift")
    assert 0 == none < some < more


@pytest.mark.slow
def test_the_experiment_runs_marigold(cli, middlebury):
    from tiny_pipelines import saved

    data = depth_folder(*(array[::32, ::47] for array in middlebury))
    model = [f"model.base={saved('marigold')}", "runtime.threads=1"]
    result = cli("run", "experiment=depth", *model, *data, "logger=none", "paths.out=out")
    result.folder = Path("out")
    assert result.status == 0
    assert len(set(result.column("abs_rel"))) == 12
    assert result.work("sampled") == 60
