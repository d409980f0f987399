"""The photos that changed most across a sweep, saved as thumbnails so that a report needs no data set."""

import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.execution.components import Components
from noiseknob.execution.point import Point, split_dataset
from noiseknob.files import atomic, digest
from noiseknob.store.codec import pack, unpack
from noiseknob.sweeps.results import Result, reading, results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep

MAX_PHOTOS = 48
SIDE = 384
_FILE = "gallery.zip"


@dataclass
class Photo:
    source: str  # Which data set, whatever its haze and limit.
    id: str
    picture: NDArray[np.uint8]  # Without haze.
    zoom: float  # The original's size over the thumbnail's.
    truth: NDArray[Any] | None


def source_of(point: PointSpec) -> str:
    return digest(split_dataset(point.config["dataset"])[0])


def shrink(ids: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Nearest-neighbour resizing of an id map."""
    rows, cols = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(shape, ids.shape, strict=False))
    return ids[rows][:, cols]


def most_changed(results: Sequence[Result]) -> list[str]:
    """Item ids, by the range of the first metric across the points, widest first."""
    low: dict[str, float] = {}
    high: dict[str, float] = {}
    for result in results:
        scores, metrics = result.scores, result.point.metrics
        values = metrics[0].ratio(metrics[0].terms(scores.columns)) if metrics else np.zeros(len(scores.ids))
        for id_, value in zip(scores.ids, np.nan_to_num(values).tolist(), strict=True):
            low[id_], high[id_] = min(low.get(id_, value), value), max(high.get(id_, value), value)
    return sorted(low, key=lambda id_: low[id_] - high[id_])


def save_gallery(sweep: Sweep, components: Components) -> None:
    sources = defaultdict(list)
    for result in results_of(sweep):
        if result.finished and result.point.gives == "segments":
            sources[source_of(result.point)].append(result)
    if not sources:
        return
    index: list[dict[str, Any]] = []
    with atomic(sweep.folder / _FILE) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for source, results in sources.items():
            point = Point(results[0].point.config, components)
            for id_ in most_changed(results)[: MAX_PHOTOS // len(sources)]:
                image, jpeg = Image.fromarray(np.asarray(point.items.input(id_))), io.BytesIO()
                width = image.width
                image.thumbnail((SIDE, SIDE))
                image.save(jpeg, "JPEG", quality=90, subsampling=0)
                archive.writestr(f"{len(index)}.jpg", jpeg.getvalue())
                if "panoptic" in point.evaluator.needs:
                    truth = shrink(point.items.dataset.truth(id_).ids, image.size[::-1])
                    archive.writestr(f"{len(index)}.truth", pack(truth))
                index.append({"source": source, "id": id_, "zoom": width / image.width})
        archive.writestr("index.json", json.dumps(index))


def load_gallery(sweep: Sweep) -> list[Photo]:
    if not (sweep.folder / _FILE).exists():
        return []
    with reading(sweep.folder / _FILE) as path, zipfile.ZipFile(path) as archive:
        return [
            Photo(
                picture=np.asarray(Image.open(archive.open(f"{number}.jpg"), formats=["JPEG"])),
                truth=unpack(archive.read(f"{number}.truth")) if f"{number}.truth" in archive.namelist() else None,
                **entry,
            )
            for number, entry in enumerate(json.loads(archive.read("index.json")))
        ]
