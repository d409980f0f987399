"""Predictions in COCO's formats, for panopticapi and pycocotools."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from pycocotools import mask

from noiseknob.datasets.base import Panoptic, unlabelled
from noiseknob.datasets.images import id_colours
from noiseknob.errors import UserError
from noiseknob.execution.components import Components
from noiseknob.execution.point import split_dataset
from noiseknob.files import atomic, digest, write
from noiseknob.parallel import on_all_cores
from noiseknob.plugins.build import TARGET
from noiseknob.sweeps.results import Result, Scores

CATEGORIES = [{"id": 1, "name": "segment", "isthing": 1}]
_LABELLED = [f"noiseknob.datasets.{name}" for name in ("scenes.Scenes", "coco.coco", "ade20k.ade20k", "folder.folder")]


def _write_png(path: Path, segmentation: Panoptic) -> tuple[tuple[int, ...], list[Any], list[Any]]:
    """Returns its size, its `segments_info`, and each segment's run-length mask."""
    with atomic(path) as file:
        id_colours(segmentation.ids).save(file, "PNG", compress_level=3)
    columns, segments, masks = np.asfortranarray(segmentation.ids), [], []
    for number, segment in segmentation.segments.items():
        rle = mask.encode((columns == number).view(np.uint8))
        shape = {"category_id": 1, "area": int(mask.area(rle)), "bbox": mask.toBbox(rle).tolist()}
        segments.append({"id": number, "iscrowd": int(segment.crowd), **shape})
        masks.append(rle | {"counts": rle["counts"].decode()})
    return columns.shape, segments, masks


def _png_names(ids: Iterable[str]) -> list[str]:
    names: dict[str, str] = {}
    for row, id_ in enumerate(ids):
        name = f"{PurePosixPath(id_).stem}.png"
        while name.lower() in names:
            name = f"{row}_{name}"
        names[name.lower()] = name
    return list(names.values())


def _write_set(path: Path, scores: Scores, segmentations: Iterable[Panoptic]) -> list[dict[str, Any]]:
    """Writes a panoptic JSON and its PNGs, and returns the same segments as run-length masks."""
    images, annotations, instances, names = [], [], [], _png_names(scores.ids)
    calls = zip((path.absolute().with_suffix("") / name for name in names), segmentations, strict=True)
    for row, ((height, width), segments, masks) in enumerate(on_all_cores(_write_png, calls, len(names))):
        id_, name, given = scores.ids[row], names[row], scores.described["image_id"][row]
        image_id = row + 1 if given is None else given
        instances += [{"image_id": image_id, "category_id": 1, "segmentation": rle, "score": 1.0} for rle in masks]
        images.append({"id": image_id, "file_name": id_, "height": height, "width": width})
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


def export_truth(result: Result, folder: Path, components: Components) -> Path | None:
    """The ground truth that the point was scored against, with every category set to 1."""
    spec = split_dataset(result.point.config["dataset"])[0]
    # A folder may come from anyone, so it cannot name code to run: only the built-in data sets are opened.
    if spec[TARGET] not in _LABELLED or any(isinstance(value, dict) for value in spec.values()):
        return None
    dataset = components.dataset(spec).dataset
    if "panoptic" not in dataset.provides:
        return None
    if lacking := set(result.scores.ids) - set(dataset.ids()):
        raise UserError(f"the data set no longer has {min(lacking)}")
    path = folder / f"truth-{digest([spec, result.scores.ids])[:8]}.json"
    if components.first_time("export", str(path)):
        _write_set(path, result.scores, map(dataset.truth, result.scores.ids))
    return path
