"""Prompts from a text, CSV or JSON Lines file."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from noiseknob.errors import UserError
from noiseknob.files import read_text

MAX_PROMPT_LENGTH = 10_000
MAX_IMAGES_PER_PROMPT = 1000
_PROMPT_COLUMNS = ("prompts", "prompt", "caption", "text")
_HEADER_ROWS = 20  # How far down a table its header may stand.

Entry = tuple[int, str, str]  # Line, prompt, category.


def _text(path: Path, text: str) -> Iterator[Entry]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        yield number, line, ""


def _json_lines(path: Path, text: str) -> Iterator[Entry]:
    for number, line, _ in _text(path, text):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(f"{path}, line {number}, is not JSON ({error}); write one object on each line") from error
        fields = {k.strip().lower(): v for k, v in value.items()} if isinstance(value, dict) else {"prompt": value}
        prompt, category = next((fields[k] for k in _PROMPT_COLUMNS if k in fields), None), fields.get("category")
        if not isinstance(prompt, str) or not prompt.strip():
            raise UserError(f'{path}, line {number}, has no "prompt" string; add one')
        yield number, prompt, "" if category is None else str(category)


def _table(path: Path, text: str) -> Iterator[Entry]:
    """The header is the first row that names a prompt column, unless that is a title above a wider one."""
    lines, headers = list(io.StringIO(text, newline=None)), []
    for start, line in enumerate(lines[:_HEADER_ROWS], start=1):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            cells = next(csv.reader([line[:MAX_PROMPT_LENGTH]], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            names = _PROMPT_COLUMNS if start == 1 else _PROMPT_COLUMNS[:-1]  # Further down, "Text" is a category.
            if column := next((name for name in names if name in header), None):
                headers.append((start, delimiter, header, column))
    if not headers:
        raise UserError(
            f"{path} has no column headed Prompts; add that header, or save one prompt on each line as .txt"
        )
    yield from _rows(path, lines, *max(headers, key=lambda found: sum(map(bool, found[2])) > 1))


def _rows(path: Path, lines: list[str], start: int, delimiter: str, header: list[str], column: str) -> Iterator[Entry]:
    if header.count(column) > 1:
        raise UserError(f"{path} has two columns headed {column}; keep one")
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            number, row = start + reader.line_num, dict(zip(header, cells, strict=False))
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(f"{path}, line {number}, has more cells than the header; put the prompt in quotes")
            if [cell.strip().lower() for cell in cells] == header:  # Two exports, one after the other.
                continue
            if any(cell.strip() for cell in cells) and not row.get(column, "").strip():
                raise UserError(f"{path}, line {number}, has no prompt; fill it in, or delete the line")
            yield number, row.get(column, ""), row.get("category", "")
    except csv.Error as error:
        raise UserError(f"{path}, line {start + reader.line_num}: {error}; check the quotes there") from error


_READERS = {".txt": _text, "": _text, ".csv": _table, ".tsv": _table, ".jsonl": _json_lines, ".ndjson": _json_lines}


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


class Prompts:
    provides = frozenset({"prompt"})

    def __init__(self, root: Path, images_per_prompt: int = 1) -> None:
        if not 1 <= images_per_prompt <= MAX_IMAGES_PER_PROMPT:
            raise UserError(f"dataset.images_per_prompt must lie between 1 and {MAX_IMAGES_PER_PROMPT}")
        if root.suffix.lower() not in _READERS or root.is_dir():
            raise UserError(f"{root} is not a .txt, .csv, .tsv or .jsonl file; set dataset.root to one")
        self.images_per_prompt = images_per_prompt
        self.categories: dict[str, str] = {}
        for line, raw, category in _READERS[root.suffix.lower()](root, read_text(root)):
            prompt = _tidy(raw)
            if len(prompt) > MAX_PROMPT_LENGTH:
                raise UserError(f"{root}, line {line}, is over the limit of {MAX_PROMPT_LENGTH:,} characters; cut it")
            if prompt in self.categories:
                raise UserError(
                    f"{root}, line {line}, is a duplicate prompt; delete it, and set dataset.images_per_prompt"
                )
            if prompt:
                self.categories[prompt] = _tidy(category)
        if not self.categories:
            raise UserError(f"{root} is empty: it holds no prompt; add some")

    def ids(self) -> list[str]:
        return [f"{prompt} #{index:03d}" for prompt in self.categories for index in range(self.images_per_prompt)]

    def input(self, id_: str) -> str:
        return id_.rpartition(" #")[0]

    def truth(self, id_: str) -> None:
        return None

    def describe(self, id_: str) -> dict[str, Any]:
        return {"group": self.input(id_), "category": self.categories[self.input(id_)]}


def drawbench(root: Path, images_per_prompt: int = 1) -> Prompts:
    if not root.exists():
        raise UserError(f"{root} is missing; run `noiseknob download drawbench`, or set dataset.root to your copy")
    return Prompts(root, images_per_prompt)
