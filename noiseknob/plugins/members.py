"""Reads and checks the members of a model, data set, evaluator or task."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from numbers import Integral, Real
from typing import Any

from noiseknob.errors import UserError, one_line

_REQUIRED: Any = object()
Check = Callable[[Any], bool]


def is_builtin(module: str) -> bool:
    """Return whether a dotted name lies within noiseknob."""
    return module.partition(".")[0] == "noiseknob"


def is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def list_of(fits: Check) -> Check:
    """Return a check for a list, tuple or set whose elements pass `fits`. A string does not pass."""
    return lambda value: isinstance(value, Sequence | Set) and not isinstance(value, str) and all(map(fits, value))


def dict_of(fits: Check) -> Check:
    """Return a check for a dict from names to values that pass `fits`."""
    return lambda value: isinstance(value, Mapping) and all(is_name(k) and fits(v) for k, v in value.items())


class Members:
    """Reads an instance's members. One that is missing or invalid raises a UserError that names it."""

    def __init__(self, role: str, instance: Any) -> None:
        self.instance, self.owner = instance, f"the {role} {type(instance).__name__}"

    def value(self, name: str, fits: Check, wanted: str, default: Any = _REQUIRED) -> Any:
        """Return a member that passes `fits`. `wanted` describes a valid one in the error message."""
        value = getattr(self.instance, name, default)
        if value is _REQUIRED:
            raise UserError(f"{self.owner} has no `{name}`; give it {wanted} (see docs/extending.md)")
        if value is not default and not fits(value):
            raise UserError(f"{self.owner} has {name}={one_line(repr(value))[:80]}; it must be {wanted}")
        return value

    def choice(self, name: str, choices: Collection[Any], default: Any = _REQUIRED) -> Any:
        """Return a member that is one of `choices`."""
        wanted = f"one of {', '.join(map(repr, choices))}"
        return self.value(name, lambda value: value in list(choices), wanted, default)

    def method(self, name: str, *parameters: str, default: Any = _REQUIRED) -> Any:
        """Return a method that can be called with these positional parameters."""

        def fits(method: Any) -> bool:
            try:
                inspect.signature(method).bind(*parameters)
            except TypeError:
                return False
            except ValueError:  # A compiled function has no signature.
                pass
            return True

        return self.value(name, fits, f"a method {name}({', '.join(parameters)})", default)

    def hook(self, name: str, *parameters: str, default: Any = None) -> Any:
        """Return an optional method. An attribute of that name that cannot be called is the class's own data."""
        return self.method(name, *parameters) if callable(getattr(self.instance, name, None)) else default

    def shortcut(self, name: str, *parameters: str, of: str) -> Any:
        """Return an optional, faster form of the method `of`, or None if a subclass has overridden `of` alone."""
        for kind in type(self.instance).__mro__:
            if of in vars(kind) and name not in vars(kind):
                return None
            if name in vars(kind):
                break
        return self.hook(name, *parameters)
