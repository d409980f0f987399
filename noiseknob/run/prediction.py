"""Predictions for single photos: a sweep whose data set is those photos, in a folder that is not kept."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from noiseknob.datasets.listing import normal
from noiseknob.datasets.photos import PhotoSet
from noiseknob.errors import PointError, UserError
from noiseknob.plugins.build import TARGET
from noiseknob.run.planning import Paths, SweepConfig, check_sweep
from noiseknob.run.point import Point
from noiseknob.run.runner import DataCheck, Runner
from noiseknob.sweeps.folder import claim
from noiseknob.sweeps.results import results_of

PREDICTING = ("evaluator=none",)  # A photo has no labels, so the evaluator only holds the thresholds.


class ImagePrediction(NamedTuple):
    name: str
    settings: dict[str, Any]  # Those that differ between the points.
    point: Point
    output: NDArray[Any] | None  # None for a blanked image.


def photo_files(files: dict[str, str]) -> PhotoSet:
    """An item's id seeds its noise. It is the file's name, as in `dataset=folder`."""
    return PhotoSet({normal(name): Path(file) for name, file in files.items()}, None)


def save_photo(photo: Any, folder: Path) -> tuple[str, Path]:
    """The name and the file of a path, a PIL image or an array. The last two are written into `folder`."""
    if isinstance(photo, str | os.PathLike):
        path = Path(photo).expanduser()
        if not path.is_file():
            raise UserError(f"{path} is not a file; check the path")
        return path.name, path
    if not isinstance(photo, Image.Image):
        pixels = np.asarray(photo)
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
            raise UserError(
                f"the photo has the shape {pixels.shape} and the type {pixels.dtype}; give a path, a PIL image, or "
                "uint8 of the shape (rows, cols, 3)"
            )
        photo = Image.fromarray(pixels)
    file = folder / "photo.tiff"  # Lossless and quick, in every mode. It is then read as any other photo.
    ImageOps.exif_transpose(photo).save(file, compression="raw")
    return Path(getattr(photo, "filename", "") or "photo.png").name, file


def _on_photos(config: dict[str, Any], photos: Mapping[str, Path], runner: Runner) -> dict[str, Any]:
    files = {name: str(path.absolute()) for name, path in photos.items()}
    dataset = {TARGET: f"{__name__}.photo_files", "files": files, "haze": config["dataset"].get("haze", 0)}
    runtime = dict(config["runtime"])
    if len(photos) == 1 and runtime.get("workers") is None:  # Another process would only cost its start.
        runtime |= {"workers": 1, "overlap": False}
    config = config | {"dataset": dataset, "runtime": runtime}
    if "image" not in runner.components.model(runner.components.normalise(config)["model"]).takes:
        raise UserError(f"model={config['choices']['model']} takes no photos; choose one that does, or use `run`")
    return config


def predictions(request: SweepConfig, photos: Mapping[str, Path], runner: Runner) -> Iterator[ImagePrediction]:
    """For each point, and in it for each photo. `photos` maps names to files."""
    if others := [key for key in request.typed if key.partition(".")[0] == "dataset" and key != "dataset.haze"]:
        raise UserError(f"{others[0]} does not apply, since the photos are the data set; remove it")
    if request.launcher:
        raise UserError("hydra/launcher does not apply to single photos; remove it, or use `run dataset=folder`")
    with tempfile.TemporaryDirectory(prefix="noiseknob-") as folder:
        configs = [_on_photos(config, photos, runner) for config in request.points]
        paths = Paths(Path(folder), request.paths.cache)
        sweep = check_sweep(replace(request, points=configs, paths=paths, controls=False), runner.components)
        points = [runner.components.point(spec.config) for spec in sweep.points]
        with claim(sweep), DataCheck(points) as data_check:
            sweep.save()
            runner.run(sweep, sweep.points, data_check)

        varied = [key for key in sweep.swept if len({repr(spec.setting(key)) for spec in sweep.points}) > 1]
        names = {normal(name): name for name in photos}
        for point, result in zip(points, results_of(sweep), strict=True):
            if not result.finished:
                failure = PointError(f"{sweep.label(result.point)} failed: {result.error()}")
                failure.add_note((result.folder / "error.txt").read_text("utf-8"))
                raise failure
            settings = {key: result.point.setting(key) for key in varied}
            outputs = result.predictions(range(len(photos)))
            for id_, output in zip(result.scores.ids, outputs, strict=True):
                yield ImagePrediction(names[id_], settings, point, None if output is None else np.array(output))
