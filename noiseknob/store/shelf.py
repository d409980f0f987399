"""The store: dear results by key, in files that never change. It needs no locks, so it works on network disks."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from noiseknob.files import digest, write

FORMAT = 1
_SUFFIX = ".safetensors"
_FILES_IN_MEMORY = 4


class Shelf:
    """The results of one stage under one set of settings. A file holds a batch, and its name is its checksum."""

    def __init__(self, store: Path, stage: str, settings: str) -> None:
        self.folder = store / f"v{FORMAT}" / stage / settings
        self._read = lru_cache(_FILES_IN_MEMORY)(self._read_file)

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for path in sorted(self.folder.glob(f"*{_SUFFIX}")):
            try:
                with safe_open(path, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        index.setdefault(key, []).append(path)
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

    def get(self, key: str) -> bytes | None:
        """None if the value was never stored, or its file is damaged: either way it must be made."""
        for path in self._index.get(key, ()):
            if (value := self._read(path).get(key)) is not None:
                return value.tobytes()
        return None

    def put(self, values: Mapping[str, bytes]) -> None:
        if not values:
            return
        arrays = {key: np.frombuffer(value, np.uint8) for key, value in values.items()}
        content = save(arrays, metadata={"noiseknob_format": str(FORMAT)})
        path = self.folder / f"{digest(content)}{_SUFFIX}"
        write(path, content)
        self._read.cache_clear()  # A damaged file of this name may have just been replaced.
        for key in values:
            self._index.setdefault(key, []).append(path)
