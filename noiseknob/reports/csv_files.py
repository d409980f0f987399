"""Formats a comparison as results.csv, categories.csv and classes.csv, at full precision."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from noiseknob.analysis.classes import ClassScores
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row
from noiseknob.stats.bootstrap import NO_INTERVAL, Interval
from noiseknob.stats.metrics import Metric


def row_numbers(comparison: Comparison, row: Row) -> dict[str, Any]:
    """Return a row's items, metrics, counts, intervals and differences, named as in `results.csv`. None is no value."""
    cells: dict[str, Any] = {"items": row.items() if row.finished else None}
    cells |= {metric.name: row.value(metric) for metric in comparison.metrics}
    for count in comparison.counts:
        applies = count in row.point.counts or not any(count in other.point.counts for other in comparison.rows)
        cells[count] = row.total(count) if row.finished and (applies or count == "missing") else None
    return _without_nan(cells | _interval_cells(comparison.metrics, row.intervals, row.deltas))


def _interval_cells(
    metrics: Sequence[Metric], intervals: Mapping[str, Interval], deltas: Mapping[str, Interval]
) -> dict[str, float]:
    """Return the bounds of each metric, and then each one's difference with its bounds."""
    cells: dict[str, float] = {}
    for metric in metrics:
        own = intervals.get(metric.name, NO_INTERVAL)
        cells |= {f"{metric.name}_low": own.low, f"{metric.name}_high": own.high}
    for metric in metrics:
        cells |= deltas.get(metric.name, NO_INTERVAL).cells(metric.name)
    return cells


def _without_nan(cells: Mapping[str, Any]) -> dict[str, Any]:
    return {key: None if isinstance(value, float) and math.isnan(value) else value for key, value in cells.items()}


def derived_columns(comparison: Comparison, row: Row) -> dict[str, Any]:
    """Return the row's `passes` and `dtype`, each only if it differs between rows. Neither is a config key."""
    cells: dict[str, Any] = {}
    if comparison.passes_vary:
        cells["passes"] = row.point.passes
    if len({other.dtype for other in comparison.rows if other.finished}) > 1:
        cells["dtype"] = row.dtype
    return cells


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before a string that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def csv_text(comparison: Comparison, rows: Sequence[Row]) -> str:
    """Return these rows in the format of `results.csv`."""
    records = []
    for row in rows:
        judges = {"judge": row.point.judge, "served_by": row.served_by}
        cells = row.labels | derived_columns(comparison, row) | row_numbers(comparison, row)
        cells |= {column: name for column, name in judges.items() if name}
        if row.category is None:
            cells |= {f"published_{name}": value for name, value in row.point.published.items()}
            cells["point"] = row.point.name
        records.append(cells)
    return _as_csv(records)


def classes_csv(scores: Sequence[ClassScores]) -> str:
    """Return these scores in the format of `classes.csv`, whose columns are named as in `results.csv`."""
    records = []
    for row, id_, name, intervals, deltas in scores:
        metrics = row.point.class_metrics
        values = {metric.name: intervals.get(metric.name, NO_INTERVAL).value for metric in metrics}
        cells = {"class": name, "class_id": id_} | row.labels | values | _interval_cells(metrics, intervals, deltas)
        records.append(_without_nan(cells) | {"point": row.point.name})
    return _as_csv(records)


def _as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    records = [{_escape_formula(key): _escape_formula(value) for key, value in cells.items()} for cells in records]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for cells in records for key in cells)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()
