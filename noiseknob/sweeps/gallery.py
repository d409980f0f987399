"""`gallery.zip`: thumbnails of some photos and of their ground truth, so that a report needs no data set."""

import io
import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.datasets.base import Picture
from noiseknob.datasets.selection import Selection
from noiseknob.files import atomic, digest
from noiseknob.store.codec import pack, unpack
from noiseknob.sweeps.results import reading
from noiseknob.sweeps.sweep import PointSpec, Sweep

MAX_PHOTOS = 160
SIDE = 384
SELECTION_KEYS = tuple(field.name for field in fields(Selection))
_FILE = "gallery.zip"


@dataclass
class Photo:
    source: str  # Which data set, whatever its haze and limit.
    id: str
    picture: Picture  # Without haze.
    zoom: float  # The original's size over the thumbnail's.
    truth: NDArray[Any] | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.picture.shape[0], self.picture.shape[1]


def source_of(point: PointSpec) -> str:
    return digest({key: value for key, value in point.config["dataset"].items() if key not in SELECTION_KEYS})


def write_gallery(sweep: Sweep, photos: Iterable[Photo]) -> None:
    index: list[dict[str, Any]] = []
    with atomic(sweep.folder / _FILE) as file, zipfile.ZipFile(file, "w") as archive:
        for number, photo in enumerate(photos):
            jpeg = io.BytesIO()
            Image.fromarray(photo.picture).save(jpeg, "JPEG", quality=90, subsampling=0)
            archive.writestr(f"{number}.jpg", jpeg.getvalue())
            if photo.truth is not None:
                archive.writestr(f"{number}.truth", pack(photo.truth), zipfile.ZIP_DEFLATED, 1)
            index.append({"source": photo.source, "id": photo.id, "zoom": photo.zoom})
        archive.writestr("index.json", json.dumps(index))


def read_gallery(sweep: Sweep) -> list[Photo]:
    if not (sweep.folder / _FILE).exists():
        return []
    with reading(sweep.folder / _FILE) as path, zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        return [
            Photo(
                picture=np.asarray(Image.open(archive.open(f"{number}.jpg"), formats=["JPEG"]).convert("RGB")),
                truth=unpack(archive.read(f"{number}.truth")) if f"{number}.truth" in names else None,
                **entry,
            )
            for number, entry in enumerate(json.loads(archive.read("index.json")))
        ]
