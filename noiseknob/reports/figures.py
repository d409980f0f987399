"""The paper's picture figures, made from a comparison: a noised label map, masks under haze, and a prompt grid."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from noiseknob.reports.examples import Examples
from noiseknob.reports.paper import STYLE
from noiseknob.reports.rows import grouped
from noiseknob.schedules.knobs import Schedule, power
from noiseknob.schedules.tables import TABLES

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


def noised_labels(photos: Examples) -> Figure | None:
    """Figure 1: one label map with the same noise, under the training schedule and under a power of it."""
    rows = [row for row in photos.rows if row.point.setting("schedule.name") in TABLES]
    for _, view in photos.views(rows[0], photos.items[:1]) if rows else ():
        panels = {panel.name: panel for panel in view.panels or ()}
        if not panels:
            continue
        clean = panels.get("truth", panels["prediction"]).picture() / 127.5 - 1
        noise = np.random.default_rng(0).standard_normal(clean.shape)
        lam = max((row.point.setting("schedule.lam") for row in rows), key=lambda lam: abs(lam - 1))
        lams, steps = (1.0, 1.3 if lam == 1 else lam), [0, 100, 250, 500, 750, 999]
        levels = Schedule(rows[0].point.setting("schedule.name")).table()[steps]
        tables = [power(levels, lam) for lam in lams]
        cells = [[((a**0.5 * clean + (1 - a) ** 0.5 * noise + 1) / 2).clip(0, 1) for a in table] for table in tables]
        return grid(cells, [f"lam={lam}" for lam in lams], [f"t={t}" for t in steps])
    return None


def masks_by_haze(photos: Examples) -> Figure | None:
    """Figure 2: the photo that was helped most, at each level of haze, and each point's prediction."""
    for item in photos.items[:1]:
        columns = grouped(photos.rows, lambda row: row.point.setting("dataset.haze"))[:_MAX_COLUMNS]
        lines = grouped(photos.rows, lambda row: row.without("dataset.haze", "dataset"))[:_MAX_ROWS]
        cells: list[list[Any]] = [[photos.seen_by(column[0], item) for column in columns]]
        for line in lines:
            drawn = {row: picture for row in line for picture in photos.pictures(row, [item]).values()}
            cells.append([next((drawn[row] for row in column if row in drawn), "") for column in columns])
        names = [line[0].name("dataset.haze", "dataset") for line in lines]
        hazes = [f"haze={column[0].point.setting('dataset.haze')}" for column in columns]
        if len(columns) == 1:  # A row fits a paper better than a column.
            return grid([[line[0] for line in cells]], hazes, [item.id, *names])
        return grid(cells, [item.id, *names], hazes)
    return None


def prompt_grid(pictures: Examples) -> Figure | None:
    """Figure 3: the prompts that were helped and hurt most, or the first seeds, across the points."""
    if not (items := pictures.items[:_MAX_ROWS]):
        return None
    rows = [same[0] for same in grouped(pictures.rows, lambda row: row.without("evaluator"))][:_MAX_COLUMNS]
    columns = [pictures.pictures(row, items) for row in rows]
    cells = [[column.get(item, "") for column in columns] for item in items]
    return grid(cells, [pictures.title(item) for item in items], [row.name("evaluator") for row in rows])
