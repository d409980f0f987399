"""Notices that a file has changed since it was hashed, so that no result is stored under the hash of other content."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from noiseknob.errors import UserError
from noiseknob.files import Hashed, digest_path, hashed_files, stamp

_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".gguf")


class Watch:
    """As a context, it records the files that `digest_path` reads."""

    def __init__(self, others: Iterable["Watch"] = ()) -> None:
        self.files: dict[Path, Hashed] = {path: hashed for other in others for path, hashed in other.files.items()}

    def __enter__(self) -> Self:
        self._token = hashed_files.set(self.files)
        return self

    def __exit__(self, *_: object) -> None:
        hashed_files.reset(self._token)
        del self._token

    def names(self) -> list[str]:
        return sorted(map(str, self.files))

    def check(self, weights_only: bool = False) -> None:
        """Code is safe once it is imported. Weights never are: a network may be the mapped pages of its file."""
        for path, hashed in list(self.files.items()):
            if weights_only and path.suffix not in _WEIGHTS:
                continue
            if not path.exists() or (stamp(path) != hashed.stamp and digest_path(path) != hashed.digest):
                raise changed(path)


def changed(what: object) -> UserError:
    return UserError(f"{what} changed while noiseknob ran; start it again, on a copy of files that are still written")
