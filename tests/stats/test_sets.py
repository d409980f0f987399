import math
import tracemalloc

import numpy as np
import pytest

from noiseknob.stats import sets
from noiseknob.stats.metrics import SetScore
from noiseknob.stats.sets import FeatureSet, frechet, reference_metrics, set_difference, set_interval, vendi

WIDTH, K = 12, 5


def scores(samples, reference, k=K):
    samples, reference = FeatureSet(samples, k), FeatureSet(reference, k)
    return reference_metrics(samples, reference) | {"fd": frechet(samples, reference), "vendi": vendi(samples)}


@pytest.mark.parametrize(("count", "real_count", "k"), [(150, 150, 5), (65, 200, 3), (129, 40, 1)])
def test_the_ball_metrics_are_those_of_prdc(count, real_count, k, monkeypatch):
    from prdc import compute_prdc

    monkeypatch.setattr(sets, "_BLOCK", 64)
    rng = np.random.default_rng(count)
    samples, real = rng.normal(0.3, 1.1, (count, WIDTH)), rng.normal(0, 1, (real_count, WIDTH))
    ours = scores(samples, real, k)
    for name, value in compute_prdc(real, samples, k).items():
        assert ours[name].value == pytest.approx(value * (1 if name == "density" else 100))


def test_kid_and_fd_are_those_of_torchmetrics(monkeypatch):
    import torch
    from torchmetrics.image.fid import _compute_fid
    from torchmetrics.image.kid import poly_mmd

    monkeypatch.setattr(sets, "_BLOCK", 64)
    rng = np.random.default_rng(0)
    samples, real = (rng.normal(mean, 1, (150, WIDTH)) @ rng.normal(0, 0.4, (WIDTH, WIDTH)) for mean in (0.3, 0))
    ours, a, b = scores(samples, real), torch.from_numpy(samples), torch.from_numpy(real)
    assert ours["kid"].value == pytest.approx(poly_mmd(b, a).item())
    assert ours["fd"].value == pytest.approx(_compute_fid(a.mean(0), a.T.cov(), b.mean(0), b.T.cov()).item())


@pytest.mark.parametrize(("kinds", "copies"), [(1, 5), (4, 2), (7, 30)])
def test_vendi_counts_unrelated_images(kinds, copies):
    rows = np.repeat(np.eye(WIDTH)[:kinds], copies, 0) * np.arange(1, kinds * copies + 1)[:, None]
    assert vendi(FeatureSet(rows, K)).value == pytest.approx(kinds)


def test_copies_of_images_do_not_leave_it_to_rounding():
    real = np.random.default_rng(0).normal(3, 1, (300, 64)).astype(np.float32)
    same = scores(real[::-1], real)
    assert [same[name].value for name in ("precision", "recall", "density", "coverage")] == pytest.approx(
        [100, 100, 1, 100]
    )
    assert same["fd"].value == pytest.approx(0, abs=1e-9)
    assert scores(real[[0] * 100], real)["recall"].value == 0


@pytest.mark.parametrize(
    ("count", "real_count", "empty"),
    [
        (1, 13, {"kid", "fd", "recall", "vendi"}),
        (5, 13, {"fd", "recall"}),
        (12, 13, {"fd"}),
        (13, 13, set()),
        (13, 5, {"fd", "precision", "density", "coverage"}),
        (13, 1, {"kid", "fd", "precision", "density", "coverage"}),
    ],
)
def test_too_few_images_leave_a_metric_empty_with_the_reason(count, real_count, empty):
    rng = np.random.default_rng(0)
    for name, score in scores(rng.normal(size=(count, WIDTH)), rng.normal(size=(real_count, WIDTH))).items():
        assert (score.value is None and "at least" in score.reason) if name in empty else math.isfinite(score.value)


def test_memory_does_not_grow_with_the_pairs(monkeypatch):
    monkeypatch.setattr(sets, "_BLOCK", 256)
    samples, real = np.random.default_rng(0).normal(size=(2, 3000, WIDTH))
    tracemalloc.start()
    scores(samples, real)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 3000  # Under a byte for each pair.


def test_an_interval_of_means_is_students_and_bonferronis():
    from scipy import stats

    a, b = np.random.default_rng(0).normal(size=(2, 24))
    pair = SetScore(a.mean(), by_item=a), SetScore(b.mean(), by_item=b)
    for comparisons in (1, 50):
        interval = set_difference(*pair, np.arange(24), comparisons)
        assert interval[1:3] == pytest.approx(stats.ttest_rel(a, b).confidence_interval(1 - 0.05 / comparisons), 3e-3)

    lacking = [SetScore(side.value, by_item=np.append(np.repeat(side.by_item, 3), np.nan)) for side in pair]
    assert set_difference(*lacking, np.arange(73) // 3) == pytest.approx(set_difference(*pair, np.arange(24)))
    assert math.isnan(set_difference(*pair, np.arange(24) // 2).low)
    assert math.isnan(set_difference(SetScore(1.0), SetScore(2.0), np.arange(24)).low)
    assert math.isnan(set_difference(SetScore(None), pair[0], np.arange(24)).value)


def paired_features(rng, prompts, each, correlation, spread, shift):
    """A baseline and a point whose noise is correlated and `spread` times as wide."""
    share = 0.7 if each > 1 else 0  # Of the variance, what the prompt explains.
    of_prompt = math.sqrt(share) * np.repeat(rng.normal(size=(prompts, WIDTH)), each, 0) + shift
    noise, other = math.sqrt(1 - share) * rng.normal(size=(2, prompts * each, WIDTH))
    variance = share + (1 - share) * spread**2
    return (
        of_prompt + noise,
        of_prompt + spread * (correlation * noise + math.sqrt(1 - correlation**2) * other),
        variance,
    )


def true_kid(variance, shift):
    """Of N(shift, variance) against N(0, 1), but for the reference's own term."""

    def kernel(other_variance, other_shift):  # From the first three cumulants of x·y / d + 1.
        first = shift * other_shift + 1
        second = (variance * other_variance + variance * other_shift**2 + other_variance * shift**2) / WIDTH
        return first**3 + 3 * first * second + 6 * shift * other_shift * variance * other_variance / WIDTH**2

    return kernel(variance, shift) - 2 * kernel(1, 0)


def coverage(prompts, each, real_count, correlation, spread, shift, references):
    """KID's truth is that of the distributions. Precision and density are those of a given reference's balls."""
    rng, groups = np.random.default_rng(0), np.arange(prompts * each) // each
    covered = {"kid": [], "precision": [], "density": []}
    for _ in range(references):
        given = FeatureSet(rng.normal(size=(real_count, WIDTH)), K)
        *many, variance = paired_features(rng, 20_000, min(each, 2), correlation, spread, shift)
        before, after = (
            ((x**2).sum(1, keepdims=True) - 2 * x @ given.rows.T + given.squares < given.radii).sum(1) for x in many
        )
        truth = {
            "kid": true_kid(variance, shift) - true_kid(1, shift),
            "precision": 100 * ((after > 0).mean() - (before > 0).mean()) * (spread != 1),
            "density": (after - before).mean() / K * (spread != 1),
        }
        for _ in range(100):
            pair = [FeatureSet(x, K) for x in paired_features(rng, prompts, each, correlation, spread, shift)[:2]]
            fresh = FeatureSet(rng.normal(size=(real_count, WIDTH)), K)
            for reference, names in ((fresh, ["kid"]), (given, ["precision", "density"])):
                baseline, point = (reference_metrics(side, reference) for side in pair)
                for name in names:
                    interval = set_difference(point[name], baseline[name], groups)
                    if not math.isnan(interval.low):
                        covered[name].append(interval.low <= truth[name] <= interval.high)
    assert all(len(shown) > 80 * references for shown in covered.values())
    return {name: float(np.mean(shown)) for name, shown in covered.items()}


@pytest.mark.parametrize("shift", [0, 0.2, 0.5])
@pytest.mark.parametrize("images", [20, *(pytest.param(images, marks=pytest.mark.slow) for images in (60, 200))])
def test_kids_own_interval_covers_the_truth(images, shift):
    rng, covered = np.random.default_rng(1), []
    for _ in range(1000):
        samples, reference = (FeatureSet(rng.normal(mean, size=(images, WIDTH)), K) for mean in (shift, 0))
        interval = set_interval(reference_metrics(samples, reference)["kid"], np.arange(images))
        covered.append(interval.low <= true_kid(1, shift) + 1 + 3 / WIDTH <= interval.high)
    assert np.mean(covered) >= 0.92


def test_a_percentages_own_interval_ends_at_100():
    interval = set_interval(SetScore(96.0, by_item=np.array([0] + [100.0] * 24)), np.arange(25))
    assert 80 < interval.low < 90
    assert interval.high == 100


def test_intervals_cover_the_truth_with_several_images_to_a_prompt():
    assert min(coverage(25, 3, 60, 0.9, 1.2, 0.3, references=3).values()) >= 0.92


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",  # Prompts, images of each, reference images, correlation, spread, shift.
    [
        (20, 1, 100, 0.9, 1, 0),
        (100, 1, 100, 0, 1, 0.3),
        (100, 1, 100, 0.99, 1, 0.3),
        (30, 4, 100, 0.9, 1, 0.3),
        (20, 1, 100, 0.9, 1.2, 0.3),
        (100, 1, 100, 1, 1.02, 0.3),
        (150, 1, 30, 0.9, 1.3, 0.3),
        (40, 4, 100, 1, 0.8, 0),
        (20, 8, 100, 0.9, 0.3, 0),
    ],
)
def test_intervals_cover_the_truth(setting):
    shares = coverage(*setting, references=10)
    print(setting, shares)
    assert min(shares.values()) >= 0.92
