import csv
import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline
from PIL import Image
from samples import edit_json
from tiny_pipelines import saved
from tiny_sd import save_pipeline

import noiseknob


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_images_are_those_of_diffusers_own_pipeline(run, prompts, tmp_path, no_page, prediction):
    model = save_pipeline(tmp_path / "sd", prediction)
    result = run(
        "-m", *model, *prompts, "evaluator=none", "schedule.lam=1,1.2", "sampler.noise=shared", "sampler.steps=10"
    )
    pipe = StableDiffusionPipeline.from_pretrained(tmp_path / "sd")
    ddim = DDIMScheduler.from_config(
        pipe.scheduler.config, timestep_spacing="trailing", set_alpha_to_one=True, clip_sample=False
    )
    pictures = []
    for number, lam in enumerate((1.0, 1.2)):
        pipe.scheduler = noiseknob.rescale(ddim, lam)
        for row in result.scores(number):
            theirs = pipe(row["group"], 16, 16, 10, generator=torch.Generator().manual_seed(42)).images[0]
            pictures.append(np.asarray(Image.open(result.point(number) / row["file"]), int))
            assert np.abs(pictures[-1] - np.asarray(theirs)).max() <= 1
    assert np.abs(pictures[0] - pictures[1]).max() > 1 < np.abs(pictures[0] - pictures[2]).max()


def test_each_prompt_is_encoded_once_and_its_images_differ(run, sd, prompts, no_page):
    settings = [*sd, *prompts, "evaluator=none"]
    result = run("-m", *settings, "dataset.images_per_prompt=3", "schedule.lam=1,1.1")
    assert (result.work("encoded"), result.work("sampled")) == (2, 12)
    assert len({path.read_bytes() for path in result.point().glob("images/*")}) == 6
    assert run(*settings).work("sampled") == 0
    guided = run(*settings, "model.guidance=1")
    assert (guided.work("encoded"), guided.work("sampled")) == (0, 2)


def test_blanked_images_are_counted_and_never_judged(run, prompts, judge, tmp_path):
    model = save_pipeline(tmp_path / "sd", flag_above=-2)
    result = run("-m", *model, *prompts, *judge, "model.safety_checker=true,false")
    assert result.column("blanked") == [2, 0]
    assert result.column("overall") == [None, 9]
    assert len(judge.requests) == 6
    assert result.work("sampled") == 2
    assert "Blanked" in (result.folder / "report.html").read_text()
    assert run(*save_pipeline(tmp_path / "lenient", flag_above=2), *prompts, *judge).column("blanked") == [0]


def test_table4_runs_end_to_end(run, sd, judge, reference):
    result = run(
        "experiment=table4", *sd, *judge, f"dataset.root={reference}/drawbench/DrawBench_Prompts.csv", "dataset.limit=3"
    )
    assert result.column("overall") == [9, 9, 9]
    assert result.column("published_overall") == [12.2, 13.1, 13.5]
    assert {row["judge"] for row in result.rows} == {"mock-judge"}
    assert all(words in result.out for words in ("another judge", "mock-judge"))
    assert "By category" in (result.folder / "report.html").read_text()
    assert Image.open(result.folder / "grid.png").width > 300


def test_prompts_never_become_file_names_or_formulas(run, sd, judge, tmp_path, no_page):
    rows = [{"prompt": "../../x/" + "é" * 300, "category": "=cmd()"}, {"prompt": "@sum {0} ${x}", "category": "+1"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = run(*sd, *judge, "dataset=prompts", "dataset.root=p.jsonl")
    assert sorted(path.name for path in result.point().glob("images/*")) == ["000000.png", "000001.png"]
    with (result.folder / "categories.csv").open() as file:
        assert [row["category"] for row in csv.DictReader(file)] == ["'+1", "'=cmd()"]


def test_other_training_schedules_and_damaged_weights_are_refused(run, sd, prompts, tmp_path):
    shutil.copytree(sd[1].partition("=")[2], "copy")
    settings = [*sd, *prompts, "model.base=copy", "evaluator=none"]
    weights = tmp_path / "copy/text_encoder/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:500])
    assert "text_encoder cannot be loaded" in run(*settings, ok=False).err.splitlines()[-1]
    edit_json(tmp_path / "copy/scheduler/scheduler_config.json", lambda config: config.update(beta_end=0.02))
    run(*settings, ok=False).refused("beta_end", "noiseknob.rescale")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("controlnet", "control image"),
        ("sdxl", "model=diffusers"),
        ("sd3", "model=diffusers"),
        ("marigold", "Marigold"),
    ],
)
def test_other_architectures_are_refused(run, sd, prompts, name, words):
    run(*sd, f"model.base={saved(name)}", *prompts, "evaluator=none", ok=False).refused("model.base", words)


def test_the_missing_extra_is_named(run, sd, prompts, judge, monkeypatch):
    monkeypatch.setattr("noiseknob.errors.find_spec", lambda name: None)
    run(*sd, *prompts, *judge, ok=False).refused('pip install ".[text]"')
