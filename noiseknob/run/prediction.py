"""Predicts on single images, by running a sweep on them in a temporary folder."""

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
from noiseknob.datasets.photos import ImageDataset
from noiseknob.errors import PointError, UserError
from noiseknob.plugins.build import TARGET
from noiseknob.run.planning import Paths, SweepConfig, check_sweep
from noiseknob.run.point import Point
from noiseknob.run.runner import DataCheck, Runner
from noiseknob.sweeps.folder import lock_folder
from noiseknob.sweeps.results import results_of

# The images have no labels, so the evaluator only holds the thresholds.
PREDICT_OVERRIDES = ("evaluator=none", "dataset=given_images")
PREDICT_CHOICES = {"dataset/given_images": f"{__name__}.image_files"}
_DATASET_KEYS = ("haze", "white")


class ImagePrediction(NamedTuple):
    """The output for the input image called `name`, under one point."""

    name: str
    settings: dict[str, Any]  # The point's values of the keys that differ between the points.
    point: Point
    output: NDArray[Any] | None  # None for a blanked image.


def image_files(files: dict[str, str], white: float | None = None) -> ImageDataset:
    """Return a data set of these files, given by name.

    An item's id is its name, as in `dataset=folder`, so that it seeds the same noise.
    """
    return ImageDataset({normal(name): Path(file) for name, file in files.items()}, None).with_white(white)


def save_image(image: Any, folder: Path) -> tuple[str, Path]:
    """Return a name and a file for an input image. Raise UserError if it is a missing file or an invalid array.

    Args:
        image: A path, a PIL image, or a uint8 array of the shape (rows, cols), (rows, cols, 3) or (rows, cols, 4).
        folder: Where a PIL image or an array is written.
    """
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        if not path.is_file():
            raise UserError(f"{path} is not a file; check the path")
        return path.name, path
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
            raise UserError(
                f"the image has the shape {pixels.shape} and the type {pixels.dtype}; give a path, a PIL image, or "
                "uint8 of the shape (rows, cols, 3)"
            )
        image = Image.fromarray(pixels)
    file = folder / "photo.tiff"  # TIFF is lossless and fast in every mode. The file is then read like any other.
    ImageOps.exif_transpose(image).save(file, compression="raw")
    return Path(getattr(image, "filename", "") or "photo.png").name, file


def _with_images(config: dict[str, Any], images: Mapping[str, Path], runner: Runner) -> dict[str, Any]:
    """Return the config with these images as its data set. Raise UserError if its model does not take images."""
    files = {name: str(path.absolute()) for name, path in images.items()}
    dataset = {key: value for key, value in config["dataset"].items() if key in (TARGET, *_DATASET_KEYS)}
    dataset["files"] = files
    runtime = dict(config["runtime"])
    if len(images) == 1 and runtime.get("workers") is None:  # Starting another process would only add time.
        runtime |= {"workers": 1, "overlap": False}
    config = config | {"dataset": dataset, "runtime": runtime}
    if "image" not in runner.components.model(runner.components.normalise(config)["model"]).takes:
        raise UserError(f"model={config['choices']['model']} takes no images; choose one that does, or use `run`")
    return config


def predictions(request: SweepConfig, images: Mapping[str, Path], runner: Runner) -> Iterator[ImagePrediction]:
    """Run the request's points on these images, and yield the predictions point by point.

    Args:
        request: The points to run. Of the `dataset` keys, only `haze` and `white` may be set.
        images: The file of each input image, by name.
        runner: Runs the points.

    Raises:
        UserError: If the request sets another `dataset` key or a launcher, or is otherwise invalid.
        PointError: If a point fails.
    """
    others = [key for key in request.typed if key.startswith("dataset.") and key.partition(".")[2] not in _DATASET_KEYS]
    if any(point["choices"]["dataset"] != "given_images" for point in request.points):
        others.insert(0, "dataset")
    if others:
        raise UserError(f"{others[0]} does not apply, since the images are the data set; remove it")
    if request.launcher:
        raise UserError("hydra/launcher does not apply to single images; remove it, or use `run dataset=folder`")
    with tempfile.TemporaryDirectory(prefix="noiseknob-") as folder:
        configs = [_with_images(config, images, runner) for config in request.points]
        paths = Paths(Path(folder), request.paths.cache)
        sweep = check_sweep(replace(request, points=configs, paths=paths, controls=False), runner.components)
        points = [runner.components.point(spec.config) for spec in sweep.points]
        with lock_folder(sweep), DataCheck(points) as data_check:
            sweep.save()
            runner.run(sweep, sweep.points, data_check)

        varied = [key for key in sweep.swept if len({repr(spec.setting(key)) for spec in sweep.points}) > 1]
        names = {normal(name): name for name in images}
        for point, result in zip(points, results_of(sweep), strict=True):
            if not result.finished:
                failure = PointError(f"{sweep.label(result.point)} failed: {result.error()}")
                failure.add_note((result.folder / "error.txt").read_text("utf-8"))
                raise failure
            settings = {key: result.point.setting(key) for key in varied}
            outputs = result.predictions(range(len(images)))
            for id_, output in zip(result.scores.ids, outputs, strict=True):
                yield ImagePrediction(names[id_], settings, point, None if output is None else np.array(output))
