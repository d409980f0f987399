"""The embedded synthetic data set."""

from functools import lru_cache

from noiseknob.datasets.base import Panoptic, Picture, Segment, present
from noiseknob.datasets.drawing import MAX_BANDS, draw_scene

COUNT = 100_000
_drawn = lru_cache(maxsize=512)(draw_scene)  # A scene is read to be hashed, encoded, scored and checked.


class Scenes:
    """Scenes from a random stream that the mini model was not trained on."""

    provides = frozenset({"image", "panoptic"})
    notes = ("The data is synthetic: generated 64×64 scenes. These figures say nothing about LDMSeg on COCO.",)

    def ids(self) -> list[str]:
        return self.first_ids(COUNT)

    def first_ids(self, limit: int) -> list[str]:
        return [f"{number:05d}" for number in range(min(limit, COUNT))]

    def input(self, id_: str) -> Picture:
        return _drawn(int(id_))[0].copy()

    def truth(self, id_: str) -> Panoptic:
        ids = _drawn(int(id_))[1].copy()
        return Panoptic(ids, {segment: Segment(thing=segment > MAX_BANDS) for segment in present(ids)})
