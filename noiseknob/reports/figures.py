"""The paper's picture figures, made from a comparison: a noised label map, masks under haze, and a prompt grid."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from noiseknob.reports.compare import Comparison, grouped
from noiseknob.reports.examples import anchors, painted, photo_views, prompt_views, seen_by
from noiseknob.reports.plots import STYLE
from noiseknob.schedules.knobs import Schedule

_CELL, _HEAD, _SIDE = 1.3, 0.5, 1.6  # Inches.
_MAX_ROWS, _MAX_COLUMNS = 8, 12


def grid(cells: Sequence[Sequence[Any]], rows: Sequence[str], columns: Sequence[str]) -> Figure:
    """Pictures in rows and columns. A string in place of a picture is written out."""
    width, height = _SIDE + _CELL * len(columns), _HEAD + _CELL * len(rows)
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), dpi=150)
        layout = {
            "left": _SIDE / width,
            "right": 0.995,
            "top": 1 - _HEAD / height,
            "bottom": 0.005,
            "wspace": 0.04,
            "hspace": 0.04,
        }
        panels = figure.subplots(len(rows), len(columns), squeeze=False, gridspec_kw=layout)
        for line, pictures, label in zip(panels, cells, rows, strict=True):
            for axes, picture in zip(line, pictures, strict=True):
                axes.set_axis_off()
                if isinstance(picture, str):
                    axes.text(0.5, 0.5, picture, ha="center", va="center", color="0.4")
                else:
                    axes.imshow(picture, interpolation="nearest" if max(picture.shape) < 200 else "antialiased")
            text = textwrap.fill(label, 24, max_lines=7, placeholder="…")
            line[0].text(-0.06, 0.5, text, ha="right", va="center", size=8, transform=line[0].transAxes)
        for axes, label in zip(panels[0], columns, strict=True):
            axes.set_title(textwrap.fill(label, 20, max_lines=3, placeholder="…"), size=8)
    return figure


def noised_labels(comparison: Comparison) -> Figure | None:
    """Figure 1: one label map with the same noise, under the training schedule and under a power of it."""
    for photo, views in photo_views(comparison, 1):
        ids: Any = next(iter(views.values())).prediction if photo.truth is None else photo.truth
        clean = painted(ids, anchors(ids, photo.truth)) / 127.5 - 1
        noise = np.random.default_rng(0).standard_normal(clean.shape)
        lam = max((row.point.setting("schedule.lam") for row in views), key=lambda lam: abs(lam - 1))
        lams, steps = (1.0, 1.3 if lam == 1 else lam), (0, 100, 250, 500, 750, 999)
        tables = [Schedule(lam=lam).powered(Schedule().table()[list(steps)], np.array(steps)) for lam in lams]
        cells = [[((a**0.5 * clean + (1 - a) ** 0.5 * noise + 1) / 2).clip(0, 1) for a in table] for table in tables]
        return grid(cells, [f"lam={lam}" for lam in lams], [f"t={t}" for t in steps])
    return None


def masks_by_haze(comparison: Comparison) -> Figure | None:
    """Figure 2: the photo that changed most, at each level of haze, and each point's masks."""
    for photo, views in photo_views(comparison, 1):
        columns = grouped(views, lambda row: row.point.setting("dataset.haze"))[:_MAX_COLUMNS]
        lines = grouped(views, lambda row: row.without("dataset.haze", "dataset"))[:_MAX_ROWS]
        cells: list[list[Any]] = [[seen_by(column[0], photo) for column in columns]]
        for line in lines:
            maps = [next((views[row].prediction for row in line if row in column), None) for column in columns]
            cells.append(["" if ids is None else painted(ids, anchors(ids, photo.truth)) for ids in maps])
        names = [line[0].name("dataset.haze", "dataset") for line in lines]
        return grid(
            cells, [photo.id, *names], [f"haze={column[0].point.setting('dataset.haze')}" for column in columns]
        )
    return None


def prompt_grid(comparison: Comparison) -> Figure | None:
    """Figure 3: the prompts that changed most, across the points."""
    prompts = prompt_views(comparison, _MAX_ROWS)
    if not prompts:
        return None
    rows = list(dict.fromkeys(row for _, views in prompts for row in views))[:_MAX_COLUMNS]
    cells = [
        [
            "" if row not in views else "blanked" if views[row].prediction is None else views[row].prediction
            for row in rows
        ]
        for _, views in prompts
    ]
    return grid(cells, [prompt for prompt, _ in prompts], [row.name() for row in rows])
