"""A sweep, checked and frozen in `sweep.json`. Jobs and reports read that file and no YAML."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from noiseknob.errors import UserError
from noiseknob.files import read_json, write_json
from noiseknob.plugins.secrets import hide_secrets
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.stats.metrics import Metric
from noiseknob.tasks.base import Task
from noiseknob.tasks.registry import RecordedTask, postprocessing_defaults, task_of

FORMAT = 1
TUNE_FILE = "tune.json"
MAX_POINTS = 1000
# The evaluators that earlier releases named in `sweep.json`, and where each is now.
_MOVED_EVALUATORS = {
    "noiseknob.evaluators.base.NoEvaluator": "noiseknob.tasks.common.NoEvaluator",
    "noiseknob.evaluators.consistency.Consistency": "noiseknob.tasks.common.Consistency",
    "noiseknob.tasks.segmentation.consistency.Consistency": "noiseknob.tasks.common.Consistency",
    "noiseknob.tasks.diversity.Diversity": "noiseknob.tasks.common.Diversity",
    "noiseknob.tasks.none.NoEvaluator": "noiseknob.tasks.common.NoEvaluator",
    "noiseknob.evaluators.panoptic.PanopticQuality": "noiseknob.tasks.segmentation.panoptic.PanopticQuality",
    "noiseknob.evaluators.vqascore.VQAScore": "noiseknob.tasks.generation.vqascore.VQAScore",
    "noiseknob.evaluators.xiqe.XIQE": "noiseknob.tasks.generation.xiqe.XIQE",
}


def new_id() -> str:
    """Return a unique id that starts with the local time, such as `20250131-235959-a1b2c3`."""
    return time.strftime("%Y%m%d-%H%M%S-") + uuid.uuid4().hex[:6]


@dataclass
class PointSpec:
    """One point of a sweep: its config, and what a report needs to know without building anything.

    Attributes:
        name: The hash of its config, and the name of its folder.
        config: The settings of each config group.
        choices: The name chosen in each config group.
        items: The number of items.
        takes: The kind of input, such as `"image"` or `"prompt"`.
        gives: The name of the task, which is the kind of output.
        metrics: The evaluator's metrics. The first decides the winner.
        counts: The per-item columns that tables show as totals.
        has_own_schedule: Whether it uses the schedule that its model was trained on.
        is_baseline: Whether it uses that schedule with every knob at its default.
        has_controls: Whether its samples are also scored under stricter thresholds.
        judge: The name of the model that judges its outputs, if any.
        off_default: The keys that are not at their defaults.
        published: The published value of each metric for these settings, where there is one.
        postprocessing: The keys under `evaluator` that set thresholds and merging, with their defaults.
        user_task: What reports know of a user's task, or None for a built-in one.
        tries_compile: Whether to find out if `torch.compile` works, even if all samples are stored.
        classes: The names of the classes that its evaluator scores.
        class_metrics: The metrics that have a value for each of those classes.
        is_saved: Whether its predictions were made elsewhere, so that the schedule and the sampler have no effect.
        thresholds: The values in effect of the model's thresholds, also of those that its config leaves at null.
    """

    name: str
    config: dict[str, Any]
    choices: dict[str, str]
    items: int
    takes: str
    gives: str
    metrics: list[Metric]
    counts: list[str]
    has_own_schedule: bool
    is_baseline: bool
    has_controls: bool
    judge: str | None
    off_default: list[str]
    published: dict[str, float] = field(default_factory=dict)
    postprocessing: dict[str, float | None] = field(default_factory=postprocessing_defaults)
    user_task: dict[str, Any] | None = None
    tries_compile: bool = False
    classes: list[str] = field(default_factory=list)
    class_metrics: list[Metric] = field(default_factory=list)
    is_saved: bool = False
    thresholds: dict[str, float] = field(default_factory=dict)

    @cached_property
    def task(self) -> Task:
        """The task of its outputs. A user's task is rebuilt from its record, so none of the user's code runs."""
        return RecordedTask(self.gives, self.user_task) if self.user_task else task_of(self.gives)

    @property
    def passes(self) -> int:
        """The number of network passes for one item: steps times ensemble size."""
        return 0 if self.is_saved else int(self.setting("sampler.steps") * self.setting("sampler.ensemble"))

    @property
    def other_truth_kind(self) -> str | None:
        """The kind of ground truth that its labels are read as, if that is not the data set's default."""
        kind = self.setting("dataset.truth_kind")
        return None if kind == "none" else kind

    def setting(self, key: str) -> Any:
        """Return the value of a key as users type it, or None if the point has no such key.

        A group's name alone, such as `schedule`, gives the name chosen in that group.
        """
        if key in self.choices:
            return self.choices[key]
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def value_in_effect(self, key: str) -> Any:
        """Return `setting`, or for a threshold that is null, the model's default if that was recorded."""
        value, (group, _, name) = self.setting(key), key.partition(".")
        return self.thresholds.get(name) if value is None and group == "evaluator" else value

    def uses(self, key: str) -> bool:
        """Return whether the point has this key. Saved predictions use no key of the schedule or the sampler."""
        group, _, name = key.partition(".")
        if self.is_saved and group in ("schedule", "sampler"):
            return False
        return not name or name.partition(".")[0] in self.config.get(group, ())

    def has_settings(self, settings: Mapping[str, Any]) -> bool:
        """Return whether it has these values, by key. A value may also be given as text."""
        return all(value in (self.setting(key), str(self.setting(key))) for key, value in settings.items())


class Choice(NamedTuple):
    """The setting that `noiseknob tune` chose: the value of each searched key, and the same as overrides."""

    settings: dict[str, Any]
    overrides: list[str]


@dataclass
class Sweep:
    """The checked points of one command, with the folder and the store that their results go to."""

    folder: Path
    store: Path
    points: list[PointSpec]
    swept: list[str]  # `schedule.lam`, then every other swept key.
    notes: list[str] = field(default_factory=list)
    experiment: dict[str, Any] = field(default_factory=dict)
    logger: dict[str, Any] = field(default_factory=dict)
    import_paths: list[str] = field(default_factory=list)  # Where the user's own classes are.
    command: list[str] = field(default_factory=list)  # As typed. Empty where it was not recorded.
    baseline: dict[str, Any] = field(default_factory=dict)  # This sweep's default for `report --baseline`.
    id: str = field(default_factory=new_id)

    @cached_property
    def choice(self) -> Choice | None:
        """What `noiseknob tune` chose, or None if another command made this sweep."""
        path = self.folder / TUNE_FILE
        record = read_json(path) if self.baseline and path.exists() else {}
        return Choice(record["winner"], record["overrides"]) if "overrides" in record else None

    @property
    def plot(self) -> dict[str, str]:
        """The axes of `experiment.plot`, if any: `x` is a swept key, `passes` or a metric, and `y` a metric."""
        plot = self.experiment.get("plot")
        return {axis: str(name) for axis, name in plot.items()} if isinstance(plot, dict) else {}

    @property
    def has_other_judge_than_published(self) -> bool:
        """Whether any point with published figures was judged by another evaluator than those figures."""
        published_judge = self.experiment.get("published", {}).get("judge")
        return any(p.published and p.judge and p.choices["evaluator"] != published_judge for p in self.points)

    def point_folder(self, point: PointSpec) -> Path:
        return self.folder / "points" / point.name

    def label(self, point: PointSpec) -> str:
        """Return the point's swept settings as `key=value` words."""
        return " ".join(f"{key}={point.setting(key)}" for key in self.swept)

    def save(self) -> None:
        """Write `sweep.json`."""
        document = {"format": FORMAT, **asdict(self), "store": str(self.store)}
        del document["folder"]  # The folder may be moved.
        write_json(self.folder / "sweep.json", document)

    def check_current(self) -> None:
        """Raise UserError if the folder no longer holds this sweep.

        A job may outlive its command, and another sweep may take over the folder in the meantime.
        """
        if not (self.folder / "sweep.json").exists() or read_json(self.folder / "sweep.json").get("id") != self.id:
            raise UserError(f"{self.folder} now holds another sweep; run this one again with another paths.out")

    @classmethod
    def open(cls, folder: Path) -> "Sweep":
        """Read the `sweep.json` in a folder, upgrading older ones. Raise UserError if it is missing or invalid."""
        path = folder / "sweep.json"
        if not path.is_file():
            is_setting = "=" in folder.name and not folder.exists()
            hint = "give settings to noiseknob run, and here " if is_setting else ""
            raise UserError(f"{folder} holds no sweep.json; {hint}name the folder that a sweep printed (its paths.out)")
        document = read_json(path)
        try:
            if (version := document.pop("format")) != FORMAT:
                raise UserError(f"{path} has format {version}, from a later noiseknob; upgrade to open it")
            baselines = [entry["config"] for entry in document["points"] if entry["is_baseline"]]
            points = [_point_spec(_upgrade_entry(entry, baselines)) for entry in document["points"]]
            return cls(**document | {"folder": folder.absolute(), "store": Path(document["store"]), "points": points})
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not a noiseknob sweep ({error}); choose another folder") from error


def _point_spec(entry: dict[str, Any]) -> PointSpec:
    """Build a PointSpec from its entry in `sweep.json`."""
    if not entry["name"].isalnum():
        raise TypeError(f"{entry['name']} is not a valid point name")
    for key in ("metrics", "class_metrics"):
        entry[key] = [Metric(**metric) for metric in entry.get(key, ())]
    return PointSpec(**entry)


def _upgrade_entry(point: dict[str, Any], baselines: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a point's entry in `sweep.json` with the keys that earlier releases did not write.

    Secrets that they wrote are hidden. `baselines` are the configs of the sweep's baseline points.
    """
    own_schedules = {other["schedule"]["name"] for other in baselines if other["model"] == point["config"]["model"]}
    config = point["config"] = hide_secrets(point["config"])
    defaults = {"schedule": Schedule().settings(), "sampler": asdict(Sampler())}
    for group, settings in defaults.items():
        config[group] = settings | config[group]
    evaluator = config["evaluator"]
    evaluator["_target_"] = _MOVED_EVALUATORS.get(evaluator["_target_"], evaluator["_target_"])
    if "count_th" in evaluator:
        evaluator.setdefault("vote_th", 0.5)

    defaults["dataset"] = {"haze": 0, "limit": None, "root": None}
    defaults["evaluator"] = dict.fromkeys(("mask_th", "count_th", "overlap_th"))
    off_default = [
        f"{group}.{key}"
        for group, settings in defaults.items()
        for key, default in settings.items()
        if config[group].get(key, default) != default and key != "name"
    ]
    takes = "prompt" if point["gives"] == "picture" else "image"
    return {
        "takes": takes,
        "has_own_schedule": config["schedule"]["name"] in own_schedules,
        "has_controls": point["is_baseline"],
        "off_default": off_default,
    } | point
