"""Writes the views of a comparison that are drawn: the page, the grid, and the figures and tables for a paper."""

from collections.abc import Sequence

from noiseknob.errors import one_line
from noiseknob.reports import figures
from noiseknob.reports.compare import Comparison
from noiseknob.reports.page import page
from noiseknob.reports.plots import plots, rendered
from noiseknob.reports.tables import Table
from noiseknob.sweeps.views import Views


def draw(
    comparison: Comparison, shown: Sequence[Table], views: Views, for_paper: bool, columns: Sequence[str] | None = None
) -> None:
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
