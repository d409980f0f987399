"""Commands on a machine where torch.compile cannot work, as on many compute nodes. test_gpu.py has it working."""

import json
import os
import subprocess

import pytest
from conftest import COMMAND, QUICK, Run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_page")]


@pytest.fixture
def without_a_compiler(tmp_path):
    def call(*overrides):
        variables = os.environ | {"CXX": str(tmp_path / "no-g++"), "TMPDIR": str(tmp_path)}
        variables.pop("TORCHINDUCTOR_CACHE_DIR", None)
        command = [*COMMAND, "run", *QUICK, "runtime.threads=1", "runtime.compile=true", "paths.out=out", *overrides]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return Run(0, done.stdout, done.stderr, tmp_path / "out")

    return call


def test_a_failed_compile_is_said_once_and_the_sweep_goes_on(without_a_compiler, run, tmp_path):
    settings = ["-m", "schedule.lam=1,1.2"]
    result = without_a_compiler(*settings, "runtime.workers=2")
    assert result.err.count("torch.compile failed") == 1
    assert "No working C++ compiler" in result.err
    assert result.counts == run(*settings, "paths.cache=own").counts
    assert list(tmp_path.glob(f"torchinductor_*/{os.uname().nodename}"))


@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_verify_tries_to_compile_though_all_is_stored(without_a_compiler, run, launcher):
    settings = ["experiment=verify", "model=mini", "dataset=scenes", '++experiment.sweeps=[["schedule.lam=1"]]']
    settings.append(f"hydra/launcher={launcher}")
    assert "torch.compile" not in run(*settings).out
    result = without_a_compiler(*settings)
    assert result.work("sampled") == 0
    assert result.err.count("torch.compile failed") == 1
    assert "No working C++ compiler" in json.loads((result.point() / "point.json").read_text())["compile"]
    assert any(line.startswith("Check: torch.compile") for line in result.out.splitlines())
