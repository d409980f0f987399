"""Turns sweep folders into results.csv, a DataFrame, the report and W&B runs."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.findings import findings, unfinished
from noiseknob.errors import UserError, one_line
from noiseknob.files import read_text
from noiseknob.processes import Child, ChildDied
from noiseknob.reports.tables import TextTable, csv_text, tables
from noiseknob.reports.wandb import publish
from noiseknob.sweeps.folder import Views
from noiseknob.sweeps.sweep import Sweep

if TYPE_CHECKING:
    from pandas import DataFrame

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
    comparison: Comparison, shown: Sequence[TextTable], views: Views, for_paper: bool, columns: Sequence[str] | None
) -> None:
    from noiseknob.reports.page import draw  # The table need not wait for its libraries.

    draw(comparison, shown, views, for_paper, columns)


@contextlib.contextmanager
def _publishing(gathered: Gathered, *arguments: Any) -> Iterator[None]:
    """W&B gets a process of its own: it works while the page is drawn, and cannot take this one down."""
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
    for name in _CALLERS_RUN:
        os.environ.pop(f"WANDB_{name}", None)
    try:
        publish(*arguments)
    except Exception as error:  # Login, network and API errors share no base class.
        return one_line(error)[:300]
    return None


_TEXT_COLUMNS = ("point", "judge", "served_by")


def frame_of(folder: Path) -> "DataFrame":
    """If jobs have finished points since the file was written, it is what `noiseknob report` would write now."""
    import pandas

    path = folder / "results.csv"
    if path.is_file() and not (folder / "sweep.json").exists():  # Several sweeps, merged.
        text, named = read_text(path), []
    else:
        sweep = Sweep.open(folder)
        text = read_text(path) if _is_current(path) else _gathered(sweep)
        named = [key for key in sweep.swept if any(isinstance(point.setting(key), str) for point in sweep.points)]
    as_text = dict.fromkeys([*_TEXT_COLUMNS, *named], str)  # A name may look like a number, or like NA.
    frame = pandas.read_csv(io.StringIO(text), dtype=as_text, keep_default_na=False, na_values=[""])
    frame.attrs["folder"] = str(folder)
    return frame


def _is_current(path: Path) -> bool:
    points = path.parent.glob("points/[!.]*/point.json")
    return path.is_file() and all(point.stat().st_mtime_ns <= path.stat().st_mtime_ns for point in points)


def _gathered(sweep: Sweep) -> str:
    comparison = Comparison([sweep])
    return csv_text(comparison, comparison.rows)
