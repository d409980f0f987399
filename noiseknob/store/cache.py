"""The store: results by key, in files that never change. It needs no locks, so it works on network disks."""

import contextlib
import json
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from noiseknob.errors import UserError
from noiseknob.files import Watch, digest, read_json, write, write_json
from noiseknob.store import codec

FORMAT = 1
_SUFFIX = ".safetensors"
_FILES_IN_MEMORY = 4
_FEATURES_AT_ONCE = 256


def versioned_folder(store: Path) -> Path:
    """Return the folder of the store that holds this format version."""
    return store / f"v{FORMAT}"


def label_file(cache_folder: Path) -> Path:
    """Return the file that records which models use a cache, and when it was last used."""
    return cache_folder.parents[1] / "about" / f"{cache_folder.parent.name}-{cache_folder.name}.json"


def models_of(cache_folder: Path) -> list[str]:
    """Return the names of the models that have used a cache, as far as its label records them."""
    try:
        label = read_json(label_file(cache_folder))
        return list(map(str, [label["model"], *label.get("others", ())]))
    except (UserError, OSError, KeyError, TypeError):
        return []


class EarlierCache(NamedTuple):
    """Where an earlier release stored the same results."""

    key: str
    code: Sequence[str] | None = None  # The `code` metadata of the files that may be used, best first. None: any.


class Cache:
    """The results of one stage under one key. A file holds a batch of them, and its name is its checksum.

    The files are listed once, when the first value is looked up. A pickled copy lists them again.
    """

    def __init__(self, store: Path, stage: str, key: str, earlier: EarlierCache | None = None) -> None:
        self._arguments = store, stage, key, earlier
        self.folder, self._earlier = versioned_folder(store) / stage / key, earlier
        self._read = lru_cache(_FILES_IN_MEMORY)(_read_file)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, self._arguments

    def reopened(self) -> "Cache":
        """Return a copy that also sees what other processes have stored since this one listed its files."""
        return Cache(*self._arguments)

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        """Return the files that hold each key, including those that an earlier release wrote."""
        files = list(_listed_files(self.folder))
        if self._earlier:
            earlier, trusted = list(_listed_files(self.folder.with_name(self._earlier.key))), self._earlier.code
            files += earlier if trusted is None else [file for code in trusted for file in earlier if file.code == code]
        index: dict[str, list[Path]] = {}
        for file in files:
            for key in file.keys:
                index.setdefault(key, []).append(file.path)
        return index

    def __contains__(self, key: str) -> bool:
        return key in self._index

    def values(self, key: str) -> Iterator[bytes]:
        """Yield every value that is stored under a key. Damaged files are skipped."""
        for path in self._index.get(key, ()):
            if (value := self._read(path).get(key)) is not None:
                yield value.tobytes()

    def get(self, key: str, is_valid: Callable[[bytes], bool] = lambda value: True) -> bytes | None:
        """Return the first valid value under a key, or None."""
        return next(filter(is_valid, self.values(key)), None)

    def put(self, values: Mapping[str, bytes]) -> None:
        """Store the values in one new file."""
        if not values:
            return
        arrays = {key: np.frombuffer(value, np.uint8) for key, value in values.items()}
        content = save(arrays, metadata={"noiseknob_format": str(FORMAT)})
        path = self.folder / f"{digest(content)}{_SUFFIX}"
        write(path, content)
        self._read.cache_clear()  # A damaged file of this name may have just been replaced.
        if "_index" in vars(self):
            for key in values:
                self._index.setdefault(key, []).append(path)

    def label(self, model: str) -> None:
        """Record for `noiseknob store` that this model uses this cache, and when."""
        earlier = [self.folder.with_name(self._earlier.key)] if self._earlier else []
        for folder in (self.folder, *earlier):
            with contextlib.suppress(OSError):  # In a shared store, the label may be a colleague's file.
                if model in (models := models_of(folder)):
                    label_file(folder).touch()
                elif folder.exists():
                    first, *others = [*models, model]
                    write_json(label_file(folder), {"model": first, "others": others})


class _ListedFile(NamedTuple):
    path: Path
    code: str  # Release 0.2.0 recorded a hash of its source in each file.
    keys: Collection[str]


def _listed_files(folder: Path) -> Iterator[_ListedFile]:
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        try:
            with safe_open(path, "numpy") as file:
                yield _ListedFile(path, (file.metadata() or {}).get("code", ""), file.keys())
        except SafetensorError:
            path.unlink(missing_ok=True)
        except FileNotFoundError:  # Another sweep found it damaged first.
            pass


def _read_file(path: Path) -> Mapping[str, np.ndarray]:
    """Return a file's values. A file that does not match its checksum is deleted."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return {}
    if digest(content) != path.stem:
        path.unlink(missing_ok=True)
        return {}
    return load(content)


class PointStore:
    """The caches of one point at one precision, by stage.

    Attributes:
        id: Tells a worker whether it has these caches open already.
        watch: The files whose hashes are in the keys.
    """

    def __init__(self, folder: Path, caches: Mapping[str, Cache], precision: str, watch: Watch) -> None:
        self.folder, self.caches, self.precision, self.watch = folder, caches, precision, watch
        self.id = uuid.uuid4().hex

    def __getitem__(self, stage: str) -> Cache:
        return self.caches[stage]

    def reopened(self) -> "PointStore":
        caches = {stage: cache.reopened() for stage, cache in self.caches.items()}
        return PointStore(self.folder, caches, self.precision, self.watch)


class EvaluatorCache:
    """What an evaluator keeps in the store. It implements `tasks.evaluator.Remember`.

    `earlier_code` is the `code` metadata of the features that an earlier release stored and that may be used.
    """

    def __init__(self, store: PointStore, earlier_code: Sequence[str]) -> None:
        self._store, self._earlier_code = store, earlier_code
        self._features: dict[str, Cache] = {}

    def __call__(self, key: Any, compute: Callable[[], Any], *, good: Callable[[Any], bool] | None = None) -> Any:
        cache, key = self._store["judgements"], digest(key)
        value = cache.get(key, lambda stored: not good or good(json.loads(stored)))
        if value is None:
            value = codec.to_json(compute())
            cache.put({key: value})
        return json.loads(value)

    def features(
        self, network: Any, keys: Sequence[Any], compute: Callable[[list[int]], Sequence[NDArray[Any]]]
    ) -> list[NDArray[Any]]:
        name = digest(network)
        if name not in self._features:
            earlier = EarlierCache(name, self._earlier_code)
            self._features[name] = Cache(self._store.folder, "features", digest(["features", name]), earlier)
        cache, hashes = self._features[name], [digest(key) for key in keys]
        found = {key: cache.get(key) for key in hashes}
        missing = list({key: index for index, key in enumerate(hashes) if found[key] is None}.values())
        for start in range(0, len(missing), _FEATURES_AT_ONCE):
            indices = missing[start : start + _FEATURES_AT_ONCE]
            computed = {hashes[n]: codec.pack(array) for n, array in zip(indices, compute(indices), strict=True)}
            cache.put(computed)
            found |= computed
        return [codec.unpack(found[key] or b"") for key in hashes]
