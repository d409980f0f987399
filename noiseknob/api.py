"""The Python API, and `run_sweep`, which the commands share with it. See docs/python.md."""

import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from PIL import Image

from noiseknob.analysis.comparison import Comparison, baseline_settings
from noiseknob.analysis.series import check_plot
from noiseknob.config.compose import compose
from noiseknob.config.settings import Settings, to_overrides, with_main_targets_renamed
from noiseknob.errors import PointError, UserError
from noiseknob.files import read_text
from noiseknob.plugins.imports import held_names, import_paths
from noiseknob.reports.frames import Predictions, items_frame, parse_results, results_frame
from noiseknob.reports.gather import ReportOutcome, report_folder, report_sweeps, write_partial_results
from noiseknob.run import session
from noiseknob.run.effects import check_swept_keys_act
from noiseknob.run.planning import SweepConfig, check_sweep
from noiseknob.run.prediction import PREDICT_CHOICES, PREDICT_OVERRIDES, predictions, save_image
from noiseknob.run.runner import Runner
from noiseknob.sweeps.folder import lock_folder
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep

if TYPE_CHECKING:
    from pandas import DataFrame

Folder = str | os.PathLike[str]


class SweepError(PointError):
    """Some points of a sweep failed. The work of the other points is kept.

    Attributes:
        table: What `sweep` would have returned, with the rows of all points.
    """

    table: "DataFrame"


def sweep(
    settings: Settings = (),
    *,
    config_dir: Folder | None = None,
    report: bool = True,
    baseline: Mapping[str, Any] | None = None,
) -> "DataFrame":
    """Sample and score every combination of the settings, as `noiseknob run -m` does, and return the results.

    Results that are already in the store are reused. The network stays loaded for the next call; see `unload`.

    Args:
        settings: A dict from config keys to values, or a list of command-line overrides. A list, tuple, range or array
            among the values is swept. `model`, `dataset` and `evaluator` also take a class. See docs/config.md for the
            keys.
        config_dir: A folder with your own YAML and Python files.
        report: Whether to write report.html.
        baseline: The settings of the points to compare the others with, such as `{"model": "saved"}`.

    Returns:
        The sweep's results.csv as a pandas DataFrame. `attrs["folder"]` is the sweep's folder, and `attrs["findings"]`
        holds the verdict and the notes, as report.html lists them.

    Raises:
        UserError: If a setting or an input file is invalid.
        SweepError: If any point failed. Its `table` holds the results.

    Examples:
        >>> table = noiseknob.sweep({"schedule.lam": [1.0, 1.3], "dataset.limit": 16})
        >>> table[["schedule.lam", "pq", "delta_pq"]]
    """
    folder = _optional_path(config_dir)
    with session.call(import_paths(folder)) as runner:
        request = replace(_compose_request(settings, folder), baseline=baseline or {})
        if request.launcher and held_names():
            raise UserError(f"hydra/launcher's jobs cannot import {held_names()[0]}; put it in a module of its own")
        finished, gathered = run_sweep(request, runner, lambda text: None, report)
    if gathered.logger_error:
        warnings.warn(f"W&B failed, and the results are safe on disk: {gathered.logger_error}", stacklevel=2)
    table = load(finished.folder)
    table.attrs["findings"] = gathered.findings
    if gathered.failures:
        raise _sweep_error(finished, gathered, table)
    return table


def load(folder: Folder) -> "DataFrame":
    """Return the results of an earlier sweep. Nothing is written.

    Args:
        folder: The sweep's folder, or one into which `noiseknob report` merged several sweeps.

    Returns:
        Its results.csv as a pandas DataFrame, with any points that jobs have finished since the file was written.
        `attrs["folder"]` is the absolute path of the folder.

    Raises:
        UserError: If the folder does not hold a sweep.
    """
    return results_frame(Path(folder).expanduser().absolute())


def load_items(folder: Folder | Sequence[Folder]) -> "DataFrame":
    """Return the scores of single items. Nothing is written.

    Args:
        folder: A sweep's folder, or several.

    Returns:
        A pandas DataFrame with a row for each item of each finished point. Its columns are the swept keys, `id`, each
        metric on that item alone, the evaluator's other numbers, and `point`. Pooled metrics, such as PQ and mIoU, are
        not the mean of their column.

    Raises:
        UserError: If a folder does not hold a sweep.

    Examples:
        >>> items = noiseknob.load_items(table.attrs["folder"])
        >>> items.pivot(index="id", columns="schedule.lam", values="pq")
    """
    return items_frame(_open_sweeps(folder))


def load_predictions(folder: Folder, point: str) -> Mapping[str, NDArray[Any] | None]:
    """Return one point's predictions. Each is read when it is asked for.

    Args:
        folder: The sweep's folder.
        point: A value from the column `point` of its table.

    Returns:
        A mapping from item id to an array, such as an id map of the shape (rows, cols). A blanked image gives None.

    Raises:
        UserError: If the folder holds no such point, or the point is not finished.

    Examples:
        >>> masks = noiseknob.load_predictions(table.attrs["folder"], table["point"][0])
        >>> masks["street.jpg"].shape
    """
    return Predictions(Sweep.open(Path(folder).expanduser()), point)


def report(
    folders: Folder | Sequence[Folder],
    *,
    baseline: Mapping[str, Any] | None = None,
    out: Folder | None = None,
    columns: Sequence[str] | None = None,
) -> "DataFrame":
    """Compare the points of one or more sweeps, and write their tables, figures and page, as `noiseknob report` does.

    Args:
        folders: A sweep's folder, or several.
        baseline: The settings of the points to compare the others with, such as `{"model": "saved"}`.
        out: Where to write. The default is the sweep's folder, or for several sweeps `merged` in the first one's.
        columns: The columns of table.tex and table.md, by their names in results.csv.

    Returns:
        The table, as `sweep` returns it. A point that failed or is missing has empty cells, and is named in
        `attrs["findings"]`.

    Raises:
        UserError: If a folder does not hold a sweep, or if the points cannot be compared.
    """
    sweeps = _open_sweeps(folders)
    folder = report_folder(sweeps, _optional_path(out))
    settings = baseline_settings(baseline or {}, [point for sweep in sweeps for point in sweep.points])
    with session.process_restored():
        gathered = report_sweeps(sweeps, folder, {"mode": "disabled"}, lambda text: None, settings, True, True, columns)
    table = parse_results(read_text(folder / "results.csv"), folder, sweeps)
    table.attrs["findings"] = [*gathered.findings, *gathered.failures]
    return table


def _open_sweeps(folders: Folder | Sequence[Folder]) -> list[Sweep]:
    listed = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    if not listed:
        raise UserError("no folder was given; name at least one sweep's folder")
    return [Sweep.open(Path(folder).expanduser()) for folder in listed]


def predict(
    photo: Folder | Image.Image | NDArray[Any],
    settings: Settings = (),
    *,
    config_dir: Folder | None = None,
    name: str | None = None,
) -> NDArray[Any] | None:
    """Run the model on one input image, and return its prediction.

    The result is the same as in a `dataset=folder` sweep that includes this image. Only the store is written to.

    Args:
        photo: A path, a PIL image, or a uint8 array with the shape (rows, cols, 3). An EXIF rotation is applied.
        settings: As for `sweep`, with one value for each key. Of the `dataset` keys, only `haze` and `white` apply.
        config_dir: A folder with your own YAML and Python files.
        name: The name that seeds the image's noise. The default is its file's name, or `photo.png` if it has none.

    Returns:
        The model's output as an array, or None if the model blanked it, as a safety checker does. For a segmenter it
        is an id map of unsigned integers with the shape (rows, cols), in which 0 is void.

    Raises:
        UserError: If the image or a setting is invalid, or the model takes no input image.
        PointError: If the model failed. The exception's note holds the traceback.

    Examples:
        >>> ids = noiseknob.predict("street.jpg", {"schedule.lam": 1.3})
    """
    folder = _optional_path(config_dir)
    with session.call(import_paths(folder)) as runner, tempfile.TemporaryDirectory(prefix="noiseknob-") as scratch:
        request = _compose_request(settings, folder, PREDICT_OVERRIDES, PREDICT_CHOICES)
        if len(request.points) > 1:
            raise UserError("predict takes one value for each key; call it once for each, or use sweep")
        default_name, file = save_image(photo, Path(scratch))
        (prediction,) = predictions(request, {name or default_name: file}, runner)
    return prediction.output


def unload() -> None:
    """Free the network and stop the workers that `sweep` and `predict` keep for the next call.

    The next call loads them again. It does nothing if none are loaded.
    """
    session.end()


def check_request(request: SweepConfig, runner: Runner) -> Sweep:
    """Check a sweep's points, its plot and its baseline, and return it. Nothing is written."""
    checked = check_sweep(request, runner.components)
    check_plot(checked)
    if checked.baseline:  # Comparing the points without their results shows whether the baseline fits them.
        Comparison([replace(checked, folder=Path(os.devnull))], checked.baseline)
    return checked


def run_sweep(
    request: SweepConfig, runner: Runner, say: Callable[[str], None], page: bool = True
) -> tuple[Sweep, ReportOutcome]:
    """Check and run a sweep, then write its tables and reports. Return the sweep and what was gathered from it.

    `say` is called with the findings as soon as they are known. `page` says whether report.html is written.
    """
    checked = check_request(request, runner)
    with lock_folder(checked):
        try:
            runner.execute(checked, request.launcher)
            check_swept_keys_act(checked, runner.components)
        except (KeyboardInterrupt, UserError):
            write_partial_results(checked)
            raise
        return checked, report_sweeps([checked], checked.folder, checked.logger, say, page=page)


def _compose_request(
    settings: Settings, config_dir: Path | None, defaults: Sequence[str] = (), choices: Mapping[str, str] | None = None
) -> SweepConfig:
    """Return the config of a sweep with these settings. It records the equivalent command line.

    `defaults` are overrides that the settings may replace, and `choices` are further `classes` for `compose`.
    """
    overrides, classes = to_overrides(settings, config_dir)
    request = compose([*defaults, *overrides], True, config_dir, {**classes, **(choices or {})})
    options = ["--config-dir", str(config_dir)] if config_dir else []
    command = ["noiseknob", "run", "-m", *options, *overrides]
    points = [with_main_targets_renamed("", point) for point in request.points]
    return replace(request, points=points, command=command)


def _optional_path(folder: Folder | None) -> Path | None:
    return None if folder is None else Path(folder).expanduser()


def _sweep_error(finished: Sweep, gathered: ReportOutcome, table: "DataFrame") -> SweepError:
    """Return the error for a sweep with failed points. Its note is the traceback of the first one."""
    error = SweepError(f"{'; '.join(gathered.failures)}. Finished work is kept in {finished.folder}")
    error.table = table
    if failed := next((result for result in results_of(finished) if result.error()), None):
        error.add_note((failed.folder / "error.txt").read_text("utf-8"))
    return error
