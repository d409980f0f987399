"""`model=saved`: predictions that another method made, read from its files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from noiseknob.datasets.annotations import format_errors, normalise_id, panoptic_annotations
from noiseknob.datasets.arrays import read_npy
from noiseknob.datasets.depth import DEPTH_SUFFIXES, read_raw_depth
from noiseknob.datasets.images import read_ids
from noiseknob.datasets.label_files import LABEL_FORMS, has_voc_colours, read_class_map, read_label_map
from noiseknob.datasets.listing import Pattern, image_stem, normal
from noiseknob.datasets.pairing import pair_labels
from noiseknob.errors import UserError
from noiseknob.files import digest_path, read_json
from noiseknob.models.base import Size

Reader = Callable[[Path], NDArray[Any]]
Described = Mapping[str, Any]  # An item's `id`, and its `image_id` if the data set comes from a COCO JSON.


def _read_segments(path: Path) -> NDArray[Any]:
    return read_label_map(path).ids


def _read_classes(path: Path, voc_colours: bool = False) -> NDArray[Any]:
    """Return the class ids in a file, or the probabilities in a .npy file of three axes."""
    is_stack = path.suffix.lower() == ".npy" and (array := read_npy(path)).ndim == 3
    return np.array(array) if is_stack else read_class_map(path, voc_colours)


def _read_depth(path: Path) -> NDArray[Any]:
    return np.array(read_raw_depth(path), np.float32)


_READERS: dict[str, tuple[Reader, Sequence[Sequence[str]]]] = {
    "segments": (_read_segments, LABEL_FORMS),
    "classes": (_read_classes, LABEL_FORMS),
    "depth": (_read_depth, [DEPTH_SUFFIXES]),
}


class SavedFiles:
    """A file for each item, by its id. It raises UserError if one is missing."""

    def __init__(self, paths: Mapping[str, Path], reader: Reader) -> None:
        self._paths, self._reader = paths, reader
        if missing := [path for path in paths.values() if not path.is_file()]:
            raise UserError(
                f"{missing[0]} is missing ({len(missing):,} of {len(paths):,} are); save a prediction for every item "
                "under model.root, or list those that have one in dataset.subset"
            )

    def key(self, id_: str) -> str:
        return digest_path(self._paths[id_])

    def read(self, id_: str, size: Size) -> NDArray[Any]:
        """Return an item's prediction. Raise UserError unless it has the `size` of the input image."""
        output = self._reader(self._paths[id_])
        rows, cols = output.shape[-2:]
        if (rows, cols) != size:
            raise UserError(
                f"{self._paths[id_]} is {cols}×{rows}, but its image {id_} is {size[1]}×{size[0]}; save it at that size"
            )
        return output


@dataclass
class Saved:
    """Predictions that were made elsewhere.

    Args:
        root: A folder of files that are named like the images, a pattern such as `masks/*_pred.png`, or a panoptic
            JSON in COCO's format.
        gives: What the files hold.
    """

    root: Path
    gives: Literal["segments", "classes", "depth"] = "segments"

    takes: ClassVar = "image"
    batch_sizes: ClassVar = {"cpu": 32, "cuda": 32, "mps": 32}
    cpu_workers: ClassVar = 4
    falls_back_to_cpu: ClassVar = True

    def fingerprint(self) -> str:
        """Return the kind of output alone, because each item's key covers the content of its file."""
        return self.gives

    def open_outputs(self, items: Sequence[Described]) -> SavedFiles:
        """Find the file of each item."""
        if self.root.is_file():
            return SavedFiles(self._panoptic_pngs(items), read_ids)
        if not Pattern(self.root).folder.is_dir():
            raise UserError(f"model.root={self.root} is missing; name a folder of predictions, or a panoptic JSON")
        reader, forms = _READERS[self.gives]
        names = {f"{image_stem(item['id'])}.png": item["id"] for item in items}  # A user's ids may have no extension.
        if len(names) < len(items):
            raise UserError("several images differ only in their extension, and would share one prediction; rename one")
        paths = pair_labels(names, self.root, forms, "model.root").paths
        if self.gives == "classes" and has_voc_colours(list(paths.values())):
            reader = partial(_read_classes, voc_colours=True)
        return SavedFiles({names[name]: path for name, path in paths.items()}, reader)

    @cached_property
    def _pngs_by_name(self) -> list[dict[str, Path]]:
        """The JSON's PNGs by the name of their image, by their own name, and by their image id."""
        if self.gives != "segments":
            raise UserError(f"model.root={self.root} is a file, and model.gives={self.gives} needs a folder; name one")
        document = read_json(self.root)
        pngs = {id_: entry.png for id_, entry in panoptic_annotations(self.root, document, None).items()}
        with format_errors(self.root):
            images = {normalise_id(image["id"]): image.get("file_name", "") for image in document.get("images", ())}
            by_image = {image_stem(normal(name)): pngs[id_] for id_, name in images.items() if id_ in pngs}
        return [by_image, {png.stem: png for png in pngs.values()}, pngs]

    def _panoptic_pngs(self, items: Sequence[Described]) -> dict[str, Path]:
        """Return each item's PNG. One rule holds for all items: the first of those that find the most."""
        by_image, by_own_name, by_image_id = self._pngs_by_name
        stems = {item["id"]: image_stem(item["id"]) for item in items}
        image_ids = {item["id"]: normalise_id(item.get("image_id", stems[item["id"]])) for item in items}
        base_names = {id_: PurePosixPath(stem).name for id_, stem in stems.items()}
        rules = [(stems, by_image), (image_ids, by_image_id)]
        if len(set(base_names.values())) == len(items):
            rules.insert(1, (base_names, by_own_name))
        found = max(({id_: pngs[key] for id_, key in keys.items() if key in pngs} for keys, pngs in rules), key=len)
        if missing := [id_ for id_ in stems if id_ not in found]:
            raise UserError(
                f"{self.root} has no prediction for {missing[0]} ({len(missing):,} of {len(items):,} are missing); add "
                "them, or list the others in dataset.subset"
            )
        return found
