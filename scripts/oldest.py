"""`make test-oldest`: one case of each quick test, with each dependency at its lower bound in pyproject.toml.

They go into a second environment, which borrows all else from this one: torch, and the tools for testing.
Other arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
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


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """This module is also a plug-in of the run that it starts."""
    first_cases = {item.nodeid.partition("[")[0]: item for item in reversed(items)}
    items[:] = reversed(first_cases.values())


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.oldest", description=__doc__, allow_abbrev=False)
    parser.add_argument("--venv", type=Path, default=Path(sys.prefix, "oldest"), help="the second environment's folder")
    arguments, for_pytest = parser.parse_known_args()
    folder = arguments.venv.absolute()
    venv.create(folder, symlinks=True)
    theirs = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    Path(theirs, "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    python = folder / "bin/python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *pins()]
    if status := subprocess.run(install).returncode:
        return status
    # The borrowed environment names pytest plug-ins that older releases of the same packages lack.
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    test = [python, "-m", "pytest", "-p", "xdist.plugin", "-p", "scripts.oldest"]
    options = for_pytest or ["--numprocesses=auto", "--maxprocesses=4"]
    return subprocess.run([*test, *options], cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
