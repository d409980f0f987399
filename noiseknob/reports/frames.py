"""Reads a sweep's results for Python: DataFrames of its points and its items, and its predictions by id."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from noiseknob.analysis.comparison import Comparison, label_keys
from noiseknob.errors import UserError
from noiseknob.files import read_text
from noiseknob.reports.csv_files import csv_text
from noiseknob.sweeps.results import Result, results_of
from noiseknob.sweeps.sweep import Sweep

if TYPE_CHECKING:
    from pandas import DataFrame

_TEXT_COLUMNS = ("point", "judge", "served_by")


def results_frame(folder: Path) -> "DataFrame":
    """Return a folder's `results.csv` as a DataFrame, without writing anything.

    If jobs have finished points since the file was written, return what `noiseknob report` would write now.
    """
    path = folder / "results.csv"
    if path.is_file() and not (folder / "sweep.json").exists():  # Several sweeps, merged.
        return parse_results(read_text(path), folder, [])
    sweep = Sweep.open(folder)
    return parse_results(read_text(path) if _is_current(path) else _current_csv(sweep), folder, [sweep])


def parse_results(text: str, folder: Path, sweeps: Sequence[Sweep]) -> "DataFrame":
    """Return the text of a `results.csv` as a DataFrame. The `sweeps` show which of its keys hold text."""
    import pandas

    points = [point for sweep in sweeps for point in sweep.points]
    text_keys = [key for key in label_keys(sweeps) if any(isinstance(point.setting(key), str) for point in points)]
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


def items_frame(sweeps: Sequence[Sweep]) -> "DataFrame":
    """Return a row for each item of each finished point: its settings, its id, its metrics and its other numbers."""
    import pandas

    keys, frames = label_keys(sweeps), []
    for result in (result for sweep in sweeps for result in results_of(sweep) if result.finished):
        point, scores = result.point, result.scores
        settings = {key: [point.setting(key)] * point.items for key in keys}
        described = {key: values for key, values in scores.described.items() if key != "file" and any(values)}
        metrics = {m.name: m.ratio(m.terms(scores.columns)) for m in point.metrics if not m.over_set}
        numbers = {name: column for name, column in scores.columns.items() if column.ndim == 1 and name not in metrics}
        frames.append(pandas.DataFrame(settings | described | metrics | numbers | {"point": point.name}))
    return pandas.concat(frames, ignore_index=True) if frames else pandas.DataFrame(columns=[*keys, "id", "point"])


class Predictions(Mapping[str, NDArray[Any] | None]):
    """One point's predictions by item id. Each is read from the sweep's folder when it is asked for."""

    def __init__(self, sweep: Sweep, point: str) -> None:
        results = {result.point.name: result for result in results_of(sweep)}
        if not isinstance(point, str) or point not in results:
            raise UserError(
                f"{sweep.folder} has no point {point!r}; give a value from the column `point` of its results.csv, "
                f"such as {next(iter(results))!r}"
            )
        self._result: Result = results[point]
        if not self._result.finished:
            raise UserError(f"{sweep.label(self._result.point)} is not finished; run the sweep's command again")
        self._rows = {id_: row for row, id_ in enumerate(self._result.scores.ids)}

    def __getitem__(self, id_: str) -> NDArray[Any] | None:
        (output,) = self._result.predictions([self._rows[id_]])
        return None if output is None else output.copy()

    def __contains__(self, id_: object) -> bool:
        return id_ in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)
