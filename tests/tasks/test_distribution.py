import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_dino
from conftest import stored_keys
from PIL import Image
from tiny_pipelines import saved

from noiseknob.stats.sets import FeatureSet, frechet, reference_metrics, vendi

pytestmark = pytest.mark.usefixtures("no_page")


def save_pictures(folder, count, suffix=".png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, f"{number}{suffix}") for number in range(count)]
    for number, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 8 + number % 3, 3), dtype="u1")).save(path)
    return paths


@pytest.fixture
def draws():
    return ["model=diffusers", f"model.base={saved('ddpm')}", "dataset=seeds", "sampler.steps=2"]


@pytest.fixture
def scored(run, draws):
    settings = [*draws, "evaluator=distribution", f"evaluator.features={tiny_dino.folder()}"]
    return lambda *more, **options: run(*settings, *more, **options)


def assert_scores_of(result, point, real, network=None):
    pictures = sorted((result.point(point) / "images").iterdir())
    samples, real = (FeatureSet(tiny_dino.features(paths, network), 5) for paths in (pictures, real))
    expected = reference_metrics(samples, real) | {"fd": frechet(samples, real), "vendi": vendi(samples)}
    for name, score in expected.items():
        assert result.column(name)[point] == (score.value and pytest.approx(score.value, rel=1e-3, abs=1e-5))


def test_a_sweep_is_scored_on_the_class_token_and_features_are_computed_once(scored, tmp_path):
    real = save_pictures("real/cats", 20)
    sweep = ["-m", "schedule.lam=1,1.3", "dataset.limit=20"]
    result = scored(*sweep, "evaluator.reference=real")
    assert_scores_of(result, 1, real)
    assert result.column("delta_kid_low")[1] < result.column("delta_kid")[1] < result.column("delta_kid_high")[1]
    assert result.column("delta_fd")[1]
    assert result.column("delta_fd_low")[1] is None

    shutil.copytree("real/cats", "copy")
    Path("copy/0.png").rename("copy/z.png")
    assert scored(*sweep, "evaluator.reference=copy", "evaluator.k=3").column("kid") == result.column("kid")
    assert len(stored_keys(tmp_path / "home/store", "features")) == 3 * 20

    Image.new("L", (9, 9), 200).save(real[3])
    changed = scored(*sweep, "evaluator.reference=real")
    assert_scores_of(changed, 0, real)
    assert changed.work("sampled") == 0
    assert len(stored_keys(tmp_path / "home/store", "features")) == 3 * 20 + 1


def test_without_a_reference_there_is_vendi_alone(scored):
    (row,) = scored().rows
    assert 1 < float(row["vendi"]) < 6
    assert not row.keys() & {"kid", "precision"}


def test_too_few_images_leave_a_metric_empty_and_say_why(scored):
    save_pictures("real", 12)
    result = scored("-m", "schedule.lam=1,1.3", "evaluator.reference=real")
    assert result.column("fd") == [None, None]
    assert None not in result.column("recall")
    assert "at least 9 pictures" in result.out


def test_bad_input_is_refused_before_any_sampling(scored, run, tmp_path):
    Path("empty").mkdir()
    Path("empty/notes.txt").write_text("no pictures")
    scored("evaluator.reference=empty", ok=False).refused("evaluator.reference", "is empty")
    scored("evaluator.reference=nowhere", ok=False).refused("evaluator.reference", "nowhere")
    scored("evaluator.k=0", ok=False).refused("evaluator.k")
    scored(f"evaluator.reference={tmp_path}/home/data/cifar10/test", ok=False).refused("noiseknob download cifar10")
    shutil.copytree(tiny_dino.folder(), "clip")
    Path("clip/config.json").write_text('{"model_type": "clip"}')
    scored("evaluator.features=clip", ok=False).refused("evaluator.features", "DINOv2")
    run("evaluator=distribution", ok=False).refused("picture", "segments")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp"])
def test_a_damaged_reference_image_is_named_before_any_sampling(scored, suffix):
    path = save_pictures("real", 7, suffix)[4]
    path.write_bytes(path.read_bytes()[:-30])
    scored("evaluator.reference=real", ok=False).refused(path, "cut off")


PLUGIN = """
from noiseknob.stats.metrics import SetMetric, SetScore


class Colours:
    takes, needs = "picture", set()
    metrics = [SetMetric("spread"), SetMetric("red", higher_is_better=False)]

    def score(self, case):
        return {"features": case.output.mean((0, 1))}

    def score_set(self, features, remember):
        return {"spread": features.std(0).sum(), "red": SetScore(features[:, 0].mean(), by_item=features[:, 0])}
"""


def test_a_plug_in_can_declare_a_metric_over_sets(run, draws):
    Path("mine/evaluator").mkdir(parents=True)
    Path("mine/evaluator/colours.yaml").write_text("_target_: set_colours.Colours")
    Path("mine/set_colours.py").write_text(PLUGIN)
    result = run(*draws, "evaluator=colours", "dataset.limit=20", "schedule.lam=1,1.3", "-m", "--config-dir=mine")
    before, after = (
        np.array([np.asarray(Image.open(path)).mean((0, 1)) for path in sorted(result.point(n).glob("images/*"))])
        for n in (0, 1)
    )
    assert result.column("spread") == pytest.approx([before.std(0).sum(), after.std(0).sum()], 1e-4)
    change = (after - before)[:, 0]
    reach = 2.093 * change.std(ddof=1) / math.sqrt(20)
    assert result.column("delta_red_high")[1] == pytest.approx(change.mean() + reach, abs=reach / 100)
    assert result.column("delta_spread_high")[1] is None


@pytest.mark.slow
def test_the_cifar_experiment_runs_on_the_real_weights(run, tmp_path):
    run("experiment=cifar", ok=False).refused("noiseknob download cifar10")
    real = save_pictures(tmp_path / "home/data/cifar10/test/cat", 8)
    result = run("experiment=cifar", "sampler.steps=2")
    assert result.column("schedule.lam") == [0.9, 1, 1.1, 1.2, 1.3]
    assert_scores_of(result, 1, real, "facebook/dinov2-small")
