"""What an endpoint may do over a long sweep, or between two: say nothing, refuse, or become another model."""

import json

import pytest
from conftest import completion, respond

from noiseknob.store.cache import Cache
from noiseknob.tasks.generation.judges.replies import parse_score

pytestmark = pytest.mark.usefixtures("no_page")


def says(text, model=None, finish="stop", **more):
    body = json.loads(completion(text, finish)) | {"model": model, **more}
    return lambda handler: respond(handler, json.dumps(body).encode())


def fails(message, status=400, **more):
    return lambda handler: respond(handler, json.dumps({"error": {"message": message, **more}}).encode(), status)


def details(result):
    return [json.loads(line) for line in (result.point() / "details.jsonl").read_text().splitlines()]


@pytest.fixture
def judged(run, sd, prompts, judge):
    return lambda *more, **options: run(*sd, *prompts, *judge, "sampler.steps=1", *more, **options)


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("Score: 2\nA score of 5 would need a red car.", 2),
        ("Score: 2. For a score of 5, add a cat.", 2),
        ("**Score**: 2\n\nMy usual score is 4.", 2),
        ("Score: 2\nScore: 5 would need a red car.", 2),
        ("Score: 2\nIf the car were red, Score: 5", 2),
        ("Score: 2 (maximum score: 5)", 2),
        ("Score: 2\nColour score: 4", 2),
        ("Score: 2\n5", 2),
        ("Score: 2\n- 3 cats are missing", 2),
        ("Colour score: 4\nShape score: 1\nScore: 2", 2),
        ("Score: 4\nOn second thoughts it is no car.\nFinal score: 2", 2),
        ("Alignment score (1-5): 2\nA score of 10 is off the scale.", 2),
        ("It is not a perfect match, Score: 2", 2),
        ("It is far from a perfect match score: 2", None),
        ("I would give it a score of 2. A score of 5 requires a red car.", 2),
        ("It does not merit a score of 5. Its score is 2.", 2),
        ("A score of 5 would need a red car.\n2", 2),
        ("<think>Score: 5? No.</think>2", 2),
        ("<think>Score: 5", None),
        ("A score of 5 would need a red car.", None),
        ("To get a score of 5 it needs a red car.", None),
        ("One may argue a score of 2, or a score of 4.", None),
        ("Colour score: 4\nShape score: 1", None),
        ("Score: 2\nScore: 5 = an exact match", None),
        ("Score: 2 or 3. The last picture had a score of 5.", None),
        ("Score: 9\nIn short, a score of 4.", None),
    ],
)
def test_only_the_judges_own_score_is_read(reply, score):
    assert parse_score(reply, 1, 5) == score


def test_empty_replies_are_missing_until_the_next_run(judged, judge):
    judge.script += ["Score: 8", "I cannot say.", says(None), " \n"]
    outage = judged()
    assert outage.column("missing") == [1]
    assert outage.column("alignment") == [3]
    assert "empty" in details(outage)[0]["reason"]
    judge.requests.clear()
    judge.usual = "Score: 5"
    after = judged()
    assert after.column("missing") == [0]
    assert after.column("alignment") == [4]
    assert len(judge.requests) == 2


def test_a_refused_prompt_is_missing_with_its_reason(judged, judge):
    refusal = fails("This prompt breaks the content policy.")
    judge.usual = lambda handler: (refusal if "red car" in str(judge.requests[-1]) else says("Score: 4"))(handler)
    for result in judged(), judged():
        assert result.column("missing") == [1]
        assert result.column("overall") == [12]
        assert [(row["fidelity"], row["alignment"]) for row in result.scores()] == [(4, None), (4, 4)]
        assert "content policy" in details(result)[0]["reason"]


@pytest.mark.parametrize("answered", [0, 4])
def test_a_judge_that_refuses_everything_stops_the_sweep(judged, judge, answered):
    judge.script += ["Score: 3"] * answered
    judge.usual = fails("This model takes no pictures.")
    refused = judged(ok=False)
    assert refused.status == 2
    assert "takes no pictures" in refused.err
    assert "evaluator.judge" in refused.err
    judge.usual = "Score: 3"
    assert judged().column("missing") == [0]


@pytest.mark.parametrize("refuses", [(), ("max_tokens",), ("max_tokens", "temperature")])
def test_a_reasoning_model_needs_no_setting(judged, judge, refuses):
    def answer(handler):
        request = judge.requests[-1]
        if refused := [name for name in refuses if name in request]:
            return fails(f"Unsupported parameter: '{refused[0]}' is not supported with this model.")(handler)
        enough = (request.get("max_completion_tokens") or request["max_tokens"]) > 1500
        return (says("Score: 4") if enough else says("", finish="length"))(handler)

    judge.usual = answer
    result = judged()
    assert result.column("overall") == [12]
    assert result.column("missing") == [0]
    assert len(judge.requests) == 6 + (len(refuses) or 1)
    assert ("temperature" in judge.requests[-1]) == ("temperature" not in refuses)


def test_vqascore_does_not_take_a_thought_for_the_answer(judged, judge):
    top = [{"token": "Okay", "logprob": -0.1}, {"token": "No", "logprob": -9}]
    body = json.loads(completion("Yes", logprobs={"content": [top[0] | {"top_logprobs": top}]}))
    body["choices"][0]["message"]["reasoning_content"] = "Okay, let me look."
    judge.usual = lambda handler: respond(handler, json.dumps(body).encode())
    assert "no logprobs" in judged("evaluator=vqascore", ok=False).err


def test_another_model_at_the_same_address_scores_anew(judged, judge):
    def outcome(model, score):
        judge.requests.clear()
        judge.usual = says(f"Score: {score}", model) if model else fails("Down for now.", 503)
        result = judged("evaluator.retries=0")
        return result.column("fidelity"), {row["judge"] for row in result.scores()}, len(judge.requests)

    assert outcome("old", 2) == ([2], {"old"}, 6)
    assert outcome(None, None) == ([2], {"old"}, 1)
    assert outcome("new", 4) == ([4], {"new"}, 7)
    assert outcome("old", 5) == ([2], {"old"}, 1)
    assert outcome(None, None) in [([2], {"old"}, 1), ([4], {"new"}, 1)]


def test_a_model_that_changes_within_an_item_scores_all_its_turns(judged, judge):
    judge.script.append(says("Score: 2", "old"))
    judge.usual = says("Score: 4", "new")
    stopped = judged(ok=False)
    assert stopped.status == 2
    assert "as old and now as new" in stopped.err
    assert [(row["overall"], row["judge"]) for row in judged().scores()] == [(12, "new")] * 2


def rewrite_judgements(store, change):
    for folder in store.glob("v1/judgements/*/"):
        cache = Cache(store, "judgements", folder.name)
        values = {key: json.dumps(change(*json.loads(cache.get(key))[:2])).encode() for key in cache._index}
        for path in folder.glob("*.safetensors"):
            path.unlink()
        cache.put(values)
    for path in store.glob("v1/scores/*/*.safetensors"):
        path.unlink()


def test_the_first_releases_misread_and_empty_judgements_are_mended(judged, judge, tmp_path):
    misread = "Score: 2\nA score of 5 would need more."
    judge.script += [misread, "Score: 3", "Score: 1"]
    judged("dataset.limit=1")
    as_released = {misread: [5.0, misread], "Score: 1": [None, ""]}
    rewrite_judgements(tmp_path / "home/store", lambda score, reply: as_released.get(reply, [score, reply]))
    judge.requests.clear()
    (row,) = judged("dataset.limit=1").scores()
    assert (row["fidelity"], row["alignment"], row["aesthetics"], len(judge.requests)) == (2, 3, 3, 1)
