"""From what the user asked for to a checked sweep, and from there to finished points."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from noiseknob.execution.gallery import save_gallery
from noiseknob.execution.point import Point, normalise
from noiseknob.execution.preflight import Preflight
from noiseknob.execution.runner import Runner
from noiseknob.plugins.build import Parts
from noiseknob.sweeps.sweep import Frozen, Sweep

if TYPE_CHECKING:
    from noiseknob.execution.launch import Launcher

# A published row stands for these settings, unless it names others.
_PUBLISHED_SETTINGS = {
    "schedule.name": "scaled_linear",
    "schedule.lam": 1,
    "schedule.eps_scale": 1,
    "schedule.tsr_k": 1,
    "schedule.t_min": 0,
    "schedule.t_max": 999,
    "dataset.haze": 0,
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


class Draft(NamedTuple):
    config: dict[str, Any]
    choices: dict[str, str]


@dataclass
class Request:
    drafts: list[Draft]
    typed: list[str]  # The keys that were overridden, in the order typed.
    paths: Paths
    logger: Logger
    experiment: dict[str, Any]
    launcher: "Launcher | None"
    import_paths: list[str]


def _published(point: Frozen, table: dict[str, Any]) -> dict[str, float]:
    if any(point.choices[group] not in table.get(group, ()) for group in ("model", "dataset")):
        return {}
    for row in table["rows"]:
        settings = _PUBLISHED_SETTINGS | {key: value for key, value in row.items() if "." in key}
        if all(point.setting(key) == value for key, value in settings.items()):
            return {metric.name: row[metric.name] for metric in point.metrics if metric.name in row}
    return {}


def _notes(point: Point) -> list[str]:
    notes = list(getattr(point.items.dataset, "notes", ()))
    if getattr(point.evaluator, "needs_clean", False) and not point.selection.haze:
        notes.append("With dataset.haze=0 an image is compared with itself; try dataset.haze=0.10.")
    return notes


def check_sweep(request: Request, parts: Parts) -> Sweep:
    """Raises UserError for anything wrong with any point. Writes nothing."""
    configs = [normalise(draft.config) for draft in request.drafts]
    frozen: dict[str, Frozen] = {}
    notes: list[str] = []
    for config, draft in zip(configs, request.drafts, strict=True):
        point = Point(config, parts)
        # Compute nodes are often offline, so for them every file must be on disk already.
        point.check(fetch=not (request.launcher and request.launcher.cluster == "slurm"))
        if not request.launcher and point.runtime.device.startswith("cuda"):
            point.crew()
        entry = Frozen(
            config,
            draft.choices,
            items=len(point.items.ids),
            gives=point.model.gives,
            metrics=list(point.evaluator.metrics),
            counts=[*getattr(point.evaluator, "counts", ()), *(["blanked"] if point.model.gives == "picture" else [])],
            is_baseline=point.is_baseline,
            judge=getattr(point.evaluator, "judge", None),
        )
        entry.published = _published(entry, request.experiment.get("published", {}))
        frozen.setdefault(entry.name, entry)
        notes += _notes(point)

    points = list(frozen.values())
    varied = [key for key in request.typed if len({repr(point.setting(key)) for point in points}) > 1]
    return Sweep(
        folder=request.paths.out,
        store=request.paths.cache,
        points=points,
        swept=list(dict.fromkeys(["schedule.lam", *varied])),
        notes=list(dict.fromkeys(notes)),
        experiment=request.experiment,
        logger=vars(request.logger),
        import_paths=request.import_paths,
    )


def execute(sweep: Sweep, launcher: "Launcher | None", runner: Runner) -> None:
    """Freezes the sweep and works through it. What finished, and what did not, is on disk afterwards."""
    with Preflight([Point(point.config, runner.parts) for point in sweep.points]) as preflight:
        sweep.freeze()
        if launcher:
            launcher.launch(sweep, runner)
        else:
            runner.run(sweep, sweep.points, preflight)
    save_gallery(sweep, runner.parts)
