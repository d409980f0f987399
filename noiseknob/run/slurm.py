"""What SLURM needs beyond submitit: a clean environment, the CPU count for srun, and job states without sacct."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from noiseknob.errors import one_line

GONE = "unknown to SLURM"  # SLURM forgets a job minutes after its end, and a cancelled array task at once.
# From 22.05 to 23.11, srun does not take the job's --cpus-per-task, and binds the task to one CPU.
_PASS_CPUS_ON = 'if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi'
_JOB_VARIABLES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")  # Kept, unlike in submitit's `clean_env`.
_OTHER_MEMORY_OPTIONS = {"mem", "mem_per_cpu", "mem_per_gpu"}


def _sbatch_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters and `additional_parameters` by sbatch's option names, with underscores for hyphens."""
    named = {key.removeprefix("slurm_"): value for key, value in parameters.items()}
    return named | {key.replace("-", "_"): value for key, value in named.get("additional_parameters", {}).items()}


def submitit_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters to give submitit, with a setup line that passes the job's CPUs on to srun.

    A preset's `mem_gb` is dropped if memory is requested in another way, since sbatch takes only one.
    """
    result = {**parameters, "slurm_setup": [_PASS_CPUS_ON, *parameters.get("slurm_setup", ())]}
    if _OTHER_MEMORY_OPTIONS & _sbatch_options(parameters).keys():
        result.pop("mem_gb", None)
    return result


@contextlib.contextmanager
def outside_any_job() -> Iterator[None]:
    """Hide the enclosing SLURM job's environment variables while the block runs.

    A submitted job inherits the environment, and would be bound to an interactive job's CPUs and memory.
    """
    names = [name for name in os.environ if name.startswith(_JOB_VARIABLES) and not name.startswith(_CLUSTER_VARIABLES)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def squeue(*options: str, timeout: float | None = None) -> list[str]:
    """Return the lines that squeue prints. Raise OSError if it fails.

    submitit asks sacct instead, which many clusters do not have.
    """
    # A user's SQUEUE_PARTITION and the like would hide jobs, which would then seem to have ended.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--all", *options]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=timeout)
    except subprocess.TimeoutExpired as error:
        raise TimeoutError(error) from error
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise OSError(answer.stderr)
    return answer.stdout.splitlines()


class Queue:
    """Asks squeue for the states of one array's jobs."""

    def __init__(self, job_ids: list[str], parameters: Mapping[str, Any]) -> None:
        self._ids, self._warned = job_ids, False
        self._options = ["--array", "--states=all", "--format=%i %T", f"--jobs={job_ids[0].partition('_')[0]}"]
        if clusters := _sbatch_options(parameters).get("clusters") or os.environ.get("SBATCH_CLUSTERS"):
            self._options.append(f"--clusters={clusters}")

    def states(self) -> dict[str, str]:
        """Return each job's state by its id, or nothing while the controller does not answer."""
        try:
            listed = dict(line.partition(" ")[::2] for line in squeue(*self._options))
        except OSError as error:
            if not self._warned:
                tqdm.write(f"warning: squeue failed ({one_line(error)[:200]}); the wait goes on", sys.stderr)
            self._warned = True
            return {}
        return {id_: listed.get(id_, GONE) for id_ in self._ids}
