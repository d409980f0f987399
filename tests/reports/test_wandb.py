import gzip
import json
import re
import struct

import numpy as np
import pytest
from conftest import respond
from PIL import Image
from samples import scene

pytestmark = pytest.mark.usefixtures("no_page")
BLOCK, HEADER = 32768, 7


def records(path):
    """The protocol buffers of an offline run. Its file is a LevelDB log, and W&B has no public reader."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    runs = []
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        found = list(records(path))
        start = next(record.run for record in found if record.HasField("run"))
        history = [values(record.history.item) for record in found if record.HasField("history")]
        runs.append({"start": start, "config": values(start.config.update), "history": history, "folder": path.parent})
    return runs


def assert_dashboard_is_logged(cli, evaluator, runs, *options):
    logged = {key.removesuffix("._type") for run in runs for step in run["history"] for key in step}
    sections = json.loads(cli("dashboard", "--dry-run", "--evaluator", evaluator, *options).out)["section"][
        "panelBankConfig"
    ]["sections"]
    configs = [panel["config"] for section in sections for panel in section["panels"]]
    assert len(configs) >= 3
    for config in configs:
        names = [config[axis].removeprefix("summary:") for axis in ("xAxis", "yAxis", "zAxis") if axis in config]
        names += config.get("mediaKeys", [])
        assert names
        assert set(names) <= logged
        assert "metricRegex" not in config or any(re.search(config["metricRegex"], key) for key in logged)


def test_a_sweep_is_one_run_for_each_point_and_a_summary(run, cli):
    result = run("-m", "logger=wandb", "schedule.lam=1,1.3", "dataset.haze=0,0.1")
    assert f"noiseknob report {result.folder} --wandb" in result.out
    runs = offline_runs(result.folder)
    (summary,) = [run for run in runs if run["start"].job_type == "summary"]
    assert len(runs) == 5
    assert len({run["start"].run_group for run in runs}) == 1
    for row in result.rows:
        lam, haze = float(row["schedule.lam"]), float(row["dataset.haze"])
        (point,) = [run for run in runs if run["start"].display_name == f"lam={lam} dataset.haze={haze}"]
        (step,) = point["history"]
        assert (point["config"]["schedule"]["lam"], step["lam"], point["config"]["dataset"]["haze"]) == (lam, lam, haze)
        assert all(step[name] == float(row[name]) for name in ("pq", "precision", "recall", "delta_pq_low", "tp"))
        assert list(point["folder"].glob("files/media/images/mask/*.png"))
        assert (lam, float(row["pq"])) in [
            (s["lam"], s.get(f"pq/lam, dataset.haze={haze}")) for s in summary["history"]
        ]
    assert_dashboard_is_logged(cli, "panoptic", runs)

    assert cli("report", result.folder, "--wandb").status == 0
    assert sorted(run["start"].run_id for run in offline_runs(result.folder)) == sorted(
        run["start"].run_id for run in runs
    )


@pytest.mark.parametrize("evaluator", ["consistency", "xiqe", "vqascore"])
@pytest.mark.slow
def test_the_other_dashboards_name_logged_metrics(run, cli, sd, prompts, judge, evaluator):
    from conftest import completion, respond

    top = {"token": "Yes", "logprob": -0.1}
    judge.usual = lambda handler: respond(
        handler, completion("3", logprobs={"content": [top | {"top_logprobs": [top]}]})
    )
    settings = ["dataset.haze=0.1"] if evaluator == "consistency" else [*sd, *prompts, *judge]
    result = run("-m", "logger=wandb", *settings, f"evaluator={evaluator}", "schedule.lam=1,1.3")
    assert_dashboard_is_logged(cli, evaluator, offline_runs(result.folder))


def test_a_wandb_failure_costs_no_result(run, cli):
    result = run("logger=wandb", "logger.project=not/allowed")
    assert "W&B failed" in result.err
    assert result.column("pq")[0] > 0
    assert cli("report", result.folder, "--wandb").status == 1


def test_curves_run_over_any_swept_key(run, cli):
    result = run("-m", "logger=wandb", "sampler.steps=3,1,2", "dataset.limit=2")
    runs = offline_runs(result.folder)
    (summary,) = [run for run in runs if run["start"].job_type == "summary"]
    curve = [(step["sampler_steps"], step["pq/sampler.steps"]) for step in summary["history"]]
    assert curve == sorted(zip(result.column("sampler.steps"), result.column("pq"), strict=True))
    defined = [
        record.metric for record in records(next(summary["folder"].glob("*.wandb"))) if record.HasField("metric")
    ]
    assert ("pq/sampler.steps", "sampler_steps") in [(metric.name, metric.step_metric) for metric in defined]
    assert_dashboard_is_logged(cli, "panoptic", runs, "--key", "sampler.steps")


def test_an_unknown_dashboard_is_refused(cli):
    cli("dashboard", "--dry-run", "--evaluator", "panoptc").refused("panoptc", "panoptic", "depth")


@pytest.mark.slow
@pytest.mark.parametrize("evaluator", ["distribution", "diversity", "depth"])
def test_the_newer_dashboards_name_logged_metrics(run, cli, evaluator, tmp_path):
    import tiny_dino
    from tiny_pipelines import saved

    for folder in ("images", "depth"):
        (tmp_path / folder).mkdir()
    for number in range(12):
        picture, ids = scene(number)
        Image.fromarray(picture).save(f"images/{number}.png")
        np.save(f"depth/{number}.npy", ids.astype(np.float32))
    draws = ["model=diffusers", f"model.base={saved('ddpm')}", "dataset=seeds", "dataset.limit=12"]
    settings = {
        "distribution": [*draws, "evaluator.reference=images", f"evaluator.features={tiny_dino.folder()}"],
        "diversity": ["dataset.limit=2"],
        "depth": ["model=marigold", f"model.base={saved('marigold')}", "model.image_size=0", "dataset=depth_folder"],
    }[evaluator] + ["dataset.root=.", "dataset.limit=2"] * (evaluator == "depth")
    result = run("-m", "logger=wandb", f"evaluator={evaluator}", *settings, "schedule.lam=1,1.3")
    assert_dashboard_is_logged(cli, evaluator, offline_runs(result.folder))


class Server:
    """The little of W&B's API that publishing needs. Like the real one, it refuses the id of a deleted run."""

    def __init__(self):
        self.runs, self.deleted, self.refused = set(), set(), []

    def answer(self, handler):
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        if not handler.path.endswith("/graphql"):
            return respond(handler, b"{}")
        request = json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
        name, query = (request.get("variables") or {}).get("name"), request["query"]
        project = {"name": "noiseknob", "entity": {"name": "team"}}
        data = {"viewer": {"id": "1", "entity": "team", "username": "team", "teams": {"edges": []}}}
        if "upsertBucket" in query and name in self.deleted:
            self.refused.append(name)
            return respond(handler, b'{"errors": [{"message": "previously created and deleted"}]}', 400)
        if "upsertBucket" in query:
            self.runs.add(name)
            data = {"upsertBucket": {"bucket": {"id": name, "name": name, "displayName": name, "project": project}}}
        elif "createRunFiles" in query:
            address = f"http://{handler.headers['Host']}/upload"
            files = [{"name": file, "uploadUrl": address} for file in request["variables"]["files"]]
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        elif "RunResumeStatus" in query:
            tails = {"historyTail": "[]", "eventsTail": "[]", "summaryMetrics": "{}", "config": "{}", "tags": []}
            counts = {"logLineCount": 0, "historyLineCount": 0, "eventsLineCount": 0, "wandbConfig": '{"t": 1}'}
            bucket = {"id": name, "name": name, **tails, **counts} if name in self.runs else None
            data = {"model": {"id": "1", **project, "bucket": bucket}}
        return respond(handler, json.dumps({"data": data}).encode())


@pytest.mark.slow
def test_publishing_again_updates_the_same_runs_and_replaces_a_deleted_one(run, cli, serve, monkeypatch):
    server, folder = Server(), run("evaluator=none", "dataset.limit=1").folder
    (folder / "gallery.zip").unlink()  # No images are uploaded then.
    for name, value in {
        "MODE": "online",
        "BASE_URL": serve(lambda handler: server.answer(handler)),
        "API_KEY": "x" * 40,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)

    def publish():
        result = cli("report", folder, "--wandb")
        assert (result.status, server.refused) == (0, []), result.err
        return server.runs - {None}

    first = publish()
    assert len(first) == 2
    assert publish() == first
    server.deleted.add(min(first))
    server.runs.remove(min(first))
    second = publish()
    assert (len(second), second & first) == (2, {max(first)})
    assert publish() == second
