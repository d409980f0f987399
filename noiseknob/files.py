"""Content hashes, all-or-nothing writes, and text and JSON files."""

import errno
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import platformdirs
import xxhash

from noiseknob.errors import UserError

MAX_TEXT_BYTES = 2**30
MARKER = ".noiseknob"  # In every folder that noiseknob writes to.
_LARGE = 2**26  # From this size on, a file's hash is kept for as long as the file stays as it is.


class Hashed(NamedTuple):
    stamp: tuple[int, ...]
    digest: str


hashed_files: ContextVar[dict[Path, Hashed] | None] = ContextVar("hashed_files", default=None)  # See watch.py.
_large_files: dict[Path, Hashed] = {}


def home() -> Path:
    """Where the store, data and weights are kept unless the user says otherwise."""
    return Path(os.environ.get("NOISEKNOB_HOME") or platformdirs.user_cache_dir("noiseknob")).expanduser()


def digest(value: Any) -> str:
    """A 128-bit hash of bytes, or of plain data, in which arrays count by content and objects by their fields."""
    if not isinstance(value, bytes):
        value = json.dumps(value, sort_keys=True, default=_content).encode()
    return xxhash.xxh3_128_hexdigest(value)


def _content(value: Any) -> Any:
    if hasattr(value, "dtype"):
        return [str(value.dtype), value.shape, digest(value.tobytes())]
    return vars(value)


def digest_path(path: Path) -> str:
    """The hash of a file's content, or of the names and contents of a folder's files."""
    if path.is_dir():
        return digest({name: digest_path(file) for name, file in list_files(path).items()})
    size, _, changed_ns, *_ = now = stamp(path)
    hashed = _large_files.get(path)
    if hashed is None or hashed.stamp != now:
        settled = time.time_ns() - changed_ns > 2e9  # A second write within the clock's tick would not show.
        with path.open("rb") as file:
            hashed = Hashed(now if settled else (), hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
        if size >= _LARGE:
            _large_files[path] = hashed
    if (record := hashed_files.get()) is not None:
        record[path.absolute()] = hashed
    return hashed.digest


def stamp(path: Path) -> tuple[int, ...]:
    """It differs after any write, also one that puts the modification time back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def list_files(folder: Path) -> dict[str, Path]:
    """Files under a folder by relative name, without what file managers and editors leave there."""

    def stray(name: str) -> bool:
        return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")

    def loops(path: Path) -> bool:
        return path.is_symlink() and any(above.resolve().is_relative_to(path.resolve()) for above in path.parents)

    def fail(error: OSError) -> None:
        raise error

    found = {}
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        base = Path(parent)
        folders[:] = [name for name in folders if not stray(name) and not loops(base / name)]
        prefix = "".join(f"{part}/" for part in base.relative_to(folder).parts)
        found.update({prefix + name: base / name for name in names if not stray(name)})
    return found


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that appears under its name only when it is whole and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(
                f"the disk or quota is full at {path.parent} ({error.strerror}): free some space and run the same "
                "command again; finished work is kept"
            ) from error
        raise


def as_bytes(content: bytes | str) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write(path: Path, content: bytes | str) -> None:
    with atomic(path) as file:
        file.write(as_bytes(content))


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=1) + "\n")


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path}: no such file; check the path")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB; split it")
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not Unicode text; save the file as UTF-8") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is cut off or is not JSON ({error}); save or download it again") from error
