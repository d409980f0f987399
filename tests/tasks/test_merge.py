"""Ensembles of segments."""

import numpy as np
import pytest

from noiseknob.datasets.base import present
from noiseknob.datasets.scenes import VALIDATION_STREAM, draw_scene
from noiseknob.sampling.plan import Sampler
from noiseknob.tasks.registry import task_of

pytestmark = pytest.mark.usefixtures("no_page")
merge = task_of("segments").merge


def ensemble(seed):
    """Odd seeds give coarse random maps, which are full of ties; even ones, flawed copies of a scene."""
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 9)
    if seed % 2:
        return list(rng.integers(0, 4, (count, 3, 4), np.uint8))
    truth = draw_scene(seed, VALIDATION_STREAM)[1]
    return [rng.integers(0, 12, 16, np.uint8)[np.roll(truth, rng.integers(-2, 3, 2), (0, 1))] for _ in range(count)]


def segments(merged):
    """Each segment's pixels and confidence, without its id."""
    assert sorted(merged.confidence) == present(merged.output)
    return {(merged.output == id_).tobytes(): share for id_, share in merged.confidence.items()}


def row(text):
    return np.array([[int(digit) for digit in text]], np.uint8)


@pytest.mark.parametrize("seed", range(40))
def test_properties(seed):
    members, rng = ensemble(seed), np.random.default_rng(seed)
    same = merge([members[0]] * len(members), 1.0)
    assert np.array_equal(same.output, members[0])
    assert set(same.confidence.values()) <= {1.0}

    shuffled = [members[n] for n in rng.permutation(len(members))]
    renamed = [np.append(0, 1 + rng.choice(2**24 - 1, 15, replace=False))[member] for member in shuffled]
    looser = None
    for vote_th in (0, 0.3, 0.5, 0.8, 1):
        merged = merge(members, vote_th)
        assert np.array_equal(merge(shuffled, vote_th).output, merged.output)
        assert segments(merge(renamed, vote_th)) == segments(merged)
        if looser is not None:
            assert segments(merged) == {mask: share for mask, share in looser.items() if share >= vote_th}
        looser = segments(merged)


@pytest.mark.parametrize(
    ("members", "vote_th", "expected", "confidence"),
    [
        (["11112222", "11112222", "11111111"], 0.5, "11112222", {1: 2 / 3, 2: 2 / 3}),  # An IoU of 0.5 is no vote.
        (["11111111", "11111111", "11122223"], 0.5, "11111111", {1: 2 / 3}),
        (["11122222", "11112222", "11111222"], 0.5, "11112222", {1: 1, 2: 1}),  # The middle border wins.
        (["11100022", "11100000", "11100000"], 0.5, "11100000", {1: 1}),
        (["11100022", "11100000", "11100000"], 0.3, "11100022", {1: 1, 2: 1 / 3}),
        (["01110000", "00111000", "00111100"], 0.5, "00111000", {1: 2 / 3}),  # On void, masks do not swell.
        (["11000022", "11000022", "11111111"], 0.5, "11000022", {1: 2 / 3, 2: 2 / 3}),  # One flood joins nothing.
        (["11000000"] * 3 + ["11111111"] * 2, 0.5, "11000000", {1: 3 / 5}),
        (["11111000"] * 3 + ["11111111"] * 2, 0.5, "11111000", {1: 1}),
        (["00000000", "00000000"], 0.0, "00000000", {}),
    ],
)
def test_hand_worked_votes(members, vote_th, expected, confidence):
    merged = merge([row(member) for member in members], vote_th)
    assert merged.output.tolist() == row(expected).tolist()
    assert merged.confidence == confidence


def test_more_segments_than_the_members_type_can_number():
    ids, void = np.arange(1, 201, dtype=np.uint8), np.zeros(200, np.uint8)
    merged = merge([np.stack([ids, void]), np.stack([void, ids])], 0.5)
    assert len(present(merged.output)) == len(merged.confidence) == 400


def test_boolean_masks_merge():
    merged = merge([row(text).astype(bool) for text in ("0111", "0110", "0110")], 0.5)
    assert merged.output.tolist() == [[0, 1, 1, 0]]
    assert merged.confidence == {1: 1}


def test_members_are_ordinary_samples(run):
    single = run()
    assert run("sampler.ensemble=1", "evaluator.vote_th=0.9").scores() == single.scores()
    five, ten = run("sampler.ensemble=5"), run("sampler.ensemble=10")
    assert [five.work("sampled"), ten.work("sampled"), five.work("encoded") + ten.work("encoded")] == [24, 30, 0]
    assert ten.column("pq")[0] > single.column("pq")[0] + 5

    votes = run("-m", "sampler.ensemble=10", "evaluator.vote_th=0.1,0.5,0.9")
    assert votes.work("sampled") == votes.work("decoded") == 0
    assert votes.column("recall")[0] > votes.column("recall")[2]
    assert votes.column("precision")[0] < votes.column("precision")[2]

    fresh = run("sampler.ensemble=10", "paths.cache=another", "runtime.batch_size=7")
    assert fresh.counts == ten.counts
    assert run("sampler.ensemble=5", "sampler.seed=43").work("sampled") == 30


@pytest.mark.parametrize("noise", ["per_item", "shared"])
def test_two_seeds_share_no_member(noise):
    seeds = [Sampler(seed=seed, noise=noise).seed_of("a", number) for seed in range(50) for number in range(50)]
    assert len(set(seeds)) == len(seeds)
