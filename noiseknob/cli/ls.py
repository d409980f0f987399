"""`noiseknob ls`: lists past sweeps."""

import csv
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from tabulate import tabulate

from noiseknob.errors import UserError, one_line
from noiseknob.run import past
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep

_OUT_KEYS = ("paths.out=", "hydra.run.dir=", "hydra.sweep.dir=")


def main(arguments: Namespace) -> int:
    """Print a table of the sweeps under the given folders, or of all known sweeps. Return the exit status."""
    for folder in arguments.folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder; check the path")
    found = [sweep for root in arguments.folders or [Path("outputs")] for sweep in past.sweeps_under(root)]
    if not arguments.folders:
        found += past.remembered()
    rows = []
    for folder in past.distinct(found):
        try:
            rows.append(_row(Sweep.open(folder)))
        except (UserError, OSError, ValueError, csv.Error) as error:
            print(_printable(f"Left out {folder}: {one_line(error)}"), file=sys.stderr)
    if not rows:
        print("No sweeps were found. To look in another folder: noiseknob ls DIR")
        return 0
    rows.sort()
    headings = ["when", "state", "best", "folder", "what"]
    print(tabulate([[_printable(cell) for cell in row] for row in rows], headings, "plain", disable_numparse=True))
    return 0


def _row(sweep: Sweep) -> list[str]:
    """Return a sweep's cells: when it started, its state, its best result, its folder and its command."""
    state = past.state_of(sweep)
    finished = sum(result.finished and not result.error() for result in results_of(sweep))
    progress = "" if state == "finished" else f" {finished}/{len(sweep.points)}"
    here = Path.cwd().resolve()
    folder = sweep.folder.relative_to(here) if sweep.folder.is_relative_to(here) else sweep.folder
    when = f"{past.started(sweep):%Y-%m-%d %H:%M:%S}"
    return [when, state + progress, past.best_result(sweep), os.fspath(folder), _command_text(sweep)]


def _command_text(sweep: Sweep) -> str:
    """Return the sweep's command without its output folder. If none was recorded, return its points' overrides."""
    if sweep.command:
        return shlex.join(word for word in sweep.command[1:] if not word.startswith(_OUT_KEYS))
    keys = dict.fromkeys(["model", "dataset", "evaluator", *sweep.swept])
    values = {key: dict.fromkeys(str(point.setting(key)) for point in sweep.points) for key in keys}
    return " ".join(f"{key}={','.join(options)}" for key, options in values.items())


def _printable(text: str) -> str:
    """Replace unprintable characters with spaces. A folder may come from anyone, and must not control the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
