"""Turns sweep folders into what users read. The table comes first, so that nothing later can cost it."""

import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from noiseknob.errors import one_line
from noiseknob.machine import exit_with_parent
from noiseknob.reports.compare import Comparison
from noiseknob.reports.findings import findings, unfinished
from noiseknob.reports.tables import Table, csv_text, tables
from noiseknob.reports.wandb_runs import publish
from noiseknob.sweeps.sweep import Sweep
from noiseknob.sweeps.views import Views


def gather(
    sweeps: Sequence[Sweep], out: Path, logger: Mapping[str, Any], baseline: Mapping[str, Any], for_paper: bool = False
) -> tuple[bool, bool]:
    """Whether every point is finished, and whether W&B took them."""
    comparison = Comparison(sweeps, baseline)
    categories = comparison.by_category()
    anything, logged = len(comparison.unfinished) < len(comparison.rows), False
    if anything or not (out / "results.csv").exists():
        views = Views(out, sweeps)
        views.write("results.csv", csv_text(comparison, comparison.rows))
    if anything:
        if categories:
            views.write("categories.csv", csv_text(comparison, categories))
        shown = tables(comparison, categories)
        if title := sweeps[0].experiment.get("title"):
            print(f"\n{title}")
        for table in shown:
            print(f"\n{table.caption}:\n{table.text()}")
        print("", *findings(comparison), sep="\n", flush=True)

        # W&B gets a process of its own: it works while the page is drawn, and cannot take this one down.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exit_with_parent, (os.getpid(),)) as pool:
            arguments = [sweep.folder for sweep in sweeps], baseline, logger, out
            sending = None if logger["mode"] == "disabled" else pool.submit(publish, *arguments)
            _draw(comparison, shown, views, for_paper)
            print(f"\nResults: {out / 'results.csv'}\nReport:  {out / 'report.html'}", flush=True)
            if sending and (error := sending.exception()):
                print(f"W&B failed, and the results are safe on disk: {one_line(error)[:300]}", file=sys.stderr)
            else:
                logged = sending is not None
    for line in unfinished(comparison):
        print(f"error: {line}", file=sys.stderr)
    return not comparison.unfinished, logged


def _draw(comparison: Comparison, shown: Sequence[Table], views: Views, for_paper: bool) -> None:
    from noiseknob.reports import figures
    from noiseknob.reports.page import page
    from noiseknob.reports.plots import plots, rendered

    drawn = plots(comparison)
    views.write("report.html", page(comparison, shown, drawn))
    if grid := figures.prompt_grid(comparison):
        views.write("grid.png", rendered(grid, "png"))
    if not for_paper:
        return
    views.write("table.md", "\n".join(f"{table.caption}:\n\n{table.text('pipe')}\n" for table in shown))
    views.write(
        "table.tex",
        "\n".join(f"% {one_line(table.caption)}\n{table.text('latex_booktabs')}\n" for table in shown),
    )
    pictures = {
        "noised_labels": figures.noised_labels(comparison),
        "masks_by_haze": figures.masks_by_haze(comparison),
        "prompt_grid": grid,
    }
    for name, figure in ({name: figure for name, _, figure in drawn} | pictures).items():
        if figure:
            views.write(f"figures/{name}.pdf", rendered(figure, "pdf"))
