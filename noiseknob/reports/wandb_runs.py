"""Publishes a comparison to W&B: one run for each point, and a summary run with the curves."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from noiseknob.files import digest
from noiseknob.reports.compare import Comparison, Row, describe
from noiseknob.reports.examples import photo_views, prompt_views, seen_by
from noiseknob.reports.series import series_of
from noiseknob.reports.tables import record
from noiseknob.schedules.knobs import KNOBS
from noiseknob.sweeps.sweep import Sweep

_EXAMPLES = 4
_RUNS_AT_ONCE = 8  # Starting and finishing a run is mostly waiting.


def _numbers(comparison: Comparison, row: Row) -> dict[str, Any]:
    return {key: value for key, value in record(comparison, row).items() if value is not None}


def _examples(comparison: Comparison) -> dict[Any, list[Callable[[], Any]]]:
    import wandb

    def mask(ids: Any) -> dict[str, Any]:  # W&B takes 8-bit masks.
        values, index = np.unique(ids, return_inverse=True)
        return {"mask_data": (index + bool(values[0])).clip(0, 255).astype(np.uint8)}

    found: dict[Any, list[Callable[[], Any]]] = {}
    for photo, views in photo_views(comparison, _EXAMPLES, comparison.rows):
        for row, view in views.items():
            masks = {"prediction": mask(view.prediction)} | (
                {} if photo.truth is None else {"truth": mask(photo.truth)}
            )
            found.setdefault(row, []).append(partial(wandb.Image, seen_by(row, photo), caption=photo.id, masks=masks))
    for prompt, views in prompt_views(comparison, _EXAMPLES, comparison.rows):
        for row, view in views.items():
            if view.prediction is not None:
                found.setdefault(row, []).append(partial(wandb.Image, view.prediction, caption=prompt))
    return found


def _curves(comparison: Comparison) -> list[dict[str, Any]]:
    """One step for each point of each curve. `pq/lam, dataset.haze=0.1` is PQ on the curve of that name."""
    return [
        {series.knob: series.x(row)}
        | {
            f"{key}/{re.sub(r'[^A-Za-z0-9_.,= -]', '_', series.name)}": value
            for key, value in _numbers(comparison, row).items()
        }
        for series in series_of(comparison.pooled)
        for row in series.rows
    ]


def publish(folders: Sequence[Path], baseline: Mapping[str, Any], logger: Mapping[str, Any], out: Path) -> None:
    """Run ids follow from the sweep's id, so publishing again updates the same runs."""
    # Staged files stay with the runs, so that they can be synced from another machine.
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_DATA_DIR=str(out / "wandb"))
    import wandb

    comparison = Comparison([Sweep.open(folder) for folder in folders], baseline)
    group, examples = "+".join(sweep.id for sweep in comparison.sweeps)[:128], _examples(comparison)
    private = {"x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False, "disable_git": True}
    (out / "wandb").mkdir(parents=True, exist_ok=True)
    wandb.setup(wandb.Settings(mode=logger["mode"], console="off", save_code=False, **private))  # type: ignore[arg-type]

    def send(
        kind: str, key: str, name: str, config: Any, steps: list[dict[str, Any]], media: Sequence[Any] = ()
    ) -> None:
        run_id, content = digest([group, key])[:16], digest(steps)
        earlier = list((out / "wandb").glob(f"offline-run-*-{run_id}"))
        for folder in earlier if logger["mode"] == "offline" else ():
            shutil.rmtree(folder)
        online = {"resume": "allow"} if logger["mode"] == "online" else {}
        options: Any = {"id": run_id, "name": name, "group": group, "job_type": kind, "config": config, **online}
        with wandb.init(
            entity=logger["entity"], project=logger["project"], dir=out, reinit="create_new", **options
        ) as run:
            if online and run.summary.get("content") == content:
                return
            for step in steps:
                for metric in step if kind == "summary" else ():
                    if "/" in metric and metric.partition("/")[0] in {m.name for m in comparison.metrics}:
                        run.define_metric(metric, step_metric=next(iter(step)))
                run.log(step | ({"examples": [make() for make in media]} if media else {}))
            run.summary["content"] = content

    def send_point(row: Row) -> None:
        knobs = {knob: row.point.setting(f"schedule.{knob}") for knob in KNOBS}
        config = row.point.config | {"choices": row.point.choices, "judge": row.point.judge}
        send(
            "point",
            row.point.name,
            describe(row.labels),
            config,
            [knobs | _numbers(comparison, row)],
            examples.get(row, ()),
        )

    judges = sorted({row.point.judge for row in comparison.rows if row.point.judge})
    with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
        summary = pool.submit(
            send, "summary", "summary", "summary", {"swept": comparison.keys, "judge": judges}, _curves(comparison)
        )
        list(pool.map(send_point, [row for row in comparison.rows if row.finished]))
        summary.result()
    wandb.teardown()
