"""sampler.solver=dpmpp_2m."""

import math

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler
from test_sampling import A, gaussian, noise_of, sample, toy

from noiseknob.sampling.loop import solve
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import MODEL, Schedule

pytestmark = pytest.mark.usefixtures("no_page")


def by_diffusers(denoise, levels, sampler, prediction="epsilon"):
    betas = 1 - levels / np.append(1, levels[:-1])
    theirs = DPMSolverMultistepScheduler(trained_betas=betas, prediction_type=prediction, final_sigmas_type="zero")
    theirs.set_timesteps(timesteps=list(sampler.timesteps()))
    x = noise_of(sampler, ["a", "b"])()
    for t in theirs.timesteps:
        x = theirs.step(denoise(x, t.repeat(2), None, None), t, x).prev_sample
    return x


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize(("steps", "lam"), [(1, 1), (2, 1), (3, 1), (7, 1), (50, 1), (7, 1.3), (20, 0.8)])
def test_it_is_diffusers_solver_on_the_powered_levels(prediction, steps, lam):
    sampler = Sampler(steps, solver="dpmpp_2m")
    ours = sample(toy, Schedule(lam=lam), sampler, prediction=prediction)
    torch.testing.assert_close(ours, by_diffusers(toy, A**lam, sampler, prediction), rtol=2e-4, atol=2e-4)
    assert torch.equal(ours, sample(toy, Schedule(lam=lam), Sampler(steps), prediction=prediction)) == (steps < 3)


@pytest.mark.parametrize("rival", [{"eps_scale": 1.05}, {"tsr_k": 1.3}, {"lam": 1.2, "eps_scale": 0.9, "tsr_k": 0.8}])
def test_the_rivals_scale_the_noise_that_it_is_given(rival):
    knob, sampler = Schedule(**rival), Sampler(10, solver="dpmpp_2m")

    def scaled(x, t, *rest):
        a = A[t[0]] ** knob.lam
        return gaussian(x, t, *rest) / knob.knobs["eps_scale"] / (a / knob.knobs["tsr_k"] + 1 - a)

    expected = by_diffusers(scaled, A**knob.lam, sampler)
    torch.testing.assert_close(sample(gaussian, knob, sampler), expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(("solver", "order"), [("ddim", 1), ("dpmpp_2m", 2)])
def test_the_error_falls_with_the_solvers_order(solver, order):
    def error(steps):
        levels = 1 / (1 + np.exp(np.linspace(-4, 4, steps + 1)))  # Even in log-SNR.
        variance = 0.25 * levels + 1 - levels

        def exact_noise(x, t, *rest):
            return math.sqrt(1 - levels[t[0]]) / variance[t[0]] * x

        plan = Sampler(steps + 1, solver=solver).plan(Schedule(MODEL), model_levels=levels)
        x0 = solve(exact_noise, plan, None, lambda: torch.ones(1, 1)).item()
        # The exact path keeps x in step with its deviation; the last x0 is the posterior mean at the last level.
        return abs(x0 - math.sqrt(variance[0] / variance[-1]) * 0.25 * math.sqrt(levels[0]) / variance[0])

    errors = np.array([error(steps) for steps in (40, 80, 160)])
    assert np.log2(errors[:-1] / errors[1:]) == pytest.approx([order] * 2, abs=0.2)


@pytest.mark.parametrize(("lam", "first_order"), [(1, [999, 99]), (1.3, [999, 699, 599, 299, 199, 99])])
def test_steps_that_touch_the_edge_of_a_range_are_ddims(lam, first_order):
    knob = Schedule(lam=lam, t_min=250, t_max=650)
    pairs = zip(Sampler(10, solver="dpmpp_2m").plan(knob), Sampler(10).plan(knob), strict=True)
    assert [second.t for second, first in pairs if second == first] == first_order


def test_it_refuses_what_has_no_meaning_for_it(run):
    run("sampler.solver=dpmpp_2m", "sampler.eta=0.5", ok=False).refused("sampler.eta", "dpmpp_2m")
    run("sampler.solver=dpmpp_2m", "schedule.apply=x0", "schedule.lam=1.1", ok=False).refused("apply=x0", "dpmpp_2m")
    run("sampler.solver=heun", ok=False).refused("sampler.solver", "dpmpp_2m")


def test_ddim_shares_the_default_samples_and_the_second_order_does_not(run):
    result = run("-m", "sampler.solver=auto,ddim,dpmpp_2m")
    assert result.work("sampled") == 12
    assert result.scores(0) == result.scores(1) != result.scores(2)
