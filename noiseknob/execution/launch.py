"""Runs each point as a submitit job: on SLURM as one array, or on this machine one after another."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import submitit
from tqdm import tqdm

from noiseknob.errors import UserError, one_line
from noiseknob.execution import slurm
from noiseknob.execution.job import Local, PointJob, finished_shelf
from noiseknob.execution.placement import compile_warning, torch_is_cpu_only
from noiseknob.execution.runner import Runner
from noiseknob.execution.waiting import Awaited, wait
from noiseknob.sweeps.results import Result
from noiseknob.sweeps.sweep import PointSpec, Sweep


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
        finished = finished_shelf(sweep, self.cluster)

        def restored(point: PointSpec) -> bool:
            if sweep.tries_compile(point) and point.setting("runtime.compile"):
                return False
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
