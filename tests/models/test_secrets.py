"""A secret that is passed to a plug-in reaches it everywhere, and appears in no file."""

import os
import zipfile
from pathlib import Path

import pytest
from samples import edit_json

import noiseknob
from noiseknob.files import digest

pytestmark = pytest.mark.usefixtures("restored_environment")
KEY = "sk-0123456789abcdef"
JUDGE = """
from pydantic import SecretStr
from noiseknob.files import digest
from noiseknob.stats.metrics import Metric

class Client:
    def __init__(self, login: SecretStr): self.login = login.get_secret_value()

class Judge:
    takes, needs, metrics = None, set(), [Metric("seen")]

    def __init__(self, api_key=None, hf_token: str = "", badge: SecretStr | None = None, options=None, client=None):
        badge = badge and badge.get_secret_value()
        self.key = api_key or hf_token or badge or (options or {}).get("Password") or client.login

    def score(self, case):
        if self.key.endswith("wrong"):
            raise PermissionError(f"the server refused {self.key}")
        return {"seen": int(digest(self.key)[:6], 16)}
"""
SETTINGS = ["-cd", "mine", "evaluator=paid", "dataset.limit=2", "sampler.steps=1"]


@pytest.fixture(autouse=True)
def judge_files(isolated):
    Path("mine/evaluator").mkdir(parents=True)
    Path("mine/paid.py").write_text(JUDGE)
    Path("mine/evaluator/paid.yaml").write_text("_target_: paid.Judge")


def score_for(key):
    return int(digest(key)[:6], 16)


def files_with(text):
    """The files that noiseknob wrote and that hold this text, in their path or their content."""

    def content(path):
        if path.suffix != ".zip":
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "mine"]
    assert files
    return [path for path in files if text.encode() in content(path) or text in str(path)]


@pytest.mark.parametrize(
    "override",
    [
        f"evaluator.api_key={KEY}",
        f"evaluator.hf_token={KEY}",
        f"evaluator.badge={KEY}",
        f"+evaluator.options={{size:1,Password:{KEY}}}",
        f"+evaluator.client={{_target_:paid.Client,login:{KEY}}}",
    ],
)
def test_a_secret_reaches_its_class_and_no_file(run, no_page, override):
    assert run(*SETTINGS, override).column("seen") == [score_for(KEY)]
    assert files_with(KEY) == []


@pytest.mark.parametrize(
    "how",
    [
        "logger=wandb",
        pytest.param("runtime.workers=2", marks=pytest.mark.slow),
        pytest.param("hydra/launcher=submitit_local", marks=pytest.mark.slow),
    ],
)
def test_workers_jobs_the_page_and_wandb_write_no_secret(run, how, monkeypatch):
    monkeypatch.setattr("sys.argv", ["noiseknob", f"evaluator.badge={KEY}"])
    result = run(*SETTINGS, how, f"evaluator.badge={KEY}")
    assert result.column("seen") == [score_for(KEY)]
    assert (result.folder / "report.html").exists()
    assert files_with(KEY) == []


def test_a_secret_from_an_experiment_or_the_environment_is_not_recorded(cli, no_page, monkeypatch):
    monkeypatch.setenv("ANYTHING", KEY)
    Path("mine/experiment").mkdir()
    Path("mine/experiment/e.yaml").write_text(f"# @package _global_\nexperiment:\n  sweeps: [[evaluator.badge={KEY}]]")
    by_name = "hydra.run.dir=out/${hydra.job.override_dirname}"
    for overrides in (["experiment=e"], ["evaluator.badge=${oc.env:ANYTHING}"], [f"evaluator.api_key={KEY}", by_name]):
        assert cli("run", *SETTINGS, "logger=none", *overrides).status == 0
    assert files_with(KEY) == []


@pytest.mark.parametrize("key", [f"{KEY}-wrong", "a-wrong"])
def test_an_error_that_quotes_a_secret_is_written_without_it(run, key):
    assert "the server refused ***" in run(*SETTINGS, f"evaluator.api_key={key}", ok=False).err
    assert files_with(key) == []


def test_a_new_api_key_finds_the_stored_scores_and_another_token_does_not(run, no_page):
    run(*SETTINGS, "evaluator.api_key=first")
    assert run(*SETTINGS, "evaluator.api_key=second").work("scored") == 0
    assert run("-m", *SETTINGS, "evaluator.hf_token=007,b").column("seen") == [score_for("007"), score_for("b")]


def test_a_call_from_python_leaves_no_secret_in_the_environment():
    settings = {"evaluator": "paid", "evaluator.badge": KEY, "dataset.limit": 2, "sampler.steps": 1, "logger": "none"}
    assert noiseknob.sweep(settings, config_dir="mine", report=False)["seen"].item() == score_for(KEY)
    assert KEY not in os.environ.values()
    assert files_with(KEY) == []


def test_a_secret_that_an_earlier_release_recorded_stays_out_of_new_reports(run, cli):
    folder = run(*SETTINGS, "evaluator.api_key=other").folder
    edit_json(folder / "sweep.json", lambda sweep: sweep["points"][0]["config"]["evaluator"].update(api_key=KEY))
    assert cli("report", folder).status == 0
    assert files_with(KEY) == [Path(folder.name, "sweep.json")]
