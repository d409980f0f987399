"""Content hashes, atomic writes, and text and JSON files."""

import dataclasses
import errno
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple, Self

import platformdirs
import xxhash

from noiseknob.errors import UserError

MAX_TEXT_BYTES = 2**30
_LARGE_FILE_BYTES = 2**26  # From this size on, a file is hashed again only if it has been written to.
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".gguf")


class FileHash(NamedTuple):
    stamp: tuple[int, ...]
    digest: str


_watched: ContextVar[dict[Path, FileHash] | None] = ContextVar("watched", default=None)
_large_files: dict[Path, FileHash] = {}


class Unhashable(UserError):
    """A value has a type whose whole content cannot be hashed."""


def home() -> Path:
    """Return the default folder of the store, data sets and weights."""
    return Path(os.environ.get("NOISEKNOB_HOME") or platformdirs.user_cache_dir("noiseknob")).expanduser()


def digest(value: Any) -> str:
    """Return a 128-bit hash of bytes or of plain data, which may hold arrays, tensors, PIL images and dataclasses."""
    if not isinstance(value, bytes):
        value = json.dumps(value, sort_keys=True, default=_content).encode()
    return xxhash.xxh3_128_hexdigest(value)


def _content(value: Any) -> Any:
    """Return the whole content of a value that JSON cannot write."""
    import numpy as np

    classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        mask = [np.ma.getmaskarray(value)] if "numpy.ma.MaskedArray" in classes else []
        return [str(value.dtype), value.shape, digest(value.tobytes()), *mask]
    if "torch.Tensor" in classes:
        tensor = value.detach().cpu()
        return [str(tensor.dtype), (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()]
    if "PIL.Image.Image" in classes:
        return [value.mode, value.size, digest(value.tobytes()), value.getpalette(), value.info.get("transparency")]
    if isinstance(value, bytes):
        return ["bytes", digest(value)]
    if isinstance(value, Set):
        return sorted(map(digest, value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields | getattr(value, "__dict__", {})
    kind = "ndarray of objects" if isinstance(value, np.ndarray) else type(value).__name__
    raise Unhashable(f"the type {kind} cannot be hashed for the store; use arrays, numbers, text, dicts or dataclasses")


def digest_path(path: Path) -> str:
    """Return the hash of a file's content, or of the names and contents of a folder's files."""
    if path.is_dir():
        return digest({name: digest_path(file) for name, file in list_files(path).items()})
    size, _, changed_ns, *_ = now = stamp(path)
    hashed = _large_files.get(path)
    if hashed is None or hashed.stamp != now:
        settled = time.time_ns() - changed_ns > 2e9  # A second write within one tick of the clock would not show.
        with path.open("rb") as file:
            hashed = FileHash(now if settled else (), hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
        if size >= _LARGE_FILE_BYTES:
            _large_files[path] = hashed
    if (watched := _watched.get()) is not None:
        watched[path.absolute()] = hashed
    return hashed.digest


def stamp(path: Path) -> tuple[int, ...]:
    """Return file metadata that changes with every write, even one that restores the modification time."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class Watch:
    """Detects that files have changed since they were hashed, so that no result is stored under an outdated key.

    As a context manager, it records every file that `digest_path` reads. It starts with the files of `others`.
    """

    def __init__(self, others: Iterable["Watch"] = ()) -> None:
        self.files: dict[Path, FileHash] = {path: hashed for other in others for path, hashed in other.files.items()}

    def __enter__(self) -> Self:
        self._token = _watched.set(self.files)
        return self

    def __exit__(self, *_: object) -> None:
        _watched.reset(self._token)
        del self._token

    def check(self, weights_only: bool = False) -> None:
        """Raise UserError if a file has changed.

        Code is safe once it is imported. Weights never are, because a network may be the mapped pages of its file.
        """
        for path, hashed in self.files.items():
            if weights_only and path.suffix not in _WEIGHT_SUFFIXES:
                continue
            if not path.exists() or (stamp(path) != hashed.stamp and digest_path(path) != hashed.digest):
                raise changed_error(path)


def changed_error(what: object) -> UserError:
    return UserError(f"{what} changed while noiseknob ran; start it again, on a copy of any file that is being written")


def list_files(folder: Path) -> dict[str, Path]:
    """Return the files under a folder by relative name, without those that file managers and editors leave there."""

    def is_stray(name: str) -> bool:
        return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")

    def is_loop(path: Path) -> bool:
        return path.is_symlink() and any(above.resolve().is_relative_to(path.resolve()) for above in path.parents)

    def fail(error: OSError) -> None:
        raise error

    found = {}
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        base = Path(parent)
        folders[:] = [name for name in folders if not is_stray(name) and not is_loop(base / name)]
        prefix = "".join(f"{part}/" for part in base.relative_to(folder).parts)
        found.update({prefix + name: base / name for name in names if not is_stray(name)})
    return found


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing. It appears under its name only when it is complete and on disk."""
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
    """Write a file atomically, and create its folder."""
    with atomic(path) as file:
        file.write(as_bytes(content))


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=1) + "\n")


def read_text(path: Path) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file. Raise UserError if it is missing, too large or in another encoding."""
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
