"""`noiseknob pq`: scores panoptic prediction files against the ground truth."""

import gc
import json
import math
from argparse import Namespace
from typing import Any

from noiseknob.errors import UserError
from noiseknob.stats.bootstrap import Interval
from noiseknob.tasks.segmentation.panoptic import COUNTS, KINDS, METRICS
from noiseknob.tasks.segmentation.pq_files import PanopticFile, score_files


def _nan_to_none(value: Any) -> Any:
    """Return a value or nested dicts with None in place of NaN, which JSON does not allow."""
    if isinstance(value, dict):
        return {key: _nan_to_none(item) for key, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def _table_row(name: str, scores: dict[str, Any]) -> dict[str, str]:
    """Return the formatted metrics and counts of one row of the table, by column."""
    values = {
        metric.name: "" if math.isnan(scores[metric.name]) else f"{scores[metric.name]:.{metric.digits}f}"
        for metric in METRICS
    }
    return {"": name} | values | {count: str(scores[count]) for count in COUNTS}


def main(arguments: Namespace) -> int:
    """Print the panoptic quality of each prediction file. Return the exit status."""
    paths, folders = arguments.predictions, arguments.pngs or [None] * len(arguments.predictions)
    if len(folders) != len(paths):
        raise UserError(
            f"there are {len(paths)} prediction files but {len(folders)} --pngs; give one for each, in order"
        )
    truth = PanopticFile(arguments.truth, arguments.truth_pngs)
    gc.disable()  # The annotations are many small objects without cycles, which the collector would scan repeatedly.
    try:
        results = list(score_files(truth, list(map(PanopticFile, paths, folders)), arguments.class_agnostic))
    finally:
        gc.enable()
    if arguments.json:
        all_files = {"files": [_nan_to_none(result) for result in results]} if len(results) > 1 else {}
        print(json.dumps(_nan_to_none(results[-1]) | all_files))
        return 0
    from tabulate import tabulate

    rows = []
    for result in results:
        rows += [
            _table_row(result["file"], result),
            *(_table_row(kind, result[kind]) for kind in KINDS.values() if kind in result),
        ]
    print(f"{'Class-agnostic' if arguments.class_agnostic else 'Class-aware'}, {results[0]['items']} images:")
    print(tabulate(rows, "keys", disable_numparse=True, stralign="right"))
    for note in dict.fromkeys(note for result in results for note in result.get("notes", ())):
        print(f"Note: {note}")
    for result in results[1:]:
        print(f"\n{result['file']} minus {results[0]['file']}, with 95% paired bootstrap intervals:")
        for metric in METRICS:
            value, low, high = (result[f"delta_{metric.name}{end}"] for end in ("", "_low", "_high"))
            print(f"  {metric.name:<10}{Interval(value, low, high, result['items']).text(metric.digits)}")
    return 0
