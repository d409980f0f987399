"""Reads a set of image files as 8-bit RGB. What is white in images of more bits is decided once for the whole set."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from noiseknob.datasets.base import Picture
from noiseknob.datasets.images import WHITE_16, deep_pixels, image_header, read_image, shows_background
from noiseknob.datasets.listing import evenly_spaced
from noiseknob.errors import UserError

_FIRST_LOOK = 32  # The headers of the other files are read when those are used.
_MAX_SURVEY_PIXELS, _MIN_SURVEY_FILES = 100_000_000, 16


class InputReader:
    """Reads the images of one data set.

    Args:
        paths: All of its files.
        white: The value that is white in images of more than 8 bits. None takes 65,535, if the images come near that.
        key: The config key of `white`, for messages.
    """

    def __init__(self, paths: Iterable[Path], white: float | None, key: str) -> None:
        if white is not None and not 0 < white < math.inf:
            raise UserError(f"{key} must be a finite number above 0, or null, not {white}")
        self._unsorted_paths, self._white, self._key = list(paths), white, key
        self._shows_background: dict[str, bool] = {}  # By the hash of a file's content.

    @cached_property
    def _paths(self) -> Sequence[Path]:
        return sorted(self._unsorted_paths, key=str)

    def check(self) -> None:
        """Raise UserError if a few of the files already show that `white` is needed."""
        for path in evenly_spaced(self._paths, _FIRST_LOOK):
            is_deep = False
            with suppress(UserError):  # A damaged file is reported when it is used.
                is_deep = image_header(path).is_deep
            if is_deep:
                self._check_range()

    def _check_range(self) -> None:
        if self._white is None and (dim := self._brightest_if_dim):
            path, highest = dim
            suggested = 2 ** max(8, int(highest).bit_length()) - 1
            raise UserError(
                f"{path} has more than 8 bits, but the images' values end at {highest:,}, so they would be nearly "
                f"black; set {self._key} to the value that is white, such as {self._key}={suggested}"
            )

    @cached_property
    def _brightest_if_dim(self) -> tuple[Path, int] | None:
        """The brightest file of over 8 bits and its highest value, if that is under a quarter of 65,535.

        Files from across the data set are read first, and only so many pixels.
        """
        highest: dict[Path, int] = {}
        pixels = 0
        for path in dict.fromkeys([*evenly_spaced(self._paths, _MIN_SURVEY_FILES), *self._paths]):
            with suppress(UserError):
                if (deep := deep_pixels(path)) is not None and deep.colours.dtype.kind != "f":
                    highest[path], pixels = int(deep.colours.max()), pixels + deep.colours.size
            if 4 * highest.get(path, 0) > WHITE_16:
                return None
            if pixels > _MAX_SURVEY_PIXELS and len(highest) >= _MIN_SURVEY_FILES:
                break
        return max(highest.items(), key=lambda entry: entry[1], default=None)

    def read(self, path: Path, upright: bool) -> Picture:
        """Return an image as 8-bit RGB. With `upright`, its EXIF orientation is applied."""
        if image_header(path).is_deep:
            self._check_range()
        return read_image(path, upright, self._white, self._key)

    def key_parts(self, path: Path, content_hash: str) -> list[Any]:
        """Return what decides an image's pixels besides its content and its orientation.

        The list is empty for a file that every release has read alike, so that its stored results stay valid.
        """
        header = image_header(path)
        parts: list[Any] = ["channels"] if header.has_channels else []
        if header.is_deep:
            self._check_range()
            if self._white is not None and not (header.is_uint16 and self._white == WHITE_16):
                parts.append(float(self._white))
        if header.has_alpha:
            if content_hash not in self._shows_background:
                self._shows_background[content_hash] = shows_background(path)
            parts += ["on white"] if self._shows_background[content_hash] else []
        return parts
