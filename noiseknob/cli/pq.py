"""`noiseknob pq`."""

import gc
import json
import math
from argparse import Namespace
from typing import Any

from noiseknob.errors import UserError
from noiseknob.stats.bootstrap import Interval
from noiseknob.tasks.segmentation.panoptic import COUNTS, KINDS, METRICS
from noiseknob.tasks.segmentation.pq_files import PanopticFile, score_files


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def _cells(name: str, scores: dict[str, Any]) -> dict[str, str]:
    values = {m.name: "" if math.isnan(scores[m.name]) else f"{scores[m.name]:.{m.digits}f}" for m in METRICS}
    return {"": name} | values | {count: str(scores[count]) for count in COUNTS}


def main(arguments: Namespace) -> int:
    paths, folders = arguments.predictions, arguments.pngs or [None] * len(arguments.predictions)
    if len(folders) != len(paths):
        raise UserError(
            f"there are {len(paths)} prediction files but {len(folders)} --pngs; give one for each, in order"
        )
    truth = PanopticFile(arguments.truth, arguments.truth_pngs)
    gc.disable()  # The annotations are many small objects without cycles, which it would go through again and again.
    try:
        results = list(score_files(truth, list(map(PanopticFile, paths, folders)), arguments.class_agnostic))
    finally:
        gc.enable()
    if arguments.json:
        every = {"files": [_with_nulls(result) for result in results]} if len(results) > 1 else {}
        print(json.dumps(_with_nulls(results[-1]) | every))
        return 0
    from tabulate import tabulate

    rows = []
    for result in results:
        rows += [
            _cells(result["file"], result),
            *(_cells(kind, result[kind]) for kind in KINDS.values() if kind in result),
        ]
    print(f"{'Class-agnostic' if arguments.class_agnostic else 'Class-aware'}, {results[0]['items']} images:")
    print(tabulate(rows, "keys", disable_numparse=True, stralign="right"))
    for note in dict.fromkeys(note for result in results for note in result.get("notes", ())):
        print(f"Note: {note}")
    for result in results[1:]:
        print(f"\n{result['file']} less {results[0]['file']}, with 95% paired bootstrap intervals:")
        for metric in METRICS:
            value, low, high = (result[f"delta_{metric.name}{end}"] for end in ("", "_low", "_high"))
            print(f"  {metric.name:<10}{Interval(value, low, high, result['items']).text(metric.digits)}")
    return 0
