"""`model=diffusers`, `model=cifar` and `model=marigold` against the stock pipelines."""

import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from samples import edit_json
from tiny_pipelines import saved, stock

import noiseknob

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


def with_scheduler(name, kind, **config):
    """A copy of a tiny pipeline, in the current folder, with another scheduler."""
    shutil.copytree(saved(name), "copy")
    edit_json(Path("copy/model_index.json"), lambda index: index.update(scheduler=["diffusers", f"{kind}Scheduler"]))
    edit_json(Path("copy/scheduler/scheduler_config.json"), lambda own: own.update(config))
    return "copy"


@pytest.mark.parametrize("name", ["sd2", "sdxl", "sd3", "flux", pytest.param("pixart", marks=slow)])
def test_pictures_are_the_stock_pipelines_at_rest_and_under_rescale(run, prompts, name):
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
