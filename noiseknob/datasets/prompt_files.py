"""The forms in which prompts come: lines of text, tables, JSON, and a folder of text files."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from noiseknob.datasets.listing import Listing
from noiseknob.datasets.prompt_tables import PROMPT_COLUMNS, Entry, category_of, table_entries
from noiseknob.errors import UserError
from noiseknob.files import read_text

_FENCE = re.compile(r"\s*(```+|~~~+)\w*\s*")
_NOT_PROMPTS = ("readme", "license", "licence")


def _unfenced(path: Path, notes: list[str]) -> str:
    """Of text that was copied from Markdown, what its fences enclose. Every line keeps its number."""
    text = read_text(path)
    if "```" not in text and "~~~" not in text:
        return text
    lines, fences, in_cell = list(io.StringIO(text, newline=None)), [], False
    for number, line in enumerate(lines):
        if _FENCE.fullmatch(line) and not in_cell:
            fences.append(number)
        in_cell ^= path.suffix.lower() == ".csv" and line.count('"') % 2 == 1
    kept = set(range(len(lines))) - set(fences)
    if fences and len(fences) % 2 == 0:
        kept = {
            number for start, end in zip(fences[::2], fences[1::2], strict=True) for number in range(start + 1, end)
        }
    if skipped := sum(bool(line.strip()) for number, line in enumerate(lines) if number not in kept):
        notes.append(f"Skipped, as Markdown fences or outside them: {skipped} of the lines of {path.name}.")
    return "".join(line if number in kept else "\n" for number, line in enumerate(lines))


def _lines(path: Path, text: str, notes: list[str]) -> Iterator[Entry]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if line.strip():
            yield Entry(f"{path}, line {number},", line)


def _entry(place: str, value: Any) -> Entry:
    fields = (
        {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {"prompt": value}
    )
    prompt = next((fields[name] for name in PROMPT_COLUMNS if name in fields), None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise UserError(f'{place} has no "prompt" string; add one')
    return Entry(place, prompt, category_of(fields))


def _parse(place: str, text: str, cure: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{place} is not JSON ({error}); {cure}") from error


def _json_lines(path: Path, text: str, notes: list[str]) -> Iterator[Entry]:
    for place, line, _ in _lines(path, text, notes):
        yield _entry(place, _parse(place, line, "write one object on each line"))


def _json(path: Path, text: str, notes: list[str]) -> Iterator[Entry]:
    """A list, an object that holds one as COCO's captions do, or an object of objects by their ids."""
    values = _parse(str(path), text, "save it again, or name it .jsonl if it has one object on each line")
    if isinstance(values, dict):
        lists = [value for key, value in values.items() if key.lower() in ("annotations", "prompts", "captions")]
        if "annotations" in values:
            notes.append(f"Every caption of {path.name} is a prompt, also where one photo has several.")
        if lists:
            values = lists[0]
        elif all(isinstance(value, dict) for value in values.values()):
            values = list(values.values())
    if not isinstance(values, list):
        raise UserError(f'{path} holds no list of prompts; write a list of strings, or of objects with a "prompt"')
    for number, value in enumerate(values, start=1):
        yield _entry(f"{path}, entry {number},", value)


def _text_files(folder: Path, notes: list[str]) -> Iterator[Entry]:
    """A prompt in each file. A subfolder's name is its prompts' category."""
    files = Listing(folder).ending_in((".txt",))
    files = {name: path for name, path in sorted(files.items()) if path.stem.lower() not in _NOT_PROMPTS}
    longer = []
    for name, path in files.items():
        text = _unfenced(path, notes).strip()
        if "\n" in text or "\r" in text:
            longer.append(path)
        yield Entry(str(path), text, name.rpartition("/")[0])
    if 2 * len(longer) > len(files):
        raise UserError(
            f"most files in {folder} have several lines, which could be one prompt or one each; set dataset.root to "
            f"one list, such as {longer[0]}, or put each file's prompt on one line"
        )
    if longer:
        notes.append(f"Each text file is one prompt, also the {len(longer)} with several lines.")


_READERS = {
    **dict.fromkeys((".txt", ""), _lines),
    **dict.fromkeys((".csv", ".tsv"), table_entries),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    ".json": _json,
}


def prompt_entries(root: Path, notes: list[str]) -> Iterator[Entry]:
    """What was skipped or assumed is added to `notes`."""
    if root.is_dir():
        return _text_files(root, notes)
    if root.suffix.lower() not in _READERS:
        raise UserError(f"{root} is not a .txt, .csv, .tsv, .json or .jsonl file or a folder; set dataset.root to one")
    return _READERS[root.suffix.lower()](root, _unfenced(root, notes), notes)
