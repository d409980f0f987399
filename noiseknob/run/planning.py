"""Turns what the user asked for into a checked sweep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from noiseknob.analysis.comparison import baseline_settings
from noiseknob.files import digest
from noiseknob.plugins.secrets import without_secrets
from noiseknob.run.point import Components, Point
from noiseknob.schedules.knobs import MODEL
from noiseknob.schedules.tables import TABLES
from noiseknob.sweeps.sweep import PointSpec, Sweep
from noiseknob.tasks.registry import record_of

if TYPE_CHECKING:
    from noiseknob.run.launcher import Launcher

# A published row stands for these settings, unless it names others.
_PUBLISHED_SETTINGS = {
    "schedule.name": "scaled_linear",
    "schedule.lam": 1,
    "schedule.eps_scale": 1,
    "schedule.tsr_k": 1,
    "schedule.t_min": 0,
    "schedule.t_max": 999,
    "dataset.haze": 0,
    "sampler.ensemble": 1,
}


@dataclass
class Paths:
    """The `paths` config group: the sweep's folder, and the store."""

    out: Path
    cache: Path


@dataclass
class Logger:
    """The `logger` config group, for W&B."""

    mode: Literal["offline", "online", "disabled"] = "offline"
    project: str = "noiseknob"
    entity: str | None = None


@dataclass
class SweepConfig:
    """A sweep as the user requested it, before `check_sweep` has checked it."""

    points: list[dict[str, Any]]  # Each has the config groups, and under "choices" the name chosen in each.
    typed: list[str]  # The keys that were overridden, in the order typed.
    paths: Paths
    logger: Logger
    experiment: dict[str, Any]
    launcher: "Launcher | None"
    import_paths: list[str]
    command: list[str] = field(default_factory=list)  # As typed, from the program's name on.
    baseline: Mapping[str, Any] = field(default_factory=dict)  # As for `report --baseline`.
    controls: bool = True  # Whether baselines are also scored under stricter thresholds.
    dry_run: bool = False  # Whether it is only checked. Nothing is then downloaded, and SLURM need not be installed.


def _published(point: PointSpec, table: dict[str, Any]) -> dict[str, float]:
    """Return the values of the point's metrics in the matching row of `experiment.published`, if there is one."""
    if any(point.choices[group] not in table.get(group, ()) for group in ("model", "dataset")):
        return {}
    for row in table["rows"]:
        settings = _PUBLISHED_SETTINGS | {key: value for key, value in row.items() if "." in key}
        if all(point.setting(key) == value for key, value in settings.items()):
            return {metric.name: row[metric.name] for metric in point.metrics if metric.name in row}
    return {}


def _notes(point: Point) -> list[str]:
    """Return the data set's notes, and a warning if an image would be compared with itself."""
    notes = list(point.dataset.notes)
    if point.evaluator.needs_clean and not point.selection.haze:
        notes.append("With dataset.haze=0 an image is compared with itself; try dataset.haze=0.10.")
    return notes


def _point_spec(point: Point, choices: dict[str, str], sweep: SweepConfig) -> PointSpec:
    """Return the point's entry for `sweep.json`."""
    if choices.get("schedule") == MODEL and point.schedule.name in TABLES:
        choices = choices | {"schedule": point.schedule.name}
    spec = PointSpec(
        name=digest(point.config)[:12],
        config=dict(point.config),
        choices=choices,
        items=len(point.items.ids),
        takes=point.takes,
        gives=point.task.name,
        metrics=list(point.evaluator.metrics),
        counts=[*point.evaluator.counts, *point.task.counts],
        has_own_schedule=point.schedule.name == point.model.schedule,
        is_baseline=point.is_baseline,
        has_controls=sweep.controls and point.is_baseline and point.sampler.ensemble == 1,
        judge=point.evaluator.judge_name,
        off_default=point.off_default(),
        postprocessing=point.postprocessing_defaults,
        user_task=record_of(point.task),
        classes=point.class_names,
        class_metrics=list(point.evaluator.class_metrics),
        is_saved=point.is_saved,
        thresholds=dict(point.thresholds),
    )
    spec.published = _published(spec, sweep.experiment.get("published", {}))
    return spec


def _varies(key: str, points: list[PointSpec]) -> bool:
    """Return whether a key has several values among the points.

    If the choice in its group is swept, points whose choice does not have the key are ignored.
    """
    group, _, name = key.partition(".")
    choice_is_swept = len({point.choices.get(group) for point in points}) > 1
    if name and choice_is_swept:
        points = [point for point in points if name.partition(".")[0] in point.config.get(group, ())]
    return len({repr(point.setting(key)) for point in points}) > 1


def _recorded_experiment(experiment: dict[str, Any], configs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the experiment without the secrets among its overrides. `configs` are those of its checked points."""
    if "sweeps" not in experiment:
        return experiment
    return experiment | {"sweeps": [without_secrets(overrides, configs) for overrides in experiment["sweeps"]]}


def check_sweep(sweep: SweepConfig, components: Components) -> Sweep:
    """Check every point, and return the sweep without duplicate points. Nothing is written to its folder.

    Raises:
        UserError: If anything is wrong with any point.
    """
    if sweep.launcher and not sweep.dry_run:
        sweep.launcher.check_installed()
    components.runs_in_jobs = sweep.launcher is not None
    configs = [components.normalise(config) for config in sweep.points]
    specs: dict[str, PointSpec] = {}
    notes: list[str] = []
    for config, given in zip(configs, sweep.points, strict=True):
        point = components.point(config)
        # Compute nodes are often offline, so for them every file must be on disk already.
        point.check(fetch=not (sweep.dry_run or (sweep.launcher and sweep.launcher.cluster == "slurm")))
        if not sweep.launcher:
            point.placement()  # Raises UserError if the GPU does not exist, or cannot be used.
        spec = _point_spec(point, given["choices"], sweep)
        specs.setdefault(spec.name, spec)
        notes += _notes(point)

    points = list(specs.values())
    points[-1].tries_compile = "verify" in sweep.experiment and not points[-1].is_saved
    # The model may vary although it was not typed, since its default depends on the data set.
    varied = [key for key in [*sweep.typed, "model"] if _varies(key, points)]
    return Sweep(
        folder=sweep.paths.out,
        store=sweep.paths.cache,
        points=points,
        swept=list(dict.fromkeys(["schedule.lam", *varied])),
        notes=list(dict.fromkeys(notes)),
        experiment=_recorded_experiment(sweep.experiment, configs),
        logger=vars(sweep.logger),
        import_paths=sweep.import_paths,
        command=without_secrets(sweep.command, configs),
        baseline=baseline_settings(sweep.baseline, points),
    )
