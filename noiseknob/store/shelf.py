"""The store: dear results by key, in files that never change. It needs no locks, so it works on network disks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from noiseknob.files import digest, write

FORMAT = 1
_SUFFIX = ".safetensors"
_FILES_IN_MEMORY = 4

T = TypeVar("T")
Make = Callable[[list[T]], Iterable[Mapping[T, bytes]]]  # Yields results as soon as they are worth storing.


def shelves_folder(store: Path) -> Path:
    return store / f"v{FORMAT}"


class File(NamedTuple):
    path: Path
    code: str  # The hash of the code that made it, where that is not part of the shelf's settings.


@dataclass
class Fetched(Generic[T]):
    values: dict[T, bytes]
    made: int
    rechecked: int


class Shelf:
    """The results of one stage under one set of settings. A file holds a batch, and its name is its checksum."""

    def __init__(self, store: Path, stage: str, settings: str, code: str = "") -> None:
        self.folder, self.code = shelves_folder(store) / stage / settings, code
        self._read = lru_cache(_FILES_IN_MEMORY)(self._read_file)

    @cached_property
    def _index(self) -> dict[str, list[File]]:
        index: dict[str, list[File]] = {}
        for path in sorted(self.folder.glob(f"*{_SUFFIX}")):
            try:
                with safe_open(path, "numpy") as opened:
                    file = File(path, (opened.metadata() or {}).get("code", ""))
                    for key in opened.keys():  # noqa: SIM118 (not a dict)
                        index.setdefault(key, []).append(file)
            except SafetensorError:
                path.unlink(missing_ok=True)
            except FileNotFoundError:  # Another sweep found it damaged first.
                pass
        return index

    def _read_file(self, path: Path) -> Mapping[str, np.ndarray]:
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return {}
        if digest(content) != path.stem:
            path.unlink(missing_ok=True)
            return {}
        return load(content)

    def _trusts(self, code: str) -> bool:
        return True

    def values(self, key: str, by: Callable[[str], bool] | None = None) -> Iterator[bytes]:
        """All that is stored under a key, by code that is trusted or that `by` picks. A damaged file holds nothing."""
        for file in self._index.get(key, ()):
            if (by or self._trusts)(file.code) and (value := self._read(file.path).get(key)) is not None:
                yield value.tobytes()

    def get(self, key: str, good: Callable[[bytes], bool] = lambda value: True) -> bytes | None:
        """None if the value must be made."""
        return next((value for value in self.values(key) if good(value)), None)

    def put(self, values: Mapping[str, bytes]) -> None:
        if not values:
            return
        arrays = {key: np.frombuffer(value, np.uint8) for key, value in values.items()}
        content = save(arrays, metadata={"noiseknob_format": str(FORMAT), "code": self.code})
        path = self.folder / f"{digest(content)}{_SUFFIX}"
        write(path, content)
        self._read.cache_clear()  # A damaged file of this name may have just been replaced.
        for key in values:
            self._index.setdefault(key, []).append(File(path, self.code))

    def recheck(self, keys: Mapping[T, str], make: Make[T]) -> int:
        """How many stored results were made again for comparison. Here none need be."""
        return 0

    def fetch(
        self, keys: Mapping[T, str], make: Make[T], good: Callable[[bytes], bool] = lambda value: True
    ) -> Fetched[T]:
        """The value for each key: stored, or else made and stored."""
        askers = {key: asker for asker, key in keys.items()}  # One for each key, which several may share.
        rechecked = self.recheck({asker: key for key, asker in askers.items()}, make)
        found = {key: value for key in askers if (value := self.get(key, good)) is not None}
        lacking = [asker for key, asker in askers.items() if key not in found]
        for some in make(lacking) if lacking else ():
            made = {keys[asker]: value for asker, value in some.items()}
            self.put(made)
            found |= made
        return Fetched({asker: found[key] for asker, key in keys.items()}, len(lacking), rechecked)
