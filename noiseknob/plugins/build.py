"""Checks a config against the signature of the class that it names, and builds it."""

import difflib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from noiseknob.errors import UserError, one_line
from noiseknob.files import digest, digest_path

T = TypeVar("T")
Spec = Mapping[str, Any]
TARGET = "_target_"


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    group, dot, name = key.rpartition(".")
    known = [option for option in known if option != TARGET]
    close = difflib.get_close_matches(name, known, n=1)
    cure = f"did you mean {group}{dot}{close[0]}?" if close else f"the keys here are: {', '.join(known) or 'none'}"
    return UserError(f"unknown key {key}; {cure}")


def target_of(group: str, spec: Spec) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(spec[TARGET])
    except KeyError:
        raise UserError(f"{group} has no {TARGET}; name its class in its YAML file") from None
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{group}.{TARGET}={spec[TARGET]} cannot be imported ({one_line(error)}); put its file in the current "
            "folder or in --config-dir"
        ) from error


@cache
def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target, eval_str=True).parameters
    except NameError:  # An annotation that exists for type checkers alone.
        return inspect.signature(target).parameters


@cache
def _validator(annotation: Any) -> Callable[[Any], Any]:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return lambda value: value
    if annotation in (Path, Path | None):  # Hydra reads a folder named 2017 as a number.
        return lambda value: TypeAdapter(annotation).validate_python(str(value) if type(value) is int else value)
    try:
        return TypeAdapter(annotation, config=ConfigDict(coerce_numbers_to_str=True)).validate_python
    except PydanticUserError:  # A type that no config value could be checked against.
        return lambda value: value


def arguments(group: str, target: Callable[..., Any], spec: Spec, also: Iterable[str] = ()) -> dict[str, Any]:
    """The spec's values in the types that `target` asks for, with paths made absolute."""
    parameters = _parameters(target)
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    result = {}
    for key, value in spec.items():
        if key == TARGET:
            continue
        if key not in parameters and not open_ended:
            raise unknown_key(f"{group}.{key}", [*parameters, *also])
        try:
            value = _validator(parameters[key].annotation)(value) if key in parameters else value
        except ValidationError as error:
            raise UserError(f"{group}.{key}={value}: {error.errors()[0]['msg'].lower()}") from None
        result[key] = value.expanduser().absolute() if isinstance(value, Path) else value
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD and key not in result:
            raise UserError(f"{group}.{key} has no value; set it")
    return result


def construct(group: str, target: Callable[..., T], spec: Spec) -> T:
    values = arguments(group, target, spec)
    nested = {key: build(f"{group}.{key}", v) for key, v in values.items() if isinstance(v, dict) and TARGET in v}
    try:
        return target(**values | nested)
    except ValueError as error:
        raise UserError(one_line(error)) from error


def build(group: str, spec: Spec) -> Any:
    return construct(group, target_of(group, spec), spec)


def is_builtin(spec: Spec) -> bool:
    return str(spec[TARGET]).startswith("noiseknob.")


def code_identity(spec: Spec) -> list[str]:
    """A user's class counts with its source file, so that an edit is never served from the store."""
    target = target_of("", spec)
    if is_builtin(spec):
        return [target.__name__]
    modules = dict.fromkeys(kind.__module__ for kind in getattr(target, "__mro__", [target]))
    files = [getattr(sys.modules[name], "__file__", None) for name in modules if not name.startswith("noiseknob.")]
    return [target.__name__, *(digest_path(Path(file)) for file in files if file)]


def argument_identity(value: Any) -> Any:
    """For classes without a `fingerprint`: their arguments, with the content of any file or folder in its place."""
    if isinstance(value, Mapping):
        return {key: code_identity(value) if key == TARGET else argument_identity(item) for key, item in value.items()}
    if isinstance(value, list):
        return [argument_identity(item) for item in value]
    if isinstance(value, str) and value.strip("./~"):  # A bare "/" or "." is a separator, not a folder to hash.
        path = os.path.expanduser(value)  # noqa: PTH111 (Path raises on an unknown user, and on long text)
        return digest_path(Path(path)) if os.path.exists(path) else value  # noqa: PTH110
    return value


class Parts:
    """What one command has built or hashed so far. A sweep's points share it."""

    def __init__(self) -> None:
        self._made: dict[str, Any] = {}

    def once(self, key: Any, make: Callable[[], T]) -> T:
        name = digest(key)
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]
