import copy
import inspect
import pickle

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler, EulerDiscreteScheduler, SchedulerMixin
from tiny_pipelines import ddpm

import noiseknob

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Should have")
SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
NAMES = (
    "DDIM DDPM PNDM EulerDiscrete EulerAncestralDiscrete HeunDiscrete LMSDiscrete KDPM2Discrete "
    "KDPM2AncestralDiscrete DPMSolverMultistep DPMSolverSinglestep DEISMultistep UniPCMultistep SASolver LCM TCD"
)
WORKING = [f"{name}Scheduler" for name in NAMES.split()]
WORKING += ["FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler", "EDMDPMSolverMultistepScheduler"]
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
OPTIONS = [
    {},
    FLOW,
    *({f"use_{name}": True} for name in ("karras_sigmas", "exponential_sigmas", "beta_sigmas", "lu_lambdas")),
    {"lambda_min_clipped": -2.0},
    {"interpolation_type": "log_linear"},
    {"timestep_type": "continuous", "prediction_type": "v_prediction"},
    {"shift": 3.0, "stochastic_sampling": True},
    {"set_alpha_to_one": False},
]
OWN_SETTINGS = {
    "UnCLIPScheduler": {"beta_schedule": "squaredcos_cap_v2"},
    "RFD4ProteinaScheduler": {"schedule_mode": "log", "noise_mode": "tan", "tsr_k": 1.0, "tsr_sigma": 1.0},
}
CLASSES = [name for name in dir(diffusers.schedulers) if name.endswith("Scheduler")]


def generate(scheduler):
    torch.manual_seed(0)
    scheduler.set_timesteps(8)
    x = torch.randn(1, 3, 4, 4) * getattr(scheduler, "init_noise_sigma", 1)
    scale = getattr(scheduler, "scale_model_input", lambda x, t: x)
    for t in scheduler.timesteps:
        extra = {"eta": 0.0} if "Parallel" in type(scheduler).__name__ and "DDIM" in type(scheduler).__name__ else {}
        x = scheduler.step(0.9 * torch.tanh(scale(x, t) + t / 500), t, x, **extra)[0]
    return x


def assert_powered(scheduler, original, lam):
    np.testing.assert_allclose(scheduler.alphas_cumprod, original.alphas_cumprod.double() ** lam, rtol=1e-3)


def assert_steps_along_the_formula(scheduler, original, lam):
    """After `set_timesteps` on both."""
    assert torch.equal(scheduler.timesteps, original.timesteps)
    if not hasattr(original, "sigmas"):
        assert_powered(scheduler, original, lam)
        last = float(getattr(original, "final_alpha_cumprod", 1))
        assert float(getattr(scheduler, "final_alpha_cumprod", 1)) == pytest.approx(last**lam, abs=1e-6)
        return
    sigmas = original.sigmas.double()
    if type(original).__name__.startswith("FlowMatch") or original.config.get("use_flow_sigmas"):
        a = ((1 - sigmas) ** 2 / ((1 - sigmas) ** 2 + sigmas**2)) ** lam
        wanted = (1 - a).sqrt() / ((1 - a).sqrt() + a.sqrt())
    else:
        wanted = ((1 + sigmas**2) ** lam - 1).sqrt()
    np.testing.assert_allclose(scheduler.sigmas, wanted, rtol=1e-3)


def test_the_listed_classes_exist():
    assert set(WORKING) <= set(CLASSES)


@pytest.mark.parametrize(
    "tried", [OPTIONS[:2], pytest.param(OPTIONS[2:], marks=pytest.mark.slow)], ids=["usual", "more"]
)
@pytest.mark.parametrize("name", CLASSES)
def test_every_scheduler_steps_along_the_formula_with_its_labels_or_raises(name, tried):
    kind = getattr(diffusers.schedulers, name)
    if not issubclass(kind, SchedulerMixin):
        pytest.skip("needs a package that is not installed")
    parameters = inspect.signature(kind.__init__).parameters
    settings = SD | {"clip_sample": False, "mask_token_id": 0, "num_vec_classes": 4} | OWN_SETTINGS.get(name, {})
    for options in (options for options in tried if set(options) <= set(parameters)):
        original = kind(**{key: value for key, value in (settings | options).items() if key in parameters})
        try:
            scaled = noiseknob.rescale(original, 1.2)
        except ValueError as error:
            assert name not in WORKING
            assert name in str(error)
            return
        assert type(scaled) is kind
        if "trained_betas" in parameters and options != FLOW:
            assert_powered(scaled, original, 1.2)
        plain, changed = generate(original), generate(scaled)
        assert_steps_along_the_formula(scaled, original, 1.2)
        if plain.isfinite().all():  # diffusers' inverse solver does not get through Karras sigmas.
            assert changed.isfinite().all()
            assert not torch.allclose(plain, changed, rtol=1e-2)
            assert torch.equal(generate(noiseknob.rescale(scaled, 1.0)), plain)


def test_it_survives_saving_and_a_second_call_replaces_the_first(tmp_path):
    original = DDIMScheduler(**SD, timestep_spacing="trailing")
    before = dict(original.config), original.alphas_cumprod.clone()
    noiseknob.rescale(original, 1.3).save_pretrained(tmp_path)
    assert dict(original.config) == before[0]
    assert torch.equal(original.alphas_cumprod, before[1])
    loaded = DDIMScheduler.from_pretrained(tmp_path)
    converted = EulerDiscreteScheduler.from_config(loaded.config)
    for scheduler in (loaded, converted):
        assert scheduler.config.timestep_spacing == "trailing"
        assert_powered(scheduler, original, 1.3)
        assert_powered(noiseknob.rescale(scheduler, 0.9), original, 0.9)


def test_defaults_of_one_class_do_not_leak_into_another():
    scaled = noiseknob.rescale(DDIMScheduler(**SD), 1.3)
    assert (
        EulerDiscreteScheduler.from_config(scaled.config).config.timestep_spacing
        == EulerDiscreteScheduler().config.timestep_spacing
    )


@pytest.mark.parametrize("kind", [DDIMScheduler, EulerDiscreteScheduler, DPMSolverMultistepScheduler])
def test_zero_snr_powers_the_table_in_effect(kind):
    original = kind(**SD, rescale_betas_zero_snr=True, prediction_type="v_prediction", timestep_spacing="trailing")
    scaled = noiseknob.rescale(noiseknob.rescale(original, 0.8), 1.3)
    assert_powered(scaled, original, 1.3)
    assert_powered(kind.from_config(scaled.config), original, 1.3)
    assert generate(scaled).isfinite().all()


@pytest.mark.parametrize(
    ("original", "given"),
    [
        (EulerDiscreteScheduler(**SD), {"sigmas": [20.0, 6.0, 2.0, 0.5, 0.0]}),
        (EulerDiscreteScheduler(**SD), {"timesteps": [900, 400, 30]}),
        (diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True), {"sigmas": [1, 0.6, 0.2], "mu": 0.8}),
    ],
)
def test_a_pipelines_own_sigmas_keep_their_labels(original, given):
    scaled = noiseknob.rescale(original, 1.3)
    assert set(given) <= set(inspect.signature(scaled.set_timesteps).parameters)
    assert "generator" in inspect.signature(scaled.step).parameters
    for twin in (copy.deepcopy(scaled), pickle.loads(pickle.dumps(scaled)), scaled):
        original.set_timesteps(**given)
        twin.set_timesteps(**given)
        assert_steps_along_the_formula(twin, original, 1.3)


@pytest.mark.parametrize("name", ["KDPM2Discrete", "KDPM2AncestralDiscrete", "EDMEuler"])
def test_levels_that_a_scheduler_derives_follow_too(name):
    kind = getattr(diffusers, f"{name}Scheduler")
    scaled = noiseknob.rescale(kind() if "EDM" in name else kind(**SD, use_karras_sigmas=True), 1.3)
    scaled.set_timesteps(30)
    assert float(scaled.init_noise_sigma) == pytest.approx(float(scaled.sigmas[0]), rel=1e-3)
    if "Ancestral" in name:
        following = scaled.sigmas[3:-2]
        np.testing.assert_allclose(torch.hypot(scaled.sigmas_up, scaled.sigmas_down)[1:-4], following, rtol=1e-5)
    elif "KDPM2" in name:
        np.testing.assert_allclose(scaled.sigmas_interpol[1], scaled.sigmas[:2].prod().sqrt(), rtol=1e-3)


@pytest.mark.parametrize("option", ["use_karras_sigmas", "use_flow_sigmas", "use_lu_lambdas"])
@pytest.mark.parametrize("kind", [DDIMScheduler, diffusers.EulerAncestralDiscreteScheduler])
def test_options_left_over_from_another_class_do_not_count(kind, option, tmp_path):
    original = kind.from_config(DPMSolverMultistepScheduler(**SD, **{option: True}).config)
    noiseknob.rescale(original, 1.3).save_pretrained(tmp_path)
    assert_powered(kind.from_pretrained(tmp_path), original, 1.3)


@pytest.mark.parametrize(
    "original",
    [
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        DPMSolverMultistepScheduler(**SD, use_karras_sigmas=True),
        diffusers.EDMEulerScheduler(),
    ],
)
def test_a_knob_that_no_config_can_hold_is_not_lost_without_a_word(original, tmp_path):
    scaled = noiseknob.rescale(original, 1.3)
    for losing in (
        lambda: scaled.save_pretrained(tmp_path),
        lambda: type(scaled).from_config(scaled.config),
        lambda: EulerDiscreteScheduler.from_config(dict(copy.deepcopy(scaled).config)),
    ):
        with pytest.raises(ValueError, match="would lose the knob"):
            losing()
    assert type(original).__name__ in repr(scaled)
    assert torch.equal(generate(noiseknob.rescale(scaled, 0.9)), generate(noiseknob.rescale(original, 0.9)))
    noiseknob.rescale(scaled, 1.0).save_pretrained(tmp_path)
    assert torch.equal(generate(type(original).from_pretrained(tmp_path)), generate(original))


def test_what_was_set_after_a_scheduler_was_built_is_kept():
    flow, ddim = diffusers.FlowMatchEulerDiscreteScheduler(), DDIMScheduler(**SD)
    flow.set_shift(5.0)
    scaled = noiseknob.rescale(flow, 1.3)
    for shift in (None, 2.0):
        for each in (flow, scaled):
            each.set_shift(shift or each.shift)
            each.set_timesteps(5)
        assert_steps_along_the_formula(scaled, flow, 1.3)
    ddim.register_to_config(clip_sample=False, steps_offset=1)  # As Stable Diffusion's pipeline does.
    config = noiseknob.rescale(ddim, 1.3).config
    assert (config.clip_sample, config.steps_offset) == (False, 1)
    edm = diffusers.EDMEulerScheduler
    changed = edm.from_config(noiseknob.rescale(noiseknob.rescale(edm(), 1.3), 1.0).config, sigma_max=40.0)
    assert noiseknob.rescale(noiseknob.rescale(changed, 1.2), 1.0).config.sigma_max == 40


def test_sigmas_set_behind_its_back_are_refused():
    scaled = noiseknob.rescale(diffusers.FlowMatchEulerDiscreteScheduler(), 1.3)
    scaled.set_timesteps(2)
    scaled.sigmas = torch.tensor([1.0, 0.5, 0.0])
    with pytest.raises(ValueError, match="does not reach"):
        scaled.step(torch.ones(1, 2), scaled.timesteps[0], torch.ones(1, 2))


def test_a_whole_pipeline_is_told_to_pass_its_scheduler():
    with pytest.raises(ValueError, match=r"rescale\(pipe.scheduler"):
        noiseknob.rescale(ddpm(), 1.2)


@pytest.mark.parametrize("lam", [0, -1, float("nan"), float("inf")])
def test_bad_lam_is_refused(lam):
    with pytest.raises(ValueError, match="lam"):
        noiseknob.rescale(DDIMScheduler(), lam)


@pytest.mark.slow
def test_the_real_cifar_model_follows_lam():
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")

    def picture():
        return pipe(generator=torch.Generator().manual_seed(0), num_inference_steps=10, output_type="np").images

    stock, pictures = picture(), {}
    for lam in (1.2, 0.9, 1.0):
        pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam)
        pictures[lam] = picture()
    assert np.array_equal(pictures[1.0], stock)
    assert all(np.abs(pictures[lam] - stock).mean() > 0.01 for lam in (0.9, 1.2))
