"""A user's class is checked once, before it is used, and the model owns its noise levels."""

import itertools
import json
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import pytest

from noiseknob.datasets.haze import add_haze
from noiseknob.datasets.scenes import Scenes
from noiseknob.store.codec import unpack

pytestmark = pytest.mark.usefixtures("no_page")
SOURCE = '''
import numpy as np
import torch
from noiseknob.schedules import tables
from noiseknob.stats.metrics import Metric, SetMetric

class Gaussian:
    """The exact denoiser for data drawn from N(mean, 0.25), under `table`."""
    takes, gives, latent_shape, table = "image", "field", (1, 8, 8), tables.scaled_linear()

    def load(self, device, dtype):
        return self

    def encode(self, picture):
        return torch.ones(1, 1, 1)

    def eps(self, x, t, mean):
        a = torch.tensor(self.table, dtype=torch.float32)[t].view(-1, 1, 1, 1)
        return (1 - a).sqrt() * (x - a.sqrt() * mean) / (0.25 * a + 1 - a)

    def denoise(self, x, t, condition, x0_prev):
        return self.eps(x, t, condition)

    def decode(self, latents, size):
        return latents[0].numpy()

class Spread:
    takes, needs, metrics = "field", set(), [Metric("spread"), Metric("mean")]

    def score(self, case):
        return {{"spread": case.output.std(), "mean": case.output.mean()}}

class Model(Gaussian):
{model}

class Evaluator(Spread):
{evaluator}
'''
_numbers = itertools.count()


@pytest.fixture
def plug(run):
    def call(*overrides, model="pass", evaluator="pass", ok=True):
        module = f"plugged{next(_numbers)}"
        bodies = (textwrap.indent(textwrap.dedent(body), "    ") for body in (model, evaluator))
        Path(f"{module}.py").write_text(SOURCE.format(**dict(zip(("model", "evaluator"), bodies, strict=True))))
        for group in ("model", "evaluator"):
            Path("mine", group).mkdir(parents=True, exist_ok=True)
            Path("mine", group, "mine.yaml").write_text(f"_target_: {module}.{group.title()}")
        return run("-m", "-cd", "mine", "model=mine", "evaluator=mine", *overrides, ok=ok)

    return call


def fields(result):
    with zipfile.ZipFile(result.point() / "predictions.zip") as archive:
        return np.stack([unpack(archive.read(row["file"])) for row in result.scores()])


def assert_samples_the_data(result):
    assert (fields(result).mean(), fields(result).std()) == pytest.approx((1, 0.5), abs=0.06)


@pytest.mark.parametrize(
    "model",
    [
        'schedule, table = "cosine", tables.cosine()',
        'schedule, table = "linear", tables.linear()',
        'schedule, table = "noiseknob.schedules.tables.linear", tables.linear()',
        "schedule = table = np.linspace(0.9999, 0.0001, 4000)",
        "schedule = table = tables.linear()[::10]",
    ],
)
def test_a_model_is_sampled_under_the_schedule_that_it_declares(plug, model):
    result = plug("sampler.steps=100", "schedule.lam=1,1.2", model=model)
    assert_samples_the_data(result)
    assert result.column("delta_spread")[0] == 0 != result.column("delta_spread")[1]


def test_a_table_of_another_length_than_the_models_is_refused(plug):
    plug("schedule=cosine", model="schedule = tables.linear()[::10]", ok=False).refused("1000 levels", "trained on 100")


def test_naming_the_models_own_schedule_is_the_same_point(run):
    result = run("-m", "schedule=model,scaled_linear,linear")
    assert [row["schedule"] for row in result.rows] == ["scaled_linear", "linear"]
    assert result.column("delta_pq")[0] == 0


def test_a_model_may_take_no_input(plug):
    model = """
    takes, encode = None, None
    def denoise(self, x, t, condition, x0_prev):
        assert condition is None
        return self.eps(x, t, 1.0)
    """
    result = plug("dataset=seeds", "sampler.steps=100", model=model)
    assert_samples_the_data(result)
    assert len({field.tobytes() for field in fields(result)}) == 6
    assert "dataset=seeds" in plug(model=model, ok=False).err
    assert "per_item" in plug("dataset=seeds", "sampler.noise=shared", model=model, ok=False).err


@pytest.mark.parametrize(
    ("encoding", "mean"),
    [
        ("torch.tensor([3]), torch.full((1, 1, 1), 4.0)", "condition[1] - condition[0].view(-1, 1, 1, 1)"),
        ('{"size": torch.ones(1, 1, 1), "ids": torch.tensor([0])}', 'condition["size"][condition["ids"][:, 0]]'),
    ],
)
def test_a_condition_may_be_several_tensors(plug, encoding, mean):
    model = f"""
    def encode(self, picture):
        return {encoding}
    def denoise(self, x, t, condition, x0_prev):
        return self.eps(x, t, {mean})
    """
    np.testing.assert_allclose(fields(plug(model=model)), fields(plug()), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ('prediction = "eps"', ["prediction", "'eps'", "epsilon"]),
        ("def denoise(self, x, t, c, x0): return x[:, :, :1]", ["denoise", "(4, 1, 1, 8)", "(4, 1, 8, 8)"]),
        ("def denoise(self, x, t, c, x0): return (x,)", ["denoise", "tuple"]),
        ("def denoise(self, x, t): return x", ["denoise(x, t, condition, x0_prev)"]),
        ("def encode(self, picture): return picture", ["encode", "tensor"]),
        ('takes = "images"', ["takes", "'images'"]),
        ("gives = None", ["gives"]),
        ("load = None", ["load"]),
        ("latent_shape = 8", ["latent_shape"]),
        ('schedule = "sigmoid"', ["schedule", "'sigmoid'"]),
        ("schedule = np.linspace(0.0001, 0.02, 1000)", ["schedule", "alpha_bar"]),
        ("schedule = [0.9, 0.1]", ["sampler.steps"]),
        ('schedule = "model"', ["schedule", "'model'", "trained on"]),
        ('is_pipeline, schedule = True, "cosine"', ["is_pipeline", "schedule"]),
        ("def accepts(self): ...", ["accepts(takes, schedule, sampler)"]),
        ('prediction = "sample"\ndef load(self, device, dtype): return Gaussian()', ["prediction", "load()"]),
        ("batch_sizes = 8", ["batch_sizes"]),
        ("thresholds = [0.5]", ["thresholds"]),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_its_member(plug, model, words):
    plug(model=model, ok=False).refused(*words)


@pytest.mark.parametrize(
    ("evaluator", "words"),
    [
        ('metrics = ["abs_rel"]', ["metrics", "Metric("]),
        ('metrics = Metric("spread")', ["metrics"]),
        ('metrics = [Metric("a"), Metric("a")]', ["metrics", "one name"]),
        ('metrics = [SetMetric("a")]', ["score_set"]),
        ("def score_set(self, features, remember): ...", ["score_set", "SetMetric"]),
        ("def controls(self): ...", ["controls(thresholds)"]),
        ("scoring_threads = 0", ["scoring_threads"]),
        ('needs = "image"', ["needs"]),
        ('counts = "tp"', ["counts"]),
        ("def score(self): ...", ["score(case)"]),
    ],
)
def test_an_evaluator_that_does_not_fit_is_refused_by_its_member(plug, evaluator, words):
    plug(evaluator=evaluator, ok=False).refused(*words)


def test_attributes_of_a_users_own_mean_nothing_to_noiseknob(plug):
    own = "thresholds = controls = judge = threads = vote_th = accepts = generate = for_model = [0.5, 0.75]"
    result = plug(evaluator=own, model=own.partition(" = ")[2])
    assert result.column("spread") == plug().column("spread")
    assert "judge" not in result.rows[0]


THRESHOLDED = """
thresholds = {"cut": 0.0}
def decode(self, latents, size):
    return lambda cut: (latents[0] > cut).float().numpy()
"""


def test_a_users_evaluator_takes_the_thresholds_of_a_users_model(plug):
    result = plug("evaluator.cut=0,1,2", model=THRESHOLDED)
    assert result.work("sampled") == 6
    assert result.column("mean")[0] > result.column("mean")[1] > result.column("mean")[2]
    assert "did you mean evaluator.cut" in plug("evaluator.cat=1", model=THRESHOLDED, ok=False).err
    assert "no such threshold" in plug("evaluator.mask_th=0.7", model=THRESHOLDED, ok=False).err
    assert "must be a finite number" in plug("evaluator.cut=high", model=THRESHOLDED, ok=False).err


def test_a_users_evaluator_takes_the_thresholds_of_a_builtin_model(plug, run):
    evaluator = 'takes = "segments"\ndef score(self, case): return {"spread": 0, "mean": (case.output > 0).mean()}'
    settings = ["model=mini", "sampler.ensemble=3"]
    for key in ("evaluator.mask_th=0.5,0.99", "evaluator.vote_th=0.3,1"):
        loose, strict = plug(*settings, key, evaluator=evaluator).column("mean")
        assert loose > strict
    assert run(*settings, "evaluator.mask_th=0.99").work("decoded") == 0


def test_an_evaluators_own_argument_stays_its_own(plug):
    evaluator = """
    def __init__(self, mask_th: float): self.mask_th = mask_th
    def score(self, case): return {"spread": 0, "mean": self.mask_th}
    """
    assert plug("evaluator.mask_th=7", evaluator=evaluator).column("mean") == [7]


def test_thresholds_that_decode_would_ignore_are_refused(plug):
    assert "must return a function" in plug(model='thresholds = {"cut": 0.0}', ok=False).err


def test_a_users_evaluator_gets_the_threshold_control_and_batches(plug):
    evaluator = """
    metrics = [Metric("mean", higher_is_better=False)]
    def controls(self, thresholds): return {"cut": [thresholds["cut"] + 1, thresholds["cut"] + 2]}
    def score_batch(self, cases): return [self.score(case) | {"batch": len(cases)} for case in cases]
    """
    result = plug("schedule.lam=1,1.2", model=THRESHOLDED, evaluator=evaluator)
    assert "the best stricter threshold (cut=2.0)" in result.out
    assert [row["batch"] for row in result.scores()] == [4, 4, 4, 4, 2, 2]


def test_decode_may_ask_for_the_input_image(plug):
    result = plug("dataset.haze=0.1", model="def decode(self, latents, size, image): return image[..., 0] / 1")
    scenes = Scenes()
    assert np.array_equal(fields(result), [add_haze(scenes.input(id_), 0.1)[..., 0] for id_ in scenes.first_ids(6)])


def test_a_users_metric_may_have_any_name(plug):
    evaluator = """
    takes, metrics = "depth", [Metric("judge"), Metric("confidence"), Metric("features")]
    def score(self, case):
        return {"judge": 1, "confidence": 2, "features": 3}
    """
    result = plug("sampler.ensemble=3", evaluator=evaluator, model='gives = "depth"')
    assert [result.column(name) for name in ("judge", "confidence", "features")] == [[1], [2], [3]]


def test_an_output_that_is_no_array_is_refused_and_its_samples_are_kept(plug):
    result = plug(model="def decode(self, latents, size): return {0: latents}", ok=False)
    assert result.status == 2
    assert "decode() must return an array" in result.err
    assert list(Path("home/store/v1/samples").glob("*/*"))


def test_an_evaluator_gets_as_many_samples_as_it_asks_for(plug):
    evaluator = """
    needs_samples = 3
    def score(self, case):
        assert case.outputs[0] is case.output
        return {"spread": len({output.tobytes() for output in case.outputs}), "mean": case.output.mean()}
    """
    result = plug(evaluator=evaluator)
    assert result.column("spread") == [3]
    assert result.work("sampled") == 18
    assert result.column("mean") == pytest.approx(plug().column("mean"))
    assert json.loads((result.point() / "point.json").read_text())["work"]["encoded"] == 6
