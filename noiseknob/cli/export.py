"""`noiseknob export`."""

import sys
from argparse import Namespace

from noiseknob.errors import UserError, one_line
from noiseknob.execution.export import ChangedTruth, TruthExport, export_predictions, scored_truth
from noiseknob.sweeps.results import Result, results_of
from noiseknob.sweeps.sweep import Sweep
from noiseknob.tasks.exporter import Exporter
from noiseknob.tasks.registry import task_of


def _export(exporter: Exporter, result: Result, truths: TruthExport) -> str | None:
    """Returns what went wrong, if anything did."""
    if not result.finished:
        return "is not finished; run the sweep's command again"
    folder = truths.folder / result.point.name
    print(f"{result.sweep.label(result.point)}: {export_predictions(exporter, result, folder)}", flush=True)
    try:
        truth = truths.write(exporter, result)
    except ChangedTruth as error:
        return f"gets no ground truth, since {error}; restore the data, or run the sweep's command again"
    except UserError as error:
        print(f"  no ground truth: {one_line(error)}")
        return None
    if truth:
        print(f"  class-agnostic ground truth: {truth}")
    if truth and scored_truth(result) is None:
        print("  These are today's labels. The point recorded none, so whether they have changed cannot be checked.")
    return None


def main(arguments: Namespace) -> int:
    sweep, status = Sweep.open(arguments.folder), 0
    exports = [(exporter, result) for result in results_of(sweep) if (exporter := task_of(result.point.gives).exporter)]
    if not exports:
        raise UserError(
            f"{sweep.folder} holds no id maps to export; its predictions are under {sweep.folder / 'points'}"
        )
    truths = TruthExport(sweep.folder / "export")
    for exporter, result in exports:
        if fault := _export(exporter, result, truths):
            print(f"error: {sweep.label(result.point)} {fault}", file=sys.stderr)
            status = 1
    return status
