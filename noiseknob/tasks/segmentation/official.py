"""Class-agnostic counts from the panopticapi package itself."""

import contextlib
import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from noiseknob.datasets.base import Panoptic
from noiseknob.datasets.images import id_colours


def official_counts(truth: Panoptic, prediction: Panoptic, true_area: Mapping[int, int]) -> dict[str, float]:
    """panopticapi reads PNGs from disk, and trusts the areas that it is given: these are counted ones."""
    from panopticapi.evaluation import pq_compute_single_core

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):

        def annotation(name: str, segmentation: Panoptic, area: Mapping[int, int]) -> dict[str, Any]:
            id_colours(segmentation.ids).save(Path(folder, name), compress_level=1)
            segments = [
                {"id": id_, "category_id": 1, "iscrowd": int(segment.crowd), "area": area.get(id_, 0)}
                for id_, segment in segmentation.segments.items()
            ]
            return {"image_id": 0, "file_name": name, "segments_info": segments}

        pair = annotation("truth.png", truth, true_area), annotation("prediction.png", prediction, {})
        result = pq_compute_single_core(0, [pair], folder, folder, {1: {"id": 1, "isthing": 1}})[1]
    return {"tp": result.tp, "fp": result.fp, "fn": result.fn, "iou_sum": float(result.iou)}
