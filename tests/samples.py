"""Small data sets in users' formats, made of generated scenes."""

import json

import numpy as np
from PIL import Image

from noiseknob.datasets.images import ids_to_image
from noiseknob.datasets.scenes import draw_scene

ROWS = 56  # Not square, so that a mix-up of rows and columns shows.


def scene(number):
    picture, ids = draw_scene(number)
    return picture[:ROWS], ids[:ROWS]


def write_folder(root, count=3, suffix=".png"):
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    for number in range(count):
        picture, ids = scene(number)
        Image.fromarray(picture).save(root / f"images/{number}{suffix}")
        Image.fromarray(ids).save(root / f"labels/{number}.png")
    return root


def write_coco(root, count=3):
    for folder in ("val2017", "annotations/panoptic_val2017"):
        (root / folder).mkdir(parents=True)
    document = {"images": [], "annotations": [], "categories": [{"id": 1, "isthing": 1}, {"id": 2, "isthing": 0}]}
    for number in range(count):
        picture, ids = scene(number)
        ids = ids.astype(np.uint32) * 70_001
        Image.fromarray(picture).save(root / f"val2017/{number}.png")
        ids_to_image(ids).save(root / f"annotations/panoptic_val2017/{number}.png")
        segments = [
            {"id": int(id_), "category_id": 1 + int(id_ < 250_000), "iscrowd": 0, "area": int((ids == id_).sum())}
            for id_ in np.unique(ids)
        ]
        document["images"].append({"id": 100 - number, "file_name": f"{number}.png", "height": ROWS, "width": 64})
        document["annotations"].append(
            {"image_id": 100 - number, "file_name": f"{number}.png", "segments_info": segments}
        )
    (root / "annotations/panoptic_val2017.json").write_text(json.dumps(document))
    return root


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def resave(folder, change):
    for path in sorted(folder.iterdir()):
        change(Image.open(path).copy()).save(path)
