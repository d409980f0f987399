import csv
import json
import math
import time

import numpy as np
import pytest
from conftest import completion, respond

from noiseknob.datasets.images import read_image
from noiseknob.tasks.generation.judges.remote import parse_score
from noiseknob.tasks.generation.vqascore import QUESTION, VQAScore

pytestmark = pytest.mark.usefixtures("no_page")
SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY = "sk-not-a-real-key-0123456789"


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("I count 3 cats.\nScore: 4", 4),
        ("**Score:** 4/5.", 4),
        ('```json\n{"analysis": "2 dogs", "score": "4/5"}\n```', 4),
        ("```\n4\n```", 4),
        ('"4/5"', 4),
        ("A score of 2 would be harsh. Final score is 3.5 out of 5", 3.5),
        *(
            (reply, None)
            for reply in (
                "Score: 7",
                "Score: 0",
                "Score: 4/10",
                "Score: 3-4",
                "Score: 3.5-4",
                "I see 4 cars",
                "",
                "Score: N",
            )
        ),
    ],
)
def test_scores_are_read_or_missing(reply, score):
    assert parse_score(reply, 1, 5) == score


@pytest.mark.slow
def test_a_flaky_judge_is_retried_and_nothing_is_asked_twice(run, sd, prompts, judge):
    judge.script += [
        lambda handler: respond(handler, b"{}", 429, {"Retry-After": 1}),
        lambda handler: respond(handler, b"oops", 500),
        lambda handler: time.sleep(2.5),
        lambda handler: respond(handler, completion("Very real. Score: 1", "length")),
        lambda handler: respond(handler, completion("Score: 2")[:30], headers={"Content-Length": 500}),
        '```json\n{"score": 10}\n```',
        "Score: 9",
        "4/5",
        "Score: 6",
    ]
    settings = [*sd, *prompts, *judge, "dataset.limit=1", "evaluator.timeout=2"]
    result = run(*settings)
    assert [result.column(name) for name in ("fidelity", "alignment", "aesthetics", "overall")] == [
        [10],
        [4],
        [6],
        [20],
    ]
    assert judge.requests[1]["time"] - judge.requests[0]["time"] >= 1
    assert "red car" not in json.dumps(judge.requests[0])
    assert len(judge.requests[-1]["messages"]) == 5
    assert json.loads((result.point() / "details.jsonl").read_text())["alignment"] == "4/5"
    run(*settings, "evaluator.timeout=9")
    assert len(judge.requests) == 9


def test_a_reply_without_a_score_is_missing_and_leaves_both_sides(run, sd, prompts, judge):
    judge.script += ["Score: 8", "Score: 3", "Score: 3", "Score: 2", "Score: 3", "Score: 3", *["I cannot say."] * 3]
    result = run("-m", *sd, *prompts, *judge, "schedule.lam=1,1.2")
    assert result.column("missing") == [0, 1]
    assert result.column("items") == [2, 2]
    assert result.column("fidelity") == [5, 3]
    assert result.column("delta_fidelity") == [0, 1]


def test_an_outage_loses_no_turn(run, sd, prompts, judge):
    judge.script += [*["Score: 5"] * 4, lambda handler: respond(handler, b"{}", 503)]
    settings = [*sd, *prompts, *judge, "evaluator.retries=0"]
    failed = run(*settings, ok=False)
    assert failed.status == 1
    assert "503" in failed.err
    assert failed.column("overall") == [None]
    assert run(*settings).column("overall") == [(15 + 11) / 2]
    assert len(judge.requests) == 7


def test_the_key_reaches_the_judge_and_nothing_else(run, sd, prompts, judge, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    judge.script.append(lambda handler: respond(handler, json.dumps({"error": f"bad key {KEY}"}).encode(), 401))
    settings = [*sd, *prompts, *judge]
    results = [run(*settings, ok=False), run(*settings, "logger=wandb")]
    for mistake in (
        f"+evaluator.api_key={KEY}",
        f"evaluator.api_key_env={KEY}",
        f"evaluator.base_url=http://u:{KEY}@localhost",
    ):
        results.append(run(*settings, mistake, ok=False))
    assert [result.status for result in results] == [2, 0, 2, 2, 2]
    assert judge.requests[0]["key"] == f"Bearer {KEY}"
    assert not any(KEY in result.out + result.err for result in results)
    assert list(tmp_path.rglob("*.wandb"))
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_judge_that_lacks_a_shard_is_refused(run, sd, prompts, tmp_path):
    (tmp_path / "judge").mkdir()
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    for name in ("config.json", "model-1.safetensors", "model.safetensors.index.json"):
        (tmp_path / "judge" / name).write_text(json.dumps(index))
    run(*sd, *prompts, "evaluator=xiqe", "evaluator.judge=judge", ok=False).refused("lacks model-2.safetensors")


def test_remote_vqascore_reads_logprobs(run, sd, prompts, judge):
    top = [
        {"token": token, "logprob": math.log(p)} for token, p in (("Yes", 0.5), (" yes", 0.1), ("No", 0.2), ("I", 0.2))
    ]
    logprobs = {"content": [top[0] | {"top_logprobs": top}]}
    settings = [*sd, *prompts, *judge, "evaluator=vqascore", "evaluator.concurrency=2"]
    assert "no logprobs" in run(*settings, ok=False).err
    judge.usual = lambda handler: respond(handler, completion("Yes", "length", logprobs=logprobs))
    assert run(*settings).column("vqascore") == pytest.approx([0.75])


@pytest.mark.slow
def test_a_real_judge_prefers_each_images_own_prompt(reference):
    evaluator = VQAScore(SMOL)
    evaluator.check(fetch=True)
    with (reference / "drawbench/index.csv").open() as file:
        rows = list(csv.DictReader(file))
    own, swapped = (
        [
            evaluator.backend.ask_yes_no(
                read_image(reference / "drawbench" / row["file"]), QUESTION.format(**rows[number - shift])
            ).score
            for number, row in enumerate(rows)
        ]
        for shift in (0, 2)
    )
    print(f"own {np.mean(own):.3f}, swapped {np.mean(swapped):.3f}")
    assert np.mean(own) > np.mean(swapped)
    assert all(0 <= score <= 1 for score in own + swapped)


@pytest.mark.slow
def test_a_real_judge_always_gives_scores(run, sd, tmp_path):
    (tmp_path / "p.txt").write_text("a sign that says <image>")
    result = run(
        *sd,
        "dataset=prompts",
        "dataset.root=p.txt",
        "evaluator=xiqe",
        f"evaluator.judge={SMOL}",
        "evaluator.max_tokens=12",
        "runtime.threads=2",
    )
    fidelity, alignment, aesthetics = (result.column(name)[0] for name in ("fidelity", "alignment", "aesthetics"))
    assert 0 < fidelity < 10
    assert 1 < alignment < 5
    assert 0 < aesthetics < 10
    assert result.column("overall") == pytest.approx([fidelity + alignment + aesthetics])
    assert result.column("missing") == [0]
    assert SMOL in result.out
