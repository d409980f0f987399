"""Formats a comparison as results.csv, and as tables for the terminal, the page, Markdown and LaTeX."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import Row, describe
from noiseknob.analysis.verdicts import ranking
from noiseknob.errors import UserError
from noiseknob.stats.bootstrap import NO_INTERVAL

MARKS = " "  # The heading of the column that marks winners. On paper they are bold instead.
_LATEX_WORDS = {"lam": r"$\lambda$", "delta": r"$\Delta$", "miou": "mIoU"}
_LATEX_WORDS |= {name: name.upper() for name in ("pq", "sq", "rq", "kid", "fd")}


class TextTable(NamedTuple):
    caption: str
    cells: list[dict[str, str]]  # A dict for each row, from heading to text.
    key_columns: int  # How many leading columns name a row.

    def text(self) -> str:
        return tabulate(self.cells, "keys", disable_numparse=True, stralign="right")

    def markdown(self) -> str:
        headings = [_worded(heading, {"lam": "λ", "delta": "Δ"}, _markdown) for heading in self._headings()]
        body = tabulate(self._body(_markdown, "**%s**"), headings, "pipe", disable_numparse=True, stralign="right")
        return f"{_markdown(self._paper_caption())}:\n\n{body}\n"

    def latex(self) -> str:
        """A `tabular` for booktabs."""
        headings = [_worded(heading, _LATEX_WORDS, _latex) for heading in self._headings()]
        head, *body = (" & ".join(row) + r" \\" for row in [headings, *self._body(_latex, r"\textbf{%s}")])
        alignment = "l" * self.key_columns + "r" * (len(headings) - self.key_columns)
        begin = [f"% {' '.join(self._paper_caption().split())}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
        return "\n".join([*begin, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

    def _headings(self) -> list[str]:
        return [heading for heading in self.cells[0] if heading != MARKS]

    def _paper_caption(self) -> str:
        marks = {row.get(MARKS) for row in self.cells} - {None, ""}
        among = "" if marks == {"* best"} else " among the rows that share its baseline"
        return f"{self.caption}; bold: best beyond chance{among}" if marks else self.caption

    def _body(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        def cell(row: dict[str, str], heading: str) -> str:
            text = escape(row.get(heading, ""))
            return bold % text if text and row.get(MARKS) else text

        return [[cell(row, heading) for heading in self._headings()] for row in self.cells]


def _worded(heading: str, symbols: dict[str, str], escape: Callable[[str], str]) -> str:
    return " ".join(symbols.get(word) or escape(word) for word in heading.split())


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", " ".join(text.split()))


def _latex(text: str) -> str:
    rules = LATEX_ESCAPE_RULES | {"|": r"\textbar{}"}
    text = "".join(rules.get(letter, letter) for letter in " ".join(text.split()))
    text = re.sub(r"(?<![^\s\[])-(?=\d)", "$-$", text)  # A minus sign, not a hyphen.
    return f"{{}}{text}" if text.startswith(("[", "*")) else text  # After \\, these would be its options.


def record(comparison: Comparison, row: Row) -> dict[str, Any]:
    """A row's numbers under their public names. None where there is none."""
    cells: dict[str, Any] = {"items": row.items() if row.finished else None}
    cells |= {metric.name: row.value(metric) for metric in comparison.metrics}
    for count in comparison.counts:
        applies = count in row.point.counts or not any(count in other.point.counts for other in comparison.rows)
        cells[count] = row.total(count) if row.finished and (applies or count == "missing") else None
    for metric in comparison.metrics:
        cells |= row.deltas.get(metric.name, NO_INTERVAL).cells(metric.name)
    return {key: None if isinstance(value, float) and math.isnan(value) else value for key, value in cells.items()}


def _implied(comparison: Comparison, row: Row) -> dict[str, Any]:
    """What differs between rows without being a key."""
    dtypes = {other.dtype for other in comparison.rows if other.finished}
    cells: dict[str, Any] = {"passes": row.point.passes} if comparison.passes_vary else {}
    return cells | ({"dtype": row.dtype} if len(dtypes) > 1 else {})


def _inert(value: Any) -> Any:
    """Spreadsheets run a cell that opens with one of these."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def csv_text(comparison: Comparison, rows: Sequence[Row]) -> str:
    records = []
    for row in rows:
        judges = {"judge": row.point.judge, "served_by": row.served_by}
        cells = row.labels | _implied(comparison, row) | record(comparison, row)
        cells |= {column: name for column, name in judges.items() if name}
        if row.category is None:
            cells |= {f"published_{name}": value for name, value in row.point.published.items()}
            cells["point"] = row.point.name
        records.append({_inert(key): _inert(value) for key, value in cells.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for cells in records for key in cells)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _labels(comparison: Comparison, row: Row) -> dict[str, str]:
    labels = {key.removeprefix("schedule."): value for key, value in row.labels.items()} | _implied(comparison, row)
    if any(other.point.judge for other in comparison.rows):
        labels["judge"] = row.judge or ""
    return {heading: str(value) for heading, value in labels.items()}


def _values(comparison: Comparison, row: Row) -> dict[str, str]:
    numbers = record(comparison, row)
    cells = {"items": str(numbers["items"] or "unfinished")}
    for metric in comparison.metrics:
        cells[metric.name] = "" if numbers[metric.name] is None else f"{numbers[metric.name]:.{metric.digits}f}"
        if row.category is None and any(metric.name in other.point.published for other in comparison.rows):
            cells[f"published {metric.name}"] = str(row.point.published.get(metric.name, ""))
    return cells | {count: "" if numbers[count] is None else str(numbers[count]) for count in comparison.counts}


def _deltas(comparison: Comparison, row: Row) -> dict[str, str]:
    return {f"delta {m.name}": row.deltas.get(m.name, NO_INTERVAL).text(m.digits) for m in comparison.metrics}


def _table(caption: str, comparison: Comparison, cells: dict[Row, dict[str, str]]) -> TextTable:
    labels = {row: _labels(comparison, row) for row in cells}
    return TextTable(caption, [labels[row] | own for row, own in cells.items()], max(map(len, labels.values())))


def _rankings(comparison: Comparison) -> list[TextTable]:
    found = []
    for family in comparison.families:
        if rivals := ranking(family):
            metric, where = family[0].point.metrics[0], describe(comparison.shared_by(family))
            cells = [
                {
                    "knob": rival.knob,
                    "best setting": rival.setting,
                    f"delta {metric.name}": rival.gain.text(metric.digits),
                }
                for rival in rivals
            ]
            found.append(TextTable(f"Each knob's best, ranked by its gain{where and f', for {where}'}", cells, 1))
    return found


def _measured(comparison: Comparison) -> str:
    published = [sweep.experiment["published"] for sweep in comparison.sweeps if any(p.published for p in sweep.points)]
    return "Measured" + (f", beside the {published[0].get('label', 'published')} figures" if published else "")


def tables(comparison: Comparison, categories: Sequence[Row]) -> list[TextTable]:
    rows = comparison.pooled
    marked = any(row.best for row in rows)
    values = {row: _values(comparison, row) | ({MARKS: row.mark} if marked else {}) for row in rows}
    found = [*_rankings(comparison), _table(_measured(comparison), comparison, values)]
    if deltas := {row: _deltas(comparison, row) for row in rows if row.deltas and row.baseline is not row}:
        found.append(_table("Difference from the baseline, each with its 95% paired interval", comparison, deltas))
    if categories:
        found.append(_table("By category", comparison, {row: _values(comparison, row) for row in categories}))
    return found


def _paper_table(comparison: Comparison, columns: Sequence[str] | None) -> TextTable:
    """`columns` have the names of results.csv. A difference comes with its interval."""
    every = {row: _values(comparison, row) | _deltas(comparison, row) for row in comparison.pooled}
    headings = {heading.replace(" ", "_"): heading for heading in every[comparison.pooled[0]]}
    if unknown := [column for column in columns or () if column not in headings]:
        raise UserError(f"--columns {unknown[0]} is not in the table; choose among {', '.join(headings)}")
    names = [metric.name for metric in comparison.metrics]
    usual = [*names, *(f"published_{name}" for name in names)]
    if any(row.deltas for row in every):
        usual.append(f"delta_{names[0]}")
    chosen = [headings[column] for column in columns or usual if column in headings]

    def cells(row: Row) -> dict[str, str]:
        against_itself = dict.fromkeys(_deltas(comparison, row), "") if row.baseline is row else {}
        return {heading: (every[row] | against_itself)[heading] for heading in chosen} | {MARKS: row.mark}

    baseline = comparison.baselines_text()
    caption = _measured(comparison) + (f"; differences from {baseline}, with 95% paired intervals" if baseline else "")
    return _table(caption, comparison, {row: cells(row) for row in every})


def markdown(comparison: Comparison, columns: Sequence[str] | None = None) -> str:
    return _paper_table(comparison, columns).markdown()


def latex(comparison: Comparison, columns: Sequence[str] | None = None) -> str:
    return _paper_table(comparison, columns).latex()
