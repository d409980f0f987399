"""Finds installed fonts for letters that matplotlib's own font lacks, such as Chinese ones."""

import contextlib
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_DEFAULT = "DejaVu Sans"
_UNUSABLE = ("Last Resort", "Emoji")  # One has a box for every letter, and the others hold bitmaps.


@cache
def _letters(path: str) -> frozenset[int]:
    with contextlib.suppress(OSError, RuntimeError):  # matplotlib's list may name a font that has been removed.
        return frozenset(FT2Font(path).get_charmap())
    return frozenset()


@cache
def _family_with(letter: str) -> str | None:
    """Return the name of an installed font that has this letter, or None."""
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != _DEFAULT, font.name))
    regular = [font for font in fonts if font.style == "normal" and font.weight in (400, "normal")]
    usable = [font for font in regular if not any(word in font.name for word in _UNUSABLE)]
    return next((font.name for font in usable if ord(letter) in _letters(font.fname)), None)


def families_for(text: str) -> list[str] | None:
    """Return the fonts that together can write the text, or None if one of its letters is in no installed font."""
    families = [_family_with(letter) for letter in dict.fromkeys(text) if not letter.isascii() and not letter.isspace()]
    return None if None in families else list(dict.fromkeys([_DEFAULT, *filter(None, families)]))
