"""Reads the members of a model, data set or evaluator, so that a misfit is refused by name."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from noiseknob.errors import UserError, one_line

_REQUIRED: Any = object()


def is_own(module: str) -> bool:
    return module.partition(".")[0] == "noiseknob"


def is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def several(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """A list, tuple or set of such values. A bare string is none."""
    return lambda value: isinstance(value, Sequence | Set) and not isinstance(value, str) and all(map(fits, value))


def dict_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Mapping) and all(is_name(k) and fits(v) for k, v in value.items())


class Members:
    def __init__(self, role: str, instance: Any) -> None:
        self.instance, self.owner = instance, f"the {role} {type(instance).__name__}"

    def value(self, name: str, fits: Callable[[Any], bool], wanted: str, default: Any = _REQUIRED) -> Any:
        value = getattr(self.instance, name, default)
        if value is _REQUIRED:
            raise UserError(f"{self.owner} has no `{name}`; give it {wanted} (see docs/extending.md)")
        if value is not default and not fits(value):
            raise UserError(f"{self.owner} has {name}={one_line(repr(value))[:80]}; it must be {wanted}")
        return value

    def choice(self, name: str, choices: Collection[Any], default: Any = _REQUIRED) -> Any:
        return self.value(
            name, lambda value: value in list(choices), f"one of {', '.join(map(repr, choices))}", default
        )

    def method(self, name: str, *parameters: str, default: Any = _REQUIRED) -> Any:
        def fits(method: Any) -> bool:
            try:
                inspect.signature(method).bind(*parameters)
            except TypeError:
                return False
            except ValueError:  # A compiled function shows no signature.
                pass
            return True

        return self.value(name, fits, f"a method {name}({', '.join(parameters)})", default)

    def built_in(self, name: str, default: Any) -> Any:
        """A member that only noiseknob's own classes declare. A user's attribute of that name is theirs alone."""
        declared = any(is_own(kind.__module__) and name in vars(kind) for kind in type(self.instance).__mro__)
        return getattr(self.instance, name) if declared else default
