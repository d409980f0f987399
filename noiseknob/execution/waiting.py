"""Waits for jobs. The folder says which points are finished; a job's state says when to give up on one."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from noiseknob.execution.slurm import GONE
from noiseknob.files import write
from noiseknob.sweeps.results import Result
from noiseknob.sweeps.sweep import PointSpec, Sweep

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
