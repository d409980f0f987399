"""Writes `report.html`, a single file that opens offline, and the figures and tables that go with it."""

import base64
import hashlib
import math
import pkgutil
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.findings import findings, unfinished
from noiseknob.reports.charts import Chart
from noiseknob.reports.examples import Examples, address, viewer
from noiseknob.reports.plots import plots
from noiseknob.reports.tables import MARKS, TextTable, csv_text, latex, markdown
from noiseknob.schedules.knobs import KNOBS, Schedule
from noiseknob.sweeps.folder import Views

_TEMPLATES = Path(__file__).with_name("templates")
_RESTING = {key: str(value) for key, value in Schedule().settings().items() if key != "lam"}
_TABLE_FORMS = {"tex": "LaTeX", "md": "Markdown", "csv": "CSV"}


def _settings(comparison: Comparison) -> list[str]:
    """The choices, and whatever is off its default, of those keys that the tables do not show."""
    points = [row.point for row in comparison.rows]
    settings = [
        f"{key}={'null' if (value := point.setting(key)) is None else value}"
        for point in points
        for key in (*point.choices, "sampler.steps", "sampler.seed", *point.off_default)
        if key not in comparison.keys
    ]
    return list(dict.fromkeys(settings))


def _download(name: str, content: str) -> dict[str, str]:
    form = _TABLE_FORMS[name.rpartition(".")[2]]
    return {"form": form, "name": name, "address": address("text/plain;charset=utf-8", content.encode())}


def _naming_keys(table: TextTable) -> list[str]:
    """The first key column, and each later one that tells more rows apart."""

    def distinct(keys: Sequence[str]) -> int:
        return len({tuple(row.get(key) for key in keys) for row in table.cells})

    first, *others = list(table.cells[0])[: table.key_columns]
    keys = [first]
    for key in others:
        if distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    return keys


def _row_name(row: Mapping[str, str], keys: Sequence[str]) -> str:
    """One short cell in place of several, which stays in sight on a narrow screen."""
    if len(keys) == 1:
        return row[keys[0]]
    moved = [key for key in keys if row.get(key) != _RESTING.get(key)]
    if row.get("lam") == "1.0" and any(knob in moved for knob in KNOBS if knob != "lam"):
        moved.remove("lam")
    return " ".join(f"{key.rpartition('.')[2]}={row.get(key)}" for key in moved)


def _table(table: TextTable, number: int) -> dict[str, Any]:
    naming = _naming_keys(table)
    return {
        "caption": table.caption,
        "name": naming[0] if len(naming) == 1 else "point",
        "columns": {
            heading: "key named" if heading in naming else "key" * (place < table.key_columns)
            for place, heading in enumerate(table.cells[0])
        },
        "rows": [(_row_name(row, naming), row, bool(row.get(MARKS))) for row in table.cells],
        "downloads": [_download(f"table{number}.tex", table.latex()), _download(f"table{number}.md", table.markdown())],
    }


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if hasattr(value, "__dataclass_fields__"):
        return {key: _plain(part) for key, part in vars(value).items()}
    return value


def _scripts() -> list[str]:
    """The viewer's comes first, so that the page is of use while the browser still reads the plotting library."""
    own = {name: (_TEMPLATES / f"{name}.js").read_text("utf-8") for name in ("panels", "viewer", "charts")}
    library = pkgutil.get_data("plotly", "package_data/plotly.min.js") or b""
    return [own["panels"] + own["viewer"], library.decode().replace("\r\n", "\n"), own["charts"]]


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def page(
    comparison: Comparison,
    tables: Sequence[TextTable],
    paper_tables: Mapping[str, str],
    charts: Sequence[Chart],
    files: Mapping[str, bytes],
    photos: Examples,
    pictures: Examples,
) -> str:
    """`paper_tables` and the charts' PDFs among `files`, both by file name, become downloads."""
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    point, scripts = comparison.rows[0].point, _scripts()
    pdfs = {chart.name: files.get(f"figures/{chart.name}.pdf") for chart in charts}
    whole = {**paper_tables, "results.csv": csv_text(comparison, comparison.rows)}
    return templates.get_template("report.html").render(
        title=comparison.sweeps[0].experiment.get("title", f"{point.choices['model']} on {point.choices['dataset']}"),
        commands=[shlex.join(sweep.command) for sweep in comparison.sweeps if sweep.command],
        settings=_settings(comparison),
        baseline=comparison.baselines_text(),
        unfinished=unfinished(comparison),
        findings=findings(comparison),
        tables=[_table(table, number) for number, table in enumerate(tables, start=1)],
        downloads=[_download(name, text) for name, text in whole.items()],
        charts=_plain(charts),
        pdfs={name: address("application/pdf", content) for name, content in pdfs.items() if content},
        photos=viewer(photos),
        pictures=viewer(pictures),
        scripts=scripts,
        hashes=" ".join(map(_hash, scripts)),
    )


def _files(charts: Sequence[Chart], photos: Examples, pictures: Examples, for_paper: bool) -> dict[str, bytes]:
    from noiseknob.reports import figures  # matplotlib takes longer to import than the page to make.
    from noiseknob.reports.figures import figure_of, rendered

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
    comparison: Comparison,
    shown: Sequence[TextTable],
    views: Views,
    for_paper: bool,
    columns: Sequence[str] | None = None,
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
