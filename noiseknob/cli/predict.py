"""`noiseknob predict`: writes the model's prediction and an overlay for each input image."""

import itertools
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from noiseknob.config.compose import compose
from noiseknob.datasets.listing import Listing, normal
from noiseknob.errors import PointError, UserError, one_line
from noiseknob.files import write
from noiseknob.outputs import record_predictions
from noiseknob.plugins.imports import import_paths
from noiseknob.processes import cores
from noiseknob.run import session
from noiseknob.run.prediction import PREDICT_CHOICES, PREDICT_OVERRIDES, ImagePrediction, predictions
from noiseknob.store.codec import pack, suffix

_MAX_THREADS = 8
_IMAGES_AT_ONCE = 512  # Their names are part of a config, which goes to a worker with each batch.


def main(arguments: Namespace) -> int:
    """Write the predictions for the images among the arguments. Return the exit status."""
    overrides = [word for word in arguments.overrides if _is_override(word)]
    images = [image for word in arguments.overrides if not _is_override(word) for image in _list_images(Path(word))]
    if not images:
        raise UserError("name an image, as in: noiseknob predict image.jpg schedule.lam=1.3")
    try:
        with session.command(import_paths(arguments.config_dir)) as runner:
            request = compose(
                [*PREDICT_OVERRIDES, *overrides], arguments.multirun, arguments.config_dir, PREDICT_CHOICES
            )
            for dataset in _split_into_datasets(list(dict.fromkeys(images))):
                for prediction, files in _encode_in_parallel(predictions(request, dataset, runner)):
                    written = _save(prediction, files, request.paths.out)
                    outcome = " and ".join(map(str, written)) if written else "blanked by the model"
                    print(f"{dataset[prediction.name]}: {outcome}")
    except PointError as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _is_override(word: str) -> bool:
    """Return whether a word of the command line is an override, and not the path of an image."""
    return bool(re.match(r"[+~]*[\w./@]+=|~[\w.]+$", word)) and not Path(word[:255]).is_file()


def _list_images(path: Path) -> list[tuple[str, Path]]:
    """Return the name and the path of an image file, or of each image under a folder."""
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is neither an image nor KEY=VALUE; check the path")
        return [(normal(path.name), path)]
    if not (images := Listing(path).photos()):
        raise UserError(f"{path} holds no JPEG, PNG or other image; check the path")
    return list(images.items())


def _split_into_datasets(images: Sequence[tuple[str, Path]]) -> list[dict[str, Path]]:
    """Split the images into data sets of at most `_IMAGES_AT_ONCE`, in each of which the names are unique.

    Images from different folders may share a name, but the items of one data set may not.
    """
    datasets: list[dict[str, Path]] = [{}]
    for name, path in images:
        if name in datasets[-1] or len(datasets[-1]) == _IMAGES_AT_ONCE:
            datasets.append({})
        datasets[-1][name] = path
    return datasets


def _encode_files(prediction: ImagePrediction) -> Iterator[tuple[str, bytes]]:
    """Yield the ending of the name and the content of each file for a prediction. A blanked one has no files."""
    point, output = prediction.point, prediction.output
    if output is None:
        return
    image = np.asarray(point.dataset.input(prediction.name, point.selection.haze))
    if (overlay := point.task.overlay(image, output)) is not None:
        yield ".overlay.png", pack(overlay)
    content, kind = pack(output, point.task.holds_ids), _safe_file_name(point.task.file_label)
    yield f".{kind}{suffix(content)}", content


def _encode_in_parallel(found: Iterator[ImagePrediction]) -> Iterator[tuple[ImagePrediction, dict[str, bytes]]]:
    """Yield each prediction with its encoded files, by the endings of their names.

    It uses several threads, because encoding PNGs takes longer than running a small model. It takes a few predictions
    at a time, because images are large.
    """
    threads = min(cores(), _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(itertools.islice(found, 4 * threads)):
            yield from zip(batch, pool.map(dict, map(_encode_files, batch)), strict=True)


def _safe_file_name(text: str) -> str:
    """Return the text with `_` in place of characters that are unsafe in a file name, cut to 200 bytes."""
    return re.sub(r"[^\w.=+ -]", "_", text).encode()[:200].decode(errors="ignore")


def _save(prediction: ImagePrediction, files: dict[str, bytes], folder: Path) -> list[Path]:
    """Write a prediction's files into the folder, and return their paths.

    Nothing is overwritten: if a file with other content has the name, `-2`, `-3` and so on are tried.
    """
    settings = "".join(f".{key.removeprefix('schedule.')}={value}" for key, value in prediction.settings.items())
    stem = _safe_file_name(str(Path(prediction.name).with_suffix("")) + settings)
    for number in itertools.count(1):
        name = stem if number == 1 else f"{stem}-{number}"
        paths = {folder / f"{name}{ending}": content for ending, content in files.items()}
        if all(_can_write(path, content) for path, content in paths.items()):
            break
    new = [path for path in paths if not path.exists()]
    record_predictions(folder, [path.name for path in new])  # So that `dataset=folder` does not read them as inputs.
    for path in new:
        write(path, paths[path])
    return list(paths)


def _can_write(path: Path, content: bytes) -> bool:
    """Return whether the path is unused, or is a file that already has this content."""
    return path.read_bytes() == content if path.is_file() else not (path.exists() or path.is_symlink())
