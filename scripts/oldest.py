"""`make test-oldest`: the quick tests, with each dependency at the lower bound that pyproject.toml declares.

They go into a second environment, which borrows all else from this one: torch, and the tools for testing.
Other arguments go to pytest.
"""

import argparse
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
_BORROWED = "torch"  # Gigabytes, and its build depends on the machine.
_SKIPPED_EXTRAS = ("dev", "panopticapi")  # Tools, and a package without releases.


def pins() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name not in _SKIPPED_EXTRAS]
    found = []
    for requirement in (Requirement(line) for lines in (project["dependencies"], *extras) for line in lines):
        bounds = [specifier.version for specifier in requirement.specifier if specifier.operator in (">=", "==", "~=")]
        if not bounds:
            sys.exit(f"pyproject.toml gives {requirement.name} no lower bound; add one")
        if requirement.name != _BORROWED and (requirement.marker is None or requirement.marker.evaluate()):
            found.append(f"{requirement.name}=={bounds[0]}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.oldest", description=__doc__, allow_abbrev=False)
    parser.add_argument("--venv", type=Path, default=Path(sys.prefix, "oldest"), help="the second environment's folder")
    arguments, for_pytest = parser.parse_known_args()
    folder = arguments.venv.absolute()
    venv.create(folder, symlinks=True)
    theirs = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    Path(theirs, "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    python = folder / "bin/python"
    install = [python, "-m", "pip", "install", "--no-warn-conflicts", *pins()]
    test = [python, "-m", "pytest", *(for_pytest or ["--numprocesses=auto", "--maxprocesses=4"])]
    return subprocess.run(install).returncode or subprocess.run(test, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
