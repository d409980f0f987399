"""Photos on disk, with or without labels: the part that COCO, ADE20K and folders share."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from noiseknob.datasets.base import Panoptic, Picture
from noiseknob.datasets.images import PHOTO_SUFFIXES, opened, read_photo
from noiseknob.errors import UserError
from noiseknob.files import digest, digest_path, list_files

READER_VERSION = 1  # Part of every key. Raise it when the same files come to be read differently.


class Labels(Protocol):
    def files(self, id_: str, /) -> Sequence[Path]:
        """The files that `read` opens."""

    def record(self, id_: str, /) -> Any:
        """Whatever else determines the labels, as plain data."""

    def read(self, id_: str, /) -> Panoptic: ...


def normal(name: str) -> str:
    """A relative file name, the same whether Windows, macOS or Linux wrote it."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def first_existing(root: Path, names: Iterable[str]) -> Path | None:
    return next((root / name for name in names if (root / name).exists()), None)


class Listing:
    """A folder's files, found by the name that an annotation gives them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = {normal(name): path for name, path in list_files(folder).items()}
        self._folded = {name.lower(): path for name, path in self.files.items()}

    def find(self, name: str) -> Path:
        """The file, or the path that it lacks."""
        return self.files.get(name) or self._folded.get(name.lower()) or self.folder / name

    def photos(self) -> dict[str, Path]:
        return {name: path for name, path in self.files.items() if name.lower().endswith(PHOTO_SUFFIXES)}


class PhotoSet:
    def __init__(self, photos: Mapping[str, Path], labels: Labels | None, cure: str = "restore it") -> None:
        self.photos, self.labels, self.cure = photos, labels, cure
        self.provides = frozenset({"image", "panoptic"} if labels else {"image"})
        self.image_ids: Mapping[str, Any] = {}
        self.notes: list[str] = []

    def ids(self) -> list[str]:
        return list(self.photos)

    def check(self, ids: Sequence[str]) -> None:
        for id_ in ids:
            for path in (self.photos[id_], *(self.labels.files(id_) if self.labels else ())):
                if not path.is_file():
                    raise UserError(f"{path} is missing; {self.cure}")

    def describe(self, id_: str) -> dict[str, Any]:
        return {"image_id": self.image_ids[id_]} if self.image_ids else {}

    def input(self, id_: str) -> Picture:
        return read_photo(self.photos[id_], upright=self.labels is None)

    def input_key(self, id_: str) -> str:
        return digest([READER_VERSION, digest_path(self.photos[id_]), self.labels is None])

    def truth(self, id_: str) -> Panoptic:
        assert self.labels
        truth = self.labels.read(id_)
        rows, cols = truth.ids.shape
        with opened(self.photos[id_]) as photo:
            if photo.size != (cols, rows):
                source = next(iter(self.labels.files(id_)), "the annotation")
                turned = " (labels refer to the stored pixels, not to an EXIF rotation)" * (photo.size == (rows, cols))
                raise UserError(
                    f"{source} is {cols}×{rows} but its photo {self.photos[id_]} is {photo.width}×{photo.height}"
                    f"{turned}; save both at one size"
                )
        return truth

    def truth_key(self, id_: str) -> str:
        assert self.labels
        files = [digest_path(path) for path in self.labels.files(id_)]
        return digest([READER_VERSION, type(self.labels).__name__, files, self.labels.record(id_)])
