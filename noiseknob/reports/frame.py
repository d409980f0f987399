"""results.csv as a DataFrame."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from noiseknob.files import read_text
from noiseknob.reports.compare import Comparison
from noiseknob.reports.tables import csv_text
from noiseknob.sweeps.sweep import Sweep

if TYPE_CHECKING:
    from pandas import DataFrame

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
