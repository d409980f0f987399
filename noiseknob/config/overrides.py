"""Parses command-line overrides, and expands sweeps into points."""

import itertools
import math
import os
from collections.abc import Iterable
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from noiseknob.config import grammar
from noiseknob.config.groups import CHOICE_GROUPS
from noiseknob.config.hydra_settings import OUTPUT_DIR_KEYS
from noiseknob.errors import UserError
from noiseknob.plugins.build import as_text
from noiseknob.sweeps.sweep import MAX_POINTS

Choices = dict[str, list[str]]  # For each key, its overrides as text: several where it is swept.
_ONE_PER_SWEEP = ("experiment", "logger", "paths", "hydra")


def _parse(text: str) -> Override:
    """Parse one override. Unlike Hydra, it accepts a path with brackets, commas or non-ASCII letters without quotes."""
    key, equals, value = text.partition("=")
    if not key.lstrip("+~"):
        raise UserError(f"the override {text} has no key; write it as KEY=VALUE, without spaces")
    is_one_path = not set(value).isdisjoint(",[({") and os.path.exists(value)  # noqa: PTH110 (Path raises on long text)
    try:
        if not is_one_path:
            return grammar.parse(text)
    except HydraException as error:
        if isinstance(error.__cause__, UserError):
            raise UserError(f"{text}: {error.__cause__}") from None
    # The grammar wants quotes around paths with brackets or non-ASCII letters, which the shell has already taken off.
    values = [value] if is_one_path else value.split(",")
    quoted = f"{key}={','.join(map(grammar.quoted, values))}" if equals else key
    try:
        return grammar.parse(quoted)
    except HydraException:
        raise UserError(f"cannot read the override {key}; write it as KEY=VALUE, or KEY=A,B,C with -m") from None


def _values(override: Override) -> list[Any]:
    """Return an override's values: one, or several if it is a sweep. Raise UserError if it cannot be swept."""
    key = override.key_or_group
    if not override.is_sweep_override():
        return [override._value]
    if key.replace("/", ".").partition(".")[0] in _ONE_PER_SWEEP:
        raise UserError(f"{key} cannot be swept; give it one value, in quotes if it holds a comma")
    if not override.is_discrete_sweep():
        raise UserError(f"{key} needs a list of values, such as A,B,C or range(A,B,STEP)")
    return list(override.sweep_iterator())


def _choice_text(group: str, value: Any) -> str:
    """Return a group's choice as override text. It is the name of a file, even if it looks like a number."""
    if group == "experiment" and (value is None or isinstance(value, list)):  # Several of them are merged.
        return grammar.written(value or [])
    if value is None or isinstance(value, list | dict):
        hint = "" if group.startswith(_ONE_PER_SWEEP) else f"; to run several, sweep them: -m {group}=A,B"
        raise UserError(f"{group} takes the name of one choice{hint}")
    return grammar.written(as_text(getattr(value, "text", value)))


def read(loader: ConfigLoader, texts: Iterable[str]) -> Choices:
    """Parse overrides, and return for each key one override for each of its values. A later override of a key wins."""
    choices: Choices = {}
    for text in texts:
        # Most Hydra projects spell it with a `+`.
        override = _parse(text[1:] if text.startswith("+experiment=") else text)
        override.config_loader = loader  # For glob().
        key, left = override.key_or_group, override.get_key_element()
        if override.is_delete() and override.value() is None:
            choices[key] = [left]
            continue
        values = _values(override)
        if not values:
            raise UserError(f"{text} holds no value; give at least one")
        if key in OUTPUT_DIR_KEYS:
            values = [as_text(value) if isinstance(value, bool) else value for value in values]  # Hydra gives True.
        if key in CHOICE_GROUPS:
            choices[key] = [f"{left}={_choice_text(key, value)}" for value in values]
        else:
            choices[key] = [f"{left}={grammar.written(value)}" for value in values]
    return choices


def multiply(sweeps: Iterable[Choices]) -> list[dict[str, str]]:
    """Return the points of these sweeps: every combination of one override for each key, in the order typed."""
    sweeps = list(sweeps)
    if sum(math.prod(map(len, choices.values())) for choices in sweeps) > MAX_POINTS:
        raise UserError(f"the sweep has more than the limit of {MAX_POINTS:,} points; split it")
    return [
        dict(zip(choices, texts, strict=True)) for choices in sweeps for texts in itertools.product(*choices.values())
    ]
