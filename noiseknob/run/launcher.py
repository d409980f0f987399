"""Runs each point as a submitit job, on SLURM or on this machine, and waits for the jobs."""

import contextlib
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
from noiseknob.run.placement import compile_warning, torch_is_cpu_only
from noiseknob.run.runner import DataCheck, Runner
from noiseknob.run.slurm import GONE
from noiseknob.store.cache import Cache
from noiseknob.sweeps.results import Result
from noiseknob.sweeps.sweep import PointSpec, Sweep


def finished_cache(sweep: Sweep, cluster: str) -> Cache:
    """The precision in which such jobs finished each point: the one part of its keys that a login node cannot know."""
    return Cache(sweep.store, "finished", digest(cluster))


@dataclass(frozen=True)
class Local:
    """What a job on the command's own machine takes from that command."""

    pid: int
    variables: dict[str, str | None]  # None for one that is not set.

    def enter(self) -> None:
        for variable, value in self.variables.items():
            os.environ.pop(variable, None)
            os.environ.update({} if value is None else {variable: value})
        exit_with(self.pid)  # The command is not this job's parent: submitit's controller stands between.


class PointJob(submitit.helpers.Checkpointable):
    """On a time limit or preemption submitit requeues the same call, which goes on from the store."""

    def __call__(self, folder: str, sweep_id: str, name: str, local: Local | None) -> None:
        """A failure ends in SystemExit, for which SLURM shows FAILED."""
        if local:
            local.enter()
        try:
            sweep = replace(Sweep.open(Path(folder)), id=sweep_id)
            sweep.check_current()  # While this job waited, its folder may have gone to another sweep.
        except UserError as error:
            sys.exit(one_line(error))
        import_from_source(sweep.import_paths)
        spec, runner = next(point for point in sweep.points if point.name == name), Runner()
        _run(sweep, spec, runner)
        precision = Result(sweep, spec).facts["precision"]
        finished_cache(sweep, "local" if local else "slurm").put({name: json.dumps(precision).encode()})
        save_gallery(sweep, runner.components)


def _run(sweep: Sweep, spec: PointSpec, runner: Runner) -> None:
    error_file = sweep.point_folder(spec) / "error.txt"
    error_file.unlink(missing_ok=True)  # From before a requeue.
    try:
        point = runner.components.point(spec.config)
        point.check(fetch=False)
        print(f"{sweep.label(spec)} on {', '.join(point.placement().devices)}")
        with DataCheck([point]) as data_check, runner:
            succeeded = runner.run(sweep, [spec], data_check)
    except UserError as error:
        with contextlib.suppress(UserError):  # The folder, or its disk, may be what failed.
            sweep.check_current()
            write(error_file, f"{one_line(error)}\n")
        sys.exit(one_line(error))
    if not succeeded:
        sys.exit(error_file.read_text("utf-8") if error_file.exists() else 1)


# SLURM's states, and those of submitit's local jobs.
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("SPECIAL_EXIT", "TIMEOUT", GONE, "FINISHED", "INTERRUPTED"),
)
_GRACE_SECONDS = 5  # A job that SLURM is about to requeue shows an end state for a moment.
_LATE_FILE_SECONDS = 90  # NFS may hide a new file for a minute.
_LONGEST_PAUSE_SECONDS = 30  # Between questions to SLURM, which serves a whole cluster.


class Awaited:
    """A point and its job. Made before the job is submitted, since an earlier run's results may be in the folder."""

    def __init__(self, sweep: Sweep, point: PointSpec) -> None:
        self.sweep, self.point, self.folder = sweep, point, sweep.point_folder(point)
        self.job: Any = None
        self._earlier = self._stamp()
        self._ended_at: float | None = None

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = (self.folder / "point.json").stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    @property
    def finished(self) -> bool:
        return self._stamp() not in (None, self._earlier)

    @property
    def returned(self) -> bool:
        return self.finished and self.job.paths.result_pickle.exists()

    def is_over(self, state: str | None) -> bool:
        """`state` is None where it is not known. An `error.txt` alone is no end: a dying node's job is requeued."""
        failed = (self.folder / "error.txt").exists()
        if state not in _ENDED:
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


def wait(awaited: Sequence[Awaited], states: Callable[[], Mapping[str, str]], bar: Any) -> None:
    """`states` gives each job's by its id. It is asked ever less often."""
    waiting, began = list(awaited), time.monotonic()
    next_question = began
    while waiting:
        time.sleep(0.5)
        over = [each for each in waiting if each.returned]
        if (now := time.monotonic()) >= next_question:
            next_question = now + min((now - began) / 20, _LONGEST_PAUSE_SECONDS)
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
    cluster: str  # `slurm` or `local`.
    logs: str  # submitit's folder.
    max_num_timeout: int
    parameters: dict[str, Any]  # For submitit's `update_parameters`.

    def check(self) -> None:
        if self.cluster == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
            raise UserError("this launcher needs SLURM, and sbatch is not on PATH; run it on a login node")
        for key in ("nodes", "tasks_per_node"):
            if self.parameters.get(key, 1) != 1:
                raise UserError(
                    f"hydra.launcher.{key} must be 1: a point is one task, which starts a worker for each GPU"
                )

    def launch(self, sweep: Sweep, runner: Runner) -> None:
        """Submits the points that the store lacks, and waits. On SLURM the jobs outlive this process."""
        missing = [Awaited(sweep, point) for point in self._unrestored(sweep, runner)]
        if not missing:
            return
        if self.parameters.get("gpus_per_node") and torch_is_cpu_only():
            print("warning: this torch is a CPU build, and will leave the jobs' GPUs idle", file=sys.stderr)
        with tqdm(total=len(missing), unit="point", delay=1) as bar:
            if self.cluster == "slurm":
                self._on_slurm(sweep, missing, bar)
            else:
                for each in missing:
                    self._on_this_machine(sweep, each, bar)
        outcomes = [Result(sweep, each.point).facts.get("compile") for each in missing if each.finished]
        if warning := next(filter(None, map(compile_warning, outcomes)), None):
            print(f"warning: {warning}", file=sys.stderr)

    def _unrestored(self, sweep: Sweep, runner: Runner) -> list[PointSpec]:
        """Writes the folders of the points that the store holds, and gives the others."""
        finished = finished_cache(sweep, self.cluster)

        def restored(point: PointSpec) -> bool:
            precision = finished.get(point.name)
            return precision is not None and runner.restore(sweep, point, json.loads(precision))

        return [point for point in sweep.points if not restored(point)]

    def _on_slurm(self, sweep: Sweep, awaited: Sequence[Awaited], bar: Any) -> None:
        try:
            with slurm.outside_any_job():
                self._submit(sweep, awaited, slurm.completed(self.parameters), None)
        except submitit.core.utils.FailedJobError as error:
            raise UserError(
                f"SLURM refused the jobs ({one_line(error)[:200]}); "
                "check hydra.launcher.partition, account, timeout_min and mem_gb (null asks for no memory)"
            ) from error
        ids = [each.job.job_id for each in awaited]
        print(
            f"Submitted {len(ids)} of {len(sweep.points)} points as job {ids[0].partition('_')[0]}; "
            f"logs are in {self.logs.partition('%')[0]}\n"
            f"You may log out, and gather later with: noiseknob report {shlex.quote(str(sweep.folder))}",
            flush=True,
        )
        wait(awaited, slurm.Queue(ids, self.parameters).states, bar)

    def _on_this_machine(self, sweep: Sweep, awaited: Awaited, bar: Any) -> None:
        # submitit's local executor hides all GPUs unless it is given a number.
        hidden = "gpus_per_node" not in self.parameters
        gpus = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")} if hidden else {}
        self._submit(sweep, [awaited], self.parameters, Local(os.getpid(), gpus))
        wait([awaited], lambda: {awaited.job.job_id: awaited.job.state}, bar)

    def _submit(
        self, sweep: Sweep, awaited: Sequence[Awaited], parameters: dict[str, Any], local: Local | None
    ) -> None:
        timeouts = {f"{self.cluster}_max_num_timeout": self.max_num_timeout}
        executor = submitit.AutoExecutor(folder=self.logs, cluster=self.cluster, **timeouts)
        executor.update_parameters(**parameters)
        with executor.batch():
            for each in awaited:
                each.job = executor.submit(PointJob(), str(sweep.folder), sweep.id, each.point.name, local)
