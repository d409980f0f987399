"""The folder of real pictures that `evaluator=distribution` compares with."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from noiseknob.datasets.base import Picture
from noiseknob.datasets.images import opened, read_photo
from noiseknob.datasets.listing import Listing
from noiseknob.errors import UserError
from noiseknob.files import digest_path, home
from noiseknob.watch import changed

MAX_PICTURES = 200_000


class Reference:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _paths(self) -> list[Path]:
        """As for `dataset=folder`, the pictures are those under `images/` if there is one: labels may lie beside it."""
        is_cifar = self.folder.is_relative_to(home().absolute() / "data/cifar10")
        cure = "run `noiseknob download cifar10`" if is_cifar else "name a folder of real pictures"
        if not self.folder.is_dir():
            raise UserError(f"evaluator.reference={self.folder} is not a folder; {cure}")
        images = self.folder / "images" if (self.folder / "images").is_dir() else self.folder
        paths = list(Listing(images).photos().values())
        if not paths:
            raise UserError(f"evaluator.reference={images} is empty: it holds no JPEG, PNG or other picture; {cure}")
        if len(paths) > MAX_PICTURES:
            raise UserError(
                f"evaluator.reference={images} holds {len(paths):,} pictures, over the limit of {MAX_PICTURES:,}; "
                "name a folder with a part of them"
            )
        return paths

    def check(self) -> None:
        paths = self._paths
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(_check_pictures, (paths[start : start + 256] for start in range(0, len(paths), 256))))

    @cached_property
    def _files(self) -> list[tuple[str, Path]]:
        """In the order of their hashes, so that two copies of a folder pair up whatever their files are named."""
        return sorted((digest_path(path), path) for path in self._paths)

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self._files]

    def read(self, place: int) -> Picture:
        key, path = self._files[place]
        picture = read_photo(path, upright=True)
        if digest_path(path) != key:
            raise changed(path)
        return picture


def _check_pictures(paths: list[Path]) -> None:
    """Every command does this, so the two common formats are checked without decoding all their pixels."""
    for path in paths:
        with opened(path) as image:
            if image.format == "PNG":
                image.verify()
            elif image.format == "JPEG":
                image.draft(None, (1, 1))
                image.load()
            else:
                read_photo(path)
