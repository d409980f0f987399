"""`noiseknob export`."""

import sys
from argparse import Namespace

from noiseknob.errors import UserError, one_line
from noiseknob.execution.components import Components
from noiseknob.execution.export import export_predictions, export_truth
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep


def main(arguments: Namespace) -> int:
    sweep, components = Sweep.open(arguments.folder), Components()
    results = [result for result in results_of(sweep) if result.point.gives == "segments"]
    if not results:
        raise UserError(
            f"{sweep.folder} holds no id maps to export; its predictions are under {sweep.folder / 'points'}"
        )
    for result in results:
        if not result.finished:
            print(f"error: {sweep.label(result.point)} is not finished; run the sweep's command again", file=sys.stderr)
            continue
        folder = sweep.folder / "export" / result.point.name
        print(f"{sweep.label(result.point)}: {export_predictions(result, folder)}")
        try:
            if truth := export_truth(result, sweep.folder / "export", components):
                print(f"  class-agnostic ground truth: {truth}")
        except UserError as error:
            print(f"  no ground truth: {one_line(error)}")
    return 0 if all(result.finished for result in results) else 1
