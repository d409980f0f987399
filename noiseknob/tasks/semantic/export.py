"""Writes class maps as PNGs that are named like their images, as mmsegmentation and `model=saved` read them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from noiseknob.datasets.images import smallest_id_image
from noiseknob.datasets.listing import image_stem
from noiseknob.errors import UserError
from noiseknob.processes import on_all_cores
from noiseknob.tasks.base import ExportedItems
from noiseknob.tasks.semantic import maps

_MAX_NAME_BYTES = 240


def _file_stems(ids: Sequence[str]) -> list[str]:
    """Return a distinct relative path without an extension for each item. An id that is no safe path gives its row."""
    stems: dict[str, str] = {}
    for row, id_ in enumerate(ids):
        path = PurePosixPath(image_stem(id_).replace("\\", "/"))
        is_safe = all(part not in ("/", "..") and len(part.encode()) <= _MAX_NAME_BYTES for part in path.parts)
        stem = str(path) if is_safe and path.parts and id_.isprintable() else f"{row:06d}"
        while stem.lower() in stems:
            stem = f"{stem}_{row}"
        stems[stem.lower()] = stem
    return list(stems.values())


def _write_files(folder: Path, predictions: ExportedItems, stems: Sequence[str], rows: range) -> None:
    for row, (output, _) in zip(rows, predictions.read(rows), strict=True):
        if output is None:
            raise UserError(f"the model gave no class map for {predictions.ids[row]}, so they cannot be exported")
        try:
            if (image := smallest_id_image(maps.compact(output).output)) is None:
                raise ValueError("class ids from 0 on")
        except ValueError as wanted:
            raise UserError(f"the output for {predictions.ids[row]} cannot be exported; it must be {wanted}") from None
        path = folder / f"{stems[row]}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # If it is a link, its target must not be overwritten.
        image.save(path, compress_level=3)


def write_predictions(folder: Path, predictions: ExportedItems) -> None:
    """Write a PNG of class ids for each item."""
    stems = _file_stems(predictions.ids)
    on_all_cores(partial(_write_files, folder.absolute(), predictions, stems), len(stems))
