"""Warnings of libraries that a user can do nothing about."""

import warnings


def ignore_needless_warnings() -> None:
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; our own limit is lower.
    warnings.filterwarnings("ignore", "Glyph .* missing from")
