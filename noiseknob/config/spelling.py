"""Keeps a path as it was typed. To Hydra and YAML, `2027_01_02` is the number 20270102, and `1.10` is 1.1.

So a value that would lose its spelling goes through Hydra as text. It becomes a number afterwards, where the class
that it is meant for does not ask for text.
"""

import os
from collections.abc import Callable
from typing import Any

from noiseknob.plugins.build import TARGET, annotations_of, as_text, is_unspecific, target_of, wants_text

spellings: dict[str, int | float | bool] = {}  # Those of the command that is being composed.


def kept(text: str, value: Any) -> Any:
    """`value` as it was read from `text`, or `text` if that would be lost."""
    if type(value) not in (int, float, bool) or as_text(value) == text:
        return value
    spellings[text] = value
    return text


def settled(key: str, value: Any, target: Callable[..., Any] | None = None) -> Any:
    """A section of the config with its numbers back. They are arguments of `target`, or of its own `_target_`."""
    if not _holds_spelling(value):
        return value
    if isinstance(value, list):
        return [settled(key, item) for item in value]
    if isinstance(value, str):
        return spellings[value]
    if target is None and TARGET not in value:
        return {spellings.get(name, name): settled(f"{key}.{name}", item) for name, item in value.items()}
    annotations = annotations_of(target or target_of(key, value))
    return {
        name: item if _is_text(item, annotations.get(name, Any)) else settled(f"{key}.{name}", item)
        for name, item in value.items()
    }


def _holds_spelling(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return any(map(_holds_spelling, value)) if isinstance(value, list) else value in spellings


def _is_text(value: Any, annotation: Any) -> bool:
    """Without an annotation, the name of a file that exists is taken for one."""
    exists = isinstance(value, str) and os.path.exists(value)  # noqa: PTH110 (Path raises on long text)
    return wants_text(annotation) or (is_unspecific(annotation) and exists)
