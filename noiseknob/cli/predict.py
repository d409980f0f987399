"""`noiseknob predict`."""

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
from noiseknob.files import MARKER, digest_path, read_json, write, write_json
from noiseknob.plugins.imports import import_paths
from noiseknob.processes import cores
from noiseknob.run import session
from noiseknob.run.prediction import PREDICTING, ImagePrediction, predictions
from noiseknob.store.codec import pack, suffix

_MAX_THREADS = 8
_PHOTOS_AT_ONCE = 512  # Their names are part of a config, which goes to a worker with each batch.


def main(arguments: Namespace) -> int:
    overrides = [word for word in arguments.overrides if _is_override(word)]
    photos = [photo for word in arguments.overrides if not _is_override(word) for photo in _photos(Path(word))]
    if not photos:
        raise UserError("name a photo, as in: noiseknob predict photo.jpg schedule.lam=1.3")
    try:
        with session.command(import_paths(arguments.config_dir)) as runner:
            request = compose([*PREDICTING, *overrides], arguments.multirun, arguments.config_dir)
            for some in _in_sets(list(dict.fromkeys(photos))):
                for prediction, files in _drawn(predictions(request, some, runner)):
                    written = _save(prediction, files, request.paths.out)
                    print(f"{some[prediction.name]}: {' and '.join(map(str, written)) or 'blanked by the model'}")
    except PointError as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _is_override(word: str) -> bool:
    return bool(re.match(r"[+~]*[\w./@]+=|~[\w.]+$", word)) and not Path(word[:255]).is_file()


def _photos(path: Path) -> list[tuple[str, Path]]:
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is neither a photo nor KEY=VALUE; check the path")
        return [(normal(path.name), path)]
    if not (photos := Listing(path).photos()):
        raise UserError(f"{path} holds no JPEG, PNG or other photo; check the path")
    return list(photos.items())


def _in_sets(photos: Sequence[tuple[str, Path]]) -> list[dict[str, Path]]:
    """Photos of different folders may share a name, which the items of one data set cannot."""
    sets: list[dict[str, Path]] = [{}]
    for name, path in photos:
        if name in sets[-1] or len(sets[-1]) == _PHOTOS_AT_ONCE:
            sets.append({})
        sets[-1][name] = path
    return sets


def _files(prediction: ImagePrediction) -> Iterator[tuple[str, bytes]]:
    """The endings of their names, and their content."""
    point, output = prediction.point, prediction.output
    if output is None:
        return
    photo = np.asarray(point.dataset.input(prediction.name, point.selection.haze))
    if (overlay := point.task.overlay(photo, output)) is not None:
        yield ".overlay.png", pack(overlay)
    content, kind = pack(output), _file_name(point.task.file_label)
    yield f".{kind}{suffix(content)}", content


def _drawn(found: Iterator[ImagePrediction]) -> Iterator[tuple[ImagePrediction, dict[str, bytes]]]:
    """On several cores, since PNGs take longer than a small model does; a few at a time, since photos are large."""
    threads = min(cores(), _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        while some := list(itertools.islice(found, 4 * threads)):
            yield from zip(some, pool.map(dict, map(_files, some)), strict=True)


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.=+ -]", "_", text).encode()[:200].decode(errors="ignore")


def _save(prediction: ImagePrediction, files: dict[str, bytes], folder: Path) -> list[Path]:
    """Under the first name that is free, or that holds just this already."""
    settings = "".join(f".{key.removeprefix('schedule.')}={value}" for key, value in prediction.settings.items())
    stem = _file_name(str(Path(prediction.name).with_suffix("")) + settings)
    for number in itertools.count(1):
        paths = {folder / f"{stem}{f'-{number}' * (number > 1)}{ending}": files[ending] for ending in files}
        if all(_is_free(path, content) for path, content in paths.items()):
            break
    new = [path for path in paths if not path.exists()]
    for path in new:
        write(path, paths[path])
    _mark(folder, new)
    return list(paths)


def _is_free(path: Path, content: bytes) -> bool:
    return path.read_bytes() == content if path.is_file() else not (path.exists() or path.is_symlink())


def _mark(folder: Path, paths: Sequence[Path]) -> None:
    """So that `dataset=folder` does not take them for photos."""
    marker = read_json(folder / MARKER) if (folder / MARKER).exists() else {}
    views = marker.get("views", {}) | {path.name: digest_path(path) for path in paths}
    # To a later sweep in this folder they show other results than its own, so it keeps them in `replaced/`.
    write_json(folder / MARKER, {"shown": ["predictions"]} | marker | {"views": views})
