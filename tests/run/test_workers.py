"""Several processes, and what happens when they die."""

import os
import random
import signal
import subprocess
import time

import pytest
from conftest import COMMAND, PLUGINS, QUICK, Run, batches, stored_keys, wait_for

from noiseknob.run.placement import Runtime

pytestmark = pytest.mark.usefixtures("no_page")
TROUBLED = ["-m", "-cd", str(PLUGINS), "model=troubled"]


def start(*overrides, **options):
    command = [*COMMAND, "run", *QUICK, "runtime.threads=1", *map(str, overrides)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("overlap", ["false", "true"])
@pytest.mark.slow
def test_workers_share_the_items_and_live_across_points(run, tmp_path, overlap):
    settings = [*TROUBLED, "schedule.lam=1,1.2,1.4", "dataset.limit=8", "runtime.batch_size=2"]
    alone = run(*settings, "paths.cache=alone")
    shared = run(*settings, "runtime.workers=2", f"runtime.overlap={overlap}", "model.log=log")
    assert shared.counts == alone.counts
    assert (shared.work("encoded"), shared.work("sampled")) == (8, 24)
    assert len({pid for pid, _ in batches(tmp_path / "log")} - {str(os.getpid())}) == 2


def test_a_worker_out_of_memory_halves_its_batch(run, tmp_path):
    result = run(*TROUBLED, "model.fault=memory", "model.log=log", "dataset.limit=16", "runtime.batch_size=8")
    assert [size for _, size in batches(tmp_path / "log")] == ["2"] * 8
    assert result.counts == run("dataset.limit=16").counts


@pytest.mark.slow
def test_a_dead_worker_or_a_bug_fails_its_point_alone(tmp_path):
    process = start(*TROUBLED, "model.fault=second_worker_dies,raise,none", "runtime.workers=2", "paths.out=out")
    result = Run(None, *process.communicate(), tmp_path / "out")
    assert process.returncode == 1
    assert result.column("items") == [None, None, 6]
    assert "worker 1 on cpu died" in result.err
    assert "ZeroDivisionError: a bug in the model" in result.err
    assert "troubled.py" in (result.point(1) / "error.txt").read_text()


@pytest.mark.slow
def test_ctrl_c_ends_the_workers_without_a_traceback(tmp_path):
    settings = [
        *TROUBLED,
        "model.pause=0.2",
        "model.log=log",
        "runtime.workers=2",
        "runtime.batch_size=1",
        "dataset.limit=99",
    ]
    process = start(*settings, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(lambda: stored_keys(tmp_path / "home/store", "scores"))
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    for pid, _ in batches(tmp_path / "log"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.slow
def test_two_sweeps_share_a_store_at_once(run, tmp_path):
    settings = ["-m", "schedule.lam=1,1.2", "dataset.limit=12"]
    processes = [start(*settings, f"paths.out={size}", f"runtime.batch_size={size}") for size in (2, 3)]
    results = [
        Run(None, *process.communicate(), tmp_path / name) for process, name in zip(processes, "23", strict=True)
    ]
    assert [process.returncode for process in processes] == [0, 0]
    assert results[0].counts == results[1].counts == run(*settings, "paths.cache=own").counts


@pytest.mark.slow
def test_submitit_local_gives_the_local_counts_and_redoes_only_failures(run):
    settings = [*TROUBLED, "model.fault=none,raise"]
    first = run(*settings, "hydra/launcher=submitit_local", ok=False)
    assert first.status == 1
    assert "model.fault=raise failed: ZeroDivisionError" in first.err
    assert first.counts[0] == run(*TROUBLED, "paths.cache=own").counts[0]
    again = run(*settings, "hydra/launcher=submitit_local", ok=False)
    assert again.counts == first.counts
    assert len(list(again.folder.glob(".submitit/*/*_log.err"))) == 1


@pytest.mark.slow
def test_twenty_kills_cost_only_the_batches_in_flight(run, tmp_path):
    rng, log, store = random.Random(0), tmp_path / "log", tmp_path / "home/store"
    settings = [*TROUBLED, "schedule.lam=1,1.2,1.4", "dataset.limit=160", "runtime.batch_size=4"]
    command = [*settings, "model.log=log", "model.pause=0.03", "runtime.workers=2", "paths.out=out"]
    for _ in range(20):
        log.unlink(missing_ok=True)
        before, process = set(stored_keys(store, "samples")), start(*command, start_new_session=True)
        if rng.random() < 0.8:
            wait_for(log.exists)
        time.sleep(rng.uniform(0, 0.4))
        assert process.poll() is None
        rng.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
        process.communicate()  # Returns when the workers have gone too.
        after = set(stored_keys(store, "samples"))
        assert before <= after
        assert sum(int(size) for _, size in batches(log)) - len(after - before) <= 2 * 4
    assert len(after) > 40
    process = start(*command)
    result = Run(None, *process.communicate(), tmp_path / "out")
    assert process.returncode == 0
    assert result.work("sampled") == 480 - len(after)
    assert len(stored_keys(store, "samples")) == 480
    assert result.counts == run(*settings, "paths.cache=undisturbed").counts


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_items():
    def peak(items):
        own_store = f"paths.cache={items}"  # From a shared one, the smaller sweep would never load the model.
        process = start("-m", "schedule.lam=1,1.2", f"dataset.limit={items}", "sampler.steps=1", own_store)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return usage.ru_maxrss

    assert peak(5000) < 1.2 * peak(500)


@pytest.mark.parametrize(
    ("variable", "settings", "threads"),
    [
        ("1", {"workers": 1}, 1),
        ("3,1", {"workers": 1}, 3),
        ("16", {"workers": 4}, 2),
        ("1", {"threads": 4}, 4),
        ("", {"workers": 1}, 8),
        ("0", {"workers": 1}, 8),
    ],
)
def test_omp_num_threads_limits_each_worker_unless_threads_is_set(monkeypatch, variable, settings, threads):
    monkeypatch.setattr("noiseknob.run.placement.cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert Runtime("cpu", **settings).placement().threads == threads
