"""Id maps in COCO's formats, for panopticapi and pycocotools."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from noiseknob.datasets.base import IdMap, Panoptic, unlabelled
from noiseknob.datasets.images import id_png
from noiseknob.errors import UserError
from noiseknob.files import write
from noiseknob.processes import on_all_cores
from noiseknob.tasks.base import ExportedItems

CATEGORIES = [{"id": 1, "name": "segment", "isthing": 1}]
Scored = tuple[Panoptic, Mapping[int, float] | None]  # With its segments' scores; ground truth has none.


def _masks(ids: IdMap, numbers: Iterable[int]) -> list[Any]:
    """Each segment's run-length mask, from one pass over the pixels."""
    from pycocotools import mask

    columns = ids.T.ravel()
    bounds = np.concatenate([[0], np.flatnonzero(columns[1:] != columns[:-1]) + 1, [ids.size]])
    values, runs = columns[bounds[:-1]], np.stack([bounds[:-1], bounds[1:]], 1)
    masks = []
    for number in numbers:
        lengths = np.diff(np.concatenate([[0], runs[values == number].ravel(), [ids.size]])).tolist()
        masks.append({"size": ids.shape, "counts": lengths if lengths[-1] else lengths[:-1]})
    return list(mask.frPyObjects(masks, *ids.shape)) if masks else []


def _segments_info(segmentation: Panoptic, masks: list[Any]) -> list[dict[str, Any]]:
    from pycocotools import mask

    return [
        {
            "id": number,
            "iscrowd": int(segment.crowd),
            "category_id": 1,
            "area": int(mask.area(rle)),
            "bbox": mask.toBbox(rle).tolist(),
        }
        for (number, segment), rle in zip(segmentation.segments.items(), masks, strict=True)
    ]


def _png_names(ids: Iterable[str]) -> list[str]:
    names: dict[str, str] = {}
    for row, id_ in enumerate(ids):
        name = f"{PurePosixPath(id_).stem}.png"
        while name.lower() in names:
            name = f"{row}_{name}"
        names[name.lower()] = name
    return list(names.values())


def _write_pngs(
    folder: Path, items: ExportedItems, names: list[str], read: Callable[[range], Iterable[Scored]], rows: range
) -> tuple[list[Any], list[Any], list[Any]]:
    """Returns their entries in `images` and `annotations`, and the scored segments as run-length masks."""
    images, annotations, instances = [], [], []
    for row, (segmentation, scores) in zip(rows, read(rows), strict=True):
        id_, given, name = items.ids[row], items.image_ids[row], names[row]
        (folder / name).unlink(missing_ok=True)  # A link there must not be written through.
        (folder / name).write_bytes(id_png(segmentation.ids))
        image_id, (height, width) = row + 1 if given is None else given, segmentation.ids.shape
        masks = _masks(segmentation.ids, segmentation.segments)
        images.append({"id": image_id, "file_name": id_, "height": height, "width": width})
        # pycocotools wants an id and a category on every annotation; panopticapi does not mind them.
        common = {"category_id": 1, "image_id": image_id}
        segments = _segments_info(segmentation, masks)
        annotations.append({"id": row + 1, **common, "file_name": name, "segments_info": segments})
        if scores is not None:
            instances += [
                common | {"segmentation": rle | {"counts": rle["counts"].decode()}, "score": scores.get(number, 1.0)}
                for number, rle in zip(segmentation.segments, masks, strict=True)
            ]
    return images, annotations, instances


def _write_set(path: Path, items: ExportedItems, read: Callable[[range], Iterable[Scored]]) -> list[Any]:
    """Writes a panoptic JSON, which is there only while its PNGs are whole, and returns the scored segments."""
    folder = path.absolute().with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    stretches = on_all_cores(partial(_write_pngs, folder, items, _png_names(items.ids), read), len(items.ids))
    images, annotations, instances = (
        [entry for part in parts for entry in part] for parts in zip(*stretches, strict=True)
    )
    write(path, json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": CATEGORIES}))
    return instances


def _predicted(predictions: ExportedItems, rows: range) -> Iterator[Scored]:
    for ids, confidence in predictions.read(rows):
        if ids is None:
            raise UserError("the model gave no id map for one of the items, so they cannot be exported")
        yield unlabelled(ids), confidence


def _true(truth: ExportedItems, rows: range) -> Iterator[Scored]:
    return ((segmentation, None) for segmentation, _ in truth.read(rows))


def write_predictions(folder: Path, predictions: ExportedItems) -> Path:
    """Write a panoptic JSON with its PNGs, and an instance JSON. Return the panoptic JSON."""
    instances = _write_set(folder / "predictions.json", predictions, partial(_predicted, predictions))
    write(folder / "instances.json", json.dumps(instances))
    return folder / "predictions.json"


def write_truth(path: Path, truth: ExportedItems) -> None:
    """Write the ground truth as a panoptic JSON with its PNGs, with every category set to 1."""
    _write_set(path, truth, partial(_true, truth))
