"""Each knob does to a diffusers scheduler what it does in our own loop."""

import diffusers
import numpy as np
import pytest
import torch

from noiseknob.sampling.loop import solve
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.schedules.rescale import RescaledScheduler, rebuild_scheduler, scheduler_traits

SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "timestep_spacing": "trailing"}
SCHEDULERS = {
    "DDIM": {"clip_sample": False},
    "EulerDiscrete": {},
    "DPMSolverMultistep": {"solver_order": 1},
}
KNOBS = [
    {"lam": 1.3},
    {"eps_scale": 1.02},
    {"tsr_k": 1.3, "lam": 0.9},
    {"lam": 1.03, "apply": "x0", "eps_scale": 0.99},
    {"lam": 2.0, "t_min": 100, "t_max": 600},
]
NOISE = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def network(x, t):
    return 0.9 * torch.tanh(x + float(t) / 500)


def rescaled(plain, schedule):
    scheduler = rebuild_scheduler(plain)
    RescaledScheduler(scheduler, scheduler_traits(plain), schedule)
    return scheduler


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_first_order_schedulers_equal_our_ddim_under_every_knob(name, prediction):
    """Euler's method and the first-order DPM-Solver are DDIM on other scales."""
    plain = getattr(diffusers, f"{name}Scheduler")(**SD, **SCHEDULERS[name], prediction_type=prediction)
    for knobs in KNOBS[:3] if name == "DPMSolverMultistep" else KNOBS:
        scheduler = rescaled(plain, Schedule("model", **knobs))
        scheduler.set_timesteps(10)
        x = NOISE * (1 + scheduler.sigmas[0] ** 2).sqrt() if name == "EulerDiscrete" else NOISE
        for t in scheduler.timesteps:
            x = scheduler.step(network(scheduler.scale_model_input(x, t), t), t, x).prev_sample
        plan = Sampler(10).plan(Schedule("scaled_linear", **knobs), prediction)
        ours = solve(lambda x, t, *rest: network(x, t[0]), plan, None, lambda: NOISE)
        np.testing.assert_allclose(x, ours, atol=1e-3 * float(ours.abs().max()), err_msg=str(knobs))


def test_score_rescaling_of_a_flow_follows_its_published_form():
    scheduler = rescaled(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), Schedule("model", tsr_k=1.5))
    scheduler.set_timesteps(6)
    x = expected = NOISE
    for t, sigma, following in zip(scheduler.timesteps, scheduler.sigmas, scheduler.sigmas[1:], strict=False):
        x = scheduler.step(network(x, t), t, x).prev_sample
        velocity, snr = network(expected, t), ((1 - sigma) / sigma) ** 2
        if sigma < 1:
            velocity = ((snr + 1) / (snr / 1.5 + 1) * ((1 - sigma) * velocity + expected) - expected) / (1 - sigma)
        expected = expected + (following - sigma) * velocity
    np.testing.assert_allclose(x, expected, atol=1e-4)


def test_a_range_of_a_flow_is_one_of_its_labels():
    plain = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler = rescaled(plain, Schedule("model", 1.3, t_min=300, t_max=700))
    for each in (scheduler, plain):
        each.set_timesteps(sigmas=[1.0, 0.8, 0.6, 0.4, 0.2])
    assert (~torch.isclose(scheduler.sigmas, plain.sigmas)).tolist() == [False, False, True, True, False, False]


def test_a_learnt_variance_is_left_alone():
    plain = diffusers.DDPMScheduler(variance_type="learned_range", clip_sample=False)
    scheduler, variance = rescaled(plain, Schedule("model", eps_scale=2.0)), NOISE.flip(0)
    for each in (scheduler, plain):
        each.set_timesteps(4)
    results = [
        each.step(torch.cat([gain * NOISE, variance], dim=1), 500, NOISE, torch.Generator().manual_seed(0)).prev_sample
        for each, gain in ((scheduler, 1.0), (plain, 0.5))
    ]
    np.testing.assert_allclose(*results, atol=1e-6)
