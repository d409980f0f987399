"""Builds the tables that people read, with their cells as text: for the page, the terminal and a paper."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from noiseknob.analysis.classes import ClassScores
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rivals import gaps_to_lam, rank_knobs, standing
from noiseknob.analysis.rows import Row, describe, grouped, label_text
from noiseknob.analysis.verdicts import MIN_UNITS, real_differences, short_name
from noiseknob.errors import UserError
from noiseknob.reports.csv_files import derived_columns, row_numbers
from noiseknob.stats.bootstrap import NO_INTERVAL
from noiseknob.stats.metrics import Metric

MARKS = " "  # The heading of the column that marks winners. Markdown and LaTeX show them in bold instead.
Cells = dict[str, str]  # One row, from heading to text.


class TextTable(NamedTuple):
    """A table whose cells are already formatted as text.

    Attributes:
        caption: What it shows.
        cells: Its rows.
        key_columns: How many leading columns name a row.
        metrics: The metrics that its headings may name. The first decides the winners.
        note: How to read it.
    """

    caption: str
    cells: list[Cells]
    key_columns: int
    metrics: Sequence[Metric] = ()
    note: str = ""

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.cells for heading in row))


def _judges(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(row.judge for row in comparison.rows if row.judge))


def _label_cells(comparison: Comparison, row: Row) -> Cells:
    """Return the cells that name a row. A key that its point does not use is blank."""
    cells = {}
    for key, value in row.labels.items():
        text = label_text(value)
        if key in comparison.keys and not row.point.uses(key):
            text = ""
        elif value is None and (default := row.point.value_in_effect(key)) is not None:
            text = f"{default} (default)"
        cells[key.removeprefix("schedule.")] = text
    cells |= {heading: str(value or "") for heading, value in derived_columns(comparison, row).items()}
    if len(_judges(comparison)) > 1 and any(r.judge != r.labels.get("evaluator.judge") for r in comparison.rows):
        cells["judge"] = row.judge or ""
    return cells


def _value_cells(comparison: Comparison, row: Row, digits: Mapping[str, int]) -> Cells:
    """Return the cells of a row's items, its counts, and each metric with its interval and published value."""
    numbers = row_numbers(comparison, row)
    cells = {"items": str(numbers["items"] or "unfinished")}
    for name in (metric.name for metric in comparison.shown_metrics):
        cells[name] = "" if numbers[name] is None else f"{numbers[name]:.{digits[name]}f}"
        cells[f"{name} interval"] = row.intervals.get(name, NO_INTERVAL).bounds_text(digits[name])
        if row.category is None and any(name in other.point.published for other in comparison.rows):
            cells[f"published {name}"] = str(row.point.published.get(name, ""))
    return cells | {count: "" if numbers[count] is None else str(numbers[count]) for count in comparison.counts}


def _delta_cells(comparison: Comparison, row: Row, digits: Mapping[str, int]) -> Cells:
    """Return the cells of a row's differences from its baseline. Those of a baseline are blank."""
    deltas = {} if row.baseline is row else row.deltas
    return {f"delta {m.name}": deltas.get(m.name, NO_INTERVAL).text(digits[m.name]) for m in comparison.shown_metrics}


def _own_digits(comparison: Comparison) -> dict[str, int]:
    return {metric.name: metric.digits for metric in comparison.metrics}


def _table(caption: str, comparison: Comparison, cells: Mapping[Row, Cells]) -> TextTable:
    """Return a table of these cells, with each row's labels in front."""
    labels = {row: _label_cells(comparison, row) for row in cells}
    rows = [labels[row] | own for row, own in cells.items()]
    return TextTable(caption, rows, max(map(len, labels.values())), comparison.shown_metrics)


def with_columns(table: TextTable, headings: Sequence[str]) -> TextTable:
    """Return the table with its key columns, those of these columns that it has, and its marks."""
    kept = [*table.headings[: table.key_columns], *headings, MARKS]
    return table._replace(cells=[{heading: row[heading] for heading in kept if heading in row} for row in table.cells])


def filled_headings(table: TextTable) -> list[str]:
    """Return the headings of the columns that follow the key columns, and have any text."""
    return [name for name in table.headings[table.key_columns :] if any(row.get(name) for row in table.cells)]


def _main_caption(comparison: Comparison) -> str:
    """Return the main table's caption, which names the judge and mentions published figures if there are any."""
    judges = _judges(comparison)
    caption = f"Measured with the judge {judges[0]}" if len(judges) == 1 else "Measured"
    if not (sweep := next((sweep for sweep in comparison.sweeps if any(p.published for p in sweep.points)), None)):
        return caption
    published = sweep.experiment["published"]
    same_judge = "judge" in published and not sweep.has_other_judge_than_published
    return f"{caption}, beside the {'published' if same_judge else published.get('label', 'published')} figures"


def full_table(comparison: Comparison, digits: Mapping[str, int] | None = None) -> TextTable:
    """Return a row for each point, with every column. `digits` has the decimal places of each metric."""
    digits, marked = digits or _own_digits(comparison), any(row.best for row in comparison.pooled)
    cells = {
        row: _value_cells(comparison, row, digits)
        | _delta_cells(comparison, row, digits)
        | ({MARKS: row.mark} if marked else {})
        for row in comparison.pooled
    }
    return _table(_main_caption(comparison), comparison, cells)


def _scores_table(table: TextTable) -> TextTable:
    """Return the table without differences, and with no interval but that of its first metric."""
    left_out = {f"delta {m.name}" for m in table.metrics} | {f"{m.name} interval" for m in table.metrics}
    left_out -= {f"{m.name} interval" for m in table.metrics[:1]}.intersection(filled_headings(table))
    return with_columns(table, [name for name in table.headings[table.key_columns :] if name not in left_out])


def _ranking_tables(comparison: Comparison) -> Iterator[TextTable]:
    """Yield a table of each knob's best setting, for each family that compares several knobs."""
    for family in comparison.families:
        if not (rivals := rank_knobs(family)):
            continue
        metric, gaps, rows = family[0].point.metrics[0], gaps_to_lam(rivals), []
        for rival in rivals:
            cells = {"best setting": rival.setting, f"delta {metric.name}": rival.gain.text(metric.digits)}
            if gaps:
                gap = gaps.get(rival.knob)
                cells["against the best lam"] = f"{gap.text(metric.digits)}: {standing(gap, metric)}" if gap else ""
            rows.append(cells)
        where = describe(comparison.distinguishing_labels(family))
        yield TextTable(f"Each knob's best, ranked by its gain{f', for {where}' if where else ''}", rows, 1, [metric])


def _category_tables(comparison: Comparison, categories: Sequence[Row]) -> Iterator[TextTable]:
    """Yield each category's differences from the baseline, and then its scores."""
    digits, compared = _own_digits(comparison), [row for row in categories if row.deltas]
    compared = [row for row in compared if row.baseline and row.baseline.results != row.results]
    if compared:
        real = [(metric, real_differences(compared, metric)) for metric in comparison.shown_metrics]
        cells = {}
        for row in compared:
            verdicts = ", ".join(f"{m.name} {standing(gaps[row], m)}" for m, gaps in real if row in gaps)
            deltas = _delta_cells(comparison, row, digits)
            cells[row] = {"significant": verdicts or "none", **deltas, "items": str(row.items())}
        caption = "By category: the difference from the baseline, with its 95% paired interval"
        note = (
            "Among many intervals, some exclude 0 by chance. The column “significant” corrects for that, and needs "
            f"{MIN_UNITS} independent items in a category."
        )
        yield _table(caption, comparison, cells)._replace(note=note)
    scores = {row: _value_cells(comparison, row, digits) for row in categories}
    yield _scores_table(_table("By category: the scores", comparison, scores))


def page_tables(comparison: Comparison, categories: Sequence[Row]) -> list[TextTable]:
    """Return the tables of the page: knob rankings, scores, differences and categories."""
    found, digits = [*_ranking_tables(comparison), _scores_table(full_table(comparison))], _own_digits(comparison)
    compared = [row for row in comparison.pooled if row.deltas and row.baseline is not row]
    if deltas := {row: _delta_cells(comparison, row, digits) for row in compared}:
        found.append(_table("Difference from the baseline, each with its 95% paired interval", comparison, deltas))
    return [*found, *_category_tables(comparison, categories)] if categories else found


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
            found.append(TextTable(f"{metric.name} by class, with 95% paired intervals", table, 1, [metric]))
    return found


def _paper_digits(comparison: Comparison, metric: Metric) -> int:
    """Return the decimal places for three significant digits, or more where an interval needs them to have a width.

    They are never more than the metric's own.
    """
    values = [abs(value) for row in comparison.pooled if math.isfinite(value := row.value(metric))]
    digits = max(0, 2 - math.floor(math.log10(max(values, default=0) or 1)))
    deltas = [row.deltas.get(metric.name, NO_INTERVAL) for row in comparison.pooled]
    while digits < metric.digits and any(0 < delta.high - delta.low < 2 * 10**-digits for delta in deltas):
        digits += 1
    return min(digits, metric.digits)


def paper_table(comparison: Comparison, columns: Sequence[str] | None = None) -> TextTable:
    """Return one table for a paper. Raise UserError if a column is unknown.

    `columns` are named as in `results.csv`. A difference includes its interval, and `pq_interval` is that of `pq`
    itself. The default is the first metric with its interval and difference, the other metrics, and one published.
    """
    table = full_table(comparison, {metric.name: _paper_digits(comparison, metric) for metric in comparison.metrics})
    headings = {
        heading.replace(" ", "_"): heading for heading in table.headings[table.key_columns :] if heading != MARKS
    }
    if unknown := [column for column in columns or () if column not in headings]:
        raise UserError(f"--columns {unknown[0]} is not in the table; choose among {', '.join(headings)}")
    chosen = [headings[column] for column in columns or ()]
    if not chosen and (names := main_metric_names(comparison)):
        first, filled = names[0], filled_headings(table)
        published = [heading for heading in filled if heading.startswith("published ")]
        wanted = [first, f"{first} interval", f"delta {first}", *names[1:], *published[:1]]
        chosen = [heading for heading in wanted if heading in filled or heading == first]
    sentences = [table.caption]
    for group, name in (("model", "Model"), ("dataset", "Data")):
        if len(choices := {row.point.choices[group] for row in comparison.pooled}) == 1:
            sentences.append(f"{name}: {choices.pop()}")
    if any(heading.startswith("delta ") for heading in chosen):
        sentences.append(f"Differences are paired, and the baseline is {comparison.baselines_text()}")
    if any(heading.startswith("delta ") or heading.endswith(" interval") for heading in chosen):
        sentences.append("In brackets are 95% confidence intervals")
    return with_columns(table, chosen)._replace(caption=". ".join(sentences))


def main_metric_names(comparison: Comparison) -> list[str]:
    """Return the names of the first metric, and of the others that are not derived from the rest."""
    derived = {name for row in comparison.rows for name in row.point.task.derived_metrics}
    return [m.name for number, m in enumerate(comparison.shown_metrics) if number == 0 or m.name not in derived]
