"""What an evaluator keeps in the store: `case.remember`."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.files import digest
from noiseknob.store import codec
from noiseknob.store.recheck import TOLERANCES, RecheckedShelf
from noiseknob.store.shelf import Shelf

_TOLERANCE = TOLERANCES["float16"]  # Judges and feature networks choose their own precision.
_FEATURES_AT_ONCE = 256


class Memory:
    """`tasks.evaluator.Remember` describes it."""

    def __init__(self, store: Path, settings: str, code: str, own_evaluator: bool) -> None:
        self.store, self.code, self.own_evaluator = store, code, own_evaluator
        self._plain = Shelf(store, "judgements", settings, code)
        self._rechecked = RecheckedShelf(store, "judgements", settings, code, _numbers_in, _TOLERANCE)
        self._features: dict[str, Shelf] = {}

    def __call__(
        self, key: Any, compute: Callable[[], Any], *, good: Callable[[Any], bool] | None = None, recheck: bool = True
    ) -> Any:
        # A user's code is in the shelf's settings already.
        shelf = self._rechecked if recheck and self.own_evaluator else self._plain
        fetched = shelf.fetch(
            {0: digest(key)},
            lambda _: [{0: codec.to_json(compute())}],
            lambda value: not good or good(json.loads(value)),
        )
        return json.loads(fetched.values[0])

    def features(
        self, network: Any, keys: Sequence[Any], compute: Callable[[list[int]], Sequence[NDArray[Any]]]
    ) -> list[NDArray[Any]]:
        def make(places: list[int]) -> Iterator[dict[int, bytes]]:
            for start in range(0, len(places), _FEATURES_AT_ONCE):
                some = places[start : start + _FEATURES_AT_ONCE]
                yield dict(zip(some, map(codec.pack, compute(some)), strict=True))

        if (name := digest(network)) not in self._features:
            self._features[name] = RecheckedShelf(self.store, "features", name, self.code, codec.numbers, _TOLERANCE)
        fetched = self._features[name].fetch(dict(enumerate(map(digest, keys))), make)
        return [codec.unpack(content) for content in fetched.values.values()]


def _numbers_in(content: bytes) -> NDArray[np.float64]:
    numbers: list[str] = []
    json.loads(content, parse_int=numbers.append, parse_float=numbers.append)
    return np.array(numbers, np.float64)
