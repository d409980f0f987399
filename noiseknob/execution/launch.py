"""Runs each point as a submitit job: on SLURM as one array, or on this machine one after another."""

import json
import os
import shlex
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from tqdm import tqdm

from noiseknob.errors import UserError, one_line
from noiseknob.execution.gallery import save_gallery
from noiseknob.execution.placement import torch_is_cpu_only
from noiseknob.execution.point import Point
from noiseknob.execution.preflight import Preflight
from noiseknob.execution.runner import Runner
from noiseknob.files import digest, write
from noiseknob.store.shelf import Shelf
from noiseknob.sweeps.results import Result
from noiseknob.sweeps.sweep import PointSpec, Sweep, make_importable

_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")
_ENDED_LOCALLY = ("FINISHED", "INTERRUPTED")
# A job that SLURM is about to requeue shows an end state for a moment, and a network disk shows files late.
_GRACE_SECONDS = 5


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
        finished, points = _finished_shelf(sweep, self.cluster), sweep.points
        missing = [
            point
            for point in points
            if not ((stored := finished.get(point.name)) and runner.restore(sweep, point, json.loads(stored)))
        ]
        if not missing:
            return
        if self.parameters.get("gpus_per_node") and torch_is_cpu_only():
            print("warning: this torch is a CPU build, and will leave the jobs' GPUs idle", file=sys.stderr)
        timeouts = {f"{self.cluster}_max_num_timeout": self.max_num_timeout}
        executor = submitit.AutoExecutor(folder=self.logs, cluster=self.cluster, **timeouts)
        executor.update_parameters(**self.parameters)
        # submitit's local executor hides all GPUs unless it is given a number.
        hidden = self.cluster == "local" and "gpus_per_node" not in self.parameters
        gpus = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")} if hidden else {}

        with tqdm(total=len(missing), unit="point", delay=1) as bar:
            for group in [missing] if self.cluster == "slurm" else [[point] for point in missing]:
                try:
                    with executor.batch():
                        jobs = [
                            executor.submit(PointJob(), str(sweep.folder), p.name, self.cluster, gpus) for p in group
                        ]
                except submitit.core.utils.FailedJobError as error:
                    raise UserError(
                        f"SLURM refused the jobs ({one_line(error)[:200]}); "
                        "check hydra.launcher.partition, account and timeout_min"
                    ) from error
                if self.cluster == "slurm":
                    print(
                        f"Submitted {len(jobs)} of {len(points)} points as job {jobs[0].job_id.split('_')[0]}; "
                        f"logs are in {self.logs.partition('%')[0]}"
                    )
                    print(
                        f"You may log out, and gather later with: noiseknob report {shlex.quote(str(sweep.folder))}",
                        flush=True,
                    )
                _wait(sweep, list(zip(group, jobs, strict=True)), bar)


def _finished_shelf(sweep: Sweep, cluster: str) -> Shelf:
    """The precision in which such jobs finished each point: the one part of its keys that a login node cannot know."""
    return Shelf(sweep.store, "finished", digest(cluster))


class PointJob(submitit.helpers.Checkpointable):
    """On a time limit or preemption submitit requeues the same call, which goes on from the store."""

    def __call__(self, folder: str, name: str, cluster: str, gpus: dict[str, str | None]) -> None:
        for variable, value in gpus.items():
            os.environ.pop(variable, None)
            os.environ.update({} if value is None else {variable: value})
        sweep, runner = Sweep.open(Path(folder)), Runner()
        make_importable(sweep.import_paths)
        spec = next(point for point in sweep.points if point.name == name)
        error_file = sweep.point_folder(spec) / "error.txt"
        try:
            point = Point(spec.config, runner.components)
            point.check(fetch=False)
            print(f"{sweep.label(spec)} on {', '.join(point.placement().devices)}")
            with Preflight([point]) as preflight, runner:
                succeeded = runner.run(sweep, [spec], preflight)
        except UserError as error:
            write(error_file, f"{one_line(error)}\n")
            succeeded = False
        if not succeeded:
            print(error_file.read_text("utf-8"), file=sys.stderr)
            raise SystemExit(1)
        precision = Result(sweep, spec).facts["precision"]
        _finished_shelf(sweep, cluster).put({name: json.dumps(precision).encode()})
        save_gallery(sweep, runner.components)


def _wait(sweep: Sweep, waiting: list[tuple[PointSpec, Any]], bar: Any) -> None:
    ended_at: dict[str, float] = {}
    while waiting:
        time.sleep(0.5)
        for point, job in list(waiting):
            result = Result(sweep, point)
            if not (result.finished and job.paths.result_pickle.exists()) and not result.error():
                state = job.get_info("force" if job.job_id in ended_at else "standard").get("State", "") or job.state
                if not state.startswith(_ENDED + _ENDED_LOCALLY):
                    ended_at.pop(job.job_id, None)
                    continue
                if time.monotonic() - ended_at.setdefault(job.job_id, time.monotonic()) < _GRACE_SECONDS:
                    continue
                if not result.finished:
                    write(result.folder / "error.txt", f"job {job.job_id} ended as {state}; see {job.paths.stderr}\n")
            waiting.remove((point, job))
            bar.update()
