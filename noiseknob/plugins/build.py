"""Checks a config against the signature of the class that it names, and builds it."""

import difflib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from noiseknob.errors import UserError, one_line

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


def off_default(target: Callable[..., Any], values: Spec) -> list[str]:
    """The keys whose values are not those that `target` assumes."""
    defaults = {key: parameter.default for key, parameter in _parameters(target).items()}
    return [
        key for key, value in values.items() if key != TARGET and value != defaults.get(key, inspect.Parameter.empty)
    ]
