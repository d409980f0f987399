"""What the benchmarks share: a work folder, and timers for commands and functions."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from noiseknob.files import home

WORK = home() / "bench"
LAMS = [0.8, 0.9, 1.0, 1.1, 1.2, 1.3, 1.4, 1.5]
NOISEKNOB = [sys.executable, "-m", "noiseknob"]


def sweep(lams: list[float]) -> list[str]:
    """Return the command-line arguments of a sweep over these values of `lam`."""
    return ["run", "-m", f"schedule.lam={','.join(map(str, lams))}"]


def median_ms(function: Callable[[], object], repeats: int = 30) -> float:
    """Return the median time of a call, in milliseconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


@dataclass
class Row:
    """A row for a table of docs/performance.md. A benchmark yields these, or lines of text."""

    work: str
    target: str
    measured: str

    HEADER: ClassVar = "| `--only` | Work | Target | Measured |\n|---|---|---|---|"

    def markdown(self, benchmark: str) -> str:
        return f"| `{benchmark}` | {self.work} | {self.target} | {self.measured.replace('|', '/')} |"


class Baseline(NamedTuple):
    """The timings of a baseline."""

    seconds: float  # Of its whole process.
    each: float  # Seconds for an item of its last point.
    rate: float  # Image-steps a second, in its sampling loop.


@dataclass
class Bench:
    """The options and folders of one benchmark run, with methods that time commands."""

    work: Path  # Generated inputs are kept here between runs.
    scratch: Path
    images: int | None
    steps: int | None
    small: bool = False  # Whether tiny networks stand in for the full-size ones.
    peak_mb: float = 0.0  # Of the last command's largest process.
    cpu_seconds: float = 0.0  # Of the last command and its workers.

    def folder(self) -> Path:
        """Return a new, empty scratch folder."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def seconds(self, *command: Any) -> float:
        """Run a command, and return its wall time. Also set `peak_mb` and `cpu_seconds`."""
        with tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            elapsed, self.peak_mb = time.perf_counter() - start, usage.ru_maxrss / 1024
            self.cpu_seconds = usage.ru_utime + usage.ru_stime
            log.seek(0)
            if status:
                raise RuntimeError(f"{command} failed:\n{log.read().decode()}")
        return elapsed

    def noiseknob(self, *arguments: Any, store: Path | None = None, out: Path | None = None) -> float:
        """Return the seconds of a noiseknob command, with start-up and report. The default store is an empty one."""
        return self.seconds(
            *NOISEKNOB, *arguments, f"paths.cache={store or self.folder()}", f"paths.out={out or self.folder()}"
        )

    def baseline(self, function: str, **arguments: Any) -> Baseline:
        """Time a function of baselines.py, in a new process."""
        figures, given = self.folder() / "figures.json", json.dumps(arguments, default=str)
        seconds = self.seconds(sys.executable, "-m", "scripts.bench.baselines", function, given, figures)
        return Baseline(seconds, **json.loads(figures.read_text()))
