"""Parses overrides with Hydra's grammar, but with exact ranges, and with numbers that keep their spelling.

To Hydra and YAML, the path `2027_01_02` is the number 20270102, and `1.10` is 1.1. So a value that would lose its
spelling goes through Hydra as text. It becomes a number afterwards, unless its class asks for text.
"""

import math
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Union

from antlr4 import CommonTokenStream, InputStream
from hydra._internal.grammar.utils import escape_special_characters
from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from noiseknob.errors import UserError
from noiseknob.plugins.build import TARGET, allows_any_value, annotations_of, as_text, target_of, wants_text
from noiseknob.sweeps.sweep import MAX_POINTS

spellings: dict[str, int | float | bool] = {}  # From text to value, for the command that is being composed.


def keep_spelling(text: str, value: Any) -> Any:
    """Return `value`, which was parsed from `text`, or `text` itself if the value would be written differently.

    In that case the value is recorded in `spellings`, for `restore_numbers`.
    """
    if type(value) not in (int, float, bool) or as_text(value) == text:
        return value
    spellings[text] = value
    return text


def restore_numbers(key: str, value: Any, target: Callable[..., Any] | None = None) -> Any:
    """Return the config section `key` with the text from `keep_spelling` converted back to numbers and booleans.

    Its entries are arguments of `target`, or of its own `_target_`. An argument that takes text stays text.
    """
    if not _holds_spelling(value):
        return value
    if isinstance(value, list):
        return [restore_numbers(key, item) for item in value]
    if isinstance(value, str):
        return spellings[value]
    if target is None and TARGET not in value:
        return {spellings.get(name, name): restore_numbers(f"{key}.{name}", item) for name, item in value.items()}
    annotations = annotations_of(target or target_of(key, value))
    return {
        name: item if _stays_text(item, annotations.get(name, Any)) else restore_numbers(f"{key}.{name}", item)
        for name, item in value.items()
    }


def _holds_spelling(value: Any) -> bool:
    """Return whether a value, or any key or item within it, is text that `keep_spelling` kept."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return any(map(_holds_spelling, value)) if isinstance(value, list) else value in spellings


def _stays_text(value: Any, annotation: Any) -> bool:
    """Return whether an argument stays text: it is annotated as text, or has no specific type and names a file."""
    exists = isinstance(value, str) and os.path.exists(value)  # noqa: PTH110 (Path raises on long text)
    return wants_text(annotation) or (allows_any_value(annotation) and exists)


Number = Union[int, float]  # noqa: UP007 (Hydra checks arguments against this form alone)
_KEYWORDS = ("true", "false", "null", "inf", "nan")


def quoted(text: str) -> str:
    """Return the text in single quotes, escaped for Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def _exact_range(start: Number, stop: Union[int, float, None] = None, step: Number = 1) -> ChoiceSweep:  # noqa: UP007
    """Return the values of `range(...)` in an override, computed in decimal arithmetic.

    Hydra's own `range` accumulates binary rounding errors, and is sorted by moving its ends. A list has neither fault.
    """
    given = (0, start, step) if stop is None else (start, stop, step)
    if not step or not all(map(math.isfinite, given)):
        raise UserError("a range needs finite numbers, and a step other than 0")
    first, end, gap = (Decimal(repr(number + 0)) for number in given)
    count = math.ceil((end - first) / gap)
    if count > MAX_POINTS:
        raise UserError(f"the range has more than the limit of {MAX_POINTS:,} points; split it")
    kind = int if all(isinstance(number, int) for number in given) else float
    return ChoiceSweep(list=[kind(first + number * gap) for number in range(count)])


class _Spelled:
    """A number that remembers its spelling: `sort` and `range` see the number, and `str` gives the text."""

    text: str

    def __str__(self) -> str:
        return self.text


class _SpelledInt(_Spelled, int):
    pass


class _SpelledFloat(_Spelled, float):
    pass


class _SpellingVisitor(HydraOverrideVisitor):
    """Hydra's visitor for overrides, changed so that numbers and booleans keep their spelling."""

    def visitPrimitive(self, ctx: Any) -> Any:
        value, text = super().visitPrimitive(ctx), ctx.getText().strip()
        if keep_spelling(text, value) is value:
            return value
        if isinstance(value, bool):
            return QuotedString(text, Quote.single)
        number = _SpelledInt(value) if isinstance(value, int) else _SpelledFloat(value)  # type: ignore[arg-type]
        number.text = text
        return number


def parse(text: str) -> Override:
    """Parse one override, with exact ranges and with numbers that keep their spelling."""
    functions = create_functions()
    del functions.definitions["range"]
    functions.register("range", _exact_range)
    lexer = OverrideLexer(InputStream(text))
    parser = OverrideParser(CommonTokenStream(lexer))
    for stage in (lexer, parser):
        stage.removeErrorListeners()
        stage.addErrorListener(HydraErrorListener())
    return _SpellingVisitor(functions).visit(parser.override())


def _needs_no_quotes(text: str) -> bool:
    """Return whether Hydra reads this as a string even without quotes."""
    return bool(re.fullmatch(r"[A-Za-z/][A-Za-z0-9_/.-]*", text)) and text.lower() not in _KEYWORDS


def written(value: Any) -> str:
    """Return a parsed value, or plain data, as the text for the right side of an override."""
    if isinstance(value, QuotedString | _Spelled):
        return quoted(value.text)
    if isinstance(value, str):
        return value if _needs_no_quotes(value) else quoted(value)
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, dict):
        pairs = (f"{escape_special_characters(str(key))}:{written(item)}" for key, item in value.items())
        return f"{{{','.join(pairs)}}}"
    return "null" if value is None else as_text(value)
