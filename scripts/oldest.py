"""`make test-oldest`: one case of each quick test, with each dependency at its lower bound in pyproject.toml.

They go into a second environment, which borrows this one's torch. Other arguments go to pytest.
"""

import argparse
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
_BORROWED = ("torch", "panopticapi")  # Gigabytes that depend on the machine, and a package without releases.


def lower_bound_pins(project: dict[str, Any]) -> list[str]:
    """Return `name==version` for the lower bound of each dependency, without the borrowed ones and the dev extra."""
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    found = []
    for requirement in (Requirement(line) for lines in (project["dependencies"], *extras) for line in lines):
        if requirement.name in _BORROWED or (requirement.marker and not requirement.marker.evaluate()):
            continue
        bounds = [specifier.version for specifier in requirement.specifier if specifier.operator in (">=", "==", "~=")]
        if not bounds:
            sys.exit(f"pyproject.toml gives {requirement.name} no lower bound; add one")
        found.append(f"{requirement.name}=={bounds[0]}")
    return found


def _link_borrowed_packages(site_packages: Path) -> None:
    """Link this environment's torch and panopticapi into the second environment.

    Nothing else is linked, because an old release may fail on a package that only a newer one would have installed.
    """
    ours = Path(sysconfig.get_path("purelib"))
    for name in {"panopticapi", *(file.parts[0] for file in metadata.files("torch") or ())} - {".."}:
        (site_packages / name).unlink(missing_ok=True)
        (site_packages / name).symlink_to(ours / name)


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Keep only the first case of each test. This module is also a pytest plug-in for the run that it starts."""
    first_cases: dict[str, pytest.Function] = {}
    for item in items:
        first_cases.setdefault(item.nodeid.partition("[")[0], item)
    items[:] = first_cases.values()


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.oldest", description=__doc__, allow_abbrev=False)
    parser.add_argument("--venv", type=Path, default=Path(sys.prefix, "oldest"), help="the second environment's folder")
    arguments, for_pytest = parser.parse_known_args()
    folder, project = arguments.venv.absolute(), tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    venv.create(folder, symlinks=True)
    _link_borrowed_packages(Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)})))
    python, extras = folder / "bin/python", ",".join(set(project["optional-dependencies"]) - set(_BORROWED))
    pip = [sys.executable, "-m", "pip", "--python", python]
    install = [*pip, "install", "--quiet", "--no-compile", "--editable", f".[{extras}]", *lower_bound_pins(project)]
    test = [
        python,
        "-m",
        "pytest",
        "-p",
        "scripts.oldest",
        *(for_pytest or ["--numprocesses=auto", "--maxprocesses=4"]),
    ]
    return subprocess.run(install, cwd=ROOT).returncode or subprocess.run(test, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
