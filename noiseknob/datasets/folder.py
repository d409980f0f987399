"""The user's own photos: plain, with label PNGs, or with a COCO JSON."""

from pathlib import Path
from typing import Any

import numpy as np

from noiseknob.datasets.base import Panoptic, unlabelled
from noiseknob.datasets.coco import json_photos
from noiseknob.datasets.images import colour_ids, opened
from noiseknob.datasets.photos import Listing, PhotoSet, first_existing, stem
from noiseknob.errors import UserError


class PngLabels:
    """One PNG for each photo, under the photo's name. Each value or colour is a segment; 0 or black is void."""

    def __init__(self, folder: Path) -> None:
        self.listing = Listing(folder)

    def files(self, id_: str) -> list[Path]:
        return [self.listing.find(f"{stem(id_)}.png")]

    def record(self, id_: str) -> Any:
        return None

    def read(self, id_: str) -> Panoptic:
        with opened(self.files(id_)[0]) as image:
            ids = colour_ids(image)
            if image.mode == "P":  # Indices are segments. Void is the first black entry in use, or else entry 0.
                index = np.asarray(image).astype(np.uint32) + 1
                black = index[ids == 0]
                ids = index * (index != (black.min() if black.size else 1))
            if image.has_transparency_data:
                ids = ids * (np.asarray(image.convert("RGBA").getchannel("A")) != 0)
        return unlabelled(ids)


def folder(root: Path, labels: Path | None = None) -> PhotoSet:
    """Photos under `root/images`, or else `root`. `labels` defaults to `root/labels` or `root/annotations.json`."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; set dataset.root to the folder that holds the photos")
    images = root / "images" if (root / "images").is_dir() else root
    labels = labels or first_existing(root, ["labels", "annotations.json"])
    if labels and not labels.exists():
        raise UserError(f"{labels} is missing; set dataset.labels to a folder of PNGs or a COCO JSON")
    if labels and labels.is_file():
        return json_photos(labels, images)

    photos = Listing(images).photos()
    if labels and labels.is_relative_to(images):
        inside = f"{labels.relative_to(images).as_posix()}/"
        photos = {name: path for name, path in photos.items() if not name.startswith(inside)}
    if not photos:
        raise UserError(f"{images} is empty: it holds no JPEG, PNG or other photo; set dataset.root to one that does")
    if labels is None:
        return PhotoSet(photos, None)
    owners: dict[str, str] = {}
    for name in photos:
        if owners.setdefault(stem(name), name) != name:
            raise UserError(f"{images / name} and {owners[stem(name)]} would share one label PNG; rename one")
    return PhotoSet(photos, PngLabels(labels), "every photo needs a label PNG of its own name")
