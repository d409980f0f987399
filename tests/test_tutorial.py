"""The tutorials run as they are written."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT


def test_the_plug_in_is_under_40_lines():
    assert len((ROOT / "examples/segmenter/segmenter.py").read_text().splitlines()) < 40


def follow(name):
    """Runs a page's shell blocks and then its Python blocks, and gives what they printed."""
    page, printed = (ROOT / "docs" / name).read_text(), ""
    shell, python = ("\n".join(re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL)) for kind in ("sh", "python"))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in (["bash", "-ec", shell], [sys.executable, "-c", python]):
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    return printed


@pytest.mark.slow
def test_the_first_tutorial_gives_what_it_says():
    printed = follow("tutorial-sweep.md")
    assert printed.strip().startswith("Best: the highest pq is at lam=1.")
    assert re.search(r"sampler.steps=5 sampler.ensemble=10\. It differs from .* by \+1[23]\.", printed)
    assert Path("outputs/paper/table.tex").read_text().count(r"\\") == 11


@pytest.mark.slow
def test_the_tutorial_runs_on_the_nuclei(reference):
    Path("data").symlink_to(reference / "nuclei")
    Path("examples").symlink_to(ROOT / "examples")
    assert follow("tutorial-segmenter.md").endswith("(256, 256)\n")

    with Path("runs/paper/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["model"], row["items"]) for row in rows] == [("saved", "32"), *[("segmenter", "32")] * 5]
    early, final, ensemble = (float(row["dice"]) for row in rows[1:4])
    assert early < final < ensemble
    assert ensemble > 80
    assert all(row["delta_dice_low"] for row in rows)
    assert Path("runs/paper/table.tex").read_text().count(r"\\") == 7
