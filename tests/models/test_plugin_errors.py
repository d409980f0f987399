"""An exception in a user's class is reported with its file and line."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("no_page")
SOURCE = """
import json
import numpy as np
from noiseknob.models.mini.model import Mini

def fail(where):
    if where == WHERE:
        FAULT

class Model(Mini):
    def __init__(self):
        super().__init__()
        fail("__init__")

    def fingerprint(self):
        fail("fingerprint")

    def load(self, device, dtype):
        network = super().load(device, dtype)
        decode = network.decode
        network.decode = lambda latents, size: fail("decode") or decode(latents, size)
        return network

fail("import")
"""
BLANKING = """
from noiseknob.models.mini.model import Mini

class Model(Mini):
    def __init__(self, share: float):
        super().__init__()
        self.share = share

    def load(self, device, dtype):
        network = super().load(device, dtype)
        decode = network.decode
        network.decode = lambda x, size: None if 1000 * x.abs().sum() % 1 < self.share else decode(x, size)
        return network
"""


def plug_in(source):
    Path("mine/model").mkdir(parents=True)
    Path("mine/faulty.py").write_text(source)
    Path("mine/model/faulty.yaml").write_text("_target_: faulty.Model")
    return ["-cd", "mine", "model=faulty"]


@pytest.mark.parametrize(
    "fault", ["{}['key']", "json.loads('')", "open('absent')", "np.random.default_rng().normal(0, -1)"]
)
@pytest.mark.parametrize("where", ["import", "__init__", "fingerprint", "decode"])
def test_an_exception_names_its_file_and_line(run, where, fault):
    result = run(*plug_in(SOURCE.replace("WHERE", repr(where)).replace("FAULT", fault)), ok=False)
    assert result.status != 0
    (line,) = [line for line in result.err.splitlines() if line.startswith("error:")]
    assert "faulty.py, line 8)" in line
    assert "Traceback" not in result.err
    if where == "decode":
        assert "Traceback" in Path(line.rpartition("Details: ")[2]).read_text()


def test_a_syntax_error_names_its_line(run):
    run(*plug_in("\n\nclass Model(:"), ok=False).refused("faulty.py, line 3")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["runtime.workers=2", "hydra/launcher=submitit_local"])
def test_an_exception_in_a_worker_or_job_names_its_line(run, how):
    source = SOURCE.replace("WHERE", "'decode'").replace("FAULT", "open('absent')")
    err = run(*plug_in(source), how, ok=False).err
    assert "faulty.py, line 8)" in err
    assert "error.txt" in err


def test_members_that_decode_to_none_have_no_vote(run):
    result = run("-m", *plug_in(BLANKING), "model.share=0.5,1", "sampler.ensemble=1,6")
    some_single, some_merged, all_single, all_merged = result.column("blanked")
    assert 0 < some_single < 6
    assert some_merged < some_single
    assert all_single == all_merged == 6
    assert result.column("pq")[1] > 30
