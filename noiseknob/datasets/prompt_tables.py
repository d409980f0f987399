"""Prompts in a table, as spreadsheets, pandas and benchmarks write it."""

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from noiseknob.errors import UserError

MAX_PROMPT_LENGTH = 10_000
PROMPT_COLUMNS = ("prompts", "prompt", "caption", "text")
_CATEGORY_COLUMNS = ("category", "tag")
_HEADER_ROWS = 20  # How far down a table its header may stand.

Rows = list[tuple[int, list[str]]]  # The line on which each ends, and its cells.


class Entry(NamedTuple):
    place: str  # For messages: the file, and where in it.
    prompt: str
    category: str = ""


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    column: str


def category_of(fields: Mapping[str, Any]) -> str:
    return next((str(fields[name]) for name in _CATEGORY_COLUMNS if fields.get(name) is not None), "")


def _header(path: Path, lines: list[str]) -> _Header:
    """The first row that names a prompt column, unless that is a title above a wider one."""
    headers = []
    for number, line in enumerate(lines[:_HEADER_ROWS], start=1):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            cells = next(csv.reader([line[:MAX_PROMPT_LENGTH]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            known = PROMPT_COLUMNS if number == 1 else PROMPT_COLUMNS[:-1]  # Further down, "Text" is a category.
            if column := next((name for name in known if name in names), None):
                headers.append(_Header(number, delimiter, names, column))
    if not headers:
        raise UserError(
            f"{path} has no column headed Prompts; add that header, or save one prompt on each line as .txt"
        )
    header = max(headers, key=lambda found: sum(map(bool, found.names)) > 1)
    if header.names.count(header.column) > 1:
        raise UserError(f"{path} has two columns headed {header.column}; keep one")
    return header


def _rows(path: Path, lines: list[str], header: _Header, quoted: bool = True) -> Rows:
    reader = csv.reader(
        lines[header.line :],
        delimiter=header.delimiter,
        quotechar='"' if quoted else None,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        return [(header.line + reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        cause = f"{error}; check the quotes there"
        if "limit" in str(error):
            cause = f"a cell is over the limit of {MAX_PROMPT_LENGTH:,} characters; cut it, or check the quotes above"
        raise UserError(f"{path}, line {header.line + reader.line_num}: {cause}") from error


def _tab_rows(path: Path, lines: list[str], header: _Header, notes: list[str]) -> Rows:
    """Spreadsheets put cells in quotes, and benchmarks do not. One of the two holds for the whole file."""
    literal = _rows(path, lines, header, quoted=False)
    with_quotes = [cell for _, cells in literal for cell in cells if '"' in cell]
    opened = [cell for cell in with_quotes if cell.startswith('"')]
    if not opened:
        return literal
    if '"' in lines[header.line - 1] or any('""' in cell.strip()[1:-1] for cell in opened):
        return _rows(path, lines, header)
    try:
        quoted = _rows(path, lines, header)
    except UserError:
        return literal
    long_cells = [(line, cell) for line, cells in quoted for cell in cells if "\n" in cell]
    if any("\t" in cell for _, cell in long_cells):  # A quote has swallowed whole rows.
        return literal
    if long_cells and len(header.names) == 1:
        line, cell = long_cells[0]
        raise UserError(
            f"{path}, lines {line - cell.count(chr(10))} to {line}, are in quotes and could be one prompt or several; "
            "name the file .csv for one, or for several delete the header and name it .txt"
        )
    fits = all(len(cells) <= len(header.names) for _, cells in literal)
    if fits and not long_cells and len(opened) < len(with_quotes):  # Its writer left quotes bare elsewhere.
        return literal
    notes.append(f"In {path.name}, quotes around a whole cell were taken off, as a spreadsheet adds them.")
    return quoted


def table_entries(path: Path, text: str, notes: list[str]) -> Iterator[Entry]:
    lines = list(io.StringIO(text, newline=None))
    header = _header(path, lines)
    rows = _tab_rows(path, lines, header, notes) if header.delimiter == "\t" else _rows(path, lines, header)
    for line, cells in rows:
        place, row = f"{path}, line {line},", dict(zip(header.names, cells, strict=False))
        if any(cell.strip() for cell in cells[len(header.names) :]):
            raise UserError(f"{place} has more cells than the header; put the prompt in quotes")
        if [cell.strip().lower() for cell in cells] == header.names:  # Two exports, one after the other.
            continue
        if any(cell.strip() for cell in cells) and not row.get(header.column, "").strip():
            raise UserError(f"{place} has no prompt; fill it in, or delete the line")
        yield Entry(place, row.get(header.column, ""), category_of(row))
