"""Sweeps through a real SLURM. Its GPUs are stand-ins, so the workers run on the CPU."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from conftest import COMMAND, PLUGINS, QUICK, ROOT, Run, batches, stored_keys, wait_for
from slurm_cluster import running_cluster

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_page")]
TROUBLED = ["-cd", PLUGINS, "model=troubled"]
NODE, GPU = "hydra/launcher=a100_node", "hydra/launcher=a100_gpu"
HELD = "+hydra.launcher.additional_parameters.hold=true"


@pytest.fixture(scope="module")
def cluster():
    if not os.environ.get("CI") and not (shutil.which("sbatch") and os.geteuid() == 0):
        pytest.skip("needs root and Debian's SLURM packages")
    with running_cluster() as running:
        yield running


@pytest.fixture
def submit(cluster, tmp_path):
    def start(*overrides, command=COMMAND):
        settings = [*QUICK, "runtime.threads=1", "paths.out=out", *overrides]
        process = cluster.start(*command, "run", *settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        process.line = process.stdout.readline()
        process.job = "".join(re.findall(r"as job (\d+)", process.line))

        def result():
            out, err = process.communicate(timeout=240)
            return Run(process.returncode, out, err, tmp_path / "out")

        process.result = result
        return process

    return start


def test_a_secret_reaches_the_job_and_no_file(submit, tmp_path):
    (tmp_path / "mine/evaluator").mkdir(parents=True)
    (tmp_path / "mine/evaluator/paid.yaml").write_text("_target_: paid.Judge")
    (tmp_path / "mine/paid.py").write_text(
        "from noiseknob.stats.metrics import Metric\n"
        "class Judge:\n"
        "    takes, needs, metrics = None, set(), [Metric('length')]\n"
        "    def __init__(self, api_key): self.api_key = api_key\n"
        "    def score(self, case): return {'length': len(self.api_key)}\n"
    )
    result = submit(
        "-cd", "mine", "evaluator=paid", "evaluator.api_key=sk-0123456789", GPU, "hydra.launcher.partition=gpu"
    ).result()
    assert result.column("length") == [13]
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"sk-0123456789" in path.read_bytes()] == []


def test_an_array_survives_a_logout_and_an_edited_yaml(cluster, submit, run, cli, tmp_path):
    shutil.copytree(PLUGINS, "mine")
    settings = ["-m", "-cd", "mine", "model=troubled", "schedule.lam=1,1.2,1.4"]
    expected = run(*settings, "paths.cache=local").counts
    process = submit(*settings, GPU, "hydra.launcher.partition=gpu", HELD)
    assert "noiseknob report" in process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    process.kill()
    (tmp_path / "mine/model/troubled.yaml").write_text("_target_: troubled.Troubled\nfault: raise\n")
    waiting = cli("report", "out")
    assert waiting.status == 1
    assert waiting.err.count("is missing") == 3

    cluster("scontrol", "release", process.job)
    wait_for(lambda: cluster.states(process.job) == ["COMPLETED"] * 3)
    assert cli("report", "out").status == 0
    assert Run(0, "", "", tmp_path / "out").counts == expected
    assert (tmp_path / "out/gallery.zip").exists()


def test_submitting_imports_no_torch_and_never_runs_on_the_login_node(cluster, submit):
    script = "import sys; from noiseknob.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    process = submit(NODE, command=[sys.executable, "-c", script])
    result = process.result()
    assert result.status == 0
    assert result.work("sampled") == 6
    wait_for(lambda: cluster.states(process.job) == ["COMPLETED"])
    job = cluster("scontrol", "show", "job", process.job)
    assert "gpu:8" in job
    assert "MinMemoryNode=128G" in job


def test_a_sweep_spreads_over_two_nodes_and_survives_the_loss_of_one(cluster, submit, run, tmp_path):
    settings = ["-m", *TROUBLED, "schedule.lam=1.2,1.4", "dataset.limit=8", "runtime.batch_size=2"]
    process = submit(*settings, NODE, "model.gate=gate", "model.log=log")
    wait_for(lambda: len(batches(tmp_path / "log")) == 6)  # Each job has stored two batches, and waits in its third.
    assert sorted(cluster("squeue", "-h", "-t", "running", "-o", "%N").split()) == ["node1", "node2"]
    cluster.power_off("node2")
    try:
        cluster("scontrol", "update", "nodename=node2", "state=down", "reason=lost")  # As SlurmdTimeout would.
        (tmp_path / "gate").touch()
        result = process.result()
    finally:
        cluster.power_on("node2")
    assert result.status == 0, result.err
    assert cluster("squeue", "-h", "-r", "-t", "all", "-j", process.job, "-o", "%N").split() == ["node1"] * 2
    assert result.work("sampled") == 8 + 4
    assert len(stored_keys(tmp_path / "home/store", "samples")) == 16
    assert result.counts == run(*settings, "paths.cache=local").counts
    cluster.wait_until_idle()


def test_a_job_gets_its_cpus_and_nothing_of_the_interactive_job_that_submits_it(cluster, submit, tmp_path):
    interactive = ["srun", "--unbuffered", "--cpus-per-task=1", "--mem-per-cpu=50", "--cpu-bind=mask_cpu:0x1"]
    process = submit(GPU, "hydra.launcher.setup=['env > seen']", command=[*interactive, *COMMAND])
    result = process.result()
    assert result.status == 0, result.err
    seen = dict(line.partition("=")[::2] for line in (tmp_path / "seen").read_text().splitlines())
    assert seen["SLURM_CPUS_PER_TASK"] == "4"
    assert "SRUN_CPUS_PER_TASK" not in seen
    assert seen["SLURM_MEM_PER_NODE"] == str(32 * 1024)
    assert not [name for name in seen if name.startswith(("SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SLURM_STEP"))]


def test_a_requeue_in_mid_point_goes_on_from_the_store(cluster, submit, run, tmp_path):
    settings, store = [*TROUBLED, "dataset.limit=40", "runtime.batch_size=2"], tmp_path / "home/store"
    one_node = "hydra.launcher.exclude=node2"  # Each numbers its processes apart.
    process = submit(*settings, NODE, one_node, "runtime.workers=2", "model.pause=0.2", "model.log=log")
    wait_for(lambda: len(stored_keys(store, "samples")) >= 6)
    cluster("scancel", "--signal=USR2", process.job)
    result = process.result()
    assert result.status == 0, result.err
    assert "Restarts=1" in cluster("scontrol", "show", "job", process.job)
    assert result.work("sampled") <= 34
    assert len(stored_keys(store, "samples")) == 40
    assert len({pid for pid, _ in batches(tmp_path / "log")}) == 4
    assert result.counts == run(*settings, "paths.cache=local").counts


def test_failed_points_are_failed_jobs_and_only_they_run_again(cluster, submit, run, tmp_path):
    settings = ["-m", *TROUBLED, "model.fault=raise,second_worker_dies,none", "runtime.workers=2", NODE]
    process = submit(*settings)
    result = process.result()
    assert result.status == 1
    assert "raise failed: ZeroDivisionError" in result.err
    assert "worker 1 on cpu died" in result.err
    wait_for(lambda: cluster.states(process.job) == ["FAILED", "FAILED", "COMPLETED"])
    (log,) = tmp_path.glob(f"out/.submitit/{process.job}_0/*_0_0_log.err")
    assert "Traceback" in log.read_text()
    assert "troubled.py" in log.read_text()
    expected = [["", "", ""], ["", "", ""], *run("paths.cache=local").counts]
    assert result.counts == expected
    again = submit(*settings)
    assert "Submitted 2 of 3" in again.line
    result = again.result()  # One batch was missing, and the first worker takes it.
    assert result.counts == [expected[0], expected[2], expected[2]]
    assert result.work("sampled") == 3


@pytest.mark.parametrize("sacct", ["absent", "disabled"])
def test_a_cancelled_job_is_named(cluster, submit, sacct, monkeypatch):
    if sacct == "disabled":
        monkeypatch.setitem(cluster.variables, "PATH", f"{cluster.variables['PATH']}:{os.environ['PATH']}")
    said = cluster("sh", "-c", "sacct 2>&1")
    assert {"absent": "not found", "disabled": "disabled"}[sacct] in said
    process = submit(GPU, HELD, "hydra.launcher.mem_per_gpu=1G")
    cluster("scancel", process.job)
    result = process.result()
    assert result.status == 1
    assert "ended as CANCELLED" in result.err
    assert "sacct" not in result.err


def test_waiting_tasks_are_waited_for_and_a_cancelled_one_is_named(cluster, submit, monkeypatch):
    monkeypatch.setitem(cluster.variables, "SQUEUE_PARTITION", "urgent")  # A user's default must hide no job.
    process = submit("-m", "schedule.lam=1,1.2,1.4", GPU, HELD)
    cluster("scancel", f"{process.job}_[0,2]")
    time.sleep(8)  # Longer than the launcher doubts an end state.
    assert process.poll() is None
    cluster("scontrol", "release", process.job)
    result = process.result()
    assert result.status == 1
    assert result.column("items") == [None, 6, None]
    assert f"job {process.job}_0 " in result.err
    assert f"job {process.job}_2 " in result.err


def test_a_job_that_is_preempted_for_good_is_named(cluster, submit, tmp_path):
    process = submit(*TROUBLED, "model.gate=gate", "model.log=log", "runtime.batch_size=1", NODE)
    wait_for(lambda: len(batches(tmp_path / "log")) == 3)
    cluster("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    result = process.result()
    assert result.status == 1
    assert "ended as PREEMPTED" in result.err


def test_an_earlier_runs_results_are_not_taken_for_the_jobs(cluster, submit, run, tmp_path):
    run("paths.out=out", "paths.cache=local")
    (earlier,) = tmp_path.glob("out/points/*/point.json")
    before = earlier.read_text()
    process = submit(GPU, HELD)
    cluster("scancel", process.job)
    assert f"keeps the results of an earlier run: job {process.job} ended as CANCELLED" in process.result().err
    assert earlier.read_text() == before


def test_a_job_leaves_a_folder_that_went_to_another_sweep(cluster, submit, run, tmp_path):
    process = submit(GPU, HELD)
    process.kill()
    process.wait()
    run("-m", "schedule.lam=1,1.2", "paths.out=out")  # It has the job's point too.
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/points/**/*")}
    cluster("scontrol", "release", process.job)
    wait_for(lambda: cluster.states(process.job) == ["FAILED"])
    assert "now holds another sweep" in (tmp_path / f"out/.submitit/{process.job}/{process.job}_0_log.err").read_text()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/points/**/*")} == before


def test_what_a_job_would_lack_is_found_before_submitting(submit, tiny):
    submit(NODE, *tiny, "model.base=nobody/nothing").result().refused("noiseknob download ldmseg --id nobody/nothing")
    submit(NODE, "dataset=coco").result().refused("noiseknob download coco")
    assert "hydra.launcher.partition" in submit(NODE, "hydra.launcher.partition=nowhere").result().err


def test_the_job_scripts_run_the_tables(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("NOISEKNOB_PYTHON", sys.executable)
    monkeypatch.setenv("TABLES", "table6 table7")
    monkeypatch.setenv("OVERRIDES", " ".join([*QUICK, "model=mini", "dataset=scenes"]))
    jobs = re.findall(r"job (\d+)", cluster(ROOT / "slurm/paper.sh", "--partition=gpu"))
    wait_for(lambda: not cluster("squeue", "-h"))
    assert [cluster.states(job) for job in jobs] == [["COMPLETED"]] * 2
    assert Run(0, "", "", tmp_path / "outputs/paper/table7").work("sampled") == 12  # The clean half is Table 6's.


def test_a_dry_run_prints_the_script_that_is_submitted(submit, cli, tmp_path):
    settings = ["-m", "schedule.lam=1,1.3", GPU, "hydra.launcher.mem_per_cpu=100M"]
    printed = cli("run", "--dry-run", *QUICK, "runtime.threads=1", "paths.out=out", *settings).out
    assert submit(*settings).result().status == 0
    script = next(tmp_path.glob("out/.submitit/*/*_submission.sh")).read_text()
    assert script.strip() in printed
    assert "0 of 2 points have work" in cli("run", "--dry-run", *QUICK, *settings).out
