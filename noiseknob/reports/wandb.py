"""Publishes a comparison to W&B: one run for each point, and a summary run with the curves."""

import contextlib
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, describe
from noiseknob.analysis.series import Series, is_number, series_of
from noiseknob.files import digest, write
from noiseknob.reports.csv_files import row_numbers
from noiseknob.reports.examples import Examples
from noiseknob.schedules.knobs import KNOBS
from noiseknob.sweeps.results import Result
from noiseknob.sweeps.sweep import Sweep

_EXAMPLES = 4
_RUNS_AT_ONCE = 8  # Starting and finishing a run is mostly waiting.


def _logged_numbers(comparison: Comparison, row: Row) -> dict[str, Any]:
    """Return the row's numbers by their names in `results.csv`, without the missing ones."""
    return {key: value for key, value in row_numbers(comparison, row).items() if value is not None}


def _example_images(comparison: Comparison) -> dict[Result, list[Callable[[], Any]]]:
    """Return functions that make W&B images of the most changed items, for each point and each of its seeds.

    Regions become W&B masks. Those have 8 bits, so region numbers are clipped at 255.
    """
    import wandb

    found: dict[Result, list[Callable[[], Any]]] = defaultdict(list)
    for examples in (Examples(comparison, on_input=True), Examples(comparison, on_input=False)):
        titles = {items[0]: entry.id for entry, items in islice(examples.entries.items(), _EXAMPLES)}
        for row in (Row([result], pooled.labels) for pooled in examples.rows for result in pooled.results):
            for item, view in examples.views(row, list(titles)):
                panels, title, images = view.panels or [], titles[item], found[row.results[0]]
                masks = {
                    panel.name: {"mask_data": np.minimum(panel.pixels, np.uint8(255)).astype(np.uint8)}
                    for panel in panels
                    if panel.regions is not None
                }
                if examples.on_input:
                    images.append(partial(wandb.Image, examples.input_image(row, item), caption=title, masks=masks))
                for panel in (panel for panel in panels if panel.regions is None):
                    caption = f"{title}: {panel.name}" if examples.on_input else title
                    images.append(partial(wandb.Image, panel.pixels, caption=caption))
    return found


def axis_name(key: str) -> str:
    """Return a key's name as a W&B axis, which must have no dots.

    W&B reads a dot as a path into a dict, and would then plot every point at 0.
    """
    return key.removeprefix("schedule.").replace(".", "_")


def _positions(row: Row, curves: Sequence[Series]) -> dict[str, Any]:
    """Return the row's value of each knob and on each numeric axis. W&B plots only against numbers."""
    knobs = {knob: row.point.setting(f"schedule.{knob}") for knob in KNOBS}
    return knobs | {axis_name(series.key): series.x(row) for series in curves if is_number(series.x(row))}


def _curve_key(name: str, series: Series) -> str:
    """Return the W&B key for a number on a curve, such as `pq/lam, dataset.haze=0.1`."""
    return f"{name}/{re.sub(r'[^A-Za-z0-9_.,= -]', '_', series.name)}"


def _summary_steps(comparison: Comparison, curves: Sequence[Series]) -> list[dict[str, Any]]:
    """Return what the summary run logs: one step for each row of each numeric curve."""
    return [
        _positions(row, [series])
        | {_curve_key(key, series): value for key, value in _logged_numbers(comparison, row).items()}
        for series in curves
        for row in series.rows
        if is_number(series.x(row))
    ]


def _online_run(offline_id: str, records: Path, options: dict[str, Any]) -> Any:
    """Resume the run that was published for this id, or start one under a new id if W&B does not have it.

    W&B refuses the id of a deleted run, and its client then retries until it times out. So no run is created under an
    id that may have been used. `records` has a file with the id of each run that was.
    """
    import wandb

    record = records / offline_id
    with contextlib.suppress(wandb.errors.UsageError):  # There is no such run.
        return wandb.init(id=record.read_text() if record.exists() else offline_id, resume="must", **options)
    new_id = f"{offline_id}-{uuid.uuid4().hex[:8]}"
    write(record, new_id)
    return wandb.init(id=new_id, resume="allow", **options)


def publish(folders: Sequence[Path], baseline: Mapping[str, Any], logger: Mapping[str, Any], out: Path) -> None:
    """Log the sweeps in these folders to W&B, and keep W&B's files under `out`.

    Publishing again updates the same runs, and replaces those that were deleted.
    """
    # Staged files stay with the runs, so that they can be synced from another machine.
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_DATA_DIR=str(out / "wandb"))
    import wandb

    comparison = Comparison([Sweep.open(folder) for folder in folders], baseline)
    group, examples = "+".join(sweep.id for sweep in comparison.sweeps)[:128], _example_images(comparison)
    curves = series_of(comparison)
    names = [name for metric in comparison.metrics for name in (metric.name, f"delta_{metric.name}")]
    axes = {_curve_key(name, series): axis_name(series.key) for series in curves for name in names}
    no_telemetry = {"x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False, "disable_git": True}
    (out / "wandb").mkdir(parents=True, exist_ok=True)
    wandb.setup(wandb.Settings(mode=logger["mode"], console="off", save_code=False, **no_telemetry))  # type: ignore[arg-type]

    def log_run(
        kind: str, key: str, name: str, config: Any, steps: list[dict[str, Any]], media: Sequence[Any] = ()
    ) -> None:
        """Log one run. An earlier offline copy is replaced, and an unchanged online run is left as it is."""
        run_id, content = digest([group, key])[:16], digest(steps)
        if logger["mode"] == "offline":
            for folder in list((out / "wandb").glob(f"offline-run-*-{run_id}")):
                shutil.rmtree(folder)
        options = {"entity": logger["entity"], "project": logger["project"], "dir": out, "reinit": "create_new"}
        options |= {"name": name, "group": group, "job_type": kind, "config": config}
        online = logger["mode"] == "online"
        with (
            _online_run(run_id, out / "wandb/published", options) if online else wandb.init(id=run_id, **options) as run
        ):
            if online and run.summary.get("content") == content:
                return
            if kind == "summary":
                for curve_key, axis in axes.items():
                    run.define_metric(curve_key, step_metric=axis)
            for step in steps:
                run.log(step | ({"examples": [make() for make in media]} if media else {}))
            run.summary["content"] = content

    def log_point(row: Row) -> None:
        config = row.point.config | {"choices": row.point.choices, "judge": row.point.judge}
        log_run(
            "point",
            row.point.name,
            describe(row.labels),
            config,
            [_positions(row, curves) | _logged_numbers(comparison, row)],
            examples[row.results[0]],
        )

    judges = sorted({row.point.judge for row in comparison.rows if row.point.judge})
    with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
        summary = pool.submit(
            log_run,
            "summary",
            "summary",
            "summary",
            {"swept": comparison.keys, "judge": judges},
            _summary_steps(comparison, curves),
        )
        list(pool.map(log_point, [row for row in comparison.rows if row.finished]))
        summary.result()
    wandb.teardown()
