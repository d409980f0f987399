"""Times noiseknob and its baselines side by side, on whatever device there is. See docs/performance.md."""

import argparse
import ast
import os
import platform
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from scripts.bench.timing import WORK, Bench, Row


def find_benchmarks() -> dict[str, str]:
    """Return the module of each benchmark. A benchmark is a public function whose only parameter is `bench`.

    The files are parsed, not imported, so that no benchmark is measured with another's imports in memory.
    """
    return {
        node.name: path.stem
        for path in sorted(Path(__file__).parent.glob("*.py"))
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef)
        and not node.name.startswith("_")
        and [parameter.arg for parameter in node.args.args] == ["bench"]
    }


def main() -> int:
    modules = find_benchmarks()
    parser = argparse.ArgumentParser("python -m scripts.bench", description=__doc__)
    parser.add_argument("--only", choices=list(modules), help="one benchmark (default: all)")
    parser.add_argument("--work", type=Path, default=WORK, help="where about 8 GB of inputs are kept")
    parser.add_argument("--images", type=int, help="images, prompts or pairs, in place of each benchmark's own number")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--small", action="store_true", help="tiny networks in place of the full-size ones")
    arguments = parser.parse_args()
    if arguments.only is None:
        print(f"{platform.platform()}, {os.cpu_count()} cores", flush=True)
        # A process for each, so that none inherits another's memory or caches.
        command = [sys.executable, "-m", "scripts.bench", *sys.argv[1:], "--only"]
        failed = [name for name in modules if subprocess.run([*command, name]).returncode]
        if failed:
            print(f"Failed: {', '.join(failed)}", file=sys.stderr)
        return bool(failed)
    name, work = arguments.only, arguments.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        bench = Bench(work, Path(scratch), arguments.images, arguments.steps, arguments.small)
        for line in getattr(import_module(f"scripts.bench.{modules[name]}"), name)(bench):
            print(line.markdown(name) if isinstance(line, Row) else f"{name}: {line}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
