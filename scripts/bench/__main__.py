"""Times noiseknob and its baselines side by side, on whatever device there is. See docs/performance.md."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from noiseknob.files import home
from scripts.bench.timing import Bench

MODULES = dict.fromkeys(("default", "workers", "memory", "pq", "data", "submit", "report"), "commands")
MODULES |= dict.fromkeys(("ldmseg", "unet", "precision", "sd15"), "networks")


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.bench", description=__doc__)
    parser.add_argument("--only", choices=list(MODULES), help="one benchmark (default: all)")
    parser.add_argument("--work", type=Path, default=home() / "bench", help="where about 8 GB of inputs are kept")
    parser.add_argument("--images", type=int, help="photos, prompts or pairs, in place of each benchmark's own number")
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    if arguments.only is None:
        print(f"{platform.platform()}, {os.cpu_count()} cores", flush=True)
        for name in MODULES:  # A process for each, so that none inherits another's memory or caches.
            subprocess.run([sys.executable, "-m", "scripts.bench", *sys.argv[1:], "--only", name], check=True)
        return
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        bench = Bench(arguments.work.absolute(), Path(scratch).absolute(), arguments.images, arguments.steps)
        for line in getattr(import_module(f"scripts.bench.{MODULES[arguments.only]}"), arguments.only)(bench):
            print(f"{arguments.only}: {line}", flush=True)


if __name__ == "__main__":
    main()
