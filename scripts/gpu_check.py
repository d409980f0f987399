"""`make gpu-check`: the tests of the CUDA paths, then the GPU table of docs/performance.md. It downloads nothing.

Without a GPU the same runs on the CPU, on tiny networks.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from noiseknob.run.gpus import probe_gpus
from scripts.bench.timing import WORK, Row

GPU = torch.cuda.is_available()
BENCHMARKS = ("unet", "guided", "precision")  # The most informative first, in case time runs out.
_MAKE_WEIGHTS = (
    "import sys, pathlib; from scripts.bench import weights; "
    "getattr(weights, sys.argv[1])(pathlib.Path(sys.argv[2]), sys.argv[3])"
)


def _run_python(arguments: Sequence[object], deadline: float, capture: bool = False) -> tuple[str | None, str]:
    """Run Python until the deadline. Return why it failed, or None, and with `capture` what it printed."""
    if time.monotonic() >= deadline:
        return "out of time", ""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE if capture else None,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        start_new_session=True,
    )
    try:
        printed = process.communicate(timeout=deadline - time.monotonic())[0]
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
        os.killpg(process.pid, signal.SIGKILL)
        if isinstance(stop, KeyboardInterrupt):
            raise
        return "out of time", process.communicate()[0]
    return "failed" if process.returncode else None, printed


def _describe_machine() -> str:
    if not GPU:
        return f"No GPU: tiny networks on the CPU, which say nothing of speed. torch {torch.__version__}"
    cudnn = torch.backends.cudnn.version()
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN {cudnn}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.gpu_check", description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK, help="where about 8 GB of random weights are kept")
    parser.add_argument("--minutes", type=float, default=7.75 if GPU else 30, help="what is not done by then is cut")
    arguments = parser.parse_args()
    deadline, work = time.monotonic() + 60 * arguments.minutes, arguments.work.absolute()
    if problem := probe_gpus().problem:
        print(f"error: {problem}", file=sys.stderr)
        return 1
    print(_describe_machine(), flush=True)

    with ThreadPoolExecutor() as pool:  # Making the random weights needs no GPU, so it runs during the tests.
        for model in ("ldmseg", "stable_diffusion"):
            pool.submit(_run_python, ["-c", _MAKE_WEIGHTS, model, work, "full" if GPU else "tiny"], deadline)
        tests, _ = _run_python(["-m", "pytest", "-m", "gpu", "--numprocesses=auto", "--maxprocesses=3"], deadline)

    rows, failures = [], [tests]
    for name in BENCHMARKS:
        print(f"Measuring {name}...", flush=True)
        options = ["--only", name, "--work", work, *([] if GPU else ["--small"])]
        failure, printed = _run_python(["-m", "scripts.bench", *options], deadline, capture=True)
        rows += [line for line in printed.splitlines() if line.startswith("|")]
        if failure:
            rows.append(Row("The rest", "", f"Not measured: {failure}").markdown(name))
        failures.append(failure)

    print(f"\n{_describe_machine()}. Tests: {tests or 'passed'}.\n", Row.HEADER, *rows, sep="\n")
    if "out of time" in failures:
        print('\nWeights and compiled kernels are kept, so a second run is quicker. Or add ARGS="--minutes 20".')
    return any(failures)


if __name__ == "__main__":
    sys.exit(main())
