"""ADE20K in three forms: the challenge archives, their panoptic conversion, and the 2021 release."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.base import Labels, Panoptic, Segment, present, unlabelled
from noiseknob.datasets.classes import TruthKind
from noiseknob.datasets.coco import dataset_from_json
from noiseknob.datasets.images import open_image
from noiseknob.datasets.label_files import read_class_map
from noiseknob.datasets.listing import Listing, first_existing, stem
from noiseknob.datasets.photos import ImageDataset
from noiseknob.errors import UserError

CLASSES = Path(__file__).with_name("ade20k_classes.csv")
_HINT = "run `noiseknob download ade20k`, or set dataset.root to the folder that holds ADE20K"
_FIRST_THING = 256  # Instances are numbered after all stuff classes.


def _class_table() -> list[dict[str, str]]:
    return list(csv.DictReader(line for line in CLASSES.read_text().splitlines() if not line.startswith("#")))


def _channel(path: Path, channel: int) -> NDArray[np.uint8]:
    with open_image(path) as image:
        return np.asarray(image.convert("RGB").getchannel(channel))


class ChallengeClasses:
    """The semantic PNGs of the challenge archives. Their 0 is void, and their values 1 to 150 are classes 0 to 149."""

    def __init__(self, folder: Path) -> None:
        self.listing = Listing(folder)

    def files(self, id_: str) -> list[Path]:
        return [self.listing.find(f"{stem(id_)}.png")]

    def record(self, id_: str) -> Any:
        return None

    def read(self, id_: str) -> NDArray[Any]:
        return read_class_map(self.files(id_)[0]).astype(np.int16) - 1


class ChallengeLabels:
    """The labels of the challenge archives: one segment for each stuff class, with the instances painted over them.

    Pixels of a thing class that belong to no instance are void.
    """

    def __init__(self, semantic: Path, instances: Path) -> None:
        self.folders = Listing(semantic), Listing(instances)
        self.stuff = np.zeros(256, np.uint16)
        for row in _class_table():
            self.stuff[int(row["value"])] = 0 if row["isthing"] == "1" else int(row["value"])

    def files(self, id_: str) -> list[Path]:
        return [listing.find(f"{stem(id_)}.png") for listing in self.folders]

    def record(self, id_: str) -> Any:
        return None

    def read(self, id_: str) -> Panoptic:
        semantic, instances = self.files(id_)
        with open_image(semantic) as image:
            ids = self.stuff.take(np.asarray(image.getchannel(0)))
        instance = _channel(instances, 1).astype(np.uint16)
        if instance.shape != ids.shape:
            raise UserError(f"{instances} differs in size from {semantic}; {_HINT}")
        ids = np.where(instance != 0, instance + _FIRST_THING, ids)
        return Panoptic(ids, {id_: Segment(thing=id_ > _FIRST_THING) for id_ in present(ids)})


class FullReleaseLabels:
    """The labels of the 2021 release, in which each non-zero blue value of `<image>_seg.png` is an instance."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing

    def files(self, id_: str) -> list[Path]:
        return [self.listing.find(f"{stem(id_)}_seg.png")]

    def record(self, id_: str) -> Any:
        return None

    def read(self, id_: str) -> Panoptic:
        return unlabelled(_channel(self.files(id_)[0], 2))


class FirstInstances:
    """Labels of which only the `count` segments with the lowest ids are kept. The rest become void."""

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
        last_id = sorted(truth.segments)[self.count - 1]
        kept = {number: segment for number, segment in truth.segments.items() if number <= last_id}
        return Panoptic(truth.ids * (truth.ids <= last_id), kept)


def ade20k(root: Path, max_instances: int = 128, truth_kind: TruthKind = "panoptic") -> ImageDataset:
    """Return ADE20K's validation split, in whichever form `root` holds.

    A copy of the 2021 release that has no validation split gives its training split. Each image keeps at most
    `max_instances` segments.
    """
    if max_instances < 1:
        raise UserError(f"dataset.max_instances must be at least 1, not {max_instances}")
    root = first_existing(root, ["ADEChallengeData2016", "ADE20K_2021_17_01"]) or root
    converted = first_existing(root, ["ade20k_panoptic_val.json", "annotations/ade20k_panoptic_val.json"])
    images, instances = root / "images/validation", root / "annotations_instance/validation"
    if truth_kind == "classes" and images.is_dir() and (root / "annotations/validation").is_dir():
        dataset = ImageDataset(
            Listing(images).photos(), ChallengeClasses(root / "annotations/validation"), _HINT, "ignore"
        )
        return dataset.with_classes([row["name"].partition(",")[0] for row in _class_table()])
    if truth_kind == "classes" and images.is_dir() and converted:
        pngs = first_existing(root, ["ade20k_panoptic_val"])
        return dataset_from_json(converted, images, pngs, _HINT, "ignore", as_classes=True)
    if images.is_dir() and instances.is_dir() and (root / "annotations/validation").is_dir():
        form = "the challenge archives"
        dataset = ImageDataset(
            Listing(images).photos(), ChallengeLabels(root / "annotations/validation", instances), _HINT
        )
    elif images.is_dir() and converted:
        form = "the converted panoptic form"
        dataset = dataset_from_json(converted, images, first_existing(root, ["ade20k_panoptic_val"]), _HINT)
    elif images.is_dir():
        missing = root / "annotations/validation" if instances.is_dir() else instances
        raise UserError(f"{missing} is missing, and panoptic ground truth needs it; {_HINT}")
    elif split := first_existing(root, ["images/ADE/validation", "images/ADE/training"]):
        form, listing = f"the 2021 release, {split.name} split", Listing(split)
        jpegs = {name: path for name, path in listing.photos().items() if name.lower().endswith(".jpg")}
        dataset = ImageDataset(jpegs, FullReleaseLabels(listing), _HINT)
    else:
        raise UserError(f"{images} is missing; {_HINT}")
    assert dataset.labels
    dataset.exif = "ignore"  # Its labels refer to the stored pixels.
    dataset.labels = FirstInstances(dataset.labels, max_instances)
    dataset.notes.append(f"ADE20K was read from {form}, keeping the first {max_instances} segments of each image.")
    return dataset
