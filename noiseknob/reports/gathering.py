"""Turns sweep folders into what users read. The table comes first, so that nothing later can cost it."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from noiseknob import children
from noiseknob.errors import UserError, one_line
from noiseknob.reports.compare import Comparison
from noiseknob.reports.findings import findings, unfinished
from noiseknob.reports.tables import Table, csv_text, tables
from noiseknob.reports.wandb_runs import publish
from noiseknob.sweeps.sweep import Sweep
from noiseknob.sweeps.views import Views

# In a W&B sweep, or beside a run of the user's, these would make our runs part of theirs.
_CALLERS_RUN = ("SERVICE", "SWEEP_ID", "SWEEP_PARAM_PATH", "RUN_ID", "NAME", "RESUME", "RUN_GROUP", "JOB_TYPE")


@dataclass
class Gathered:
    failures: list[str]  # A line for each point that failed or is missing.
    findings: list[str]
    drawn: bool = False
    logged: bool = False
    logger_error: str | None = None


def gather(
    sweeps: Sequence[Sweep],
    out: Path,
    logger: Mapping[str, Any],
    say: Callable[[str], None],
    baseline: Mapping[str, Any] | None = None,
    page: bool = True,
    for_paper: bool = False,
    columns: Sequence[str] | None = None,
) -> Gathered:
    comparison = Comparison(sweeps, baseline)
    if len(comparison.unfinished) == len(comparison.rows):
        if not (out / "results.csv").exists():
            Views(out, sweeps).write("results.csv", csv_text(comparison, comparison.rows))
        return Gathered(unfinished(comparison), [])

    views, categories = Views(out, sweeps), comparison.by_category()
    views.write("results.csv", csv_text(comparison, comparison.rows))
    if categories:
        views.write("categories.csv", csv_text(comparison, categories))
    shown, gathered = tables(comparison, categories), Gathered(unfinished(comparison), findings(comparison))
    if title := sweeps[0].experiment.get("title"):
        say(f"\n{title}")
    for table in shown:
        say(f"\n{table.caption}:\n{table.text()}")
    say("\n".join(["", *gathered.findings]))

    folders = [sweep.folder for sweep in sweeps]
    publishing = _publishing(gathered, folders, dict(baseline or {}), logger, out)
    with contextlib.nullcontext() if logger["mode"] == "disabled" else publishing:
        if page:
            _draw(comparison, shown, views, for_paper, columns)
            gathered.drawn = True
            say(f"\nResults: {out / 'results.csv'}\nReport:  {out / 'report.html'}")
    return gathered


def salvage(sweep: Sweep) -> None:
    """results.csv for the points that did finish, unless the sweep stopped before it was frozen."""
    with contextlib.suppress(UserError):
        if Sweep.open(sweep.folder).id == sweep.id:
            comparison = Comparison([sweep])
            if len(comparison.unfinished) < len(comparison.rows):
                Views(sweep.folder, [sweep]).write("results.csv", csv_text(comparison, comparison.rows))


def _draw(
    comparison: Comparison, shown: Sequence[Table], views: Views, for_paper: bool, columns: Sequence[str] | None
) -> None:
    from noiseknob.reports.drawing import draw  # The table need not wait for its libraries.

    draw(comparison, shown, views, for_paper, columns)


@contextlib.contextmanager
def _publishing(gathered: Gathered, *arguments: Any) -> Iterator[None]:
    """W&B gets a process of its own: it works while the page is drawn, and cannot take this one down."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with theirs:
        process = children.start(_publish, theirs, *arguments)
    try:
        yield
        try:
            gathered.logger_error = ours.recv()
        except EOFError:
            gathered.logger_error = "its process died"
        gathered.logged = gathered.logger_error is None
    finally:
        process.kill()
        process.join()
        ours.close()


def _publish(pipe: Connection, *arguments: Any) -> None:
    for name in _CALLERS_RUN:
        os.environ.pop(f"WANDB_{name}", None)
    try:
        publish(*arguments)
    except Exception as error:  # Login, network and API errors share no base class.
        pipe.send(one_line(error)[:300])
    else:
        pipe.send(None)
