"""The arguments of a pipeline's call. Read from diffusers' source, they are known before a job is queued."""

import ast
import functools
import inspect
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Parameters = Mapping[str, Any]  # Each name's default.
REQUIRED = inspect.Parameter.empty


def parameters_of(kind: Any) -> Parameters:
    _self, *parameters = inspect.signature(kind.__call__).parameters.values()
    return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


@functools.cache
def parameters_in_source(name: str) -> Parameters | None:
    """None if only importing the class can tell, which imports torch."""
    spec = find_spec("diffusers")
    files = Path(spec.origin).parent.glob("pipelines/**/pipeline_*.py") if spec and spec.origin else ()
    for text in (file.read_bytes() for file in files):
        if f"\nclass {name}(".encode() in text:
            classes = [node for node in ast.parse(text).body if isinstance(node, ast.ClassDef) and node.name == name]
            calls = [node for kind in classes for node in kind.body if getattr(node, "name", None) == "__call__"]
            return _parameters(calls[0].args) if calls and isinstance(calls[0], ast.FunctionDef) else None
    return None


def _parameters(arguments: ast.arguments) -> Parameters:
    positional = [*arguments.posonlyargs, *arguments.args][1:]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    values = [REQUIRED if default is None else getattr(default, "value", None) for default in defaults]
    return {arg.arg: value for arg, value in zip(positional + arguments.kwonlyargs, values, strict=True)}
