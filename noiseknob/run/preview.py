"""`--dry-run`: checks a sweep, and says what running it would do. It writes and downloads nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from tabulate import tabulate

from noiseknob.run.keys import keys_of
from noiseknob.run.placement import ANY_AUTOMATIC_PRECISION
from noiseknob.run.planning import SweepConfig
from noiseknob.run.point import Components, Point
from noiseknob.run.runner import DataCheck
from noiseknob.run.worker import stored_stages
from noiseknob.sweeps.folder import check_folders
from noiseknob.sweeps.sweep import Sweep


class Stored(NamedTuple):
    """How many of a point's items the store holds the scores of, and how many it holds all samples of."""

    scored: int
    sampled: int


def _stored(point: Point, sweep: Sweep, in_jobs: bool) -> Stored:
    """Count a point's stored results. A job's precision depends on its node, so the one with the most counts."""
    if not in_jobs:
        precisions = point.precisions(point.placement())
    elif point.runtime.precision in ("auto", "half"):
        precisions = list(ANY_AUTOMATIC_PRECISION)
    else:
        precisions = [point.runtime.precision]
    counts = []
    for precision in precisions:
        store = keys_of(point).store(sweep.store, precision)
        found = [stored_stages(point, store, item) for item in point.each_item()]
        counts.append(Stored(sum(scored for _, scored in found), sum(sampled for sampled, _ in found)))
    return max(counts)


def preview(sweep: Sweep, request: SweepConfig, components: Components) -> Iterator[str]:
    """Read all the data of a checked sweep, and yield blocks of text on its points and its jobs."""
    check_folders(sweep)
    points = [components.point(spec.config) for spec in sweep.points]
    with DataCheck(points) as data_check:
        data_check.finish()
    stored = [_stored(point, sweep, request.launcher is not None) for point in points]
    rows = [
        {key: spec.setting(key) for key in sweep.swept}
        | {"items": spec.items, "already sampled": own.sampled, "already scored": own.scored}
        for spec, own in zip(sweep.points, stored, strict=True)
    ]
    unfinished = sum(own.scored < spec.items for spec, own in zip(sweep.points, stored, strict=True))
    yield tabulate(rows, "keys", disable_numparse=True, stralign="right", missingval="null")
    yield from (f"Note: {note}" for note in sweep.notes)
    yield f"\n{unfinished} of {len(rows)} points have work to do."
    yield f"Store:   {sweep.store}\nResults: {sweep.folder}"
    if request.launcher and request.launcher.cluster == "slurm":
        yield f"\nThe sbatch script:\n\n{request.launcher.script(max(unfinished, 1))}"
    yield "Nothing was run."
