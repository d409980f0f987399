"""`dataset=scenes`: generated 64×64 scenes, with bands of stuff behind overlapping superellipses."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Panoptic, Picture, Segment, present

SIZE = 64
MAX_BANDS = 3
TEST_STREAM, TRAIN_STREAM, VALIDATION_STREAM = 0, 1, 2

_ROWS, _COLS = np.mgrid[:SIZE, :SIZE].astype(np.float64)


def draw_scene(number: int, stream: int = TEST_STREAM) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return a scene's RGB image and id map. Ids up to `MAX_BANDS` are stuff, the rest things."""
    rng = np.random.default_rng([stream, number])
    ids = np.ones((SIZE, SIZE), np.uint8)
    image = np.empty((SIZE, SIZE, 3))
    image[:] = rng.random(3)

    for band, height in enumerate(np.sort(rng.uniform(12, 52, rng.integers(1, MAX_BANDS))), start=2):
        slope = rng.uniform(-0.25, 0.25) * (_COLS - SIZE / 2)
        wave = rng.uniform(0, 3) * np.sin(_COLS * rng.uniform(0.05, 0.2) + rng.uniform(0, 2 * np.pi))
        below = height + slope + wave < _ROWS
        ids[below], image[below] = band, rng.random(3)

    for thing in range(rng.integers(2, 7)):
        row, col = rng.uniform(4, SIZE - 4, 2)
        half_u, half_v = rng.uniform(5, 15, 2)
        angle, power = rng.uniform(0, np.pi), rng.uniform(1.5, 4)
        u = (_COLS - col) * np.cos(angle) + (_ROWS - row) * np.sin(angle)
        v = (_ROWS - row) * np.cos(angle) - (_COLS - col) * np.sin(angle)
        inside = np.abs(u / half_u) ** power + np.abs(v / half_v) ** power <= 1
        ids[inside], image[inside] = MAX_BANDS + 1 + thing, rng.random(3)
        if rng.random() < 0.3:  # A two-coloured object, which could be taken for two objects.
            image[inside & (u > rng.uniform(-0.3, 0.3) * half_u)] = rng.random(3)

    image += rng.normal(0, 0.04, image.shape)
    return (image.clip(0, 1) * 255).round().astype(np.uint8), ids


COUNT = 100_000
_cached_scene = lru_cache(maxsize=512)(draw_scene)  # A scene is read to be hashed, encoded, scored and checked.


class Scenes:
    """Scenes from a random stream that the mini model was not trained on."""

    provides = frozenset({"image", "panoptic"})
    notes = ("The data is synthetic: generated 64×64 scenes. Its scores say nothing about real images.",)

    def ids(self) -> list[str]:
        return self.first_ids(COUNT)

    def first_ids(self, limit: int) -> list[str]:
        return [f"{number:05d}" for number in range(min(limit, COUNT))]

    def input(self, id_: str) -> Picture:
        return _cached_scene(int(id_))[0].copy()

    def truth(self, id_: str) -> Panoptic:
        ids = _cached_scene(int(id_))[1].copy()
        return Panoptic(ids, {segment: Segment(thing=segment > MAX_BANDS) for segment in present(ids)})
