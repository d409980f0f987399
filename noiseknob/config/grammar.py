"""Parses one override with Hydra's grammar, but with exact ranges, and numbers that keep their spelling."""

import math
import re
from decimal import Decimal
from typing import Any, Union

from antlr4 import CommonTokenStream, InputStream
from hydra._internal.grammar.utils import escape_special_characters
from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from noiseknob.config import spelling
from noiseknob.errors import UserError
from noiseknob.plugins.build import as_text
from noiseknob.sweeps.sweep import MAX_POINTS

Number = Union[int, float]  # noqa: UP007 (Hydra checks arguments against this form alone)
_KEYWORDS = ("true", "false", "null", "inf", "nan")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _range(start: Number, stop: Union[int, float, None] = None, step: Number = 1) -> ChoiceSweep:  # noqa: UP007
    """Hydra's adds up binary fractions, and sorts a range by moving its ends. A list of decimals has neither fault."""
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
    """A number to `sort` and `range`, and its spelling to `str`."""

    text: str

    def __str__(self) -> str:
        return self.text


class _SpelledInt(_Spelled, int):
    pass


class _SpelledFloat(_Spelled, float):
    pass


class _Visitor(HydraOverrideVisitor):
    def visitPrimitive(self, ctx: Any) -> Any:
        value, text = super().visitPrimitive(ctx), ctx.getText().strip()
        if spelling.kept(text, value) is value:
            return value
        if isinstance(value, bool):
            return QuotedString(text, Quote.single)
        number = _SpelledInt(value) if isinstance(value, int) else _SpelledFloat(value)  # type: ignore[arg-type]
        number.text = text
        return number


def parse(text: str) -> Override:
    functions = create_functions()
    del functions.definitions["range"]
    functions.register("range", _range)
    lexer = OverrideLexer(InputStream(text))
    parser = OverrideParser(CommonTokenStream(lexer))
    for stage in (lexer, parser):
        stage.removeErrorListeners()
        stage.addErrorListener(HydraErrorListener())
    return _Visitor(functions).visit(parser.override())


def _is_a_word(text: str) -> bool:
    """Whether Hydra reads it as text without quotes."""
    return bool(re.fullmatch(r"[A-Za-z/][A-Za-z0-9_/.-]*", text)) and text.lower() not in _KEYWORDS


def written(value: Any) -> str:
    """A parsed value, or plain data, as the right side of an override."""
    if isinstance(value, QuotedString | _Spelled):
        return quoted(value.text)
    if isinstance(value, str):
        return value if _is_a_word(value) else quoted(value)
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, dict):
        pairs = (f"{escape_special_characters(str(key))}:{written(item)}" for key, item in value.items())
        return f"{{{','.join(pairs)}}}"
    return "null" if value is None else as_text(value)
