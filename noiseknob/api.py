"""`sweep`, `load` and `predict`, and what the commands share with them. See docs/python.md."""

import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from PIL import Image

from noiseknob.analysis.series import check_plot
from noiseknob.config.compose import compose
from noiseknob.config.secrets import without_secrets
from noiseknob.config.settings import Settings, overrides_of, with_main_held
from noiseknob.errors import PointError, UserError
from noiseknob.plugins.imports import held_names, import_paths
from noiseknob.reports.gather import Gathered, frame_of, gather, salvage
from noiseknob.run import session
from noiseknob.run.planning import SweepConfig, check_sweep
from noiseknob.run.prediction import PREDICTING, predictions, save_photo
from noiseknob.run.runner import Runner
from noiseknob.sweeps.folder import claim
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep

if TYPE_CHECKING:
    from pandas import DataFrame

Folder = str | os.PathLike[str]


class SweepError(PointError):
    """Some points of a sweep failed. `table` has the rows of all, and the others' work is kept."""

    table: "DataFrame"


def sweep(settings: Settings = (), *, config_dir: Folder | None = None, report: bool = True) -> "DataFrame":
    """Does what `noiseknob run -m` does, and returns results.csv. A list among the settings is swept.

    `model`, `dataset` and `evaluator` also take a class. Without `report`, no report.html is drawn.
    """
    folder = _path(config_dir)
    with session.call(import_paths(folder)) as runner:
        request = _request(settings, folder)
        if request.launcher and held_names():
            raise UserError(f"hydra/launcher's jobs cannot import {held_names()[0]}; put it in a module of its own")
        done, gathered = run_sweep(request, runner, lambda text: None, report)
    if gathered.logger_error:
        warnings.warn(f"W&B failed, and the results are safe on disk: {gathered.logger_error}", stacklevel=2)
    table = load(done.folder)
    table.attrs["findings"] = gathered.findings
    if gathered.failures:
        raise _failure(done, gathered, table)
    return table


def load(folder: Folder) -> "DataFrame":
    """A sweep folder's results.csv. Nothing is written."""
    return frame_of(Path(folder).expanduser().absolute())


def predict(
    photo: Folder | Image.Image | NDArray[Any],
    settings: Settings = (),
    *,
    config_dir: Folder | None = None,
    name: str | None = None,
) -> NDArray[Any] | None:
    """What a sweep on this photo predicts, such as an id map. None if the model blanks it.

    The photo's `name` seeds its noise. It is that of its file, or `photo.png` if it has none.
    """
    folder = _path(config_dir)
    with session.call(import_paths(folder)) as runner, tempfile.TemporaryDirectory(prefix="noiseknob-") as scratch:
        request = _request(settings, folder, PREDICTING)
        if len(request.points) > 1:
            raise UserError("predict takes one value for each key; call it once for each, or use sweep")
        own_name, file = save_photo(photo, Path(scratch))
        (prediction,) = predictions(request, {name or own_name: file}, runner)
    return prediction.output


def unload() -> None:
    """Frees the network and the workers that `sweep` and `predict` keep for the next call."""
    session.end()


def run_sweep(
    request: SweepConfig, runner: Runner, say: Callable[[str], None], page: bool = True
) -> tuple[Sweep, Gathered]:
    """Checks, runs and gathers. `say` is given the tables as soon as they are known."""
    checked = check_sweep(request, runner.components)
    check_plot(checked)
    with claim(checked):
        try:
            runner.execute(checked, request.launcher)
        except (KeyboardInterrupt, UserError):
            salvage(checked)
            raise
        return checked, gather([checked], checked.folder, checked.logger, say, page=page)


def _request(settings: Settings, config_dir: Path | None, defaults: Sequence[str] = ()) -> SweepConfig:
    """It records the command that would do the same."""
    texts, classes = overrides_of(settings, config_dir)
    request = compose([*defaults, *texts], True, config_dir, classes)
    command = ["noiseknob", "run", "-m", *(["--config-dir", str(config_dir)] if config_dir else []), *texts]
    points = [with_main_held("", point) for point in request.points]
    return replace(request, points=points, command=without_secrets(command))


def _path(folder: Folder | None) -> Path | None:
    return None if folder is None else Path(folder).expanduser()


def _failure(done: Sweep, gathered: Gathered, table: "DataFrame") -> SweepError:
    error = SweepError(f"{'; '.join(gathered.failures)}. Finished work is kept in {done.folder}")
    error.table = table
    if failed := next((result for result in results_of(done) if result.error()), None):
        error.add_note((failed.folder / "error.txt").read_text("utf-8"))
    return error
