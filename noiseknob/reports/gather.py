"""Turns sweep folders into results.csv, the report and W&B runs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseknob.analysis.classes import by_class
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.findings import Finding, failure_lines, findings
from noiseknob.errors import UserError, one_line
from noiseknob.processes import Child, ChildDied
from noiseknob.reports.csv_files import classes_csv, csv_text
from noiseknob.reports.tables import TextTable, class_tables, page_tables
from noiseknob.reports.terminal import summary
from noiseknob.reports.wandb import publish
from noiseknob.sweeps.folder import ReportFiles
from noiseknob.sweeps.sweep import Sweep

# Inside a user's W&B sweep or run, these `WANDB_*` variables would attach noiseknob's runs to it.
_RUN_VARIABLES = ("SERVICE", "SWEEP_ID", "SWEEP_PARAM_PATH", "RUN_ID", "NAME", "RESUME", "RUN_GROUP", "JOB_TYPE")


@dataclass
class ReportOutcome:
    """The outcome of `report_sweeps`.

    Attributes:
        failures: A line for each point that failed or is missing.
        findings: The results in words, as the page lists them.
        drawn: Whether the page was written.
        logged: Whether the results were published to W&B.
        logger_error: Why publishing failed, if it did.
    """

    failures: list[str]
    findings: list[str]
    drawn: bool = False
    logged: bool = False
    logger_error: str | None = None


def report_folder(sweeps: Sequence[Sweep], out: Path | None) -> Path:
    """Return `out`, or else the sweep's own folder, or for several sweeps `merged` in the first one's."""
    default = sweeps[0].folder / "merged" if len(sweeps) > 1 else sweeps[0].folder
    return (out or default).absolute()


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
    """Compare the sweeps' points, print the findings and a table, write the report, and publish it to W&B.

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
    if classes := by_class(comparison.pooled):
        files.write("classes.csv", classes_csv(classes))
    found = findings(comparison)
    gathered = ReportOutcome(failure_lines(comparison), [finding.text for finding in found])
    say(summary(comparison, found))

    folders = [sweep.folder for sweep in sweeps]
    publishing = _publishing(gathered, folders, dict(baseline or {}), logger, out)
    with contextlib.nullcontext() if logger["mode"] == "disabled" else publishing:
        if page:
            text_tables = [*page_tables(comparison, categories), *class_tables(classes)]
            _write_page(comparison, found, text_tables, files, for_paper, columns)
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
    found: Sequence[Finding],
    text_tables: Sequence[TextTable],
    files: ReportFiles,
    for_paper: bool,
    columns: Sequence[str] | None,
) -> None:
    """Write the page. It is imported only now, so that the findings are printed before its libraries load."""
    from noiseknob.reports.page import write_report

    write_report(comparison, found, text_tables, files, for_paper, columns)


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
