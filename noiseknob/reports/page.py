"""Writes `report.html`, a single file that opens offline, and the figures and tables that go with it."""

import base64
import hashlib
import math
import pkgutil
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.findings import Finding, failure_lines
from noiseknob.reports.charts import Chart
from noiseknob.reports.csv_files import csv_text
from noiseknob.reports.examples import Examples
from noiseknob.reports.labels import place_labels
from noiseknob.reports.markup import latex, markdown
from noiseknob.reports.plots import plots
from noiseknob.reports.tables import MARKS, TextTable, paper_table
from noiseknob.reports.viewer import data_url, viewer
from noiseknob.schedules.knobs import KNOBS, Schedule
from noiseknob.sweeps.folder import ReportFiles

_TEMPLATES = Path(__file__).with_name("templates")
_SCHEDULE_DEFAULTS = {key: str(value) for key, value in Schedule().settings().items() if key != "lam"}
_TABLE_FORMATS = {"tex": "LaTeX", "md": "Markdown", "csv": "CSV"}
_PHOTO_FIGURES = ("figures/masks_by_haze.pdf", "figures/noised_labels.pdf")
_PICTURE_FIGURES = ("grid.png", "figures/prompt_grid.pdf")
# In pixels: labels are placed for charts of each of these widths, whose axes enclose that less the margins.
_CHART_WIDTHS, _CHART_MARGINS, _PLOT_HEIGHT = (340, 480, 720, 1000), 100, 365


def _settings(comparison: Comparison) -> list[str]:
    """Return `key=value` for the settings that the tables do not show.

    Those are the choice in each group, the steps, the seed, and every key that is not at its default.
    """
    points = [row.point for row in comparison.rows]
    settings = [
        f"{key}={'null' if (value := point.setting(key)) is None else value}"
        for point in points
        for key in (*point.choices, "sampler.steps", "sampler.seed", *point.off_default)
        if key not in comparison.keys and point.uses(key) and key != "dataset.truth_kind"
    ]
    return list(dict.fromkeys(settings))


def _download(name: str, content: str) -> dict[str, str]:
    """Return a download link for a table: the name of its format, its file name, and its content as a data URL."""
    format_name = _TABLE_FORMATS[name.rpartition(".")[2]]
    return {"form": format_name, "name": name, "address": data_url("text/plain;charset=utf-8", content.encode())}


def _naming_keys(table: TextTable) -> list[str]:
    """Return the key columns that name a row: the first, and each later one that tells more rows apart."""

    def distinct_rows(keys: Sequence[str]) -> int:
        return len({tuple(row.get(key) for key in keys) for row in table.cells})

    first, *others = list(table.cells[0])[: table.key_columns]
    keys = [first]
    for key in others:
        if distinct_rows([*keys, key]) > distinct_rows(keys):
            keys.append(key)
    return keys


def _row_name(row: Mapping[str, str], keys: Sequence[str]) -> str:
    """Return one short cell that replaces the row's key columns on a narrow screen."""
    if len(keys) == 1:
        return row[keys[0]]
    shown = [key for key in keys if row.get(key) not in ("", _SCHEDULE_DEFAULTS.get(key))]
    if row.get("lam") == "1.0" and any(knob in shown for knob in KNOBS if knob != "lam"):
        shown.remove("lam")
    return " ".join(row[key] if key == "category" else f"{key.rpartition('.')[2]}={row[key]}" for key in shown)


def _table_data(table: TextTable, number: int) -> dict[str, Any]:
    """Return a table as `report.html` takes it. `number` goes into the names of its downloads."""
    naming = _naming_keys(table)
    css_classes = {heading: "key" if n < table.key_columns else "" for n, heading in enumerate(table.headings)}
    return {
        "caption": table.caption,
        "note": table.note,
        "name": naming[0] if len(naming) == 1 else "point",
        "columns": css_classes,
        "rows": [(_row_name(row, naming), row, bool(row.get(MARKS))) for row in table.cells],
        "downloads": [_download(f"table{number}.tex", latex(table)), _download(f"table{number}.md", markdown(table))],
    }


def _json_safe(value: Any) -> Any:
    """Return the value with dataclasses as dicts, and with None for NaN and infinity, which JSON does not have."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_json_safe(part) for part in value]
    if hasattr(value, "__dataclass_fields__"):
        return {key: _json_safe(part) for key, part in vars(value).items()}
    return value


def _chart_data(chart: Chart) -> dict[str, Any]:
    """Return a chart as `charts.js` takes it, with its labels placed for each range of widths."""
    widths = _CHART_WIDTHS if chart.labels else ()
    placements = [(width, place_labels(chart, width - _CHART_MARGINS, _PLOT_HEIGHT)) for width in widths]
    return {**_json_safe(replace(chart, labels=())), "placements": _json_safe(placements)}


def _scripts() -> list[str]:
    """Return the source of the page's scripts, in order.

    The viewer comes first, so that it already works while the browser parses the plotting library.
    """
    names = ("panels", "filters", "figure", "viewer", "tables", "charts")
    *viewer_parts, charts = ((_TEMPLATES / f"{name}.js").read_text("utf-8") for name in names)
    library = pkgutil.get_data("plotly", "package_data/plotly.min.js") or b""
    return ["".join(viewer_parts), library.decode().replace("\r\n", "\n"), charts]


def _csp_hash(script: str) -> str:
    """Return the script's hash as a Content-Security-Policy lists it."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _html(
    comparison: Comparison,
    findings: Sequence[Finding],
    tables: Sequence[TextTable],
    paper_tables: Mapping[str, str],
    charts: Sequence[Chart],
    files: Mapping[str, bytes],
    on_input: Examples,
    generated: Examples,
) -> str:
    """Return the HTML of the report.

    Args:
        comparison: The rows to report.
        findings: What the comparison shows, in words.
        tables: The tables to show.
        paper_tables: The text of each table to offer as a download, by file name.
        charts: The charts to show.
        files: The figures by file name. The charts' PDFs among them become downloads.
        on_input: The outputs that are drawn on their input image.
        generated: The outputs that are shown without one.
    """
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    models, datasets = (
        " and ".join(dict.fromkeys(row.point.choices[group] for row in comparison.rows))
        for group in ("model", "dataset")
    )
    scripts = _scripts()
    pdfs = {chart.name: files.get(f"figures/{chart.name}.pdf") for chart in charts}
    downloads = {**paper_tables, "results.csv": csv_text(comparison, comparison.rows)}
    return templates.get_template("report.html").render(
        title=comparison.sweeps[0].experiment.get("title", f"{models} on {datasets}"),
        commands=[shlex.join(sweep.command) for sweep in comparison.sweeps if sweep.command],
        settings=_settings(comparison),
        baseline=comparison.baselines_text(),
        unfinished=failure_lines(comparison),
        findings=findings,
        tables=[_table_data(table, number) for number, table in enumerate(tables, start=1)],
        downloads=[_download(name, text) for name, text in downloads.items()],
        charts=list(map(_chart_data, charts)),
        pdfs={name: data_url("application/pdf", content) for name, content in pdfs.items() if content},
        photos=viewer(on_input),
        pictures=viewer(generated),
        photo_files=[name for name in _PHOTO_FIGURES if name in files],
        picture_files=[name for name in _PICTURE_FIGURES if name in files],
        scripts=scripts,
        hashes=" ".join(map(_csp_hash, scripts)),
    )


def _figure_files(
    charts: Sequence[Chart], on_input: Examples, generated: Examples, for_paper: bool
) -> dict[str, bytes]:
    """Return `grid.png` if there are generated images, and with `for_paper` every figure as PDF, by file name."""
    from noiseknob.reports import figures  # Importing matplotlib takes longer than making the page.
    from noiseknob.reports.figures import figure_of, render

    grid = figures.prompt_grid(generated)
    files = {"grid.png": render(grid, "png")} if grid else {}
    if for_paper:
        drawn = {chart.name: figure_of(chart) for chart in charts} | {
            "noised_labels": figures.noised_labels(on_input),
            "masks_by_haze": figures.masks_by_haze(on_input),
            "prompt_grid": grid,
        }
        files |= {f"figures/{name}.pdf": render(figure, "pdf") for name, figure in drawn.items() if figure}
    return files


def write_report(
    comparison: Comparison,
    findings: Sequence[Finding],
    tables: Sequence[TextTable],
    files: ReportFiles,
    for_paper: bool,
    columns: Sequence[str] | None = None,
) -> None:
    """Write `report.html`, and `grid.png` if there are generated images.

    With `for_paper`, also write the figures as PDF, and `table.tex` and `table.md` with these `columns`.
    """
    table = paper_table(comparison, columns)
    paper_tables = {"table.tex": latex(table), "table.md": markdown(table)}
    if for_paper:
        for name, text in paper_tables.items():
            files.write(name, text)
    charts = plots(comparison)
    on_input, generated = Examples(comparison, on_input=True), Examples(comparison, on_input=False)
    figures = _figure_files(charts, on_input, generated, for_paper) if for_paper or generated.entries else {}
    for name, content in figures.items():
        files.write(name, content)
    files.write("report.html", _html(comparison, findings, tables, paper_tables, charts, figures, on_input, generated))
