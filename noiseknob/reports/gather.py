"""Turns sweep folders into results.csv, a DataFrame, the report and W&B runs."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.findings import failure_lines, findings
from noiseknob.errors import UserError, one_line
from noiseknob.files import read_text
from noiseknob.processes import Child, ChildDied
from noiseknob.reports.tables import TextTable, csv_text, tables
from noiseknob.reports.wandb import publish
from noiseknob.sweeps.folder import ReportFiles
from noiseknob.sweeps.sweep import Sweep

if TYPE_CHECKING:
    from pandas import DataFrame

# Inside a user's W&B sweep or run, these `WANDB_*` variables would attach noiseknob's runs to it.
_RUN_VARIABLES = ("SERVICE", "SWEEP_ID", "SWEEP_PARAM_PATH", "RUN_ID", "NAME", "RESUME", "RUN_GROUP", "JOB_TYPE")
_TEXT_COLUMNS = ("point", "judge", "served_by")


@dataclass
class ReportOutcome:
    """The outcome of `gather`.

    Attributes:
        failures: A line for each point that failed or is missing.
        findings: The results in words, as printed under the tables.
        drawn: Whether the page was written.
        logged: Whether the results were published to W&B.
        logger_error: Why publishing failed, if it did.
    """

    failures: list[str]
    findings: list[str]
    drawn: bool = False
    logged: bool = False
    logger_error: str | None = None


def report_sweeps(
    sweeps: Sequence[Sweep],
    out: Path,
    logger: Mapping[str, Any],
    say: Callable[[str], None],
    baseline: Mapping[str, Any] | None = None,
    page: bool = True,
    for_paper: bool = False,
    columns: Sequence[str] | None = None,
) -> ReportOutcome:
    """Compare the sweeps' points, print the tables and findings, write the report, and publish it to W&B.

    If no point has finished, only a missing `results.csv` is written.

    Args:
        sweeps: The sweeps to merge.
        out: The folder to write to.
        logger: W&B's `mode`, `project` and `entity`.
        say: Receives each block of text to print.
        baseline: The settings that identify a baseline row, as for `Comparison`.
        page: Whether to write `report.html`.
        for_paper: Whether to also write `table.tex`, `table.md` and PDF figures with the page.
        columns: The columns of `table.tex` and `table.md`, by their names in `results.csv`.
    """
    comparison = Comparison(sweeps, baseline)
    if len(comparison.unfinished) == len(comparison.rows):
        if not (out / "results.csv").exists():
            ReportFiles(out, sweeps).write("results.csv", csv_text(comparison, comparison.rows))
        return ReportOutcome(failure_lines(comparison), [])

    files, categories = ReportFiles(out, sweeps), comparison.by_category()
    files.write("results.csv", csv_text(comparison, comparison.rows))
    if categories:
        files.write("categories.csv", csv_text(comparison, categories))
    text_tables = tables(comparison, categories)
    gathered = ReportOutcome(failure_lines(comparison), findings(comparison))
    if title := sweeps[0].experiment.get("title"):
        say(f"\n{title}")
    for table in text_tables:
        say(f"\n{table.caption}:\n{table.text()}")
    say("\n".join(["", *gathered.findings]))

    folders = [sweep.folder for sweep in sweeps]
    publishing = _publishing(gathered, folders, dict(baseline or {}), logger, out)
    with contextlib.nullcontext() if logger["mode"] == "disabled" else publishing:
        if page:
            _write_page(comparison, text_tables, files, for_paper, columns)
            gathered.drawn = True
            say(f"\nResults: {out / 'results.csv'}\nReport:  {out / 'report.html'}")
    return gathered


def write_partial_results(sweep: Sweep) -> None:
    """Write `results.csv` for the finished points of a sweep that was stopped.

    Do nothing if no point has finished, or if the sweep stopped before it wrote `sweep.json`.
    """
    with contextlib.suppress(UserError):
        if Sweep.open(sweep.folder).id == sweep.id:
            comparison = Comparison([sweep])
            if len(comparison.unfinished) < len(comparison.rows):
                ReportFiles(sweep.folder, [sweep]).write("results.csv", csv_text(comparison, comparison.rows))


def _write_page(
    comparison: Comparison,
    text_tables: Sequence[TextTable],
    files: ReportFiles,
    for_paper: bool,
    columns: Sequence[str] | None,
) -> None:
    """Write the page. It is imported only now, so that the tables are printed before its libraries load."""
    from noiseknob.reports.page import write_report

    write_report(comparison, text_tables, files, for_paper, columns)


@contextlib.contextmanager
def _publishing(gathered: ReportOutcome, *arguments: Any) -> Iterator[None]:
    """Call `publish(*arguments)` in a child process while the block runs, and record the outcome in `gathered`.

    W&B thus works while the page is drawn, and a crash in it cannot end this process.
    """
    with Child("its process", _publish) as child:
        child.send(arguments)
        yield
        try:
            gathered.logger_error = child.receive()
        except ChildDied as error:
            gathered.logger_error = str(error)
        gathered.logged = gathered.logger_error is None


def _publish(arguments: tuple[Any, ...]) -> str | None:
    """Publish to W&B, and return what went wrong, if anything did."""
    for name in _RUN_VARIABLES:
        os.environ.pop(f"WANDB_{name}", None)
    try:
        publish(*arguments)
    except Exception as error:  # Login, network and API errors share no base class.
        return one_line(error)[:300]
    return None


def results_frame(folder: Path) -> "DataFrame":
    """Return a folder's `results.csv` as a DataFrame, without writing anything.

    If jobs have finished points since the file was written, return what `noiseknob report` would write now.
    """
    import pandas

    path = folder / "results.csv"
    if path.is_file() and not (folder / "sweep.json").exists():  # Several sweeps, merged.
        text, text_keys = read_text(path), []
    else:
        sweep = Sweep.open(folder)
        text = read_text(path) if _is_current(path) else _current_csv(sweep)
        text_keys = [key for key in sweep.swept if any(isinstance(point.setting(key), str) for point in sweep.points)]
    as_text = dict.fromkeys([*_TEXT_COLUMNS, *text_keys], str)  # A name may look like a number, or like NA.
    frame = pandas.read_csv(io.StringIO(text), dtype=as_text, keep_default_na=False, na_values=[""])
    frame.attrs["folder"] = str(folder)
    return frame


def _is_current(path: Path) -> bool:
    """Return whether `results.csv` exists, and no point has finished since it was written."""
    points = path.parent.glob("points/[!.]*/point.json")
    return path.is_file() and all(point.stat().st_mtime_ns <= path.stat().st_mtime_ns for point in points)


def _current_csv(sweep: Sweep) -> str:
    """Return the text that the sweep's `results.csv` would have if it were written now."""
    comparison = Comparison([sweep])
    return csv_text(comparison, comparison.rows)
