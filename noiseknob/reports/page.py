"""`report.html`: one file that opens offline."""

import base64
import io
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.datasets.base import Picture, present
from noiseknob.reports.compare import Comparison, Row, describe
from noiseknob.reports.examples import View, anchors, colour, photo_views, prompt_views, seen_by
from noiseknob.reports.findings import findings, unfinished
from noiseknob.reports.plots import Plot, rendered
from noiseknob.reports.series import series_of
from noiseknob.reports.tables import Table


def _address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _jpeg(picture: Picture) -> str:
    file, small = io.BytesIO(), max(picture.shape) <= 128
    Image.fromarray(picture).save(file, "JPEG", quality=92 if small else 75, subsampling=0 if small else 2)
    return _address("jpeg", file.getvalue())


def _layer(ids: NDArray[Any], numbers: dict[int, int], marks: dict[int, str]) -> dict[str, Any]:
    """An id map for the viewer: deflated 16-bit indices into a list of colours and marks. Index 0 is void."""
    listed = present(ids)
    index = np.searchsorted(np.array([0, *listed]), ids).astype("<u2")
    return {
        "map": base64.b64encode(zlib.compress(index.tobytes(), 4)).decode(),
        "colours": [colour(numbers[id_]) for id_ in listed],
        "marks": [marks.get(id_, "plain") for id_ in listed],
    }


def _scores(row: Row, view: View) -> str:
    shown = [metric for metric in row.point.metrics if not math.isnan(view.scores[metric.name])]
    return ", ".join(f"{metric.name} {view.scores[metric.name]:.{metric.digits}f}" for metric in shown)


def _viewer(comparison: Comparison) -> dict[str, Any] | None:
    numbers, photos = {row: number for number, row in enumerate(comparison.pooled)}, []
    for photo, views in photo_views(comparison):
        pictures, shown = {}, {}
        true_ids = [] if photo.truth is None else present(photo.truth)
        true_numbers = {id_: number for number, id_ in enumerate(true_ids, start=1)}
        for row, view in views.items():
            assert view.prediction is not None
            haze, outcome = str(row.point.setting("dataset.haze")), view.details or {}
            if haze not in pictures:
                pictures[haze] = _jpeg(seen_by(row, photo))
            matched, missed = outcome.get("matched", []), outcome.get("missed", [])
            marks = {id_: mark for mark in ("false", "ignored") for id_ in outcome.get(mark, [])}
            marks |= {predicted: "matched" for _, predicted, _ in matched}
            true_marks = {true: "matched" for true, _, _ in matched} | dict.fromkeys(missed, "missed")
            counts = (
                f"{len(matched)} matched, {len(outcome['false'])} false, {len(missed)} missed; "
                if "false" in outcome
                else ""
            )
            shown[numbers[row]] = {
                "haze": haze,
                "prediction": _layer(view.prediction, anchors(view.prediction, photo.truth), marks),
                "trueMarks": [true_marks.get(id_, "ignored") for id_ in true_ids],
                "text": counts + _scores(row, view),
            }
        truth = None if photo.truth is None else _layer(photo.truth, true_numbers, {})
        photos.append(
            {"id": photo.id, "size": photo.picture.shape[1::-1], "pictures": pictures, "truth": truth, "views": shown}
        )
    series = [
        {"name": curve.name, "knob": curve.knob, "stops": [[curve.x(row), numbers[row]] for row in curve.rows]}
        for curve in series_of([row for row in comparison.pooled if row.point.gives == "segments"])
    ]
    return {"photos": photos, "series": series} if photos else None


def _prompts(comparison: Comparison) -> list[dict[str, Any]]:
    return [
        {
            "text": prompt,
            "cells": [
                {
                    "label": row.name(),
                    "picture": None if view.prediction is None else _jpeg(view.prediction),
                    "scores": _scores(row, view),
                    "judge": row.point.judge,
                    "reasoning": view.details if isinstance(view.details, dict) else {},
                }
                for row, view in views.items()
            ],
        }
        for prompt, views in prompt_views(comparison)
    ]


def page(comparison: Comparison, tables: Sequence[Table], plots: Sequence[Plot]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")), autoescape=True
    )
    point = comparison.rows[0].point
    shared = {
        key: point.setting(key)
        for key in (*point.choices, "sampler.steps", "sampler.seed")
        if key not in comparison.keys
    }
    return templates.get_template("report.html").render(
        title=comparison.sweeps[0].experiment.get("title", f"{point.choices['model']} on {point.choices['dataset']}"),
        setup=describe(shared),
        tables=tables,
        findings=findings(comparison),
        unfinished=unfinished(comparison),
        plots=[(caption, _address("svg+xml", rendered(figure, "svg"))) for _, caption, figure in plots],
        viewer=_viewer(comparison),
        prompts=_prompts(comparison),
    )
