"""`gallery.zip`: thumbnails of some inputs, and what a user's task drew, so that a report needs no data set or code."""

import io
import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from noiseknob.datasets.base import Picture
from noiseknob.datasets.selection import SAME_DATA_KEYS
from noiseknob.files import atomic, digest
from noiseknob.store.codec import pack, to_json, unpack
from noiseknob.sweeps.results import reading
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.tasks.drawing import ColourBar, Panel, Region

MAX_THUMBNAILS = 160
SIDE = 384  # The longer side of a thumbnail.
_FILE = "gallery.zip"


@dataclass
class Thumbnail:
    """A small copy of an input image, and of its ground truth."""

    source: str  # Identifies the data set, whatever its haze and limit.
    id: str
    picture: Picture  # Without haze.
    zoom: float  # The original's size divided by the thumbnail's.
    truth: NDArray[Any] | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.picture.shape[0], self.picture.shape[1]


class SavedView(NamedTuple):
    """What a user's task drew for one item under one point."""

    point: str
    id: str
    panels: list[Panel]
    summary: str


def dataset_hash(point: PointSpec) -> str:
    """Return a hash of the point's data set, without the keys that select items or add haze."""
    spec = {key: value for key, value in point.config["dataset"].items() if key not in SAME_DATA_KEYS}
    if not point.other_truth_kind:
        spec.pop("truth_kind", None)
    return digest(spec)


def write_gallery(sweep: Sweep, thumbnails: Iterable[Thumbnail], views: Iterable[SavedView]) -> None:
    """Write the sweep's `gallery.zip`, replacing any earlier one."""
    index, view_index = [], []
    with atomic(sweep.folder / _FILE) as file, zipfile.ZipFile(file, "w") as archive:
        for number, thumbnail in enumerate(thumbnails):
            jpeg = io.BytesIO()
            Image.fromarray(thumbnail.picture).save(jpeg, "JPEG", quality=90, subsampling=0)
            archive.writestr(f"{number}.jpg", jpeg.getvalue())
            if thumbnail.truth is not None:
                archive.writestr(f"{number}.truth", pack(thumbnail.truth), zipfile.ZIP_DEFLATED, 1)
            index.append({"source": thumbnail.source, "id": thumbnail.id, "zoom": thumbnail.zoom})
        for number, view in enumerate(views):
            for position, panel in enumerate(view.panels):
                archive.writestr(f"{number}.{position}.panel", pack(panel.pixels))
            panels = [
                (panel.name, panel.caption, panel.regions, panel.legend, panel.colour_bar) for panel in view.panels
            ]
            view_index.append(view._asdict() | {"panels": panels})
        archive.writestr("index.json", json.dumps(index))
        archive.writestr("views.json", to_json(view_index))


def read_thumbnails(sweep: Sweep) -> list[Thumbnail]:
    """Return the thumbnails in the sweep's `gallery.zip`, or none if there is no such file."""
    if not (sweep.folder / _FILE).exists():
        return []
    with reading(sweep.folder / _FILE) as path, zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        return [
            Thumbnail(
                picture=np.asarray(Image.open(archive.open(f"{number}.jpg"), formats=["JPEG"]).convert("RGB")),
                truth=unpack(archive.read(f"{number}.truth")) if f"{number}.truth" in names else None,
                **entry,
            )
            for number, entry in enumerate(json.loads(archive.read("index.json")))
        ]


def read_views(sweep: Sweep, point: PointSpec) -> dict[str, SavedView]:
    """Return what a user's task drew for one point, by item id."""
    if not (sweep.folder / _FILE).exists():
        return {}
    views = {}
    with reading(sweep.folder / _FILE) as path, zipfile.ZipFile(path) as archive:
        for number, entry in enumerate(json.loads(archive.read("views.json"))):
            if entry["point"] != point.name:
                continue
            panels = []
            for position, (name, caption, regions, legend, bar) in enumerate(entry["panels"]):
                pixels = unpack(archive.read(f"{number}.{position}.panel"))
                regions = regions and [Region(*region) for region in regions]
                panels.append(Panel(name, caption, pixels, regions, legend, bar and ColourBar(*bar)))
            views[entry["id"]] = SavedView(**entry | {"panels": panels})
    return views
