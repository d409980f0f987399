"""Exceptions that are shown to the user as one line, and helpers for errors and warnings."""

import re
import site
import sysconfig
import traceback
import warnings
from importlib.util import find_spec

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
plugin_packages: set[str] = set()  # The top-level packages of the classes that users' configs have named.


class UserError(Exception):
    """Bad input. It stops the whole command. Its message names the file or key, and says how to fix it."""


class PointError(Exception):
    """One point of a sweep cannot finish. The other points continue."""


class NotFinite(PointError):
    """A network returned infinity or NaN."""


def one_line(error: object) -> str:
    """Return an error's message on one line, or the name of its type if the message is empty."""
    return " ".join(str(error).split()) or type(error).__name__


def user_location(error: BaseException) -> str | None:
    """Return the file and line of the user's code that an error came from, or None if it passed through none.

    That is the innermost frame outside noiseknob and the libraries, or else the innermost one of an installed plug-in.
    """
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    own, installed = [], []
    for frame, line in traceback.walk_tb(error.__traceback__):
        file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
        module_file = frame.f_globals.get("__file__") or ""  # A Cython frame's own file name is relative.
        is_library = module_file.startswith(LIBRARY_FOLDERS) or file.startswith(("<frozen", "<string"))
        if package != "noiseknob" and not is_library:
            own.append(f"{file}, line {line}")
        elif package in plugin_packages:
            installed.append(f"{file}, line {line}")
    return next(reversed(own or installed), None)


def with_location(error: BaseException) -> str:
    """Return an error's message on one line, followed by where in the user's code it arose, if it did."""
    location = user_location(error)
    return f"{one_line(error)} (in {location})" if location else one_line(error)


def error_summary(error: BaseException) -> str:
    """Return one line for any error. One that noiseknob did not raise on purpose also gets its type and location."""
    if isinstance(error, UserError | PointError):
        return one_line(error)
    return f"{type(error).__name__}: {with_location(error)}"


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
