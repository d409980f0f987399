"""Class maps: their metrics, ensembles, files and bad input."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import PLUGINS
from PIL import Image
from scipy.ndimage import binary_erosion

import noiseknob
from noiseknob.stats.bootstrap import metric_difference
from noiseknob.tasks.registry import task_of
from noiseknob.tasks.semantic.counts import boundary
from noiseknob.tasks.semantic.evaluator import METRICS

pytestmark = pytest.mark.usefixtures("no_page")
DATA = ["dataset=folder", "dataset.root=data", "dataset.limit=null"]
SAVED = [*DATA, "model=saved", "model.root=saved", "model.gives=classes", "evaluator=semantic"]
CLASSY = ["-cd", PLUGINS, *DATA, "model=classy", "evaluator=semantic", "evaluator.classes=4", "sampler.steps=1"]
merge = task_of("classes").merge


def write(truths, predictions=()):
    for folder in ("data/images", "data/labels", "saved"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    for number, truth in enumerate(truths):
        red = (np.asarray(truth) % 5 * 50).astype(np.uint8)
        Image.fromarray(np.dstack([red] * 3)).save(f"data/images/{number:02d}.png")
        Image.fromarray(np.asarray(truth, np.uint8)).save(f"data/labels/{number:02d}.png")
    for number, prediction in enumerate(predictions):
        if np.ndim(prediction) == 3:
            np.save(f"saved/{number:02d}.npy", prediction)
        else:
            Image.fromarray(np.asarray(prediction, np.uint8)).save(f"saved/{number:02d}.png")


def blocks(count, classes=4, seed=0):
    return np.random.default_rng(seed).integers(classes, size=(count, 3, 4)).repeat(4, 1).repeat(4, 2)


def class_rows(result):
    with (result.folder / "classes.csv").open() as file:
        return list(csv.DictReader(file))


def predictions(result, number=0):
    return noiseknob.load_predictions(result.folder, result.rows[number]["point"])


@pytest.mark.parametrize("side", [1, 6])
def test_the_metrics_equal_torchmetrics_with_void_and_absent_classes(run, side):
    from torchmetrics.functional import classification
    from torchmetrics.segmentation import DiceScore

    rng, classes = np.random.default_rng(side), 9
    present = [rng.choice(6, rng.integers(1, 5), replace=False) for _ in range(7)]  # Classes 6 to 8 are never true.
    truths = np.stack([rng.choice(ids, (30 // side, 36 // side)) for ids in present]).repeat(side, 1).repeat(side, 2)
    logits = rng.normal(size=(7, classes, 30 // side, 36 // side)).repeat(side, 2).repeat(side, 3)
    logits += 2.5 * (truths[:, None] == np.arange(classes)[:, None, None])
    logits[:, 7:] = -30  # Classes 7 and 8 are never predicted.
    truths[:, :, :5] = 255
    probabilities, target = torch.tensor(logits).softmax(1).float(), torch.tensor(truths)
    write(truths, probabilities.numpy())
    result = run(*SAVED, f"evaluator.classes={classes}")

    options = {"num_classes": classes, "ignore_index": 255}
    one_hot = [
        torch.nn.functional.one_hot(ids % 255, classes).permute(0, 3, 1, 2) * (target != 255)[:, None]
        for ids in (probabilities.argmax(1), target)
    ]
    expected = {
        "miou": classification.multiclass_jaccard_index(probabilities, target, **options),
        "accuracy": classification.multiclass_accuracy(probabilities, target, average="micro", **options),
        "ece": classification.multiclass_calibration_error(probabilities, target, n_bins=15, **options),
        "dice": DiceScore(classes, include_background=False, average="macro")(*one_hot),
    }
    for name, value in expected.items():
        assert result.column(name)[0] == pytest.approx(100 * value.item(), abs=2e-3), name

    rows = class_rows(result)
    by_class = {
        "miou": classification.multiclass_jaccard_index(probabilities, target, average="none", **options)[:7],
        "accuracy": classification.multiclass_accuracy(probabilities, target, average="none", **options)[:6],
        "dice": DiceScore(classes, average="none")(*one_hot)[:7],
    }
    for name, values in by_class.items():
        found = [float(row[name] or 0) for row in rows[: len(values)]]
        assert found == pytest.approx(100 * values.numpy(), abs=1e-4), name
    chosen = (probabilities.argmax(1) == 2) & (target != 255)
    ece = classification.multiclass_calibration_error(probabilities.movedim(1, -1)[chosen], target[chosen], classes)
    assert float(rows[2]["ece"]) == pytest.approx(100 * ece.item(), abs=2e-3)
    assert [row["miou"] for row in rows[7:]] == ["", ""]


def test_dice_leaves_out_an_image_only_if_both_masks_are_empty(run):
    empty, half, full = np.zeros((4, 4)), np.repeat([[255], [255], [0], [0]], 4, 1), np.full((4, 4), 255)
    write([empty, empty, half, full], [empty, half, empty, half])
    result = run(*SAVED, "evaluator.classes=2")
    assert result.column("dice") == [pytest.approx(100 * (0 + 0 + 2 / 3) / 3)]
    assert [row["class"] for row in class_rows(result)] == ["background", "foreground"]
    assert result.column("ece") == [None]
    assert "missing" not in result.rows[0]
    assert " ece" not in result.out


def test_boundary_iou_of_a_shifted_square(run):
    # The diagonal is 14.1, so a boundary is 1 pixel wide. A square of 4 has a ring of 12 pixels. Shifted by one column,
    # the two rings share 3 pixels in the top row and 3 in the bottom one.
    truth, shifted = np.zeros((2, 10, 10))
    truth[3:7, 3:7] = shifted[3:7, 4:8] = 1
    write([truth], [shifted])
    result = run(*SAVED, "evaluator.classes=[tissue,cell]")
    background, cell = (float(row["boundary_iou"]) for row in class_rows(result))
    assert cell == pytest.approx(100 * 6 / 18)
    # The background's boundary is the image's 36 outer pixels and a ring of 20, of which the two maps share 10.
    assert background == pytest.approx(100 * 46 / 66)
    assert result.column("boundary_iou") == [pytest.approx((background + cell) / 2)]


@pytest.mark.parametrize("shape", [(3, 200), (40, 60), (130, 190), (1, 1)])
def test_a_boundary_is_what_an_erosion_removes(shape):
    ids = np.random.default_rng(0).integers(3, size=(9, 9)).repeat(22, 0).repeat(23, 1)[: shape[0], : shape[1]]
    width = max(1, round(0.02 * np.hypot(*shape)))
    interior = np.any([binary_erosion(ids == id_, np.ones((3, 3)), width) for id_ in range(3)], 0)
    assert np.array_equal(boundary(ids), ~interior)


def simulated_counts(rng, images, shares, gain):
    """Intersections and unions of two segmenters, on images that each have only some of the classes."""
    area = (rng.random((images, len(shares))) < shares) * rng.gamma(1.5, 1000, (images, len(shares)))
    ease = rng.beta(5, 3, area.shape)
    sides = [np.clip(ease + shift + rng.normal(0, 0.08, area.shape), 0, 1) for shift in (gain, 0)]
    return [METRICS[0].terms({"intersections": area * side, "unions": area * (1.3 - 0.3 * side)}) for side in sides]


@pytest.mark.parametrize(
    ("images", "classes", "trials"),
    [(40, 5, 150), *(pytest.param(*case, 400, marks=pytest.mark.slow) for case in [(20, 2), (100, 19), (300, 150)])],
)
def test_the_interval_of_miou_covers_the_true_difference(images, classes, trials):
    rng, miou, shares = np.random.default_rng(0), METRICS[0], np.geomspace(0.9, 0.1 if classes < 20 else 0.02, classes)
    ours, theirs = (miou.ratio(terms.sum(0)) for terms in simulated_counts(rng, 4_000_000 // classes, shares, 0.03))
    intervals = [
        metric_difference(miou, *simulated_counts(rng, images, shares, 0.03), np.arange(images)) for _ in range(trials)
    ]
    print(coverage := np.mean([interval.low <= ours - theirs <= interval.high for interval in intervals]))
    assert coverage >= 0.92


@pytest.mark.parametrize("seed", range(8))
def test_equal_members_come_back_and_a_majority_wins(seed):
    rng = np.random.default_rng(seed)
    count, classes = rng.integers(2, 9), rng.integers(2, 400)
    members = rng.choice(rng.integers(classes, size=3), (count, 9, 7))
    probabilities = rng.dirichlet(np.ones(classes), (9, 7)).transpose(2, 0, 1).astype(np.float32)
    assert np.array_equal(merge([members[0]] * count).output, members[0])
    assert np.array_equal(merge([probabilities] * count), probabilities)
    merged, confidence = merge(list(members))
    votes = (members == merged).sum(0)
    assert all((votes >= (members == id_).sum(0)).all() for id_ in np.unique(members))
    assert confidence.levels / 65535 == pytest.approx(votes / count, abs=1e-4)


@pytest.mark.parametrize("model", ["classy", "classy_pipeline"])
def test_an_ensemble_averages_the_probabilities_and_stores_only_class_and_confidence(run, model):
    write(blocks(3))
    whole = run(*CLASSY[:5], f"model={model}", "sampler.steps=1", "evaluator=members")
    members = [json.loads(line) for line in (whole.point() / "details.jsonl").read_text().splitlines()]
    result = run("-m", *CLASSY, f"model={model}", "sampler.ensemble=1,3", "paths.cache=store")
    assert np.array_equal(list(predictions(result, 1).values()), np.mean(members, 1).argmax(1))
    assert np.array_equal(list(predictions(result, 0).values()), np.array(members)[:, 0].argmax(1))
    with zipfile.ZipFile(result.point(1) / "predictions.zip") as archive:
        assert np.array_equal(Image.open(archive.open("000000.png")), predictions(result, 1)["00.png"])
        confidence = np.asarray(Image.open(archive.open("000000.confidence.png"))) / 65535
    assert confidence == pytest.approx(np.mean(members[0], 0).max(0), abs=1e-4)
    stages = ["outputs", "ensembles"] + ["samples"] * (model != "classy")
    assert not any(b"NUMPY" in path.read_bytes() for stage in stages for path in Path("store/v1", stage).rglob("*.*"))
    assert result.column("delta_miou")[1] > 0
    assert run("-m", *CLASSY, f"model={model}", "sampler.ensemble=1,3", "paths.cache=store").work("sampled") == 0


def test_class_0_counts_and_each_class_has_a_paired_interval(run):
    write(blocks(12))
    result = run("-m", *CLASSY, "model.form=ids", "model.sharpness=1,3", "sampler.seed=1,2")
    rows = [row for row in class_rows(result) if row["model.sharpness"] == "3.0"]
    assert [row["class_id"] for row in rows] == list("0123")
    for name in ("miou", "dice", "boundary_iou", "accuracy"):
        assert result.column(f"delta_{name}_low")[-1] > 0
        assert all(0 < float(r[f"delta_{name}_low"]) < float(r[f"delta_{name}"]) for r in rows)
    assert "Best: the highest miou is at model.sharpness=3.0" in result.out


def test_consistency_diversity_tune_predict_and_export(run, cli):
    write(blocks(24))
    model = [*CLASSY[:6], "sampler.steps=1", "dataset.limit=4"]
    clean, hazy = run("-m", *model, "evaluator=consistency", "dataset.haze=0,0.5").column("drift")
    assert clean == 0 < hazy
    unsure, sure = run("-m", *model, "evaluator=diversity", "model.sharpness=1,50").column("diversity")
    assert unsure > sure == 0
    tuned = run(*CLASSY, "sampler.ensemble=1,5", command="tune")
    assert "sampler.ensemble=5" in tuned.out.splitlines()[-1]

    swept = run(*CLASSY)
    assert (
        cli("predict", "data/images/03.png", *CLASSY[:2], "model=classy", "sampler.steps=1", "paths.out=p").status == 0
    )
    assert np.array_equal(Image.open("p/03.classes.png"), predictions(swept)["03.png"])
    assert Image.open("p/03.overlay.png").size == (16, 12)
    assert cli("export", swept.folder).status == 0
    again = run(*SAVED, f"model.root={swept.folder}/export/{swept.rows[0]['point']}", "evaluator.classes=4")
    assert again.column("miou") == swept.column("miou")


def test_a_users_own_evaluator_gets_the_output_and_the_labels_as_before(run):
    write([np.repeat([[0, 1, 2]], 16, 0)])
    for form, axes in (("logits", 3), ("last", 3), ("foreground", 2)):
        result = run(*CLASSY[:6], f"model.form={form}", "evaluator=whole")
        assert (result.column("axes"), result.column("segments")) == ([axes], [2])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.form=logits", ["logits", "softmax"]),
        ("model.form=last", ["(classes, rows, cols)", "first axis"]),
        ("model.form=foreground", ["(classes, rows, cols)", "1 - p"]),
        ("model.form=small", ["00.png", "size"]),
        ("model.classes=3", ["3 classes", "evaluator.classes"]),
    ],
)
@pytest.mark.parametrize("ensemble", [1, 2])
def test_a_bad_output_gets_one_line(run, override, words, ensemble):
    write(blocks(1))
    result = run(*CLASSY, override, f"sampler.ensemble={ensemble}", ok=False)
    assert result.status == 2
    (line,) = result.err.splitlines()
    assert all(word in line for word in words), line


def test_bad_labels_and_classes_are_refused_before_sampling(run):
    write([*blocks(2), blocks(1)[0] + 4])
    run(*CLASSY, ok=False).refused("labels/02.png", "7", "evaluator.classes", "dataset.ignore")
    run(*CLASSY, "evaluator.classes=null", ok=False).refused("evaluator.classes")
    run(*CLASSY, "evaluator.classes=1", ok=False).refused("evaluator.classes")
    square = np.zeros((24, 24))
    square[6:17, 5:15] = 255
    write([np.asarray(Image.fromarray(square.astype(np.uint8)).rotate(20, Image.Resampling.BILINEAR))] * 3)
    run(*CLASSY, "evaluator.classes=2", "dataset.ignore=none", ok=False).refused("labels/00.png", "smoothed")


def test_ignore_makes_any_value_void_and_0_too(run):
    write([[[0, 0, 1, 2]]], [[[1, 2, 1, 1]]])
    assert run(*SAVED, "evaluator.classes=3").column("accuracy") == [25]
    assert run(*SAVED, "evaluator.classes=3", "dataset.ignore=0").column("accuracy") == [50]
    assert run(*SAVED, "evaluator.classes=3", "dataset.ignore=2").column("miou") == [pytest.approx(100 * 0.5 / 3)]
