"""Dear results outlive a change to noiseknob's code, if a few of them come out the same when made again."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from noiseknob.files import digest
from noiseknob.store.shelf import Make, Shelf

T = TypeVar("T")
TRIALS = 4
# The mean distance that rounding may cause, with another batch size or device.
TOLERANCES = {"float32": 2e-3, "float16": 5e-2, "bfloat16": 1e-1}
_SAME, _DIFFERENT = b"same", b"different"


def distance(old: NDArray[Any], new: NDArray[Any]) -> float:
    """The length of the difference, as a share of the longer one's length."""
    if old.shape != new.shape or not np.array_equal(np.isfinite(old), np.isfinite(new)):
        return np.inf
    old, new = (values[np.isfinite(values)].astype(np.float64) for values in (old, new))
    return float(np.linalg.norm(old - new) / (max(np.linalg.norm(old), np.linalg.norm(new)) or 1))


class RecheckedShelf(Shelf):
    """Serves what other code made only once that has been compared. The verdict is stored too."""

    def __init__(
        self,
        store: Path,
        stage: str,
        settings: str,
        code: str,
        numbers: Callable[[bytes], NDArray[Any]],
        tolerance: float,
    ) -> None:
        super().__init__(store, stage, settings, code)
        self.numbers, self.tolerance = numbers, tolerance
        self._stored_verdicts = Shelf(store, "rechecks", digest([stage, settings, code]))
        self._verdicts: dict[str, bool | None] = {code: True}

    def _verdict(self, code: str) -> bool | None:
        if code not in self._verdicts:
            verdicts = set(self._stored_verdicts.values(f"code {code}"))
            self._verdicts[code] = _DIFFERENT not in verdicts if verdicts else None
        return self._verdicts[code]

    def _trusts(self, code: str) -> bool:
        return bool(self._verdict(code))

    def recheck(self, keys: Mapping[T, str], make: Make[T]) -> int:
        count = 0
        for code in sorted({file.code for key in keys.values() for file in self._index.get(key, ())}):
            if self._verdict(code) is not None:
                continue
            stored = {asker: next(self.values(key, code.__eq__), None) for asker, key in keys.items()}
            needed = {asker: old for asker, old in stored.items() if old is not None and self.get(keys[asker]) is None}
            if trial := list(needed)[:TRIALS]:
                pairs = [(needed[asker], new) for made in make(trial) for asker, new in made.items()]
                same = np.mean([distance(*map(self.numbers, pair)) for pair in pairs]) <= self.tolerance
                self._stored_verdicts.put({f"code {code}": _SAME if same else _DIFFERENT})
                self._verdicts[code] = bool(same)
                count += len(trial)
        return count
