"""Writes id maps in COCO's formats, for panopticapi and pycocotools."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from noiseknob.datasets.base import IdMap, Panoptic, unlabelled
from noiseknob.datasets.images import encode_id_png
from noiseknob.errors import UserError
from noiseknob.files import write
from noiseknob.processes import on_all_cores
from noiseknob.tasks.base import ExportedItems

CATEGORIES = [{"id": 1, "name": "segment", "isthing": 1}]
ScoredPanoptic = tuple[Panoptic, Mapping[int, float] | None]  # The segments' scores are None for ground truth.


def _rle_masks(ids: IdMap, segment_ids: Iterable[int]) -> list[Any]:
    """Return each segment's mask in COCO's run-length encoding, from one pass over the pixels."""
    from pycocotools import mask

    columns = ids.T.ravel()
    bounds = np.concatenate([[0], np.flatnonzero(columns[1:] != columns[:-1]) + 1, [ids.size]])
    values, runs = columns[bounds[:-1]], np.stack([bounds[:-1], bounds[1:]], 1)
    masks = []
    for id_ in segment_ids:
        lengths = np.diff(np.concatenate([[0], runs[values == id_].ravel(), [ids.size]])).tolist()
        masks.append({"size": ids.shape, "counts": lengths if lengths[-1] else lengths[:-1]})
    return list(mask.frPyObjects(masks, *ids.shape)) if masks else []


def _segments_info(segmentation: Panoptic, masks: list[Any]) -> list[dict[str, Any]]:
    """Return the `segments_info` entries of a COCO annotation, given each segment's run-length mask."""
    from pycocotools import mask

    return [
        {
            "id": id_,
            "iscrowd": int(segment.crowd),
            "category_id": 1,
            "area": int(mask.area(rle)),
            "bbox": mask.toBbox(rle).tolist(),
        }
        for (id_, segment), rle in zip(segmentation.segments.items(), masks, strict=True)
    ]


def _png_names(ids: Iterable[str]) -> list[str]:
    """Return a PNG file name for each item id. The names are distinct, even where case is ignored."""
    names: dict[str, str] = {}
    for row, id_ in enumerate(ids):
        name = f"{PurePosixPath(id_).stem}.png"
        while name.lower() in names:
            name = f"{row}_{name}"
        names[name.lower()] = name
    return list(names.values())


def _write_pngs(
    folder: Path, items: ExportedItems, names: list[str], read: Callable[[range], Iterable[ScoredPanoptic]], rows: range
) -> tuple[list[Any], list[Any], list[Any]]:
    """Write the PNGs of the items in `rows`.

    Returns their entries in `images` and in `annotations`, and their scored segments as COCO instances.
    """
    images, annotations, instances = [], [], []
    for row, (segmentation, scores) in zip(rows, read(rows), strict=True):
        id_, dataset_id, name = items.ids[row], items.image_ids[row], names[row]
        (folder / name).unlink(missing_ok=True)  # If it is a link, its target must not be overwritten.
        (folder / name).write_bytes(encode_id_png(segmentation.ids))
        image_id = row + 1 if dataset_id is None else dataset_id
        height, width = segmentation.ids.shape
        masks = _rle_masks(segmentation.ids, segmentation.segments)
        images.append({"id": image_id, "file_name": id_, "height": height, "width": width})
        # pycocotools needs an id and a category on every annotation, and panopticapi ignores them.
        common = {"category_id": 1, "image_id": image_id}
        segments = _segments_info(segmentation, masks)
        annotations.append({"id": row + 1, **common, "file_name": name, "segments_info": segments})
        if scores is not None:
            for segment_id, rle in zip(segmentation.segments, masks, strict=True):
                json_rle = rle | {"counts": rle["counts"].decode()}
                instances.append(common | {"segmentation": json_rle, "score": scores.get(segment_id, 1.0)})
    return images, annotations, instances


def _write_panoptic(path: Path, items: ExportedItems, read: Callable[[range], Iterable[ScoredPanoptic]]) -> list[Any]:
    """Write a panoptic JSON and the folder of its PNGs. Return the scored segments as COCO instances.

    The JSON is deleted first and written last, so it exists only while its PNGs are complete.
    """
    folder = path.absolute().with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    chunks = on_all_cores(partial(_write_pngs, folder, items, _png_names(items.ids), read), len(items.ids))
    images, annotations, instances = (
        [entry for part in parts for entry in part] for parts in zip(*chunks, strict=True)
    )
    write(path, json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": CATEGORIES}))
    return instances


def _read_predictions(predictions: ExportedItems, rows: range) -> Iterator[ScoredPanoptic]:
    for ids, confidence in predictions.read(rows):
        if ids is None:
            raise UserError("the model gave no id map for one of the items, so they cannot be exported")
        assert isinstance(confidence, Mapping)
        yield unlabelled(ids), confidence


def _read_truth(truth: ExportedItems, rows: range) -> Iterator[ScoredPanoptic]:
    return ((segmentation, None) for segmentation, _ in truth.read(rows))


def write_predictions(folder: Path, predictions: ExportedItems) -> Path:
    """Write a panoptic JSON with its PNGs, and an instance JSON. Return the panoptic JSON."""
    instances = _write_panoptic(folder / "predictions.json", predictions, partial(_read_predictions, predictions))
    write(folder / "instances.json", json.dumps(instances))
    return folder / "predictions.json"


def write_truth(path: Path, truth: ExportedItems) -> None:
    """Write the ground truth as a panoptic JSON with its PNGs, with every category set to 1."""
    _write_panoptic(path, truth, partial(_read_truth, truth))
