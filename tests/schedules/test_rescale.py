import inspect

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler, EulerDiscreteScheduler, SchedulerMixin

import noiseknob

SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
NAMES = (
    "DDIM DDPM PNDM EulerDiscrete EulerAncestralDiscrete HeunDiscrete LMSDiscrete KDPM2Discrete "
    "KDPM2AncestralDiscrete DPMSolverMultistep DPMSolverSinglestep DEISMultistep UniPCMultistep SASolver LCM TCD"
)
WORKING = [f"{name}Scheduler" for name in NAMES.split()]
OWN_SETTINGS = {
    "UnCLIPScheduler": {"beta_schedule": "squaredcos_cap_v2"},
    "RFD4ProteinaScheduler": {"schedule_mode": "log", "noise_mode": "tan", "tsr_k": 1.0, "tsr_sigma": 1.0},
}
CLASSES = [name for name in dir(diffusers.schedulers) if name.endswith("Scheduler")]


def generate(scheduler):
    torch.manual_seed(0)
    scheduler.set_timesteps(8)
    x = torch.randn(1, 3, 4, 4) * scheduler.init_noise_sigma
    for t in scheduler.timesteps:
        extra = {"eta": 0.0} if "Parallel" in type(scheduler).__name__ and "DDIM" in type(scheduler).__name__ else {}
        x = scheduler.step(0.9 * torch.tanh(scheduler.scale_model_input(x, t)), t, x, **extra)[0]
    return x


def assert_powered(scheduler, original, lam):
    np.testing.assert_allclose(scheduler.alphas_cumprod, original.alphas_cumprod.double() ** lam, rtol=1e-3)


def test_the_listed_classes_exist():
    assert set(WORKING) <= set(CLASSES)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", CLASSES)
def test_every_scheduler_gets_the_powered_table_or_raises(name):
    kind = getattr(diffusers.schedulers, name)
    if not issubclass(kind, SchedulerMixin):
        pytest.skip("needs a package that is not installed")
    parameters = inspect.signature(kind.__init__).parameters
    settings = SD | {"clip_sample": False, "mask_token_id": 0, "num_vec_classes": 4} | OWN_SETTINGS.get(name, {})
    original = kind(**{key: value for key, value in settings.items() if key in parameters})
    try:
        scaled = noiseknob.rescale(original, 1.2)
    except ValueError as error:
        assert name not in WORKING and name in str(error)
        return
    assert type(scaled) is kind
    assert_powered(scaled, original, 1.2)
    plain, changed = generate(original), generate(scaled)
    assert changed.isfinite().all() and not torch.allclose(plain, changed, rtol=1e-2)
    assert torch.equal(generate(noiseknob.rescale(scaled, 1.0)), plain)


def test_it_survives_saving_and_a_second_call_replaces_the_first(tmp_path):
    original = DDIMScheduler(**SD, timestep_spacing="trailing")
    before = dict(original.config), original.alphas_cumprod.clone()
    noiseknob.rescale(original, 1.3).save_pretrained(tmp_path)
    assert dict(original.config) == before[0] and torch.equal(original.alphas_cumprod, before[1])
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
    "option",
    [
        "use_karras_sigmas",
        "use_exponential_sigmas",
        "use_beta_sigmas",
        "use_lu_lambdas",
        "use_flow_sigmas",
        "lambda_min_clipped",
    ],
)
def test_options_that_bypass_the_table_are_refused(option):
    with pytest.raises(ValueError, match=r"sigmas|flow"):
        noiseknob.rescale(DPMSolverMultistepScheduler(**{option: -5.1 if "clipped" in option else True}), 1.2)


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
