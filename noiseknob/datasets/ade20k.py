"""ADE20K in three forms: the challenge archives, their panoptic conversion, and the 2021 release."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from noiseknob.datasets.base import Panoptic, Segment, present, unlabelled
from noiseknob.datasets.coco import json_photos
from noiseknob.datasets.images import opened, read_photo
from noiseknob.datasets.listing import Listing, first_existing, stem
from noiseknob.datasets.photos import Labels, PhotoSet
from noiseknob.errors import UserError

CLASSES = Path(__file__).with_name("ade20k_classes.csv")
_HINT = "run `noiseknob download ade20k`, or set dataset.root to the folder that holds ADE20K"
_FIRST_THING = 256  # Instances are numbered after all stuff classes.


class ChallengeLabels:
    """One segment for each stuff class, then the instances painted over them. Things without an instance are void."""

    def __init__(self, semantic: Path, instances: Path) -> None:
        self.folders = Listing(semantic), Listing(instances)
        self.stuff = np.zeros(256, np.uint16)
        for row in csv.DictReader(line for line in CLASSES.read_text().splitlines() if not line.startswith("#")):
            self.stuff[int(row["value"])] = 0 if row["isthing"] == "1" else int(row["value"])

    def files(self, id_: str) -> list[Path]:
        return [listing.find(f"{stem(id_)}.png") for listing in self.folders]

    def record(self, id_: str) -> Any:
        return None

    def read(self, id_: str) -> Panoptic:
        semantic, instances = self.files(id_)
        with opened(semantic) as image:
            ids = self.stuff.take(np.asarray(image.getchannel(0)))
        instance = read_photo(instances)[..., 1].astype(np.uint16)
        if instance.shape != ids.shape:
            raise UserError(f"{instances} is of another size than {semantic}; {_HINT}")
        ids = np.where(instance != 0, instance + _FIRST_THING, ids)
        return Panoptic(ids, {id_: Segment(thing=id_ > _FIRST_THING) for id_ in present(ids)})


class FullReleaseLabels:
    """Each non-zero blue value of `<photo>_seg.png` is an instance."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing

    def files(self, id_: str) -> list[Path]:
        return [self.listing.find(f"{stem(id_)}_seg.png")]

    def record(self, id_: str) -> Any:
        return None

    def read(self, id_: str) -> Panoptic:
        return unlabelled(np.ascontiguousarray(read_photo(self.files(id_)[0])[..., 2]))


class FirstInstances:
    """Keeps the segments with the lowest labels; the rest become void."""

    def __init__(self, labels: Labels, count: int) -> None:
        self.labels, self.count = labels, count

    def files(self, id_: str) -> Sequence[Path]:
        return self.labels.files(id_)

    def record(self, id_: str) -> Any:
        return [type(self.labels).__name__, self.count, self.labels.record(id_)]

    def read(self, id_: str) -> Panoptic:
        truth = self.labels.read(id_)
        if len(truth.segments) <= self.count:
            return truth
        last = sorted(truth.segments)[self.count - 1]
        return Panoptic(truth.ids * (truth.ids <= last), {k: v for k, v in truth.segments.items() if k <= last})


def ade20k(root: Path, max_instances: int = 128) -> PhotoSet:
    """The validation split, in whichever form `root` holds."""
    if max_instances < 1:
        raise UserError(f"dataset.max_instances must be at least 1, not {max_instances}")
    root = first_existing(root, ["ADEChallengeData2016", "ADE20K_2021_17_01"]) or root
    converted = first_existing(root, ["ade20k_panoptic_val.json", "annotations/ade20k_panoptic_val.json"])
    images, instances = root / "images/validation", root / "annotations_instance/validation"
    if images.is_dir() and instances.is_dir() and (root / "annotations/validation").is_dir():
        form = "the challenge archives"
        photos = PhotoSet(Listing(images).photos(), ChallengeLabels(root / "annotations/validation", instances), _HINT)
    elif images.is_dir() and converted:
        form = "the converted panoptic form"
        photos = json_photos(converted, images, first_existing(root, ["ade20k_panoptic_val"]), _HINT)
    elif images.is_dir():
        lacking = root / "annotations/validation" if instances.is_dir() else instances
        raise UserError(f"{lacking} is missing, and panoptic ground truth needs it; {_HINT}")
    elif split := first_existing(root, ["images/ADE/validation", "images/ADE/training"]):
        form, listing = f"the 2021 release, {split.name} split", Listing(split)
        jpegs = {name: path for name, path in listing.photos().items() if name.lower().endswith(".jpg")}
        photos = PhotoSet(jpegs, FullReleaseLabels(listing), _HINT)
    else:
        raise UserError(f"{images} is missing; {_HINT}")
    assert photos.labels
    photos.exif = "ignore"  # Its labels refer to the stored pixels.
    photos.labels = FirstInstances(photos.labels, max_instances)
    photos.notes.append(f"ADE20K was read from {form}, keeping the first {max_instances} segments of each image.")
    return photos
