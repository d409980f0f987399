"""Runs each point as a submitit job, on SLURM or on this machine, and waits for the jobs."""

import json
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from tqdm import tqdm

from noiseknob.errors import UserError, one_line
from noiseknob.files import digest, write
from noiseknob.plugins.imports import import_from_source
from noiseknob.processes import exit_with
from noiseknob.run import slurm
from noiseknob.run.gallery import save_gallery
from noiseknob.run.gpus import torch_is_cpu_only
from noiseknob.run.placement import compile_warning
from noiseknob.run.runner import DataCheck, Runner, record_error
from noiseknob.run.slurm import GONE
from noiseknob.store.cache import Cache
from noiseknob.sweeps.results import Result
from noiseknob.sweeps.sweep import PointSpec, Sweep

# The states of a job that has ended, in SLURM or in submitit's local executor.
_END_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("SPECIAL_EXIT", "TIMEOUT", GONE, "FINISHED", "INTERRUPTED"),
)
_GRACE_SECONDS = 5  # A job that SLURM is about to requeue shows an end state for a moment.
_LATE_FILE_SECONDS = 90  # NFS may hide a new file for a minute.
_LONGEST_PAUSE_SECONDS = 30  # Between queries to SLURM, which serves a whole cluster.


def finished_cache(sweep: Sweep, cluster: str) -> Cache:
    """Return the cache that records the precision in which this cluster's jobs finished each point.

    The precision is the only part of a point's cache keys that a login node cannot work out.
    """
    return Cache(sweep.store, "finished", digest(cluster))


@dataclass(frozen=True)
class LocalEnvironment:
    """The process id and environment variables that a local job gets from the command that submitted it."""

    pid: int
    variables: dict[str, str | None]  # None for one that is not set.

    def apply(self) -> None:
        """Set or unset the variables, and make this process exit when the command does."""
        for variable, value in self.variables.items():
            os.environ.pop(variable, None)
            os.environ.update({} if value is None else {variable: value})
        exit_with(self.pid)  # The job's parent is submitit's controller, and not the command.


class PointJob(submitit.helpers.Checkpointable):
    """The job that runs one point. After a time limit or preemption, submitit requeues it, and it resumes."""

    def __call__(self, folder: str, sweep_id: str, name: str, local: LocalEnvironment | None) -> None:
        """Run the point of this name. A failure raises SystemExit, which SLURM shows as FAILED."""
        if local:
            local.apply()
        try:
            sweep = replace(Sweep.open(Path(folder)), id=sweep_id)
            sweep.check_current()  # Another sweep may have taken over the folder while this job waited.
        except UserError as error:
            sys.exit(one_line(error))
        import_from_source(sweep.import_paths)
        spec, runner = next(point for point in sweep.points if point.name == name), Runner()
        _run_point(sweep, spec, runner)
        precision = Result(sweep, spec).facts["precision"]
        finished_cache(sweep, "local" if local else "slurm").put({name: json.dumps(precision).encode()})
        save_gallery(sweep, runner.components)


def _run_point(sweep: Sweep, spec: PointSpec, runner: Runner) -> None:
    """Check and run one point in this job. If it fails, leave `error.txt` and exit with its message."""
    error_file = sweep.point_folder(spec) / "error.txt"
    error_file.unlink(missing_ok=True)  # From before a requeue.
    try:
        point = runner.components.point(spec.config)
        point.check(fetch=False)
        print(f"{sweep.label(spec)} on {', '.join(point.placement().devices)}")
        with DataCheck([point]) as data_check, runner:
            succeeded = runner.run(sweep, [spec], data_check)
    except Exception as error:
        sys.exit(record_error(sweep, spec, error))
    if not succeeded:
        sys.exit(error_file.read_text("utf-8") if error_file.exists() else 1)


class TrackedJob:
    """A point and the job that runs it.

    Create it before the job is submitted, so that it can tell the job's results from those of an earlier run.
    """

    def __init__(self, sweep: Sweep, point: PointSpec) -> None:
        self.sweep, self.point, self.folder = sweep, point, sweep.point_folder(point)
        self.job: Any = None
        self._earlier_stamp = self._point_file_stamp()
        self._ended_at: float | None = None

    def _point_file_stamp(self) -> tuple[int, int] | None:
        """Return the inode and modification time of `point.json`, or None if there is no such file."""
        try:
            status = (self.folder / "point.json").stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    @property
    def finished(self) -> bool:
        """Whether the job has written a new `point.json`."""
        return self._point_file_stamp() not in (None, self._earlier_stamp)

    @property
    def returned(self) -> bool:
        """Whether the point has finished, and submitit has written the job's return value."""
        return self.finished and self.job.paths.result_pickle.exists()

    def is_over(self, state: str | None) -> bool:
        """Return whether to stop waiting for a job in this state. `state` is None if it is unknown.

        An `error.txt` does not end the wait while the job is still queued or running, since the job of a dying node
        is requeued. If a job has ended without results or an `error.txt`, one is written after a grace period.
        """
        failed = (self.folder / "error.txt").exists()
        if state not in _END_STATES:
            self._ended_at = None
            return failed and state is None
        if self.finished or (failed and state in ("FAILED", "FINISHED")):
            return True
        self._ended_at = self._ended_at or time.monotonic()
        if time.monotonic() - self._ended_at < (_LATE_FILE_SECONDS if state == "COMPLETED" else _GRACE_SECONDS):
            return False
        if not failed:
            ending = f"is {GONE}, so it ended or was cancelled" if state == GONE else f"ended as {state}"
            write(self.folder / "error.txt", f"job {self.job.job_id} {ending}; see {self.job.paths.stderr}\n")
        return True


def wait(tracked: Sequence[TrackedJob], states: Callable[[], Mapping[str, str]], bar: Any) -> None:
    """Wait until every job has ended, and advance the progress bar for each.

    `states` returns each job's state by its id. It is called less often the longer the wait lasts.
    """
    waiting, began = list(tracked), time.monotonic()
    next_query = began
    while waiting:
        time.sleep(0.5)
        over = [each for each in waiting if each.returned]
        if (now := time.monotonic()) >= next_query:
            next_query = now + min((now - began) / 20, _LONGEST_PAUSE_SECONDS)
            known = states()
            over += [each for each in waiting if each not in over and each.is_over(known.get(each.job.job_id))]
        for each in over:
            waiting.remove(each)
            bar.update()
            result = Result(each.sweep, each.point)
            if result.finished and not each.finished:
                label = each.sweep.label(each.point)
                tqdm.write(f"warning: {label} keeps the results of an earlier run: {result.error()}", sys.stderr)


@dataclass(frozen=True)
class Launcher:
    """Runs a sweep's points as submitit jobs: one array on SLURM, or one after another on this machine."""

    cluster: str  # `slurm` or `local`.
    logs: str  # submitit's folder.
    max_num_timeout: int
    parameters: dict[str, Any]  # For submitit's `update_parameters`.

    def check_installed(self) -> None:
        if self.cluster == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
            raise UserError("this launcher needs SLURM, and sbatch is not on PATH; run it on a login node")

    def check(self) -> None:
        """Raise UserError if a job would have several nodes or tasks."""
        for key in ("nodes", "tasks_per_node"):
            if self.parameters.get(key, 1) != 1:
                raise UserError(
                    f"hydra.launcher.{key} must be 1: a point is one task, which starts a worker for each GPU"
                )

    def script(self, jobs: int) -> str:
        """Return the sbatch script that would run so many points."""
        return slurm.sbatch_script(self.logs, self.parameters, jobs)

    def launch(self, sweep: Sweep, runner: Runner) -> None:
        """Submit the points that are not in the store, and wait for them. On SLURM the jobs outlive this process."""
        missing = [TrackedJob(sweep, point) for point in self._restore_stored_points(sweep, runner)]
        if not missing:
            return
        if self.parameters.get("gpus_per_node") and torch_is_cpu_only():
            print("warning: this torch is a CPU build, and will leave the jobs' GPUs idle", file=sys.stderr)
        with tqdm(total=len(missing), unit="point", delay=1) as bar:
            if self.cluster == "slurm":
                self._run_on_slurm(sweep, missing, bar)
            else:
                for each in missing:
                    self._run_locally(sweep, each, bar)
        outcomes = [Result(sweep, each.point).facts.get("compile") for each in missing if each.finished]
        if warning := next(filter(None, map(compile_warning, outcomes)), None):
            print(f"warning: {warning}", file=sys.stderr)

    def _restore_stored_points(self, sweep: Sweep, runner: Runner) -> list[PointSpec]:
        """Write the folders of the points that the store holds, and return the other points."""
        finished = finished_cache(sweep, self.cluster)

        def restored(point: PointSpec) -> bool:
            precision = finished.get(point.name)
            return precision is not None and runner.restore(sweep, point, json.loads(precision))

        return [point for point in sweep.points if not restored(point)]

    def _run_on_slurm(self, sweep: Sweep, tracked: Sequence[TrackedJob], bar: Any) -> None:
        """Submit the points as one job array, print how to gather them later, and wait."""
        try:
            with slurm.outside_any_job():
                self._submit(sweep, tracked, slurm.submitit_parameters(self.parameters), None)
        except submitit.core.utils.FailedJobError as error:
            raise UserError(
                f"SLURM refused the jobs ({one_line(error)[:200]}); "
                "check hydra.launcher.partition, account, timeout_min and mem_gb (null asks for no memory)"
            ) from error
        ids = [each.job.job_id for each in tracked]
        print(
            f"Submitted {len(ids)} of {len(sweep.points)} points as job {ids[0].partition('_')[0]}; "
            f"logs are in {self.logs.partition('%')[0]}\n"
            f"You may log out, and gather later with: noiseknob report {shlex.quote(str(sweep.folder))}",
            flush=True,
        )
        wait(tracked, slurm.Queue(ids, self.parameters).states, bar)

    def _run_locally(self, sweep: Sweep, tracked: TrackedJob, bar: Any) -> None:
        """Run one point as a local job, and wait for it."""
        # submitit's local executor hides all GPUs unless it is given a number.
        hidden = "gpus_per_node" not in self.parameters
        gpus = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")} if hidden else {}
        self._submit(sweep, [tracked], self.parameters, LocalEnvironment(os.getpid(), gpus))
        wait([tracked], lambda: {tracked.job.job_id: tracked.job.state}, bar)

    def _submit(
        self, sweep: Sweep, tracked: Sequence[TrackedJob], parameters: dict[str, Any], local: LocalEnvironment | None
    ) -> None:
        """Submit a job for each point, and set its `job`."""
        timeouts = {f"{self.cluster}_max_num_timeout": self.max_num_timeout}
        executor = submitit.AutoExecutor(folder=self.logs, cluster=self.cluster, **timeouts)
        executor.update_parameters(**parameters)
        with executor.batch():
            for each in tracked:
                each.job = executor.submit(PointJob(), str(sweep.folder), sweep.id, each.point.name, local)
