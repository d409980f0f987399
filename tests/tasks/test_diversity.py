from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_dino
from PIL import Image
from tiny_pipelines import saved

from noiseknob.store.cache import Cache
from noiseknob.store.codec import unpack
from noiseknob.tasks.registry import task_of

pytestmark = pytest.mark.usefixtures("no_page")


def diversity(task, *outputs):
    evaluator = task_of(task).diversity_evaluator(len(outputs), "")
    row = evaluator.score(SimpleNamespace(outputs=[np.array(output) for output in outputs]))
    return evaluator.metrics[0].value({name: np.array([value]) for name, value in row.items()})


@pytest.mark.parametrize(
    ("maps", "expected"),
    [
        (([1, 1, 2, 0], [7, 7, 3, 0]), 0),
        (([0, 0, 0, 0], [0, 0, 0, 0]), 0),
        (([1, 1, 1, 1], [0, 0, 0, 0]), 100),
        (([1, 1, 1, 1], [1, 1, 2, 2]), 100),
        (([1, 1, 1, 1], [1, 1, 1, 0]), 25),
        (([1, 1, 1, 1], [1, 1, 1, 2]), 50),
        (([1, 1, 1, 1], [2, 2, 2, 2], [0, 0, 0, 0]), 50),
    ],
)
def test_segments_differ_by_100_minus_their_pq(maps, expected):
    for order in (maps, maps[::-1]):
        assert diversity("segments", *(np.array([ids], np.uint8) for ids in order)) == pytest.approx(expected)


def test_depth_maps_differ_whatever_their_scale_and_shift():
    ramp = np.arange(6.0).reshape(2, 3)
    assert diversity("depth", ramp, 3 * ramp + 7, np.where(ramp == 5, np.nan, ramp)) == pytest.approx(0)
    assert diversity("depth", ramp, -ramp) == pytest.approx(200)
    assert diversity("depth", ramp, 0 * ramp) == pytest.approx(100)


def test_input_images_need_no_labels_and_no_network_and_share_their_samples(run, tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        blocks = np.random.default_rng(number).integers(256, size=(3, 3, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((64, 64), Image.Resampling.NEAREST).save(f"photos/{number}.png")
    photos = ["dataset=folder", "dataset.root=photos"]
    settings = [*photos, "evaluator=diversity", "evaluator.features=nowhere"]
    run(*photos, "evaluator=none")
    two, three = run(*settings, "evaluator.samples=2"), run(*settings, "evaluator.samples=3")
    assert two.work("sampled") == three.work("sampled") == 3
    assert 0 < two.column("diversity")[0] != three.column("diversity")[0] < 100
    stricter = run(*settings, "evaluator.samples=3", "evaluator.count_th=100000")
    assert stricter.column("diversity") == [0]
    assert stricter.work("sampled") == 0


def test_the_experiment_compares_each_lam_with_the_baseline(run):
    result = run("experiment=diversity", "dataset.limit=2", "sampler.steps=2", "evaluator.samples=2")
    assert len(set(result.column("diversity"))) == 6
    assert None not in result.column("delta_diversity_low")


def test_generated_images_differ_by_the_cosine_of_their_features(run, tmp_path):
    draws = ["model=diffusers", f"model.base={saved('ddpm')}", "dataset=seeds", "dataset.limit=1", "sampler.steps=2"]
    result = run(*draws, "evaluator=diversity", f"evaluator.features={tiny_dino.folder()}")
    (folder,) = (tmp_path / "home/store").glob("v1/samples/*/")
    cache = Cache(tmp_path / "home/store", "samples", folder.name)
    for key in cache._index:
        Image.fromarray(unpack(cache.get(key))).save(f"{key}.png")
    features = tiny_dino.features(tmp_path.glob("*.png"))
    cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in combinations(features, 2)]
    assert len(cosines) == 6
    assert result.column("diversity") == pytest.approx([1 - np.mean(cosines)], 1e-3)


def test_one_sample_is_refused(run):
    run("evaluator=diversity", "evaluator.samples=1", ok=False).refused("evaluator.samples")
