"""Reads Hydra's override grammar, and multiplies sweeps out into points."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from noiseknob.errors import UserError
from noiseknob.sweeps.sweep import MAX_POINTS

Choices = dict[str, list[str]]  # For each key, its overrides as text: several where it is swept.
_ONE_PER_SWEEP = ("experiment", "logger", "paths", "hydra")


def _parse(parser: Any, text: str) -> Any:
    key, equals, value = text.partition("=")
    one_path = "," in value and os.path.exists(value)  # noqa: PTH110 (Path raises on long text)
    if not one_path:
        with contextlib.suppress(HydraException):
            return parser.parse_overrides([text])[0]
    # The grammar wants quotes around paths with brackets or non-ASCII letters, which the shell has already taken off.
    values = [value] if one_path else value.split(",")
    quoted = ",".join(QuotedString(part, Quote.single).with_quotes() for part in values)
    try:
        return parser.parse_overrides([key + equals + quoted * len(equals)])[0]
    except HydraException:
        raise UserError(f"cannot read the override {key}; write it as KEY=VALUE, or KEY=A,B,C with -m") from None


def read(parser: Any, texts: Iterable[str]) -> Choices:
    choices: Choices = {}
    for text in texts:
        # Most Hydra projects spell it with a `+`.
        override = _parse(parser, text[1:] if text.startswith("+experiment=") else text)
        key, written = override.key_or_group, override.get_key_element()
        if not override.is_sweep_override():
            bare = override.value() is None and override.is_delete()
            choices[key] = [written if bare else f"{written}={override.get_value_element_as_str()}"]
        elif key.replace("/", ".").partition(".")[0] in _ONE_PER_SWEEP:
            raise UserError(f"{key} cannot be swept; give it one value, in quotes if it holds a comma")
        elif not override.is_discrete_sweep():
            raise UserError(f"{key} needs a list of values, such as A,B,C or range(A,B,STEP)")
        else:
            values = itertools.islice(override.sweep_string_iterator(), MAX_POINTS + 1)
            choices[key] = [f"{written}={value}" for value in values]
        if not choices[key]:
            raise UserError(f"{text} holds no value; give at least one")
    return choices


def multiply(sweeps: Iterable[Choices]) -> list[dict[str, str]]:
    """One override for each key, for each point, in the order typed."""
    sweeps = list(sweeps)
    if sum(math.prod(map(len, choices.values())) for choices in sweeps) > MAX_POINTS:
        raise UserError(f"the sweep has more than the limit of {MAX_POINTS:,} points; split it")
    return [
        dict(zip(choices, texts, strict=True)) for choices in sweeps for texts in itertools.product(*choices.values())
    ]
