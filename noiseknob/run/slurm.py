"""What SLURM needs beyond submitit: a clean environment, the CPU count for srun, and job states without sacct."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import submitit
from tqdm import tqdm

from noiseknob.errors import one_line

GONE = "unknown to SLURM"  # SLURM forgets a job minutes after its end, and a cancelled array task at once.
_JOB_VARIABLES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")  # Kept, unlike in submitit's `clean_env`.
_OTHER_MEMORY_OPTIONS = {"mem", "mem_per_cpu", "mem_per_gpu"}


def _sbatch_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters and `additional_parameters` by sbatch's option names, with underscores for hyphens."""
    named = {key.removeprefix("slurm_"): value for key, value in parameters.items()}
    return named | {key.replace("-", "_"): value for key, value in named.get("additional_parameters", {}).items()}


def submitit_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters to give submitit, with the job's CPUs as an option of srun.

    From 22.05 to 23.11, srun does not take the job's `--cpus-per-task`, and binds the task to one CPU. Later versions
    abort if an environment variable passes it on.

    A preset's `mem_gb` is dropped if memory is requested in another way, since sbatch takes only one.
    """
    result = dict(parameters)
    if cpus := _sbatch_options(parameters).get("cpus_per_task"):
        result["slurm_srun_args"] = [f"--cpus-per-task={cpus}", *parameters.get("slurm_srun_args", ())]
    if _OTHER_MEMORY_OPTIONS & _sbatch_options(parameters).keys():
        result.pop("mem_gb", None)
    return result


class _ScriptWriter(submitit.SlurmExecutor):
    """submitit's executor, also on a machine without SLURM. Only its script is used."""

    @classmethod
    def affinity(cls) -> int:
        return 1


def sbatch_script(logs: str, parameters: Mapping[str, Any], jobs: int) -> str:
    """Return the script that submitit submits for so many jobs."""
    executor = _ScriptWriter(logs)
    named = {key.removeprefix("slurm_"): value for key, value in submitit_parameters(parameters).items()}
    executor.update_parameters(**executor._convert_parameters(named))
    if jobs > 1:
        executor.parameters["map_count"] = jobs
    return executor._make_submission_file_text(executor._submitit_command_str, "")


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
