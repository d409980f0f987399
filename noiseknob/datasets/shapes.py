"""Labels with a file of outlines for each image: YOLO's text files, labelme's JSON, and SA-1B's JSON."""

import base64
import io
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from PIL import Image

from noiseknob.datasets.annotations import PART_OF, format_errors, has_outline, paint
from noiseknob.datasets.base import MAX_PIXELS, Panoptic, too_many_pixels
from noiseknob.datasets.classes import BACKGROUND, VOID_CLASS, Classes
from noiseknob.datasets.images import image_header
from noiseknob.datasets.listing import evenly_spaced, first_existing
from noiseknob.errors import UserError
from noiseknob.files import read_json, read_text

_SURVEY_FILES = 200
_YOLO_MARGIN = 0.1  # How far a corner may lie outside the image, as a share of its size.
_CIRCLE_CORNERS = 128
_LABELME_CLASSES = {"__ignore__": VOID_CLASS, "_background_": 0}


class Outlines(NamedTuple):
    """One image's size, and its objects as the annotations of a COCO JSON. Those without an outline are included."""

    rows: int
    cols: int
    entries: list[Any]


def _yolo_entries(path: Path, rows: int, cols: int) -> Iterator[Any]:
    """Yield an entry for each line: a class, and then corners as shares of the image's size.

    A line of four numbers is a box. A prediction has its confidence at the end.
    """
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            category, *values = map(float, line.split())
            corners = np.reshape(values[: len(values) // 2 * 2], (-1, 2))
            if not (category.is_integer() and category >= 0 and len(corners) >= 2):
                raise ValueError
        except ValueError:
            raise UserError(f"{path}, line {number}, is not a class followed by corners; export it again") from None
        if not (np.abs(corners - 0.5) <= 0.5 + _YOLO_MARGIN).all():
            raise UserError(f"{path}, line {number}, has corners outside 0 to 1; divide them by the image's size")
        yield {"id": number, "category_id": int(category), "segmentation": [(corners * (cols, rows)).ravel().tolist()]}


def _labelme_mask(shape: Any, rows: int, cols: int) -> Any:
    """Return a shape of the type `mask`, which is a PNG of its box, as a run-length mask of the image."""
    from pycocotools import mask

    with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as box:
        if box.width * box.height > MAX_PIXELS:
            raise ValueError("a mask is too large")
        canvas = Image.new("L", (cols, rows))
        canvas.paste(box.convert("L"), (int(shape["points"][0][0]), int(shape["points"][0][1])))
    rle = mask.encode(np.asfortranarray(np.asarray(canvas) != 0, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def _labelme_outline(shape: Any, rows: int, cols: int) -> Any:
    """Return a shape as a COCO `segmentation`. Lines and points have none."""
    points = shape["points"]
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            return [np.ravel(points).tolist()]
        case "rectangle":
            (left, top), (right, bottom) = np.min(points, 0).tolist(), np.max(points, 0).tolist()
            return [[left, top, right, top, right, bottom, left, bottom]]
        case "circle":
            angles = np.linspace(0, 2 * np.pi, _CIRCLE_CORNERS, endpoint=False)
            offsets = math.dist(*points) * np.stack([np.cos(angles), np.sin(angles)], 1)
            return [(offsets + points[0]).ravel().tolist()]
        case "mask":
            return _labelme_mask(shape, rows, cols)
    return []


def _labelme_entries(shapes: list[Any], rows: int, cols: int) -> Iterator[Any]:
    """Yield an entry for each shape. Shapes with the same label and `group_id` are parts of one object."""
    for number, shape in enumerate(shapes):
        label, group = str(shape["label"]), shape.get("group_id")
        entry: dict[Any, Any] = {
            "id": number,
            "category_id": label,
            "segmentation": _labelme_outline(shape, rows, cols),
        }
        yield entry if group is None else entry | {PART_OF: f"{label} {group}"}


def is_outline_json(path: Path) -> bool:
    """Return whether a JSON file is labelme's or SA-1B's, and not other data about an image."""
    document = read_json(path)
    return isinstance(document, dict) and ("shapes" in document or {"image", "annotations"} <= document.keys())


class OutlineLabels:
    """A file of outlines for each item, drawn on the upright image.

    Args:
        paths: The label files, by item id. YOLO has none for an image without objects.
        images: The image files, by item id.
        upright: Whether the images' EXIF orientations are applied.
        as_classes: Whether labelme's shapes for void and background are painted too.
    """

    def __init__(self, paths: Mapping[str, Path], images: Mapping[str, Path], upright: bool, as_classes: bool) -> None:
        self.paths, self._images, self._upright, self._as_classes = paths, images, upright, as_classes

    def files(self, id_: str) -> list[Path]:
        return [self.paths[id_]] if id_ in self.paths else []

    def record(self, id_: str) -> Any:
        return self._image_shape(id_)

    def _image_shape(self, id_: str) -> tuple[int, int]:
        header = image_header(self._images[id_])
        cols, rows = header.upright_size if self._upright else header.size
        return rows, cols

    def _outlines(self, id_: str) -> Outlines:
        path, (rows, cols) = self.paths.get(id_), self._image_shape(id_)
        if path is None or path.suffix.lower() == ".txt":
            return Outlines(rows, cols, list(_yolo_entries(path, rows, cols)) if path else [])
        document = read_json(path)
        with format_errors(path, "labelme's or SA-1B's"):
            if "shapes" not in document:
                entries = [{**entry, "category_id": 1} for entry in document["annotations"]]
                return Outlines(int(document["image"]["height"]), int(document["image"]["width"]), entries)
            rows, cols = int(document.get("imageHeight") or rows), int(document.get("imageWidth") or cols)
            if rows * cols > MAX_PIXELS:
                raise too_many_pixels(path)
            return Outlines(rows, cols, list(_labelme_entries(document["shapes"], rows, cols)))

    def read(self, id_: str) -> Panoptic:
        rows, cols, entries = self._outlines(id_)
        path = self.paths.get(id_, self._images[id_])
        with format_errors(path, "labelme's or SA-1B's"):
            void = () if self._as_classes else _LABELME_CLASSES
            kept = [entry for entry in entries if has_outline(entry) and entry["category_id"] not in void]
            return paint(kept, rows, cols, path, id_)

    def notes(self) -> list[str]:
        """Return a note on skipped objects in a sample of the files. Raise UserError if all of those are skipped."""
        outlined = []
        for id_ in evenly_spaced(sorted(self.paths), _SURVEY_FILES):
            with suppress(UserError), format_errors(self.paths[id_], ""):  # A bad file is reported when it is used.
                outlined += [(has_outline(entry), self.paths[id_]) for entry in self._outlines(id_).entries]
        skipped = [path for is_outlined, path in outlined if not is_outlined]
        if skipped and len(skipped) == len(outlined):
            raise UserError(f"{skipped[0]} has no polygon or mask, only boxes or the like; export the outlines too")
        return [f"Skipped, for having no polygon or mask: some objects, as in {skipped[0].name}."] if skipped else []

    def classes(self, root: Path) -> Classes:
        """Return the classes: the background, and then YOLO's by number, or labelme's in alphabetical order."""
        if next(iter(self.paths.values())).suffix.lower() == ".txt":
            names = _yolo_names(root)
            return Classes(None, names and [BACKGROUND, *names], 0)
        labels: set[str] = set()
        for path in self.paths.values():
            with format_errors(path, "labelme's or SA-1B's"):
                document = read_json(path)
                if "shapes" not in document:
                    return Classes({"1": 1}, [BACKGROUND, "foreground"], 0)
                labels.update(str(shape["label"]) for shape in document["shapes"])
        names = [BACKGROUND, *sorted(labels - _LABELME_CLASSES.keys())]
        ids = {name: id_ for id_, name in enumerate(names) if id_} | _LABELME_CLASSES
        return Classes(ids, names, 0)


def _yolo_names(root: Path) -> list[str] | None:
    """Return the `names` in the `data.yaml` of a YOLO data set or its split, or None if there is no such file."""
    if not (path := first_existing(root, ["data.yaml", "../data.yaml"])):
        return None
    try:
        names = yaml.safe_load(read_text(path))["names"]
        return [str(names[id_]) for id_ in range(len(names))]
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"{path} has no `names` for the classes from 0 on; correct it") from error
