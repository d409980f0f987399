"""Checks a config against the signature of the class that it names, and builds it."""

import difflib
import inspect
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

from pydantic import ConfigDict, PydanticUserError, SecretStr, TypeAdapter, ValidationError

from noiseknob.errors import UserError, plugin_packages, with_location
from noiseknob.plugins.members import is_builtin
from noiseknob.plugins.secrets import reveal_secrets

T = TypeVar("T")
Spec = Mapping[str, Any]  # A class's dotted name under `TARGET`, and its keyword arguments.
TARGET = "_target_"


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    """Return an error for an unknown dotted key. It suggests the closest of the `known` names, or lists them all."""
    group, dot, name = key.rpartition(".")
    known = [option for option in known if option != TARGET]
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean {group}{dot}{close[0]}?" if close else f"the keys here are: {', '.join(known) or 'none'}"
    return UserError(f"unknown key {key}; {hint}")


def target_of(group: str, spec: Spec) -> Callable[..., Any]:
    """Import and return the class that the spec names, or raise UserError. `group` is the spec's key in messages."""
    if TARGET not in spec:
        raise UserError(f"{group} has no {TARGET}; name its class in its YAML file")
    if not is_builtin(name := str(spec[TARGET])):
        plugin_packages.add(re.split("[.:]", name)[0])
    try:
        target = pkgutil.resolve_name(spec[TARGET])
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"{group}.{TARGET}={spec[TARGET]} cannot be imported ({with_location(error)}); put its file in the current "
            "folder or in --config-dir"
        ) from error
    if not callable(target):
        raise UserError(f"{group}.{TARGET}={spec[TARGET]} is not a class; name one, as in module.Class")
    return target


def targets_in(value: Any) -> Iterator[str]:
    """Yield every `_target_` in a config, the outermost first."""
    if isinstance(value, Mapping) and TARGET in value:
        yield str(value[TARGET])
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from targets_in(item)


@cache
def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the target's parameters, with string annotations evaluated if possible."""
    try:
        return inspect.signature(target, eval_str=True).parameters
    except NameError:  # An annotation names something that is imported only for type checkers.
        return inspect.signature(target).parameters


def annotations_of(target: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotation of each of the target's parameters, by name."""
    return {name: parameter.annotation for name, parameter in _parameters(target).items()}


def takes_kwargs(target: Callable[..., Any]) -> bool:
    """Return whether the target takes `**kwargs`."""
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(target).values())


def allows_any_value(annotation: Any) -> bool:
    """Return whether an annotation allows any value: it is missing, `Any`, `object` or an unevaluated string."""
    return annotation in (inspect.Parameter.empty, Any, object) or isinstance(annotation, str)


def wants_text(annotation: Any) -> bool:
    """Return whether an annotation allows only strings or paths.

    `Path | None` and `list[str]` do, and `int | str` does not.
    """
    if parts := [part for part in get_args(annotation) if part not in (NoneType, ...)]:
        return all(map(wants_text, parts))
    return annotation in (str, SecretStr, Path, os.PathLike)


def as_text(value: Any) -> Any:
    """Return the value with all numbers and booleans in it as strings.

    Hydra reads a folder named 2017 as a number, and this undoes that.
    """
    if isinstance(value, list):
        return [as_text(item) for item in value]
    if isinstance(value, dict):
        return {as_text(key): as_text(item) for key, item in value.items()}
    return str(value).lower() if isinstance(value, int | float) else value


@cache
def _validator(annotation: Any) -> Callable[[Any], Any]:
    """Return a function that converts a config value to the annotated type, or raises ValidationError."""
    if allows_any_value(annotation):
        return lambda value: value
    try:
        validate = TypeAdapter(annotation, config=ConfigDict(coerce_numbers_to_str=True)).validate_python
    except PydanticUserError:  # A type that no config value could be checked against.
        return lambda value: value
    return (lambda value: validate(as_text(value))) if wants_text(annotation) else validate


def _absolute(value: Any) -> Any:
    """Return a path, or each path in a list or tuple, as absolute with `~` expanded. Other values are unchanged."""
    if type(value) in (list, tuple):
        return type(value)(map(_absolute, value))
    # `Path.expanduser` raises on `~name` if there is no such user.
    return Path(os.path.expanduser(value)).absolute() if isinstance(value, Path) else value  # noqa: PTH111


def arguments(group: str, target: Callable[..., Any], spec: Spec, also: Iterable[str] = ()) -> dict[str, Any]:
    """Return the spec's values as keyword arguments for `target`, in its annotated types and with absolute paths.

    Args:
        group: The spec's key, for messages.
        target: The class or function to call.
        spec: The values from the config.
        also: Further keys to suggest for an unknown one.

    Raises:
        UserError: If a key is unknown, a value has the wrong type, or a required key is missing.
    """
    parameters = _parameters(target)
    result = {}
    for key, value in reveal_secrets(spec, group).items():
        if key == TARGET:
            continue
        if key not in parameters and not takes_kwargs(target):
            raise unknown_key(f"{group}.{key}", [*parameters, *also])
        try:
            value = _validator(parameters[key].annotation)(value) if key in parameters else value
        except ValidationError as error:
            raise UserError(f"{group}.{key}={value}: {error.errors()[0]['msg'].lower()}") from None
        result[key] = _absolute(value)
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD and key not in result:
            raise UserError(f"{group}.{key} has no value; set it")
    return result


def construct(group: str, target: Callable[..., T], spec: Spec) -> T:
    """Call `target` with the spec's checked values, after building nested specs. A ValueError becomes a UserError."""
    values = arguments(group, target, spec)
    nested = {key: build(f"{group}.{key}", v) for key, v in values.items() if isinstance(v, dict) and TARGET in v}
    try:
        return target(**values | nested)
    except ValueError as error:
        raise UserError(with_location(error)) from error


def build(group: str, spec: Spec) -> Any:
    """Import the class that the spec names, and return an instance made from the spec's values."""
    return construct(group, target_of(group, spec), spec)


def off_default(target: Callable[..., Any], values: Spec) -> list[str]:
    """Return the keys whose values differ from the target's defaults, or for which it has none."""
    defaults = {key: parameter.default for key, parameter in _parameters(target).items()}
    return [
        key
        for key, value in values.items()
        if key != TARGET and not _is_default(value, defaults.get(key, inspect.Parameter.empty))
    ]


def _is_default(value: Any, default: Any) -> bool:
    """Return whether a value equals a parameter's default.

    A dataclass shows a `default_factory` only as `<factory>`, which is taken to make an empty dict or list.
    """
    return value in ({}, []) if repr(default) == "<factory>" else value == default
