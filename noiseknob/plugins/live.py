"""Classes and functions that no file stands for: those of a notebook or script, or made by a function or `exec`.

A config names them here. They get a new identity in every command, and travel to workers as their code and variables.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

held = SimpleNamespace()
_PREFIX = f"{__name__}.held."


def name_of(target: Callable[..., Any]) -> str:
    """The dotted name under which a config finds it, until `release`."""
    if _is_in_a_file(target):
        return f"{target.__module__}.{target.__qualname__}"
    name = target.__name__ if target.__name__.isidentifier() else "function"
    while getattr(held, name, target) is not target:
        name += "_"
    setattr(held, name, target)
    return _PREFIX + name


@lru_cache(maxsize=64)  # The answer must last, also when an edited module has been imported anew.
def _is_in_a_file(target: Callable[..., Any]) -> bool:
    if target.__module__ == "__main__" or not getattr(sys.modules.get(target.__module__), "__file__", None):
        return False
    try:
        inspect.getsource(target)
        return pkgutil.resolve_name(f"{target.__module__}:{target.__qualname__}") is target
    except (OSError, TypeError, ValueError, AttributeError):
        return False


def is_held(target: Callable[..., Any]) -> bool:
    return any(target is other for other in vars(held).values())


def names() -> list[str]:
    return list(vars(held))


def release() -> None:
    vars(held).clear()


def packed() -> bytes | None:
    """None if they refer to something that cannot leave this process, such as a lock or an open file."""
    if not names():
        return b""
    import cloudpickle

    try:
        return cloudpickle.dumps(vars(held))
    except Exception:  # Pickling runs the objects' own code.
        return None


def unpack(content: bytes) -> None:
    """In a worker, from its own parent."""
    if content:
        import cloudpickle

        vars(held).update(cloudpickle.loads(content))
