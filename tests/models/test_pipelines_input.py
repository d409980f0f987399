"""Where a pipeline's files come from, and what is refused."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import diffusers
import pytest
import torch
from conftest import COMMAND, QUICK, respond
from safetensors.torch import load_file, save_file
from samples import edit_json
from tiny_pipelines import original_weights, save_lora, saved, settings_only, with_scheduler

from noiseknob.files import digest
from noiseknob.models.pipelines.checks import REQUIRED, call_parameters, call_parameters_from_source

pytestmark = pytest.mark.usefixtures("no_page")
SEEDS = ["dataset=seeds", "dataset.limit=1"]
COMMIT = "c" * 40


@pytest.fixture
def refused(run, prompts):
    """Asserts that `model=diffusers` on `base` gets one line with these words."""

    def check(base, settings, *words):
        inputs = SEEDS if Path(base).name == "ddpm" or "dataset=seeds" in settings else prompts
        arguments = ["model=diffusers", f"model.base={base}", *inputs, "evaluator=none", *settings.split()]
        run(*arguments, ok=False).refused(*words)

    return check


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("controlnet", "", ["ControlNetPipeline", "control image"]),
        ("marigold", "", ["needs `image`"]),
        ("sd2", "+model.options.negativ_prompt=x", ["model.options.negativ_prompt", "model.options.negative_prompt"]),
        ("sd2", "+model.options.num_inference_steps=3", ["sampler.steps"]),
        ("sd2", "+model.options.height=12 +model.options.width=12", ["divisible by 8"]),
        ("sd2", "dataset=seeds", ["takes a prompt"]),
        ("sd2", "schedule.lam=1.2 schedule.t_min=998", ["schedule.lam would do nothing"]),
        ("sd2", "schedule.lam=1000", ["out of range"]),
        ("sd2", "model.lora=lost.safetensors", ["model.lora", "no such file"]),
        ("ddpm", "model.guidance=3", ["model.guidance"]),
        ("ddpm", "model.image_size=16", ["model.image_size"]),
        ("ddpm", "sampler.eta=0.5", ["DDPMScheduler has no eta"]),
        ("ddpm", "schedule.lam=5 schedule.t_max=600", ["DDPMScheduler", "sampler.solver=ddim"]),
        ("ddpm", "sampler.solver=dpmpp_2m schedule.lam=1.1 schedule.apply=x0", ["schedule.apply=x0"]),
        ("sd3", "sampler.solver=ddim", ["sampler.solver=ddim", "FlowMatchEuler"]),
        ("sd3", "schedule=cosine", ["cosine", "schedule=model"]),
        ("sd3", "-m schedule.lam=1,1.2 sampler.steps=1", ["schedule.lam would do nothing"]),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(refused, name, settings, words):
    refused(saved(name), settings, *words)


def test_one_step_of_marigold_from_zero_snr_is_refused(run):
    settings = ["model=marigold", f"model.base={saved('marigold')}", "evaluator=none", "sampler.steps=1"]
    run("-m", *settings, "schedule.lam=1,1.3", ok=False).refused("schedule.lam would do nothing", "sampler.steps")
    run(*settings, f"model.base={saved('sd2')}", ok=False).refused("StableDiffusionPipeline", "model=marigold")


def test_an_unknown_scheduler_runs_at_the_defaults_and_takes_no_knob(run, refused, prompts):
    folder = with_scheduler("sd2", "IPNDM")
    refused(folder, "schedule.lam=1.1", "schedule.lam=1.1", "IPNDMScheduler")
    assert run("model=diffusers", f"model.base={folder}", *prompts, "evaluator=none").work("sampled") == 2


def test_a_pipeline_that_needs_an_input_image_says_so(refused):
    shutil.copytree(saved("sd2"), "copy")
    edit_json(Path("copy/model_index.json"), lambda index: index.update(_class_name="StableDiffusionImg2ImgPipeline"))
    refused("copy", "", "Img2Img", "`image`")


class OwnLoop(diffusers.DDPMPipeline):
    def __call__(self, batch_size=1, generator=None, num_inference_steps=1, output_type="pil"):
        return diffusers.ImagePipelineOutput(torch.zeros(batch_size, 3, 8, 8))


class OwnNoise(diffusers.DDPMPipeline):
    def __call__(self, batch_size=1, generator=None, num_inference_steps=1, output_type="pil"):
        return super().__call__(batch_size, None, num_inference_steps, output_type)


class Unseen(diffusers.DDPMPipeline):
    pass


def test_a_class_that_we_have_never_seen_works_or_is_refused_with_the_reason(run, refused, monkeypatch):
    def named(name):
        edit_json(Path("ddpm/model_index.json"), lambda index: index.update(_class_name=name))
        return "ddpm"

    shutil.copytree(saved("ddpm"), "ddpm")
    for kind in (OwnLoop, OwnNoise, Unseen):
        monkeypatch.setattr(diffusers, kind.__name__, kind, raising=False)
    refused(named("OwnLoop"), "schedule.lam=1.1", "does not step with its scheduler")
    refused(named("OwnNoise"), "", "generator")
    refused(named("Future"), "", "Future", "upgrade diffusers")
    refused(named(["pipeline", "Custom"]), "", "code of its own")
    refused(named("Unseen"), "+model.options.size=3", "model.options.size")
    assert run("model=diffusers", "model.base=ddpm", *SEEDS, "evaluator=none", "schedule.lam=1.1").work("sampled") == 1


@pytest.mark.parametrize("name", ["StableDiffusionXL", "Flux", "DDPM", "MarigoldDepth", "PixArtSigma", "DiT"])
def test_the_source_shows_the_same_arguments_as_the_class(name):
    read, real = call_parameters_from_source(f"{name}Pipeline"), call_parameters(getattr(diffusers, f"{name}Pipeline"))
    assert [(key, read[key] is REQUIRED) for key in read] == [(key, real[key] is REQUIRED) for key in real]
    assert read.get("max_sequence_length") == real.get("max_sequence_length")


def test_a_lora_that_does_not_fit_is_refused(refused):
    lora = save_lora("sd2", Path("lora"))
    weights = load_file(lora)
    stray = {key.replace("mid_block", "other_block"): tensor for key, tensor in weights.items()}
    wide = {key: tensor.repeat(2, 2) for key, tensor in weights.items()}
    for name, content in (("stray", stray), ("wide", wide), ("whole", {"weight": torch.ones(2, 2)})):
        save_file(content, f"{name}.safetensors")
        refused(saved("sd2"), f"model.lora={name}.safetensors", f"{name}.safetensors", "does not fit")
    refused(saved("sd3"), f"model.lora={lora}", "does not fit")
    refused(saved("ddpm"), f"model.lora={lora}", "takes no LoRA")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_a_pickle_that_holds_more_than_weights_is_refused_and_not_run(refused):
    torch.save({"state_dict": {}, "callback": Payload()}, "model.ckpt")
    refused("model.ckpt", "", "model.ckpt", "pickle")
    refused("model.ckpt", f"model.config={settings_only('settings')}", "model.ckpt", "pickle")
    refused(saved("sd2"), "model.lora=model.ckpt", "model.lora", "pickle")
    shutil.copytree(saved("ddpm"), "ddpm", ignore=shutil.ignore_patterns("*.safetensors"))
    refused("ddpm", "", "lacks the weights in unet/")
    shutil.copy("model.ckpt", "ddpm/unet/diffusion_pytorch_model.bin")
    refused("ddpm", "", "diffusion_pytorch_model.bin", "pickle")
    assert not Path("ran").exists()


def test_incomplete_weights_are_refused(refused):
    shutil.copytree(saved("sd2"), "copy")
    encoder = load_file("copy/text_encoder/model.safetensors")
    save_file({key: value for key, value in encoder.items() if "final" not in key}, "encoder.safetensors")
    Path("encoder.safetensors").replace("copy/text_encoder/model.safetensors")
    refused("copy", "", "text_encoder lacks the tensor")
    Path("copy/tokenizer/tokenizer.json").unlink()
    refused("copy", "", "vocabulary in tokenizer/")
    save_file({key: value for key, value in original_weights().items() if "final" not in key}, "part.safetensors")
    refused("part.safetensors", f"model.config={settings_only('settings')}", "part.safetensors", "lacks")
    refused(save_lora("sd2", Path("lora")), "", "not a complete checkpoint", "model.lora")
    refused("lost.safetensors", "", "no such file")
    refused(".", "", "model_index.json")


@pytest.fixture
def hub(serve, tmp_path):
    """Runs a command against a Hub on localhost, which has `hub.repositories` and notes `hub.requests`."""

    def answer(handler):
        path = unquote(urlsplit(handler.path).path)
        hub.requests.append(path)
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        folder, rest = hub.repositories.get(f"{owner}/{name}"), rest or ["revision"]
        if folder is None:
            return respond(handler, b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        files = {file.relative_to(folder).as_posix(): file for file in Path(folder).rglob("*") if file.is_file()}
        if rest[0] == "tree":
            rows = [{"type": "file", "path": key, "size": f.stat().st_size, "oid": COMMIT} for key, f in files.items()]
            return respond(handler, json.dumps(rows).encode())
        if rest[0] == "revision":
            info = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
            return respond(handler, json.dumps(info).encode())
        if name == "gated":  # The Hub lists such a repository's files, and refuses their content.
            return respond(handler, b"", 401, {"X-Error-Code": "GatedRepo"})
        content = files["/".join(rest[2:])].read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(content)}"', "Content-Length": len(content)}
        return respond(handler, b"" if handler.command == "HEAD" else content, headers=headers)

    def answer_head_too(handler):
        type(handler).do_HEAD = answer
        return answer(handler)

    address = serve(answer_head_too)

    def hub(*arguments, command=COMMAND):
        settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        arguments = ["run", *QUICK, "evaluator=none", "model=diffusers", *arguments]
        return subprocess.run([*command, *arguments], env=os.environ | settings, capture_output=True, text=True)

    hub.repositories, hub.requests = {}, []
    return hub


@pytest.mark.slow
def test_one_copy_of_each_part_is_downloaded_and_then_the_hub_is_left_alone(hub, prompts):
    folder = shutil.copytree(saved("sd2"), Path("repository"))
    spare = ["whole.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "unet/diffusion_pytorch_model.bin"]
    for name in spare:
        (folder / name).write_text("spare")
    hub.repositories |= {"lab/sd": folder, "lab/style": save_lora("sd2", Path("lora")).parent}
    assert hub("model.base=lab/sd", "model.lora=lab/style", *prompts).returncode == 0
    assert not [path for path in hub.requests if path.endswith(tuple(spare))]
    hub.requests.clear()
    assert hub("model.base=lab/sd", "model.lora=lab/style", *prompts, "schedule.lam=1.1").returncode == 0
    assert hub.requests == []


@pytest.mark.slow
def test_a_checkpoint_file_gets_its_familys_settings_and_is_not_looked_up_itself(hub, prompts):
    hub.repositories["stable-diffusion-v1-5/stable-diffusion-v1-5"] = saved("sd2")
    Path("lab").mkdir()
    save_file(original_weights(), "lab/mine.safetensors")
    result = hub("model.base=lab/mine.safetensors", *prompts)
    assert result.returncode == 0, result.stderr
    assert hub.requests
    assert not [path for path in hub.requests if "mine" in path or path.endswith(".safetensors")]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["diffusers", "sd15"])
def test_a_gated_model_and_a_stray_file_get_one_line(hub, prompts, model):
    hub.repositories["lab/gated"] = saved("sd2")
    Path("notes").write_text("no model")
    result = hub(f"model={model}", "model.base=notes", *prompts)
    assert result.returncode
    assert "model.base=notes" in result.stderr
    assert hub.requests == []
    result = hub(f"model={model}", "model.base=lab/gated", *prompts)
    assert result.returncode
    assert len(result.stderr.splitlines()) == 1
    assert "lab/gated is gated" in result.stderr
    assert "hf auth login" in result.stderr


@pytest.mark.slow
def test_checking_a_pipeline_imports_no_torch():
    script = f"""
import sys
from noiseknob.models.pipelines.model import Diffusers, Sampler, Schedule
model = Diffusers({str(saved("flux"))!r}, options={{"max_sequence_length": 64}})
model.check(False), model.accepts("prompt", Schedule("model", 1.2), Sampler()), model.fingerprint(), model.batch_sizes
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
