"""What a submitit job runs: one point of a frozen sweep."""

import contextlib
import json
import os
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import submitit

from noiseknob.errors import UserError, one_line
from noiseknob.execution.gallery import save_gallery
from noiseknob.execution.point import Point
from noiseknob.execution.preflight import Preflight
from noiseknob.execution.runner import Runner
from noiseknob.files import digest, write
from noiseknob.store.shelf import Shelf
from noiseknob.sweeps.results import Result
from noiseknob.sweeps.sweep import PointSpec, Sweep, make_importable


def finished_shelf(sweep: Sweep, cluster: str) -> Shelf:
    """The precision in which such jobs finished each point: the one part of its keys that a login node cannot know."""
    return Shelf(sweep.store, "finished", digest(cluster))


@dataclass(frozen=True)
class Local:
    """What a job on the command's own machine takes from that command."""

    pid: int
    variables: dict[str, str | None]  # None for one that is not set.

    def enter(self) -> None:
        for variable, value in self.variables.items():
            os.environ.pop(variable, None)
            os.environ.update({} if value is None else {variable: value})
        threading.Thread(target=self._end_with_the_command, daemon=True).start()

    def _end_with_the_command(self) -> None:
        """Also if that is killed outright. It is not this job's parent: submitit's controller stands between."""
        with contextlib.suppress(OSError):
            while True:
                os.kill(self.pid, 0)
                time.sleep(0.2)
        os._exit(1)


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
        make_importable(sweep.import_paths)
        spec, runner = next(point for point in sweep.points if point.name == name), Runner()
        _run(sweep, spec, runner)
        precision = Result(sweep, spec).facts["precision"]
        finished_shelf(sweep, "local" if local else "slurm").put({name: json.dumps(precision).encode()})
        save_gallery(sweep, runner.components)


def _run(sweep: Sweep, spec: PointSpec, runner: Runner) -> None:
    error_file = sweep.point_folder(spec) / "error.txt"
    error_file.unlink(missing_ok=True)  # From before a requeue.
    try:
        point = Point(spec.config, runner.components)
        point.check(fetch=False)
        print(f"{sweep.label(spec)} on {', '.join(point.placement().devices)}")
        with Preflight([point]) as preflight, runner:
            succeeded = runner.run(sweep, [spec], preflight)
    except UserError as error:
        with contextlib.suppress(UserError):  # The folder, or its disk, may be what failed.
            sweep.check_current()
            write(error_file, f"{one_line(error)}\n")
        sys.exit(one_line(error))
    if not succeeded:
        sys.exit(error_file.read_text("utf-8") if error_file.exists() else 1)
