"""Prompts as a data set, from text, CSV, TSV or JSON files. An item is one image of one prompt."""

import csv
import heapq
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from noiseknob.datasets.listing import Listing
from noiseknob.datasets.selection import MAX_ITEMS
from noiseknob.errors import UserError
from noiseknob.files import read_text

MAX_PROMPT_LENGTH = 10_000
PROMPT_COLUMNS = ("prompts", "prompt", "caption", "text")
_CATEGORY_COLUMNS = ("category", "tag")
_HEADER_ROWS = 20  # How far down a table its header may stand.

Rows = list[tuple[int, list[str]]]  # For each row, the number of the line on which it ends, and its cells.


class Entry(NamedTuple):
    """One prompt as it was read from a file."""

    place: str  # For messages: the file, and where in it.
    prompt: str
    category: str = ""


class _Header(NamedTuple):
    """A table's header row: its line number, the delimiter, the lower-case column names, and the prompt column."""

    line: int
    delimiter: str
    names: list[str]
    column: str


def category_of(fields: Mapping[str, Any]) -> str:
    """Return the category that a row or JSON object names, or "" if it has none."""
    return next((str(fields[name]) for name in _CATEGORY_COLUMNS if fields.get(name) is not None), "")


def _find_header(path: Path, lines: list[str]) -> _Header:
    """Return the first row that names a prompt column. A row with one cell may be a title, so a wider row wins."""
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


def _parse_rows(path: Path, lines: list[str], header: _Header, quoted: bool = True) -> Rows:
    """Return the rows below the header. With `quoted=False`, quotes are ordinary characters."""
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


def _parse_tab_rows(path: Path, lines: list[str], header: _Header, notes: list[str]) -> Rows:
    """Return the rows of a tab-separated table, after deciding for the whole file whether its cells are quoted.

    Spreadsheets put cells in quotes, and benchmark files do not.
    """
    literal = _parse_rows(path, lines, header, quoted=False)
    with_quotes = [cell for _, cells in literal for cell in cells if '"' in cell]
    opening_quotes = [cell for cell in with_quotes if cell.startswith('"')]
    if not opening_quotes:
        return literal
    if '"' in lines[header.line - 1] or any('""' in cell.strip()[1:-1] for cell in opening_quotes):
        return _parse_rows(path, lines, header)
    try:
        quoted = _parse_rows(path, lines, header)
    except UserError:
        return literal
    multiline_cells = [(line, cell) for line, cells in quoted for cell in cells if "\n" in cell]
    if any("\t" in cell for _, cell in multiline_cells):  # A quote has swallowed whole rows.
        return literal
    if multiline_cells and len(header.names) == 1:
        line, cell = multiline_cells[0]
        raise UserError(
            f"{path}, lines {line - cell.count(chr(10))} to {line}, are in quotes and could be one prompt or several; "
            "name the file .csv for one, or for several delete the header and name it .txt"
        )
    fits = all(len(cells) <= len(header.names) for _, cells in literal)
    if fits and not multiline_cells and len(opening_quotes) < len(with_quotes):  # Other cells have unescaped quotes.
        return literal
    notes.append(f"In {path.name}, quotes around a whole cell were taken off, as a spreadsheet adds them.")
    return quoted


def _table_entries(path: Path, text: str, notes: list[str]) -> Iterator[Entry]:
    """Yield the prompts of a CSV or TSV file."""
    lines = list(io.StringIO(text, newline=None))
    header = _find_header(path, lines)
    rows = _parse_tab_rows(path, lines, header, notes) if header.delimiter == "\t" else _parse_rows(path, lines, header)
    for line, cells in rows:
        place, row = f"{path}, line {line},", dict(zip(header.names, cells, strict=False))
        if any(cell.strip() for cell in cells[len(header.names) :]):
            raise UserError(f"{place} has more cells than the header; put the prompt in quotes")
        if [cell.strip().lower() for cell in cells] == header.names:  # Two exports, one after the other.
            continue
        if any(cell.strip() for cell in cells) and not row.get(header.column, "").strip():
            raise UserError(f"{place} has no prompt; fill it in, or delete the line")
        yield Entry(place, row.get(header.column, ""), category_of(row))


_FENCE = re.compile(r"\s*(```+|~~~+)\w*\s*")
_NOT_PROMPTS = ("readme", "license", "licence")


def _read_without_fences(path: Path, notes: list[str]) -> str:
    """Return a file's text. If it was copied from Markdown, only what its code fences enclose is kept.

    Dropped lines become empty, so that every line keeps its number.
    """
    text = read_text(path)
    if "```" not in text and "~~~" not in text:
        return text
    lines, fences, in_cell = list(io.StringIO(text, newline=None)), [], False
    for number, line in enumerate(lines):
        if _FENCE.fullmatch(line) and not in_cell:
            fences.append(number)
        if path.suffix.lower() == ".csv" and line.count('"') % 2 == 1:  # A quoted cell opens or closes.
            in_cell = not in_cell
    kept = set(range(len(lines))) - set(fences)
    if fences and len(fences) % 2 == 0:
        kept = {
            number for start, end in zip(fences[::2], fences[1::2], strict=True) for number in range(start + 1, end)
        }
    if skipped := sum(bool(line.strip()) for number, line in enumerate(lines) if number not in kept):
        notes.append(f"Skipped, as Markdown fences or outside them: {skipped} of the lines of {path.name}.")
    return "".join(line if number in kept else "\n" for number, line in enumerate(lines))


def _line_entries(path: Path, text: str, notes: list[str]) -> Iterator[Entry]:
    """Yield each line that is not blank as a prompt."""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if line.strip():
            yield Entry(f"{path}, line {number},", line)


def _entry_from_json(place: str, value: Any) -> Entry:
    """Return the entry for a JSON string, or for an object with a prompt field."""
    if not isinstance(value, dict):
        value = {"prompt": value}
    fields = {key.strip().lower(): item for key, item in value.items()}
    prompt = next((fields[name] for name in PROMPT_COLUMNS if name in fields), None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise UserError(f'{place} has no "prompt" string; add one')
    return Entry(place, prompt, category_of(fields))


def _parse_json(place: str, text: str, hint: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{place} is not JSON ({error}); {hint}") from error


def _json_lines_entries(path: Path, text: str, notes: list[str]) -> Iterator[Entry]:
    """Yield the prompts of a file with one JSON value on each line."""
    for place, line, _ in _line_entries(path, text, notes):
        yield _entry_from_json(place, _parse_json(place, line, "write one object on each line"))


def _json_entries(path: Path, text: str, notes: list[str]) -> Iterator[Entry]:
    """Yield the prompts of a JSON file: a list, an object with a list (as COCO's captions), or objects by their ids."""
    values = _parse_json(str(path), text, "save it again, or name it .jsonl if it has one object on each line")
    if isinstance(values, dict):
        lists = [value for key, value in values.items() if key.lower() in ("annotations", "prompts", "captions")]
        if "annotations" in values:
            notes.append(f"Every caption of {path.name} is a prompt, also where one image has several.")
        if lists:
            values = lists[0]
        elif all(isinstance(value, dict) for value in values.values()):
            values = list(values.values())
    if not isinstance(values, list):
        raise UserError(f'{path} holds no list of prompts; write a list of strings, or of objects with a "prompt"')
    for number, value in enumerate(values, start=1):
        yield _entry_from_json(f"{path}, entry {number},", value)


def _folder_entries(folder: Path, notes: list[str]) -> Iterator[Entry]:
    """Yield one prompt for each .txt file under a folder. A subfolder's name is the category of its prompts."""
    files = Listing(folder).ending_in((".txt",))
    files = {name: path for name, path in sorted(files.items()) if path.stem.lower() not in _NOT_PROMPTS}
    multiline_files = []
    for name, path in files.items():
        text = _read_without_fences(path, notes).strip()
        if "\n" in text or "\r" in text:
            multiline_files.append(path)
        yield Entry(str(path), text, name.rpartition("/")[0])
    if 2 * len(multiline_files) > len(files):
        raise UserError(
            f"most files in {folder} have several lines, which could be one prompt or one each; set dataset.root to "
            f"one list, such as {multiline_files[0]}, or put each file's prompt on one line"
        )
    if multiline_files:
        notes.append(f"Each text file is one prompt, also the {len(multiline_files)} with several lines.")


_READERS = {
    **dict.fromkeys((".txt", ""), _line_entries),
    **dict.fromkeys((".csv", ".tsv"), _table_entries),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines_entries),
    ".json": _json_entries,
}


def prompt_entries(root: Path, notes: list[str]) -> Iterator[Entry]:
    """Return an iterator over the prompts of a file or folder. What is skipped or assumed is appended to `notes`."""
    if root.is_dir():
        return _folder_entries(root, notes)
    if root.suffix.lower() not in _READERS:
        raise UserError(f"{root} is not a .txt, .csv, .tsv, .json or .jsonl file or a folder; set dataset.root to one")
    return _READERS[root.suffix.lower()](root, _read_without_fences(root, notes), notes)


MAX_IMAGES_PER_PROMPT = 1000


def _normalise_text(text: str) -> str:
    """Return the text in Unicode's NFC form, with single spaces between its words."""
    words = text.split(maxsplit=MAX_PROMPT_LENGTH)  # More are over the limit anyway, and would fill the memory.
    return unicodedata.normalize("NFC", " ".join(words))


def _item_id(prompt: str, image: int) -> str:
    return f"{prompt} #{image:03d}"


class Prompts:
    """`dataset=prompts`: the distinct prompts of the file or folder `root`, with `images_per_prompt` items for each."""

    provides = frozenset({"prompt"})

    def __init__(self, root: Path, images_per_prompt: int = 1) -> None:
        if not 1 <= images_per_prompt <= MAX_IMAGES_PER_PROMPT:
            raise UserError(f"dataset.images_per_prompt must lie between 1 and {MAX_IMAGES_PER_PROMPT}")
        self.images_per_prompt = images_per_prompt
        self.categories: dict[str, str] = {}
        self.notes: list[str] = []
        repeats = 0
        for place, raw, category in prompt_entries(root, self.notes):
            prompt = _normalise_text(raw)
            if len(prompt) > MAX_PROMPT_LENGTH:
                raise UserError(f"{place} is over the limit of {MAX_PROMPT_LENGTH:,} characters; cut it")
            if prompt in self.categories:
                repeats += 1
            elif prompt:
                self.categories[prompt] = _normalise_text(category)
        if not self.categories:
            raise UserError(f"{root} is empty: it holds no prompt; add some")
        if repeats:
            self.notes.append(
                f"Skipped, as repeats of an earlier prompt: {repeats} of {repeats + len(self.categories)}. For more "
                "images of each, set dataset.images_per_prompt."
            )

    def ids(self) -> list[str]:
        return [_item_id(prompt, image) for prompt in self.categories for image in range(self.images_per_prompt)]

    def first_ids(self, limit: int) -> list[str]:
        """Return `sorted(ids())[:limit]`, without building the other ids."""
        if (count := min(limit, len(self.categories) * self.images_per_prompt)) > MAX_ITEMS:
            raise UserError(
                f"{len(self.categories):,} prompts with dataset.images_per_prompt={self.images_per_prompt} are over "
                f"the limit of {MAX_ITEMS:,} items; set dataset.limit to fewer"
            )
        # A sorted list is a heap. It holds each prompt's next id.
        upcoming = heapq.nsmallest(count, ((_item_id(prompt, 0), prompt, 0) for prompt in self.categories))
        ids: list[str] = []
        while len(ids) < count:
            id_, prompt, image = heapq.heappop(upcoming)
            ids.append(id_)
            if image + 1 < self.images_per_prompt:
                heapq.heappush(upcoming, (_item_id(prompt, image + 1), prompt, image + 1))
        return ids

    def input(self, id_: str) -> str:
        return id_.rpartition(" #")[0]

    def truth(self, id_: str) -> None:
        return None

    def describe(self, id_: str) -> dict[str, Any]:
        return {"group": self.input(id_), "category": self.categories[self.input(id_)]}


def drawbench(root: Path, images_per_prompt: int = 1) -> Prompts:
    """Return DrawBench's prompts. If the file is missing, the error says how to download it."""
    if not root.exists():
        raise UserError(f"{root} is missing; run `noiseknob download drawbench`, or set dataset.root to your copy")
    return Prompts(root, images_per_prompt)
