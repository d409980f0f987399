"""Formats a comparison as results.csv, and as tables for the terminal, the page, Markdown and LaTeX."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

from noiseknob.analysis.classes import ClassScores
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, describe, grouped
from noiseknob.analysis.verdicts import CHOSEN, rank_knobs, short_name
from noiseknob.errors import UserError
from noiseknob.stats.bootstrap import NO_INTERVAL, Interval
from noiseknob.stats.metrics import Metric

MARKS = " "  # The heading of the column that marks winners. Markdown and LaTeX show them in bold instead.
_LATEX_WORDS = {"lam": r"$\lambda$", "delta": r"$\Delta$", "miou": "mIoU"}
_LATEX_WORDS |= {name: name.upper() for name in ("pq", "sq", "rq", "kid", "fd")}


class TextTable(NamedTuple):
    """A table whose cells are already formatted as text."""

    caption: str
    cells: list[dict[str, str]]  # A dict for each row, from heading to text.
    key_columns: int  # How many leading columns name a row.

    def text(self) -> str:
        """Return the table for a terminal, without its caption."""
        return tabulate(self.cells, "keys", disable_numparse=True, stralign="right")

    def markdown(self) -> str:
        """Return the caption and the table as Markdown, with winners in bold."""
        headings = [
            _with_symbols(heading, {"lam": "λ", "delta": "Δ"}, _escape_markdown) for heading in self._headings()
        ]
        body = tabulate(
            self._body(_escape_markdown, "**%s**"), headings, "pipe", disable_numparse=True, stralign="right"
        )
        return f"{_escape_markdown(self._paper_caption())}:\n\n{body}\n"

    def latex(self) -> str:
        """Return the table as a booktabs `tabular`, with winners in bold and the caption as a comment."""
        headings = [_with_symbols(heading, _LATEX_WORDS, _escape_latex) for heading in self._headings()]
        head, *body = (" & ".join(row) + r" \\" for row in [headings, *self._body(_escape_latex, r"\textbf{%s}")])
        alignment = "l" * self.key_columns + "r" * (len(headings) - self.key_columns)
        begin = [f"% {' '.join(self._paper_caption().split())}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
        return "\n".join([*begin, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

    def _headings(self) -> list[str]:
        """Return the column headings, without the column of marks."""
        return [heading for heading in self.cells[0] if heading != MARKS]

    def _paper_caption(self) -> str:
        """Return the caption, with what bold means if any row is a winner."""
        marks = {row.get(MARKS) for row in self.cells} - {None, ""}
        if marks == {CHOSEN}:
            return f"{self.caption}; bold: chosen on other items"
        among = "" if marks == {"* best"} else " among the rows that share its baseline"
        return f"{self.caption}; bold: best beyond chance{among}" if marks else self.caption

    def _body(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """Return the escaped cells of each row. A winner's are put into the `%` format `bold`."""

        def cell(row: dict[str, str], heading: str) -> str:
            text = escape(row.get(heading, ""))
            return bold % text if text and row.get(MARKS) else text

        return [[cell(row, heading) for heading in self._headings()] for row in self.cells]


def _with_symbols(heading: str, symbols: dict[str, str], escape: Callable[[str], str]) -> str:
    """Return the heading with each word replaced by its symbol, or else escaped."""
    return " ".join(symbols.get(word) or escape(word) for word in heading.split())


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    rules = LATEX_ESCAPE_RULES | {"|": r"\textbar{}"}
    text = "".join(rules.get(letter, letter) for letter in " ".join(text.split()))
    text = re.sub(r"(?<![^\s\[])-(?=\d)", "$-$", text)  # A minus sign, not a hyphen.
    return f"{{}}{text}" if text.startswith(("[", "*")) else text  # LaTeX reads these as options of \\.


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


def _derived_columns(comparison: Comparison, row: Row) -> dict[str, Any]:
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
        cells = row.labels | _derived_columns(comparison, row) | row_numbers(comparison, row)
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


def _label_cells(comparison: Comparison, row: Row) -> dict[str, str]:
    """Return the cells that name a row, by heading."""
    labels = {key.removeprefix("schedule."): value for key, value in row.labels.items()} | _derived_columns(
        comparison, row
    )
    if any(other.point.judge for other in comparison.rows):
        labels["judge"] = row.judge or ""
    return {heading: str(value) for heading, value in labels.items()}


def _value_cells(comparison: Comparison, row: Row, with_interval: Sequence[Metric]) -> dict[str, str]:
    """Return the cells of a row's items, metrics, published values and counts, by heading.

    Each metric in `with_interval` is followed by its own interval.
    """
    numbers = row_numbers(comparison, row)
    cells = {"items": str(numbers["items"] or "unfinished")}
    for metric in comparison.shown_metrics:
        cells[metric.name] = "" if numbers[metric.name] is None else f"{numbers[metric.name]:.{metric.digits}f}"
        if metric in with_interval:
            cells[f"{metric.name} interval"] = row.intervals.get(metric.name, NO_INTERVAL).bounds_text(metric.digits)
        if row.category is None and any(metric.name in other.point.published for other in comparison.rows):
            cells[f"published {metric.name}"] = str(row.point.published.get(metric.name, ""))
    return cells | {count: "" if numbers[count] is None else str(numbers[count]) for count in comparison.counts}


def _first_metric_with_interval(comparison: Comparison) -> list[Metric]:
    """Return a list of the first metric, or an empty one if no row has an interval for it."""
    intervals = (row.intervals.get(m.name, NO_INTERVAL) for m in comparison.metrics[:1] for row in comparison.pooled)
    return [] if all(math.isnan(interval.low) for interval in intervals) else comparison.metrics[:1]


def _delta_cells(comparison: Comparison, row: Row) -> dict[str, str]:
    """Return the cells of a row's differences from its baseline, by heading."""
    return {f"delta {m.name}": row.deltas.get(m.name, NO_INTERVAL).text(m.digits) for m in comparison.shown_metrics}


def _table(caption: str, comparison: Comparison, cells: dict[Row, dict[str, str]]) -> TextTable:
    """Return a table of these cells, with each row's labels in front."""
    labels = {row: _label_cells(comparison, row) for row in cells}
    return TextTable(caption, [labels[row] | own for row, own in cells.items()], max(map(len, labels.values())))


def _ranking_tables(comparison: Comparison) -> list[TextTable]:
    """Return a table of each knob's best setting, for each family that compares several knobs."""
    found = []
    for family in comparison.families:
        if rivals := rank_knobs(family):
            metric, where = family[0].point.metrics[0], describe(comparison.distinguishing_labels(family))
            cells = [
                {
                    "knob": rival.knob,
                    "best setting": rival.setting,
                    f"delta {metric.name}": rival.gain.text(metric.digits),
                }
                for rival in rivals
            ]
            scope = f", for {where}" if where else ""
            found.append(TextTable(f"Each knob's best, ranked by its gain{scope}", cells, 1))
    return found


def _main_caption(comparison: Comparison) -> str:
    """Return the main table's caption, which mentions published figures if there are any."""
    if not (sweep := next((sweep for sweep in comparison.sweeps if any(p.published for p in sweep.points)), None)):
        return "Measured"
    published = sweep.experiment["published"]
    same_judge = "judge" in published and not sweep.has_other_judge_than_published
    return f"Measured, beside the {'published' if same_judge else published.get('label', 'published')} figures"


def tables(comparison: Comparison, categories: Sequence[Row]) -> list[TextTable]:
    """Return the tables for the terminal and the page: knob rankings, values, differences and categories."""
    rows, first = comparison.pooled, _first_metric_with_interval(comparison)
    marked = any(row.best for row in rows)
    values = {row: _value_cells(comparison, row, first) | ({MARKS: row.mark} if marked else {}) for row in rows}
    found = [*_ranking_tables(comparison), _table(_main_caption(comparison), comparison, values)]
    if deltas := {row: _delta_cells(comparison, row) for row in rows if row.deltas and row.baseline is not row}:
        found.append(_table("Difference from the baseline, each with its 95% paired interval", comparison, deltas))
    if categories:
        by_category = {row: _value_cells(comparison, row, first) for row in categories}
        found.append(_table("By category", comparison, by_category))
    return found


def class_tables(scores: Sequence[ClassScores]) -> list[TextTable]:
    """Return a table with a row for each class that occurs, and each point's first metric with its difference."""
    found = []
    for same_classes in grouped(scores, lambda entry: entry.row.point.classes):
        rows = list(dict.fromkeys(entry.row for entry in same_classes))
        metric, names = rows[0].point.class_metrics[0], {row: short_name(row, rows) for row in rows}
        table = []
        for entries in grouped(same_classes, lambda entry: entry.id):
            cells = {}
            for entry in entries:
                value = entry.intervals.get(metric.name, NO_INTERVAL).value
                cells[names[entry.row]] = "" if math.isnan(value) else f"{value:.{metric.digits}f}"
                if entry.row.deltas and entry.row.baseline is not entry.row:
                    cells[f"delta {names[entry.row]}"] = entry.deltas.get(metric.name, NO_INTERVAL).text(metric.digits)
            if any(cells.values()):
                table.append({"class": entries[0].name} | cells)
        if table:
            found.append(TextTable(f"{metric.name} by class, with 95% paired intervals", table, 1))
    return found


def _paper_table(comparison: Comparison, columns: Sequence[str] | None) -> TextTable:
    """Return one table for a paper. Raise UserError if a column is unknown.

    `columns` are named as in `results.csv`. A difference includes its interval, and `pq_interval` is that of `pq`
    itself. The default is every metric, its published values, and the first metric's interval and difference.
    """
    all_cells = {
        row: _value_cells(comparison, row, comparison.metrics) | _delta_cells(comparison, row)
        for row in comparison.pooled
    }
    headings = {heading.replace(" ", "_"): heading for heading in all_cells[comparison.pooled[0]]}
    if unknown := [column for column in columns or () if column not in headings]:
        raise UserError(f"--columns {unknown[0]} is not in the table; choose among {', '.join(headings)}")
    names = [metric.name for metric in comparison.metrics]
    interval = [f"{metric.name}_interval" for metric in _first_metric_with_interval(comparison)]
    default_columns = [*names[:1], *interval, *names[1:], *(f"published_{name}" for name in names)]
    if has_deltas := any(row.deltas for row in all_cells):
        default_columns.append(f"delta_{names[0]}")
    chosen = [headings[column] for column in columns or default_columns if column in headings]

    def cells(row: Row) -> dict[str, str]:
        row_cells = all_cells[row]
        if row.baseline is row:  # A baseline's difference from itself is left blank.
            row_cells = row_cells | dict.fromkeys(_delta_cells(comparison, row), "")
        return {heading: row_cells[heading] for heading in chosen} | {MARKS: row.mark}

    caption = _main_caption(comparison)
    if any(heading.endswith(" interval") for heading in chosen):
        caption += ", with 95% intervals"
    if has_deltas:
        caption += f"; differences from {comparison.baselines_text()}, with 95% paired intervals"
    return _table(caption, comparison, {row: cells(row) for row in all_cells})


def markdown(comparison: Comparison, columns: Sequence[str] | None = None) -> str:
    """Return the table for a paper as Markdown. `columns` are named as in `results.csv`."""
    return _paper_table(comparison, columns).markdown()


def latex(comparison: Comparison, columns: Sequence[str] | None = None) -> str:
    """Return the table for a paper as LaTeX. `columns` are named as in `results.csv`."""
    return _paper_table(comparison, columns).latex()
