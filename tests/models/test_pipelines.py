"""`model=diffusers`, `model=cifar` and `model=marigold` against the stock pipelines."""

import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from samples import edit_json
from tiny_pipelines import BLOCKS, original_weights, save_kohya_lora, saved, settings_only, stock, with_scheduler
from tiny_sd import save_pipeline

import noiseknob
from noiseknob.models.pipelines.cpu import optimize_for_cpu
from noiseknob.models.pipelines.model import Marigold
from noiseknob.sampling.loop import make_generators
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule

pytestmark = pytest.mark.usefixtures("no_page")
SHARED = ["evaluator=none", "sampler.noise=shared"]
SEEDS = ["dataset=seeds", "dataset.limit=2"]
slow = pytest.mark.slow


def model(folder):
    return ["model=diffusers", f"model.base={folder}"]


def pictures(result, number=0):
    return np.array([Image.open(result.point(number) / row["file"]) for row in result.scores(number)], int)


def picture(pipe, *prompt, steps=4, **options):
    generator = torch.Generator().manual_seed(42)
    return np.asarray(pipe(*prompt, num_inference_steps=steps, generator=generator, **options).images[0], int)


def gap(first, second):
    return np.abs(first - second).max()


@pytest.mark.parametrize("name", ["sd2", "sdxl", "sd3", "flux", pytest.param("pixart", marks=slow)])
def test_images_are_the_stock_pipelines_by_default_and_under_rescale(run, prompts, name):
    options = {"use_resolution_binning": False} if name == "pixart" else {}
    settings = [*model(saved(name)), "model.image_size=16", *(f"+model.options.{k}={v}" for k, v in options.items())]
    result = run("-m", *settings, *prompts, *SHARED, "schedule.lam=1,1.2", "runtime.batch_size=2")
    pipe = stock(saved(name))
    for number, lam in enumerate((1, 1.2)):
        if lam != 1:
            pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam)
        theirs = [picture(pipe, row["group"], height=16, width=16, **options) for row in result.scores(number)]
        assert gap(pictures(result, number), theirs) <= 1
    assert gap(pictures(result, 0), pictures(result, 1)) > 2 < gap(*pictures(result))


def test_an_unconditional_pipeline_with_its_own_scheduler_and_with_ddim(run):
    settings = [*model(saved("ddpm")), *SEEDS, *SHARED]
    result = run("-m", *settings, "sampler.solver=auto,ddim,dpmpp_2m")
    pipe = stock(saved("ddpm"))
    ddim = diffusers.DDIMPipeline(pipe.unet, pipe.scheduler)
    assert gap(pictures(result, 0), picture(pipe)) <= 1
    assert gap(pictures(result, 1), picture(ddim)) <= 1
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    assert gap(pictures(result, 2), picture(pipe)) <= 1
    assert gap(pictures(run(*settings, "sampler.solver=ddim", "sampler.eta=0.7")), picture(ddim, eta=0.7)) <= 1
    assert run(*settings).work("sampled") == 0


def test_a_pipeline_written_for_ddim_takes_another_solver(run):
    shutil.copytree(saved("ddpm"), "copy")
    edit_json(Path("copy/model_index.json"), lambda index: index.update(_class_name="DDIMPipeline"))
    first, second = (run(*model(base), *SEEDS, *SHARED, "sampler.solver=dpmpp_2m") for base in ("copy", saved("ddpm")))
    assert gap(pictures(first), pictures(second)) == 0


@slow
def test_cifar_is_within_a_grey_level_of_the_stock_pipelines(run):
    result = run("-m", "model=cifar", *SEEDS, *SHARED, "sampler.solver=auto,ddim", "sampler.steps=20")
    for number, kind in enumerate((diffusers.DDPMPipeline, diffusers.DDIMPipeline)):
        assert gap(pictures(result, number), picture(kind.from_pretrained("google/ddpm-cifar10-32"), steps=20)) <= 1


@pytest.mark.parametrize(
    ("name", "kind", "config"),
    [
        ("sd3", "FlowMatchEulerDiscrete", {"stochastic_sampling": True}),  # SD3 does not hand its generator on.
        pytest.param("flux", "FlowMatchLCM", {}, marks=slow),
        pytest.param("sdxl", "EulerAncestralDiscrete", {}, marks=slow),
        pytest.param("sd2", "DPMSolverSDE", {"use_karras_sigmas": True}, marks=slow),
    ],
)
def test_batch_size_changes_nothing_for_stochastic_schedulers(run, prompts, name, kind, config):
    settings = [*model(with_scheduler(name, kind, **config)), "model.image_size=16", "schedule.lam=1.2"]
    settings += [*prompts, "dataset.images_per_prompt=2", "evaluator=none"]
    single, batched = (pictures(run(*settings, f"runtime.batch_size={n}", f"paths.cache=store{n}")) for n in (1, 3))
    assert gap(single, batched) <= 1
    assert len({picture.tobytes() for picture in single}) == 4


@pytest.mark.parametrize(
    "knobs", ["schedule.lam=1.1 schedule.apply=x0 schedule.t_max=600 schedule.tsr_k=1.3", "schedule=cosine"]
)
def test_the_other_knobs_and_tables_do_what_they_do_for_sd15(run, prompts, knobs):
    folder = with_scheduler("sd2", "DDIM", timestep_spacing="trailing", set_alpha_to_one=True)
    settings = [f"model.base={folder}", "model.image_size=16", *prompts, *SHARED, "dataset.limit=1"]
    ours = pictures(run("model=sd15", *settings, *knobs.split()))
    assert gap(pictures(run("model=diffusers", *settings, *knobs.split())), ours) <= 1
    assert gap(pictures(run("model=diffusers", *settings)), ours) > 2


def test_guidance_size_and_options_reach_the_call(run, prompts):
    options = ["model.guidance=2", "+model.options={negative_prompt: blur, height: 16, width: 24}"]
    result = run(*model(saved("sd2")), *options, *prompts, *SHARED, "runtime.batch_size=2")
    settings = {"guidance_scale": 2, "negative_prompt": "blur", "height": 16, "width": 24}
    pipe = stock(saved("sd2"))
    assert gap(pictures(result), [picture(pipe, row["group"], **settings) for row in result.scores()]) <= 1


def test_blanked_images_and_cut_prompts_are_counted(run, tmp_path):
    (tmp_path / "p.txt").write_text("a cat\n" + "a dog " * 30)
    prompts = ["dataset=prompts", "dataset.root=p.txt", "evaluator=none"]
    save_pipeline(tmp_path / "strict", flag_above=-2)
    assert run(*model("strict"), "model.image_size=16", *prompts).column("blanked") == [2]
    for name in ("diffusers", "sd15"):
        result = run(f"model={name}", f"model.base={saved('sd2')}", "model.image_size=16", *prompts)
        assert [row.get("cut_short", 0) for row in result.scores()] == [0, 1]


@pytest.mark.parametrize("name", ["ddpm", pytest.param("sdxl", marks=slow), pytest.param("sd3", marks=slow)])
def test_half_precision_is_near_float32(run, prompts, name):
    inputs = SEEDS if name == "ddpm" else [*prompts, "model.image_size=16"]
    precisions = "runtime.precision=float32,bfloat16,float16"
    result = run("-m", *model(saved(name)), *inputs, "evaluator=none", "schedule.lam=1.1", precisions)
    assert max(np.abs(pictures(result, n) - pictures(result)).mean() for n in (1, 2)) < 5


def test_a_lora_is_applied_and_keys_the_store(run, prompts):
    lora = save_kohya_lora("lora/style.safetensors")
    settings = [*model(saved("sd2")), *prompts, *SHARED, "dataset.limit=1"]
    result, pipe = run(*settings, f"model.lora={lora}"), stock(saved("sd2"))
    pipe.load_lora_weights(lora)
    assert gap(pictures(result), picture(pipe, result.scores()[0]["group"])) <= 1
    assert gap(pictures(result), pictures(run(*settings))) > 2
    assert run(*settings, "model.lora=lora").work("sampled") == 0
    muted = run(*settings, f"model.lora={lora}", "+model.options.cross_attention_kwargs.scale=0.0")
    assert gap(pictures(muted), pictures(run(*settings))) <= 1


def test_one_checkpoint_file_gives_the_folders_images(run, prompts):
    save_file(original_weights(), "one.safetensors")
    torch.save({"state_dict": original_weights(), "global_step": 3}, "one.ckpt")
    settings = [*prompts, *SHARED, "dataset.limit=1"]
    expected, config = pictures(run(*model(saved("sd2")), *settings)), settings_only("settings")
    for checkpoint in ("one.safetensors", "one.ckpt"):
        assert gap(pictures(run(*model(checkpoint), f"model.config={config}", *settings)), expected) <= 1


def test_a_moved_copy_finds_its_samples_and_changed_weights_do_not(run):
    shutil.copytree(saved("ddpm"), "copy")
    run(*model(saved("ddpm")), *SEEDS, "evaluator=none")
    assert run(*model("copy"), *SEEDS, "evaluator=none").work("sampled") == 0
    edit_json(Path("copy/scheduler/scheduler_config.json"), lambda config: config.update(clip_sample=False))
    assert run(*model("copy"), *SEEDS, "evaluator=none").work("sampled") == 2


def test_marigold_is_the_stock_pipeline_on_images_of_any_size():
    random = np.random.default_rng(0)
    photos = [random.integers(256, size=(20, side, 3), dtype=np.uint8) for side in (30, 17, 30)]
    loaded, pipe = Marigold(str(saved("marigold"))).load(torch.device("cpu"), torch.float32), stock(saved("marigold"))
    depths = []
    for lam in (1, 1.2):
        depths.append(loaded.generate(photos, make_generators([42] * 3), Schedule("model", lam), Sampler(4)))
        if lam != 1:
            pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam)
        for photo, depth in zip(photos, depths[-1], strict=True):
            theirs = pipe(Image.fromarray(photo), 4, generator=torch.Generator().manual_seed(42)).prediction
            assert depth.dtype == np.float32
            assert depth.shape == photo.shape[:2]
            assert gap(depth, theirs[0, :, :, 0]) < 1 / 255
    assert gap(depths[0][0], depths[1][0]) > 1 / 255


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_the_layers_for_a_cpu_compute_the_same(dtype, tolerance):
    """With one-headed attention, as in DDPM's networks, on both sides of the size at which the kernels change."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"] * 2, "up_block_types": ["AttnUpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(**blocks, **BLOCKS, attention_head_dim=None, mid_block_scale_factor=2)
    x = torch.randn(1, 3, 36, 30)
    expected = unet.requires_grad_(False)(x, 5).sample
    optimize_for_cpu(torch.nn.Module.to(unet, dtype=dtype, memory_format=torch.channels_last))
    assert (unet(x.to(dtype), 5).sample - expected).abs().max() < tolerance
