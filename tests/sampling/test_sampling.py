import json

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler

from noiseknob.sampling.loop import make_noise_source, solve
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.tables import TABLES, scaled_linear
from noiseknob.store.keys import schedule_key

SHAPE = (4, 3, 3)
A = scaled_linear()


def toy(x, t, condition, x0_prev):
    return torch.tanh(x * 0.7 + t.view(-1, 1, 1, 1) / 1000) + 0.1 * x.roll(1, 2)


def gaussian(x, t, condition, x0_prev):
    """The exact denoiser for data drawn from N(0, 0.25)."""
    a = float(A[t[0]])
    return (1 - a) ** 0.5 / (0.25 * a + 1 - a) * x


def noise_of(sampler, ids):
    return make_noise_source([sampler.seed_of(id_) for id_ in ids], SHAPE)


def sample(denoise, schedule, sampler=Sampler(), ids=("a", "b"), prediction="epsilon"):  # noqa: B008
    return solve(denoise, sampler.plan(schedule, prediction), None, noise_of(sampler, ids))


@pytest.mark.parametrize(
    ("ours", "theirs"), [*zip(TABLES, ["scaled_linear", "squaredcos_cap_v2", "sigmoid"], strict=False)]
)
def test_tables_and_timesteps_are_the_official_ones(reference, ours, theirs):
    official = json.loads((reference / "schedules.json").read_text())
    for steps, timesteps in official["timesteps"].items():
        assert list(Sampler(int(steps)).timesteps()) == timesteps
    expected = official["schedules"][theirs]["alpha_bar_at_50_timesteps"]
    np.testing.assert_allclose(Schedule(ours).table()[official["timesteps"]["50"]], expected, rtol=1e-4)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("eta", [0, 0.6])
def test_lam_1_is_diffusers_ddim(prediction, eta):
    theirs = DDIMScheduler(
        1000,
        0.00085,
        0.012,
        "scaled_linear",
        clip_sample=False,
        timestep_spacing="trailing",
        prediction_type=prediction,
    )
    theirs.set_timesteps(50)
    sampler = Sampler(eta=eta)
    noise = noise_of(sampler, ["a", "b"])
    x = noise()
    for t in theirs.timesteps:
        x = theirs.step(toy(x, t.repeat(2), None, None), t, x, eta, variance_noise=noise()).prev_sample
    torch.testing.assert_close(sample(toy, Schedule(), sampler, prediction=prediction), x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("default", [{"eps_scale": 1.0}, {"tsr_k": 1.0}, {"apply": "x0"}, {"t_min": 200, "t_max": 600}])
def test_a_knob_at_its_default_is_exactly_the_baseline(default):
    assert torch.equal(sample(toy, Schedule(**default)), sample(toy, Schedule()))
    assert schedule_key(Schedule(**default)) == schedule_key(Schedule())


@pytest.mark.parametrize("seed", range(12))
def test_knobs_follow_their_formulas_on_a_closed_form_denoiser(seed):
    rng = np.random.default_rng(seed)
    settings = [
        {"lam": rng.uniform(0.8, 1.5)},
        {"lam": rng.uniform(0.9, 1.1), "apply": "x0"},
        {"lam": rng.uniform(0.8, 1.5), "t_min": int(rng.integers(500)), "t_max": int(rng.integers(500, 1000))},
        {"eps_scale": rng.uniform(1.004, 1.1)},
        {"tsr_k": rng.uniform(0.7, 0.95)},
        {"lam": 1.2, "eps_scale": 1.01, "tsr_k": 1.1},
    ][seed % 6]
    knob = Schedule(**settings)

    def powered(t):
        return A[t] ** knob.lam if knob.t_min <= t <= knob.t_max else A[t]

    x = noise_of(Sampler(), ["a", "b"])().double()
    for t in range(999, 0, -20):
        a, a_next = (powered(s) if knob.apply == "table" else A[s] for s in (t, t - 20))
        eps = gaussian(x, [t], None, None) / knob.knobs["eps_scale"] * (a + 1 - a) / (a / knob.knobs["tsr_k"] + 1 - a)
        x0 = (x - (1 - powered(t)) ** 0.5 * eps) / powered(t) ** 0.5
        x = a_next**0.5 * x0 + (1 - a_next) ** 0.5 * eps
    torch.testing.assert_close(sample(gaussian, knob), x0.float(), rtol=1e-4, atol=1e-6)
    assert not torch.allclose(sample(gaussian, Schedule()), x0.float(), rtol=1e-3)


@pytest.mark.parametrize("eta", [0, 1])
def test_noise_depends_on_seed_and_id_alone(eta):
    sampler, knob = Sampler(10, eta), Schedule(lam=1.3, t_max=500)
    together = sample(toy, knob, sampler, ["a", "b", "c"])
    torch.testing.assert_close(sample(toy, knob, sampler, ["c", "a"]), together[[2, 0]])
    assert not torch.allclose(together[0], together[1])
    assert not torch.allclose(sample(toy, knob, Sampler(10, eta, seed=1), ["a"]), together[:1])


def test_shared_noise_is_the_seeds_first_draw():
    expected = torch.randn((1, *SHAPE), generator=torch.Generator().manual_seed(7))
    assert torch.equal(noise_of(Sampler(seed=7, noise="shared"), ["a", "b"])(), expected.repeat(2, 1, 1, 1))


def test_every_step_count_starts_from_the_noisiest_timesteps():
    trailing = DDIMScheduler(timestep_spacing="trailing")
    for steps in range(1, 1001):
        timesteps, stride = list(Sampler(steps).timesteps()), 1000 // steps
        trailing.set_timesteps(steps)
        keeps_ldmsegs = steps * stride - 1 >= 979
        expected = range(steps * stride - 1, -1, -stride) if keeps_ldmsegs else trailing.timesteps[:steps].tolist()
        assert timesteps == list(expected)
        assert len(set(timesteps)) == steps
        assert 0 <= timesteps[-1] <= timesteps[0]
        assert timesteps[0] >= 979
