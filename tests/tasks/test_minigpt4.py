"""`evaluator=xiqe_minigpt4`, against what the official code makes of a tiny MiniGPT-4."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, respond
from safetensors.torch import load_file

from noiseknob.datasets import downloads
from noiseknob.datasets.images import read_image
from noiseknob.tasks.generation.judges import minigpt4_files
from noiseknob.tasks.generation.judges.minigpt4 import Conversation, MiniGPT4
from noiseknob.tasks.generation.judges.replies import parse_field, parse_rating
from noiseknob.tasks.generation.xiqe_minigpt4 import SCALES

pytestmark = pytest.mark.usefixtures("no_page")
QUESTIONS = "# Title\n\n" + "".join(
    f"### {name} Prompt\n```\n{text}\n```\n\n"
    for name, text in [
        ("Fidelity", "Is it real?\n\nUse JSON."),
        ("Alignment", "Does it show this?\n\n<Prompt for generating this image>\n\nSay {so}."),
        ("Aesthetics", "Is it pretty?"),
    ]
)


@pytest.fixture(scope="module")
def folder(reference):
    return reference / "minigpt4"


@pytest.fixture(scope="module")
def official(folder):
    """The judge, and the conversation of May 2023 before each of its replies."""
    judge = MiniGPT4(minigpt4_files.locate(str(folder)), "cpu", max_tokens=10, temperature=0)
    turns = json.loads((folder / "case.json").read_text("utf-8"))["conversations"]["may2023"]["turns"]
    texts = [text for turn in turns for text in (turn["question"], turn["reply"])]
    (image,) = judge.embed_images([read_image(folder / "picture.png")])
    return judge, [Conversation(image, texts[: 2 * n + 1], n) for n in range(3)], texts[1::2]


def test_embeddings_ids_and_logits_are_the_official_codes(folder, official):
    (judge, conversations, _), expected = official, load_file(folder / "expected.safetensors")
    assert (conversations[0].image - expected["image_embeddings"]).abs().max() < 1e-4
    for n, conversation in enumerate(conversations):
        ids = [expected[f"may2023.{n}.ids_{side}_image"].ravel().tolist() for side in ("before", "after")]
        assert list(judge.token_ids(conversation.turns)) == ids
        logits = judge.vicuna(inputs_embeds=judge.prompt_embeddings(conversation)[None]).logits[0, -1]
        assert (logits - expected[f"may2023.{n}.first_logits"]).abs().max() < 1e-4


def test_replies_are_the_official_codes_alone_in_a_batch_and_when_memory_runs_out(official, monkeypatch):
    judge, conversations, replies = official
    assert [judge.replies([each])[0] for each in conversations] == judge.replies(conversations) == replies
    forward = judge.vicuna.forward

    def short_of_memory(ids, mask, *arguments, **options):
        if len(mask) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return forward(ids, mask, *arguments, **options)

    monkeypatch.setattr(judge.vicuna, "forward", short_of_memory)
    monkeypatch.setattr(judge, "_batch_limit", None)
    assert judge.replies(conversations) == replies


def test_a_reply_ends_at_either_form_of_the_separator(folder, official):
    judge = official[0]
    for turn in json.loads((folder / "case.json").read_text("utf-8"))["conversations"]["latest"]["turns"][:2]:
        ids = turn["new_token_ids"]
        assert [judge._has_ended(ids[: n + 1]) for n in range(len(ids))] == [False] * (len(ids) - 1) + [True]
        assert judge._reply_text([*ids[:-1], 480, ids[-1]]) == turn["reply"]  # 480 has no piece.


def test_sampling_depends_on_the_seed_and_not_on_the_batch(official, monkeypatch):
    judge, conversations, _ = official
    monkeypatch.setattr(judge, "temperature", 3.0)
    seeded = [*conversations, conversations[0]._replace(seed=9)]
    together = judge.replies(seeded)
    assert together == [judge.replies([each])[0] for each in seeded]
    assert together[0] != together[3]
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(4000, 4) * 3
    shares = np.bincount(judge._next_tokens(logits, torch.linspace(0, 0.9999, 4000)), minlength=4) / 4000
    assert shares == pytest.approx(np.array([0.5, 0.3, 0.15, 0]) / 0.95, abs=2e-3)


@pytest.mark.parametrize(
    ("metric", "reply", "score"),
    [
        ("fidelity", '{"Image description": "2 cats", "Fidelity": "6/10"}', 6),
        ("fidelity", "- **Fidelity (e.g., 6/10):** 7.5 / 10", 7.5),
        ("fidelity", '"Fidelity": "Unsure (5)"', 5),
        ("fidelity", "Fidelity: 0", 0),
        ("fidelity", '"Fidelity": "Very real (7-8)"', None),
        ("fidelity", '"Fidelity": "4/5"', None),
        ("fidelity", '"Fidelity": "3/10", "Fidelity": "8/10"', None),
        ("fidelity", '"Strange colors": "3/10", "Fidel', None),
        ("alignment", '{"Alignment analysis": "3 dogs, 2/5 of them red", "Alignment score": "4/5"}', 4),
        ("alignment", '{"alignment\\_score": 5}', 5),
        ("alignment", '"Alignment score": "0/5"', None),
        ("aesthetics", '"Color harmony": "9/10",\n"Overall aesthetic score": "6/10"', 6),
        ("aesthetics", "The overall aesthetic score is 7 out of 10.", 7),
        ("aesthetics", '"Color harmony": "9/10", "Composition": "8/10"', None),
    ],
)
def test_a_score_is_read_under_its_own_name(metric, reply, score):
    low, high, field = SCALES[metric]
    assert parse_field(reply, field, low, high) == score


def test_a_rating_that_was_asked_for_alone_needs_no_name():
    replies = ["I rate it 4/10.", "4", "It shows 4 cats.", "4/10 or 5/10"]
    assert [parse_rating(reply, "fidelity", 0, 10) for reply in replies] == [4, 4, None, None]


@pytest.fixture
def settings(folder, sd, prompts):
    Path("questions.md").write_bytes(QUESTIONS.replace("\n", "\r\n").encode())
    judge = [f"evaluator.judge={folder}", "evaluator.questions=questions.md", "evaluator.max_tokens=6"]
    return [*sd, *prompts, "sampler.steps=1", "evaluator=xiqe_minigpt4", *judge]


def test_unreadable_replies_are_missing_and_the_batch_size_changes_none(run, settings):
    result = run(*settings, "runtime.batch_size=2", "runtime.offload=true")
    assert (result.column("missing"), result.column("overall")) == ([2], [None])
    assert "no clear score" in result.out
    alone = run(*settings, "runtime.batch_size=1", "paths.cache=other")
    assert (alone.point() / "details.jsonl").read_text() == (result.point() / "details.jsonl").read_text()


def test_one_conversation_gives_three_ratings_and_each_reply_is_stored(run, cli, settings, monkeypatch):
    asked = []
    answers = {
        "Is it real": '{"Fidelity": "6/10"}',
        "Does it show": '"Alignment score": "4/5"',
        "Is it pretty": '{"Col',
    }

    def replies(judge, conversations):
        asked.append([list(each.turns) for each in conversations])
        return [answers.get(each.turns[-1].partition("?")[0].removesuffix(" this"), "3/10") for each in conversations]

    monkeypatch.setattr(MiniGPT4, "replies", replies)
    result = run(*settings, "runtime.batch_size=2")
    assert [result.column(name) for name in ("overall", *SCALES, "missing")] == [[13], [6], [4], [3], [0]]
    assert list(map(len, asked)) == [2, 2, 2, 2]
    assert asked[1][0] == [
        "Is it real?\n\nUse JSON.",
        answers["Is it real"],
        "Does it show this?\n\na red car\n\nSay {so}.",
    ]
    assert cli("store", "--prune", "--stage", "scores", "--yes").status == 0
    assert run(*settings).column("overall") == [13]
    assert len(asked) == 4


def test_missing_parts_are_named_before_sampling(run, settings, folder):
    run(*settings, "evaluator.judge=minigpt4-7b", ok=False).refused("noiseknob download minigpt4 --id minigpt4-7b")
    run(*settings, "evaluator.judge=minigpt5", ok=False).refused("evaluator.judge", "minigpt4-13b")
    run(*settings, "evaluator.questions=none.md", ok=False).refused("evaluator.questions", "download minigpt4")
    copy = shutil.copytree(
        folder, Path("copy"), ignore=shutil.ignore_patterns("*0000[34]-of-00004*"), copy_function=shutil.copyfile
    )
    assert minigpt4_files.locate("copy").weight_count() > 0
    (copy / "projection.pth").write_bytes(b"cut")
    run(*settings, "evaluator.judge=copy", ok=False).refused("projection.pth")
    Path("questions.md").write_text(QUESTIONS.replace("### Aesthetics", "### Other"))
    run(*settings, ok=False).refused("questions.md", "Aesthetics Prompt")


def test_the_download_fetches_only_the_needed_shards(cli, folder, serve, monkeypatch, tmp_path):
    def snapshot(name, allow_patterns):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        for target in (repository / "refs", repository / "snapshots/one"):
            target.mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text("one")
        for file in (
            file for glob in allow_patterns for file in (folder / ("blip2" if "blip2" in name else "vicuna")).glob(glob)
        ):
            shutil.copyfile(file, target / file.name)
        return target

    address = serve(lambda handler: respond(handler, QUESTIONS.encode()))
    monkeypatch.setattr(downloads, "XIQE_QUESTIONS", downloads.Download(address, downloads.XIQE_QUESTIONS.file))
    monkeypatch.setattr(
        "gdown.download", lambda url, output, **options: shutil.copyfile(folder / "projection.pth", output)
    )
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert "non-commercial" in cli("download", "minigpt4").out
    assert len(list(tmp_path.glob("hub/*blip2*/snapshots/one/*.safetensors"))) == 2
    assert minigpt4_files.locate("minigpt4-13b").fingerprint() == minigpt4_files.locate(str(folder)).fingerprint()
    assert (tmp_path / "home/data/xiqe_questions.md").read_text() == QUESTIONS


def test_the_papers_script_uses_this_judge(tmp_path):
    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "$@" >> calls; echo 1')
    (tmp_path / "sbatch").chmod(0o755)
    subprocess.run([ROOT / "slurm/paper.sh"], env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True)
    calls = Path("calls").read_text().splitlines()
    assert [call for call in calls if "evaluator=xiqe_minigpt4" in call] == [c for c in calls if "=table4" in c] != []
