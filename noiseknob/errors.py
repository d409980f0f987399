"""Exceptions that are shown to the user as one line, and helpers for errors and warnings."""

import re
import warnings
from importlib.util import find_spec


class UserError(Exception):
    """Bad input. It stops the whole command. Its message names the file or key, and says how to fix it."""


class PointError(Exception):
    """One point of a sweep cannot finish. The other points continue."""


class NotFinite(PointError):
    """A network returned infinity or NaN."""


def one_line(error: object) -> str:
    """Return an error's message on one line, or the name of its type if the message is empty."""
    return " ".join(str(error).split()) or type(error).__name__


def require_package(module: str, extra: str, user: str) -> None:
    """Raise UserError if the optional package `module` is not installed.

    The message says that the feature `user` needs it, and that the pip extra `extra` installs it.
    """
    if find_spec(module) is None:
        raise UserError(f'{user} needs the package {module}: run `pip install ".[{extra}]"` in the noiseknob checkout')


def ignore_needless_warnings() -> None:
    """Hide Pillow's warning about large images, and Matplotlib's about missing glyphs."""
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # noiseknob's own limit is lower.
    warnings.filterwarnings("ignore", "Glyph .* missing from")


_OUT_OF_MEMORY_MESSAGES = re.compile(
    "out of memory"  # CUDA and mps; also inside the compiler's errors.
    "|can't allocate memory|not enough memory"  # The CPU, on POSIX and on Windows.
    "|ALLOC_FAILED|ALLOCATION_FAILED"  # cuBLAS and cuDNN.
    "|unable to find an engine|Unable to find a valid cuDNN algorithm"  # cuDNN, with no room for any workspace.
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that a device or the host ran out of memory."""
    import torch

    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_MESSAGES.search(str(error)))
