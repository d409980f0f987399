"""What a command prints of a comparison: its findings, and one table that fits the terminal."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from noiseknob.analysis.comparison import COUNTS_OF_UNSCORED, Comparison
from noiseknob.analysis.findings import Finding
from noiseknob.reports.tables import MARKS, TextTable, filled_headings, full_table, main_metric_names, with_columns

WIDTH = 100


def _text(table: TextTable) -> str:
    return tabulate(table.cells, "keys", disable_numparse=True, stralign="right")


def _width(table: TextTable) -> int:
    return max(map(len, _text(table).splitlines()))


def _without_constant_keys(table: TextTable) -> TextTable:
    """Return the table without the key columns that are the same in all rows, unless those are all of them.

    The number of pooled seeds is always kept.
    """
    keys = table.headings[: table.key_columns]
    varying = [key for key in keys if key == "seeds" or len({row[key] for row in table.cells}) > 1] or keys
    cells = [{name: text for name, text in row.items() if name in varying or name not in keys} for row in table.cells]
    return table._replace(cells=cells, key_columns=len(varying))


def _with_short_keys(table: TextTable) -> TextTable:
    """Return the table without the group's name in each key's heading, and without the family's name in its marks."""
    keys = table.headings[: table.key_columns]
    ends = [key.rpartition(".")[2] for key in keys]
    short = {key: end for key, end in zip(keys, ends, strict=True) if (ends + table.headings).count(end) == 1}
    cells = [
        {short.get(name, name): text.partition(" for ")[0] if name == MARKS else text for name, text in row.items()}
        for row in table.cells
    ]
    return table._replace(cells=cells)


def _with_one_key_column(table: TextTable, room: int) -> TextTable:
    """Return the table with its key columns joined into one, which is wrapped to this width."""
    keys, cells = table.headings[: table.key_columns], []
    for row in table.cells:
        name = textwrap.fill(" ".join(f"{key}={row[key]}" for key in keys if row[key]), room)
        cells.append({"point": name} | {heading: text for heading, text in row.items() if heading not in keys})
    return table._replace(cells=cells, key_columns=1)


def _fitted_table(comparison: Comparison) -> TextTable:
    """Return the table of all points, with as many columns as fit in `WIDTH`. The most important are taken first."""
    table, names = _without_constant_keys(full_table(comparison)), main_metric_names(comparison)
    first = [heading for name in names[:1] for heading in (name, f"{name} interval", f"delta {name}")]
    published = [f"published {name}" for name in names if f"published {name}" in table.headings]
    counts = [count for count in comparison.counts if any(row.get(count) not in ("", "0") for row in table.cells)]
    unscored = [count for count in counts if count in COUNTS_OF_UNSCORED]
    filled = [*names[:1], *filled_headings(table)]
    in_order = [heading for heading in ["items", *first, *names[1:], *published, *unscored] if heading in filled]

    def with_only(headings: Sequence[str]) -> TextTable:
        return with_columns(table, [heading for heading in in_order if heading in headings])

    kept = [*first[::2], *unscored]
    beside_published = [heading.removeprefix("published ") for heading in published[:1]]
    important = [*kept, *beside_published, *published[:1], *names[1:3]]
    if _width(with_only(important)) > WIDTH:
        table = _with_short_keys(table)
    if _width(with_only(kept)) > WIDTH:
        values = TextTable("", [dict(list(row.items())[table.key_columns :]) for row in with_only(kept).cells], 0)
        table = _with_one_key_column(table, max(20, WIDTH - _width(values) - 2))
    for heading in [*important, *names, "items", *first, *published]:
        if _width(with_only([*kept, heading])) <= WIDTH:
            kept.append(heading)
    return with_only(kept)


def summary(comparison: Comparison, findings: Sequence[Finding]) -> str:
    """Return the experiment's title, the answers, the table and the notes."""
    table = _fitted_table(comparison)
    caption = f"{table.caption}."
    if any(heading.startswith("delta ") for heading in table.headings):
        caption += f" Each delta is the change from {comparison.baselines_text()}, with its 95% paired interval."
    title = comparison.sweeps[0].experiment.get("title")
    answers, notes = ([finding.text for finding in findings if finding.kind == kind] for kind in ("answer", "note"))
    blocks = [[title] if title else [], answers, [caption, _text(table)], notes]
    return "\n".join("\n".join(["", *lines]) for lines in blocks if lines)
