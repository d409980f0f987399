"""Exceptions that are shown to the user as one line, and warnings that are hidden."""

import re
import warnings
from importlib.util import find_spec


class UserError(Exception):
    """Bad input. It stops the whole command, and its message names the file or key and the hint."""


class PointError(Exception):
    """One point of a sweep cannot finish. The others go on."""


class NotFinite(PointError):
    """A network gave infinity or NaN."""


def one_line(error: object) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def require(module: str, extra: str, user: str) -> None:
    """Refuse to go on without an optional package."""
    if find_spec(module) is None:
        raise UserError(f'{user} needs the package {module}: run `pip install ".[{extra}]"` in the noiseknob checkout')


def ignore_needless_warnings() -> None:
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; our own limit is lower.
    warnings.filterwarnings("ignore", "Glyph .* missing from")


_WORDS = re.compile(
    "out of memory"  # CUDA and mps; also inside the compiler's errors.
    "|can't allocate memory|not enough memory"  # The CPU, on POSIX and on Windows.
    "|ALLOC_FAILED|ALLOCATION_FAILED"  # cuBLAS and cuDNN.
    "|unable to find an engine|Unable to find a valid cuDNN algorithm"  # cuDNN, with no room for any workspace.
)


def out_of_memory(error: BaseException) -> bool:
    import torch

    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_WORDS.search(str(error)))
