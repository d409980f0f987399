"""`noiseknob export`."""

import sys
from argparse import Namespace

from noiseknob.errors import UserError, one_line
from noiseknob.plugins.imports import import_paths, user_modules
from noiseknob.run.export import ChangedTruth, TruthExport, export_predictions, exporting_task, scored_truth
from noiseknob.sweeps.results import Result, results_of
from noiseknob.sweeps.sweep import Sweep
from noiseknob.tasks.base import Task


def main(arguments: Namespace) -> int:
    sweep, status = Sweep.open(arguments.folder), 0
    results = [result for result in results_of(sweep) if result.point.task.implements("export")]
    if not results:
        raise UserError(
            f"{sweep.folder} holds no id maps to export; its predictions are under {sweep.folder / 'points'}"
        )
    truths = TruthExport(sweep.folder / "export")
    with user_modules(import_paths(arguments.config_dir) if arguments.config_dir else []):
        for result in results:
            if problem := _export(exporting_task(result.point, arguments.config_dir), result, truths):
                print(f"error: {sweep.label(result.point)} {problem}", file=sys.stderr)
                status = 1
    return status


def _export(task: Task, result: Result, truths: TruthExport) -> str | None:
    """Export one point, and return what went wrong, if anything did."""
    if not result.finished:
        return "is not finished; run the sweep's command again"
    folder = truths.folder / result.point.name
    print(f"{result.sweep.label(result.point)}: {export_predictions(task, result, folder)}", flush=True)
    try:
        truth = truths.write(task, result)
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
