"""Inputs for the benchmarks: synthetic COCO-size images with labels."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from noiseknob.datasets.base import IdMap, Picture, present
from noiseknob.datasets.images import ids_to_image

ROWS, COLS = 480, 640
DISTINCT = 100  # Larger sets repeat this many files as hard links, which take as long to read.


def segmentation(number: int, jitter: int = 0) -> IdMap:
    """Return an id map of about a dozen ragged regions with 24-bit ids, and some void.

    Another `jitter` moves the borders, which gives an imperfect prediction.
    """
    rng = np.random.default_rng(number)
    ids = np.append(rng.integers(1, 2**24, 13, np.uint32), np.uint32(0))
    fields = rng.normal(size=(len(ids), 3, 4))
    detail = np.random.default_rng([number, jitter]).normal(0, 0.12, (len(ids), 30, 40))

    def smooth(field: Any) -> Any:
        return np.asarray(Image.fromarray(field.astype(np.float32)).resize((COLS, ROWS), Image.Resampling.BICUBIC))

    return ids[np.argmax([smooth(coarse) + smooth(fine) for coarse, fine in zip(fields, detail, strict=True)], 0)]


def image(number: int) -> Picture:
    """Return an input image: `segmentation(number)` in colours, with noise."""
    noise = np.random.default_rng(number).integers(0, 32, (ROWS, COLS, 3), np.uint8)
    return np.asarray(ids_to_image(segmentation(number))) // 8 * 7 + noise


def panoptic_set(path: Path, count: int, jitter: int = 0) -> Path:
    """Write a panoptic JSON with `count` PNGs, unless it exists, and return its path."""
    if path.exists():
        return path
    pngs, listed = path.with_suffix(""), []
    pngs.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        if number < DISTINCT:
            ids = segmentation(number, jitter)
            ids_to_image(ids).save(pngs / f"{number:06d}.png")
            areas = {id_: int((ids == id_).sum()) for id_ in present(ids)}
            listed.append([{"id": i, "category_id": i % 133, "iscrowd": 0, "area": area} for i, area in areas.items()])
        else:
            os.link(pngs / f"{number % DISTINCT:06d}.png", pngs / f"{number:06d}.png")
    document = {
        "images": [{"id": n, "file_name": f"{n:06d}.jpg"} for n in range(count)],
        "annotations": [
            {"image_id": n, "file_name": f"{n:06d}.png", "segments_info": listed[n % DISTINCT]} for n in range(count)
        ],
        "categories": [{"id": n, "isthing": int(n < 80)} for n in range(133)],
    }
    path.write_text(json.dumps(document))
    return path


def image_folder(folder: Path, count: int, distinct: int = DISTINCT) -> Path:
    """Write a folder of `count` JPEG images, unless it exists, and return it."""
    if not folder.exists():
        folder.mkdir(parents=True)
        for number in range(count):
            if number < distinct:
                Image.fromarray(image(number)).save(folder / f"{number:06d}.jpg", quality=95)
            else:
                os.link(folder / f"{number % distinct:06d}.jpg", folder / f"{number:06d}.jpg")
    return folder


def coco(root: Path, count: int, distinct: int = DISTINCT) -> Path:
    """Write a data set in COCO's layout, unless it exists, and return its root."""
    image_folder(root / "val2017", count, distinct)
    panoptic_set(root / "annotations/panoptic_val2017.json", count)
    return root
