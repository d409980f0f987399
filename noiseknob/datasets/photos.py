"""Photos on disk, with or without labels: the part that all data sets of photos share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from noiseknob.datasets.base import Panoptic, Picture
from noiseknob.datasets.images import Turn, opened, read_photo, turn_of
from noiseknob.datasets.listing import spread
from noiseknob.errors import UserError
from noiseknob.files import digest, digest_path

_KEY_FORMAT = 1  # Part of every released key.
Exif = Literal["auto", "apply", "ignore"]
_HEADERS_AT_START = 2000  # The other photos' EXIF tags are read as their turn comes.


class Labels(Protocol):
    def files(self, id_: str, /) -> Sequence[Path]:
        """The files that `read` opens."""

    def record(self, id_: str, /) -> Any:
        """Whatever else determines the labels, as plain data."""

    def read(self, id_: str, /) -> Any:
        """A `Panoptic`, or an array of the photo's size."""


def _size(truth: Any) -> tuple[int, int]:
    rows, cols = (truth.ids if isinstance(truth, Panoptic) else truth).shape
    return cols, rows


class PhotoSet:
    kind = "panoptic"  # Of its labels.

    def __init__(
        self, photos: Mapping[str, Path], labels: Labels | None, hint: str = "restore it", exif: Exif = "auto"
    ) -> None:
        self.photos, self.labels, self.hint, self.exif = photos, labels, hint, exif
        self.provides = frozenset({"image", self.kind} if labels else {"image"})
        self.image_ids: Mapping[str, Any] = {}
        self.notes: list[str] = []

    def ids(self) -> list[str]:
        return list(self.photos)

    def fingerprint(self) -> None:
        """Return nothing, because `input_key` and `truth_key` cover all arguments."""

    def check(self, ids: Sequence[str]) -> None:
        for id_ in ids:
            for path in (self.photos[id_], *(self.labels.files(id_) if self.labels else ())):
                if not path.is_file():
                    raise UserError(f"{path} is missing; {self.hint}")
        if self.labels and self.exif == "auto":
            for id_, _ in self._turned(spread(sorted(self.photos), _HEADERS_AT_START)):
                self._upright(id_)

    def _turned(self, ids: Sequence[str]) -> Iterator[tuple[str, Turn]]:
        """The photos that their EXIF tag turns. A damaged one is reported when it is used."""
        for id_ in ids:
            with suppress(UserError):
                if turn := turn_of(self.photos[id_]):
                    yield id_, turn

    @cached_property
    def _labelled_upright(self) -> bool:
        """The first photo whose labels fit it in one way alone decides for all."""
        assert self.labels
        undecided = []
        for id_, turn in self._turned(sorted(self.photos)):
            undecided.append(self.photos[id_])
            with suppress(UserError):
                if turn.stored != turn.upright and (size := _size(self.labels.read(id_))) in turn:
                    upright = size == turn.upright
                    self.notes.append(
                        f"Photos are {'turned upright' if upright else 'not turned'} by their EXIF tags, since the "
                        f"labels of {id_} fit only so (dataset.exif={'apply' if upright else 'ignore'})."
                    )
                    return upright
        raise UserError(
            f"{undecided[0]} has an EXIF rotation, and the size of its labels does not show on which view they were "
            "drawn; set dataset.exif=apply for the upright photo, or dataset.exif=ignore for the stored pixels"
        )

    def _upright(self, id_: str) -> bool:
        """Whether the photo is read through its EXIF tag. A labelled photo without one is not, and keeps its key."""
        if self.exif == "ignore" or self.labels is None:
            return self.exif != "ignore"
        return turn_of(self.photos[id_]) is not None and (self.exif == "apply" or self._labelled_upright)

    def describe(self, id_: str) -> dict[str, Any]:
        return {"image_id": self.image_ids[id_]} if self.image_ids else {}

    def input(self, id_: str) -> Picture:
        return read_photo(self.photos[id_], self._upright(id_))

    def input_key(self, id_: str) -> str:
        return digest([_KEY_FORMAT, digest_path(self.photos[id_]), self._upright(id_)])

    def truth(self, id_: str) -> Any:
        assert self.labels
        truth, photo = self.labels.read(id_), self.photos[id_]
        turn, upright = turn_of(photo), self._upright(id_)
        with opened(photo) as image:
            size, labelled = turn.upright if turn and upright else image.size, _size(truth)
        if size != labelled:
            source, hint = next(iter(self.labels.files(id_)), "the annotation"), "save both at one size"
            if turn and labelled in turn:
                other = "ignore" if upright else "apply"
                hint = f"it fits under dataset.exif={other}: set that, or draw all labels on one view of the EXIF tag"
            raise UserError(
                f"{source} is {labelled[0]}×{labelled[1]} but its photo {photo} is {size[0]}×{size[1]}; {hint}"
            )
        return truth

    def truth_key(self, id_: str) -> str:
        assert self.labels
        files = [digest_path(path) for path in self.labels.files(id_)]
        return digest([_KEY_FORMAT, type(self.labels).__name__, files, self.labels.record(id_)])
