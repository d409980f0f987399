"""A comparison as tables: results.csv, and text for the terminal, Markdown, LaTeX and HTML."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from noiseknob.reports.compare import Comparison, Row
from noiseknob.stats.bootstrap import NO_INTERVAL


class Table(NamedTuple):
    caption: str
    cells: list[dict[str, str]]  # A dict for each row, from heading to text.

    def text(self, style: str = "simple") -> str:
        cells = self.cells
        if style == "pipe":
            cells = [{_markdown(key): _markdown(value) for key, value in row.items()} for row in cells]
        return tabulate(cells, "keys", style, disable_numparse=True, stralign="right")


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", text)


def record(comparison: Comparison, row: Row) -> dict[str, Any]:
    """A row's numbers under their public names. None where there is none."""
    cells: dict[str, Any] = {"items": row.items() if row.finished else None}
    cells |= {metric.name: row.value(metric) for metric in comparison.metrics}
    for count in comparison.counts:
        cells[count] = row.total(count) if row.finished and count in (*row.point.counts, "missing") else None
    for metric in comparison.metrics:
        cells |= row.deltas.get(metric.name, NO_INTERVAL).cells(metric.name)
    return {key: None if isinstance(value, float) and math.isnan(value) else value for key, value in cells.items()}


def _inert(value: Any) -> Any:
    """Spreadsheets run a cell that opens with one of these."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def csv_text(comparison: Comparison, rows: Sequence[Row]) -> str:
    records = []
    for row in rows:
        cells = row.labels | record(comparison, row) | ({"judge": row.point.judge} if row.point.judge else {})
        if row.category is None:
            cells |= {f"published_{name}": value for name, value in row.point.published.items()}
            cells["point"] = row.point.name
        records.append({_inert(key): _inert(value) for key, value in cells.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for cells in records for key in cells)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _labels(row: Row) -> dict[str, str]:
    labels = {key.removeprefix("schedule."): str(value) for key, value in row.labels.items()}
    return labels | ({"judge": row.point.judge} if row.point.judge else {})


def _values(comparison: Comparison, row: Row) -> dict[str, str]:
    numbers, cells = record(comparison, row), _labels(row)
    cells["items"] = str(numbers["items"] or "unfinished")
    for metric in comparison.metrics:
        cells[metric.name] = "" if numbers[metric.name] is None else f"{numbers[metric.name]:.{metric.digits}f}"
        if row.category is None and any(metric.name in other.point.published for other in comparison.rows):
            cells[f"published {metric.name}"] = str(row.point.published.get(metric.name, ""))
    cells |= {count: "" if numbers[count] is None else str(numbers[count]) for count in comparison.counts}
    if row.category is None and any(other.best for other in comparison.pooled):
        cells[" "] = "* best" * row.best
    return cells


def _deltas(comparison: Comparison, row: Row) -> dict[str, str]:
    deltas = {f"delta {m.name}": row.deltas.get(m.name, NO_INTERVAL).text(m.digits) for m in comparison.metrics}
    return _labels(row) | deltas


def tables(comparison: Comparison, categories: Sequence[Row]) -> list[Table]:
    published = [sweep.experiment["published"] for sweep in comparison.sweeps if any(p.published for p in sweep.points)]
    caption = "Measured" + (f", beside the {published[0].get('label', 'published')} figures" if published else "")
    found = [Table(caption, [_values(comparison, row) for row in comparison.pooled])]
    if differences := [_deltas(comparison, row) for row in comparison.pooled if row.deltas and row.baseline is not row]:
        found.append(Table("Difference from the baseline, with 95% paired bootstrap intervals", differences))
    if categories:
        found.append(Table("By category", [_values(comparison, row) for row in categories]))
    return found
