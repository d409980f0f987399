"""Writes the views of a comparison that are drawn: the page, the grid, and the figures and tables for a paper."""

from collections.abc import Sequence

from noiseknob.reports.charts import Chart
from noiseknob.reports.compare import Comparison
from noiseknob.reports.examples import Examples
from noiseknob.reports.page import page
from noiseknob.reports.plots import plots
from noiseknob.reports.table import Table
from noiseknob.reports.tables import latex, markdown
from noiseknob.sweeps.views import Views


def _files(charts: Sequence[Chart], photos: Examples, pictures: Examples, for_paper: bool) -> dict[str, bytes]:
    from noiseknob.reports import figures  # matplotlib takes longer to import than the page to make.
    from noiseknob.reports.paper import figure_of, rendered

    grid = figures.prompt_grid(pictures)
    files = {"grid.png": rendered(grid, "png")} if grid else {}
    if for_paper:
        drawn = {chart.name: figure_of(chart) for chart in charts} | {
            "noised_labels": figures.noised_labels(photos),
            "masks_by_haze": figures.masks_by_haze(photos),
            "prompt_grid": grid,
        }
        files |= {f"figures/{name}.pdf": rendered(figure, "pdf") for name, figure in drawn.items() if figure}
    return files


def draw(
    comparison: Comparison, shown: Sequence[Table], views: Views, for_paper: bool, columns: Sequence[str] | None = None
) -> None:
    """`columns` are those of the table for a paper."""
    paper_tables = {"table.tex": latex(comparison, columns), "table.md": markdown(comparison, columns)}
    for name, text in paper_tables.items() if for_paper else ():
        views.write(name, text)
    charts, photos, pictures = plots(comparison), Examples(comparison, True), Examples(comparison, False)
    files = _files(charts, photos, pictures, for_paper) if for_paper or pictures.items else {}
    for name, content in files.items():
        views.write(name, content)
    views.write("report.html", page(comparison, shown, paper_tables, charts, files, photos, pictures))
