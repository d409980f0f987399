import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest

from noiseknob.cli.main import main

ROOT = Path(__file__).parents[1]
PLUGINS = Path(__file__).with_name("plugins")
QUICK = ["logger=none", "sampler.steps=4", "dataset.limit=6"]
COMMAND = [sys.executable, "-m", "noiseknob"]

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


def pytest_configure(config):
    """Hides the GPUs from all but the `gpu` tests, also in subprocesses. `auto` would take half precision there."""
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def reference():
    if "NOISEKNOB_REFERENCE" not in os.environ:
        pytest.skip("NOISEKNOB_REFERENCE names no folder of reference data")
    return Path(os.environ["NOISEKNOB_REFERENCE"]).absolute()


@pytest.fixture
def tiny(reference):
    """Overrides for the small checkpoint in LDMSeg's format."""
    folder = reference / "ldmseg/tiny"
    return ["model=ldmseg", f"model.checkpoint={folder}/ldmseg.pt", f"model.base={folder}", "model.image_size=128"]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("NOISEKNOB_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def restored_environment():
    """Undoes what a command that runs in this process adds to the environment."""
    with mock.patch.dict(os.environ):
        yield


@dataclass
class Run:
    """A finished command, and the folder that it wrote."""

    status: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def rows(self):
        with (self.folder / "results.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def column(self, name):
        return [float(row[name]) if row[name] else None for row in self.rows]

    @property
    def counts(self):
        return [[row[name] for name in ("tp", "fp", "fn")] for row in self.rows]

    def point(self, number=0):
        return self.folder / "points" / json.loads((self.folder / "sweep.json").read_text())["points"][number]["name"]

    def scores(self, number=0):
        return [json.loads(line) for line in (self.point(number) / "scores.jsonl").read_text().splitlines()]

    def work(self, stage):
        """How many items this command computed at a stage, rather than found in the store."""
        return sum(json.loads(p.read_text())["work"].get(stage, 0) for p in self.folder.glob("points/*/point.json"))

    def refused(self, *words):
        """Asserts one line with these words, a non-zero status, and that nothing was sampled."""
        assert self.status != 0
        assert len(self.err.strip().splitlines()) == 1, self.err
        assert all(str(word) in self.err for word in words), self.err
        assert not list(Path(os.environ["NOISEKNOB_HOME"]).glob("store/*/samples/*/*"))


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Run(status, *capsys.readouterr())

    return call


@pytest.fixture
def run(cli, tmp_path):
    """`noiseknob run` on few items and steps, into a new folder. With `ok=False` it may fail.

    The model is `mini` on any data set, unless the overrides or their experiment name another.
    """
    folders = (tmp_path / f"out{number}" for number in range(1000))

    def call(*overrides, ok=True, command="run"):
        folder = next(folders)
        model = [] if any("experiment=" in str(override) for override in overrides) else ["model=mini"]
        result = cli(command, *QUICK, *model, "runtime.threads=1", f"paths.out={folder}", *overrides)
        result.folder = folder
        assert not ok or result.status == 0, result.err
        return result

    return call


@pytest.fixture
def clone(tmp_path):
    """A copy of the source to edit, and ways to run it."""
    root = tmp_path / "clone"
    for folder in ("noiseknob", "configs", "scripts"):
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", root)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(root), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)

    class Clone:
        def edit(self, name, old, new):
            assert old in (root / name).read_text()
            (root / name).write_text((root / name).read_text().replace(old, new))

        def command(self, *arguments):
            return python("-m", "noiseknob", *arguments)

        def run(self, *overrides):
            out = tmp_path / f"out{time.monotonic_ns()}"
            done = self.command("run", *QUICK, "model=mini", "runtime.threads=1", f"paths.out={out}", *overrides)
            assert done.returncode == 0, done.stderr
            return Run(0, done.stdout, done.stderr, out)

        def record_sources(self, *options):
            python("-m", "scripts.record_sources", *options).check_returncode()

    return Clone()


@pytest.fixture
def documented_plugins():
    """Writes the files that docs/extending.md shows, and gives the arguments of its commands."""
    page = (ROOT / "docs/extending.md").read_text()
    for name, content in re.findall(r"^`(mine/\S+)`\n\n```\w+\n(.*?)```", page, re.DOTALL | re.MULTILINE):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    return [shlex.split(command) for command in re.findall(r"^noiseknob (.*)", page, re.MULTILINE)]


@pytest.fixture
def no_page(monkeypatch):
    """For tests that run many sweeps and read no report: drawing it would be most of their time."""
    monkeypatch.setattr("noiseknob.reports.gather._write_page", lambda *arguments: None)


def stored_keys(store, stage):
    """Every (settings, key) of a stage, as often as it was stored."""
    from safetensors import safe_open

    keys = []
    for path in store.glob(f"v1/{stage}/*/*.safetensors"):
        with safe_open(path, "numpy") as file:
            keys += [(path.parent.name, key) for key in file.keys()]  # noqa: SIM118
    return keys


@pytest.fixture(scope="session")
def sd(tmp_path_factory):
    """Overrides for a tiny random text-to-image pipeline."""
    from tiny_sd import save_pipeline

    return save_pipeline(tmp_path_factory.mktemp("sd"))


@pytest.fixture(scope="session")
def dinoseg(tmp_path_factory):
    """Overrides that give `model=dinoseg` a tiny DINOv2, and a checkpoint for it."""
    from tiny_dinoseg import save_dinoseg

    return save_dinoseg(tmp_path_factory.mktemp("dinoseg"))


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.csv").write_text("Prompts,Category\na red car,Colors\ntwo cats,Counting\n")
    return ["dataset=prompts", "dataset.root=prompts.csv"]


@pytest.fixture
def serve():
    """Starts a server on localhost that answers each request with `answer(handler)`, and gives its address."""
    servers = []

    def start(answer):
        methods = dict.fromkeys(["do_GET", "do_POST", "do_PUT"], answer) | {"log_message": lambda *arguments: None}
        server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (BaseHTTPRequestHandler,), methods))
        server.handle_error = lambda *arguments: None  # A client that timed out has hung up.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def respond(handler, body, status=200, headers=None):
    handler.send_response(status)
    for name, value in ({"Content-Length": len(body), "Content-Type": "application/json"} | (headers or {})).items():
        handler.send_header(name, str(value))
    handler.end_headers()
    handler.wfile.write(body)


def completion(text, finish="stop", **more):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text}, **more}
    return json.dumps({"choices": [choice]}).encode()


@pytest.fixture
def judge(serve):
    """Overrides for a judge on localhost that follows `judge.script`, and then answers `judge.usual`."""

    class Judge(list):
        script, requests, usual = [], [], "Fine.\nScore: 3"

    def answer(handler):
        body = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        judge.requests.append(body | {"key": handler.headers["Authorization"], "time": time.monotonic()})
        reply = judge.script.pop(0) if judge.script else judge.usual
        return reply(handler) if callable(reply) else respond(handler, completion(reply))

    judge = Judge(
        [
            "evaluator=xiqe",
            f"evaluator.base_url={serve(answer)}/v1",
            "evaluator.judge=mock-judge",
            "evaluator.concurrency=1",
        ]
    )
    return judge


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def batches(log):
    """The process and size of each batch that the troubled model began."""
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []
