"""Predictions in COCO's formats, for panopticapi and pycocotools."""

import io
import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from pycocotools import mask

from noiseknob.datasets.base import Panoptic, unlabelled
from noiseknob.datasets.images import id_colours
from noiseknob.errors import UserError
from noiseknob.files import digest, write
from noiseknob.runs.build import TARGET, Parts, build
from noiseknob.runs.point import split_dataset
from noiseknob.runs.results import Result, Scores

CATEGORIES = [{"id": 1, "name": "segment", "isthing": 1}]
_LABELLED = [f"noiseknob.datasets.{name}" for name in ("scenes.Scenes", "coco.coco", "ade20k.ade20k", "folder.folder")]


def _write_set(path: Path, scores: Scores, segmentations: Iterable[Panoptic]) -> list[dict[str, Any]]:
    """Writes a panoptic JSON and its PNGs, and returns the same segments as run-length masks."""
    images, annotations, instances, names = [], [], [], set()
    for row, segmentation in enumerate(segmentations):
        id_, given = scores.ids[row], scores.described["image_id"][row]
        image_id = row + 1 if given is None else given
        name = f"{PurePosixPath(id_).stem}.png"
        name = f"{row}_{name}" if name.lower() in names else name
        names.add(name.lower())
        png = io.BytesIO()
        id_colours(segmentation.ids).save(png, "PNG", compress_level=3)
        write(path.with_suffix("") / name, png.getvalue())

        columns, segments = np.asfortranarray(segmentation.ids), []
        for number, segment in segmentation.segments.items():
            rle = mask.encode((columns == number).view(np.uint8))
            shape = {"category_id": 1, "area": int(mask.area(rle)), "bbox": mask.toBbox(rle).tolist()}
            segments.append({"id": number, "iscrowd": int(segment.crowd), **shape})
            encoded = rle | {"counts": rle["counts"].decode()}
            instances.append({"image_id": image_id, "category_id": 1, "segmentation": encoded, "score": 1.0})
        images.append({"id": image_id, "file_name": id_, "height": columns.shape[0], "width": columns.shape[1]})
        # pycocotools wants an id and a category on every annotation; panopticapi does not mind them.
        annotations.append(
            {"id": row + 1, "category_id": 1, "image_id": image_id, "file_name": name, "segments_info": segments}
        )
    write(path, json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": CATEGORIES}))
    return instances


def export_predictions(result: Result, folder: Path) -> Path:
    maps = (unlabelled(ids) for ids in result.predictions(range(result.point.items)) if ids is not None)
    write(folder / "instances.json", json.dumps(_write_set(folder / "predictions.json", result.scores, maps)))
    return folder / "predictions.json"


def export_truth(result: Result, folder: Path, parts: Parts) -> Path | None:
    """The ground truth that the point was scored against, with every category set to 1."""
    spec = split_dataset(result.point.config["dataset"])[0]
    # A folder may come from anyone, so it cannot name code to run: only the built-in data sets are opened.
    if spec[TARGET] not in _LABELLED or any(isinstance(value, dict) for value in spec.values()):
        return None
    dataset = parts.once(spec, lambda: build("dataset", spec))
    if "panoptic" not in dataset.provides:
        return None
    if lacking := set(result.scores.ids) - set(dataset.ids()):
        raise UserError(f"the data set no longer has {min(lacking)}")
    path = folder / f"truth-{digest([spec, result.scores.ids])[:8]}.json"
    parts.once(str(path), lambda: len(_write_set(path, result.scores, map(dataset.truth, result.scores.ids))))
    return path
