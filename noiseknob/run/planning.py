"""Turns what the user asked for into a checked sweep."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from noiseknob.files import digest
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
    out: Path
    cache: Path


@dataclass
class Logger:
    mode: Literal["offline", "online", "disabled"] = "offline"
    project: str = "noiseknob"
    entity: str | None = None


@dataclass
class SweepConfig:
    """What the user asked for."""

    points: list[dict[str, Any]]  # Each has the config groups, and under "choices" the name chosen in each.
    typed: list[str]  # The keys that were overridden, in the order typed.
    paths: Paths
    logger: Logger
    experiment: dict[str, Any]
    launcher: "Launcher | None"
    import_paths: list[str]
    command: list[str] = field(default_factory=list)  # As typed, from the program's name on.
    controls: bool = True  # Whether baselines are also scored under stricter thresholds.


def _published(point: PointSpec, table: dict[str, Any]) -> dict[str, float]:
    if any(point.choices[group] not in table.get(group, ()) for group in ("model", "dataset")):
        return {}
    for row in table["rows"]:
        settings = _PUBLISHED_SETTINGS | {key: value for key, value in row.items() if "." in key}
        if all(point.setting(key) == value for key, value in settings.items()):
            return {metric.name: row[metric.name] for metric in point.metrics if metric.name in row}
    return {}


def _notes(point: Point) -> list[str]:
    notes = list(point.dataset.notes)
    if point.evaluator.needs_clean and not point.selection.haze:
        notes.append("With dataset.haze=0 an image is compared with itself; try dataset.haze=0.10.")
    return notes


def _spec(point: Point, choices: dict[str, str], sweep: SweepConfig) -> PointSpec:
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
        is_baseline=point.is_baseline,
        has_controls=sweep.controls and point.is_baseline and point.sampler.ensemble == 1,
        judge=point.evaluator.judge_name,
        off_default=point.off_default(),
        postprocessing=point.postprocessing_defaults,
        user_task=record_of(point.task),
    )
    spec.published = _published(spec, sweep.experiment.get("published", {}))
    return spec


def _varies(key: str, points: list[PointSpec]) -> bool:
    """A key that is set once is not swept, even if some of the swept choices lack it."""
    group, _, name = key.partition(".")
    having = [point for point in points if not name or name.partition(".")[0] in point.config.get(group, ())]
    if len({point.choices.get(group) for point in points}) == 1:
        having = points
    return len({repr(point.setting(key)) for point in having}) > 1


def check_sweep(sweep: SweepConfig, components: Components) -> Sweep:
    """Raises UserError for anything wrong with any point. Writes nothing."""
    components.runs_in_jobs = sweep.launcher is not None
    configs = [components.normalise(config) for config in sweep.points]
    specs: dict[str, PointSpec] = {}
    notes: list[str] = []
    for config, given in zip(configs, sweep.points, strict=True):
        point = components.point(config)
        # Compute nodes are often offline, so for them every file must be on disk already.
        point.check(fetch=not (sweep.launcher and sweep.launcher.cluster == "slurm"))
        if not sweep.launcher and point.runtime.device.startswith("cuda"):
            point.placement()
        spec = _spec(point, given["choices"], sweep)
        specs.setdefault(spec.name, spec)
        notes += _notes(point)

    points = list(specs.values())
    points[-1].tries_compile = "verify" in sweep.experiment
    varied = [key for key in sweep.typed if _varies(key, points)]
    return Sweep(
        folder=sweep.paths.out,
        store=sweep.paths.cache,
        points=points,
        swept=list(dict.fromkeys(["schedule.lam", *varied])),
        notes=list(dict.fromkeys(notes)),
        experiment=sweep.experiment,
        logger=vars(sweep.logger),
        import_paths=sweep.import_paths,
        command=sweep.command,
    )
