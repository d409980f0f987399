"""One point of a sweep: its config, checked and built. Nothing here loads a network."""

import json
import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, TypeVar, get_args

from pydantic import SecretStr

from noiseknob.datasets.selection import SELECTION_KEYS, Dataset, Items, Selection
from noiseknob.errors import UserError, one_line
from noiseknob.files import Watch, digest
from noiseknob.models.base import INPUTS, NOTHING, WORKING_BYTES, Model
from noiseknob.plugins.build import (
    TARGET,
    Spec,
    annotations_of,
    arguments,
    build,
    construct,
    off_default,
    target_of,
    unknown_key,
)
from noiseknob.plugins.identity import ClassCode, classes_in
from noiseknob.plugins.members import is_number
from noiseknob.plugins.secrets import export_secrets, hide_secrets
from noiseknob.processes import free_memory
from noiseknob.run.backends import Backend, LoopBackend, PipelineBackend, SavedBackend
from noiseknob.run.placement import ANY_AUTOMATIC_PRECISION, Placement, Runtime
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import KNOBS, MODEL, Schedule
from noiseknob.store.keys import Item
from noiseknob.tasks.base import Task
from noiseknob.tasks.evaluator import Evaluator
from noiseknob.tasks.registry import postprocessing_defaults, task_of

T = TypeVar("T")
GROUPS = ("model", "schedule", "dataset", "evaluator", "sampler", "runtime")
_INPUTS = {"image": "images", "prompt": "prompts", NOTHING: "items without an input"}
_DATASETS = {"image": "coco, folder or scenes", "prompt": "drawbench or prompts", NOTHING: "seeds"}


def split_keys(spec: Spec, shared: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a config group into the keys that are not in `shared`, and those that are."""
    return {k: v for k, v in spec.items() if k not in shared}, {k: v for k, v in spec.items() if k in shared}


def selection_keys(dataset: Spec) -> list[str]:
    """Return the keys of a data set's config that select its items. A class may take `subset` as its own argument."""
    is_own = "subset" in annotations_of(target_of("dataset", dataset))
    return [key for key in SELECTION_KEYS if not (is_own and key == "subset")]


def with_setting(config: Spec, key: str, value: Any) -> dict[str, Any]:
    """Return a copy of the config in which a key such as `schedule.lam` has this value."""
    group, _, name = key.partition(".")
    return {**config, group: {**config[group], name: value}}


class Components:
    """What one command has built: its points, and the models, data sets and evaluators that they share."""

    def __init__(self, id_: str | None = None) -> None:
        self.id = id_ or uuid.uuid4().hex
        self.runs_in_jobs = False  # Whether a launcher runs the points.
        self._results: dict[str, Any] = {}
        self._code: dict[Callable[..., Any], ClassCode] = {}
        self._prepared: set[Evaluator] = set()
        self._item_hashes: dict[tuple[Dataset, str, str], str] = {}

    def once(self, compute: Callable[[], T], *key: Any) -> T:
        """Return the result of `compute`, which is called once for each key."""
        if (name := digest(key)) not in self._results:
            self._results[name] = compute()
        return self._results[name]

    def point(self, config: Spec) -> "Point":
        """Return the point for a config that `normalise` returned."""
        return self.once(lambda: Point(config, self), "point", config)

    def model(self, spec: Spec) -> Model:
        return self.once(lambda: Model(build("model", spec)), "model", spec)

    def task(self, model: Spec) -> Task:
        return self.once(lambda: task_of(self.model(model).gives), "task", model)

    def evaluator(self, spec: Spec, task: Task) -> Evaluator:
        key = spec, task.name, str(id(type(task)))
        return self.once(lambda: Evaluator(build("evaluator", spec), task), "evaluator", key)

    def dataset(self, spec: Spec) -> Dataset:
        return self.once(lambda: Dataset(build("dataset", spec)), "dataset", spec)

    def prepare(self, evaluator: Evaluator, device: str, watch: Watch) -> None:
        """Load what an evaluator needs, unless it is loaded. Other evaluators release their networks first."""
        if evaluator not in self._prepared:
            self.release_evaluators()
            evaluator.prepare(device)
            watch.check()
            self._prepared.add(evaluator)

    def release_evaluators(self) -> None:
        """Free the networks of all evaluators that can load them again."""
        for evaluator in list(self._prepared):
            if evaluator.release:
                evaluator.release()
                self._prepared.remove(evaluator)
                free_memory()

    def item_hash(self, dataset: Dataset, what: str, id_: str) -> str:
        """Return the hash of an item's `"input"` or `"truth"`."""
        if (key := (dataset, what, id_)) not in self._item_hashes:
            self._item_hashes[key] = dataset.input_hash(id_) if what == "input" else dataset.truth_hash(id_)
        return self._item_hashes[key]

    def code(self, classes: Mapping[str, Callable[..., Any]]) -> dict[str, ClassCode]:
        for target in classes.values():
            if target not in self._code:
                self._code[target] = ClassCode(target)
        return {name: self._code[target] for name, target in classes.items()}

    @property
    def caller_modules(self) -> set[str]:
        """The modules that the points depend on, and that the caller had imported."""
        return {module for code in self._code.values() for module in code.caller_modules}

    def normalise(self, config: Spec) -> dict[str, Any]:
        """Check every key and type. Equal settings come out as equal plain data, however they were typed."""
        for group in GROUPS:
            if not isinstance(config.get(group), dict):
                raise UserError(f"{group} is not set; choose one with {group}=NAME")
        model = _class_config("model", config["model"])
        schedule, knobs = split_keys(config["schedule"], KNOBS)
        if unknown := schedule.keys() - Schedule().settings().keys():
            raise unknown_key(f"schedule.{min(unknown)}", Schedule().settings())
        if schedule.get("name") == MODEL:
            schedule["name"] = self.model(model).schedule
        dataset, selection = split_keys(config["dataset"], selection_keys(config["dataset"]))
        defaults = self.postprocessing_defaults(model, config["evaluator"])
        evaluator, postprocessing = split_keys(config["evaluator"], defaults)
        thresholds, task = self.model(model).thresholds, self.task(model)
        evaluator = _class_config("evaluator", evaluator, defaults)
        dataset = _with_truth_kind(dataset, self.evaluator(evaluator, task))
        return {
            "model": model,
            "schedule": construct("schedule", Schedule, schedule | knobs).settings(),
            "dataset": _class_config("dataset", dataset, SELECTION_KEYS)
            | construct("dataset", Selection, selection).settings(),
            "evaluator": evaluator
            | {key: _number(key, value, thresholds.get(key, defaults[key])) for key, value in postprocessing.items()},
            "sampler": asdict(construct("sampler", Sampler, config["sampler"])),
            "runtime": asdict(construct("runtime", Runtime, config["runtime"])),
        }

    def postprocessing_defaults(self, model: Spec, evaluator: Spec) -> dict[str, float | None]:
        """Return the keys under `evaluator` that set thresholds and merging, with their defaults.

        A key that the evaluator's class takes as an argument is its own, and is left out.
        """
        defaults = postprocessing_defaults(self.task(model)) | dict.fromkeys(self.model(model).thresholds)
        return split_keys(defaults, annotations_of(target_of("evaluator", evaluator)))[0]


def _class_config(group: str, spec: Spec, other_keys: Any = ()) -> dict[str, Any]:
    """Return a class's checked arguments as plain data. Its secrets are moved into the environment."""

    def to_string(value: Any) -> str:
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

    def annotations(node: Spec) -> dict[str, Any]:
        return annotations_of(target_of(group, node)) if TARGET in node else {}

    values = arguments(group, target_of(group, spec), spec, also=other_keys)
    config = hide_secrets(json.loads(json.dumps({TARGET: spec[TARGET], **values}, default=to_string)), annotations)
    export_secrets(config)
    return config


def _with_truth_kind(dataset: Spec, evaluator: Evaluator) -> dict[str, Any]:
    """Return a data set's config with the `truth_kind` that the evaluator needs, if the data set offers a choice.

    It is `"none"` for an evaluator that reads no ground truth. The first kind is the default, and is not written.
    """
    kinds = get_args(annotations_of(target_of("dataset", dataset)).get("truth_kind"))
    wanted = evaluator.needs if evaluator.reads_truth else {"none"}
    chosen = next((kind for kind in kinds if kind in wanted), None)
    return dict(dataset) if chosen in (None, *kinds[:1]) else {"truth_kind": chosen, **dataset}


def _number(key: str, value: Any, default: float | None) -> float | None:
    """Return a threshold or merge setting in the type of its default. None stands for the default."""
    if value is None:
        return None
    if not (is_number(value) and math.isfinite(value)):
        raise UserError(f"evaluator.{key}={value} must be a finite number, or null for its default")
    return int(value) if isinstance(default, int) and value % 1 == 0 else float(value)


class Point:
    """A model, schedule, data set, evaluator and sampler that belong together. Get one from `Components.point`."""

    def __init__(self, config: Spec, components: Components) -> None:
        self.config, self.components = config, components
        self.schedule, self.sampler = Schedule(**config["schedule"]), Sampler(**config["sampler"])
        self.runtime = Runtime(**config["runtime"])
        self.dataset_spec, selection = split_keys(config["dataset"], selection_keys(config["dataset"]))
        self.selection = Selection(**selection)
        self.model, self.task = components.model(config["model"]), components.task(config["model"])
        self.backend, self.is_saved = self._backend(), self.model.open_outputs is not None
        if self.is_saved:
            self.sampler = Sampler()

        self.postprocessing_defaults = components.postprocessing_defaults(config["model"], config["evaluator"])
        self.evaluator_spec, settings = split_keys(config["evaluator"], self.postprocessing_defaults)
        self._postprocessing = {key: value for key, value in settings.items() if value is not None}
        self.thresholds = {key: self._postprocessing.get(key, value) for key, value in self.model.thresholds.items()}
        self.merge_settings = {k: self._postprocessing.get(k, v) for k, v in self.task.merge_settings.items()}
        self.evaluator = components.evaluator(self.evaluator_spec, self.task)
        self.compacts = self.task.implements("compact") and not self.evaluator.needs_full_output

    def _backend(self) -> Backend:
        if not (open_outputs := self.model.open_outputs):
            return PipelineBackend(self.model) if self.model.is_pipeline else LoopBackend(self.model)
        backend = SavedBackend(self.model, lambda: open_outputs(list(map(self.items.describe, self.items.ids))))
        return self.components.once(lambda: backend, "saved", self.config["model"], self.config["dataset"])

    @cached_property
    def dataset(self) -> Dataset:
        return self.components.dataset(self.dataset_spec)

    @cached_property
    def items(self) -> Items:
        key = self.dataset_spec, replace(self.selection, haze=0).settings()
        return self.components.once(lambda: Items(self.dataset, self.selection), "items", key)

    @cached_property
    def dataset_info(self) -> dict[str, Any]:
        """The members of the data set that the task asks for."""
        return {key: getattr(self.dataset.instance, key, value) for key, value in self.task.dataset_members.items()}

    @cached_property
    def class_names(self) -> list[str]:
        return list(map(str, self.evaluator.class_names(self.dataset_info)))

    def truth(self, id_: str) -> Any:
        """Return an item's ground truth as the evaluator gets it. Raise UserError if the evaluator refuses it."""
        truth = self.dataset.truth(id_)
        try:
            return self.evaluator.convert_truth(truth, self.dataset_info)
        except ValueError as error:
            raise UserError(f"the labels of {self.dataset.truth_source(id_)} {one_line(error)}") from error

    @cached_property
    def takes(self) -> str:
        """The kind of input that the model takes and the data set provides."""
        for takes in self.model.takes:
            if takes in self.dataset.provides:
                return takes
        inputs, choices = (" or ".join(names[takes] for takes in self.model.takes) for names in (_INPUTS, _DATASETS))
        raise UserError(f"the model takes {inputs}, which the dataset does not provide; choose dataset={choices}")

    @property
    def reads_truth(self) -> bool:
        return self.evaluator.reads_truth and bool(self.dataset.provides - set(INPUTS))

    @property
    def is_baseline(self) -> bool:
        return not self.schedule.active_knobs and self.schedule.name == self.model.schedule

    @property
    def samples_per_item(self) -> int:
        return self.sampler.ensemble * self.evaluator.needs_samples

    def off_default(self) -> list[str]:
        """Return the keys whose values differ from their defaults."""
        schedule = split_keys(Schedule().settings(), ["name"])[0]
        changed = {
            "dataset": off_default(Selection, self.selection.settings())
            + off_default(target_of("dataset", self.dataset_spec), self.dataset_spec),
            "model": off_default(target_of("model", self.config["model"]), self.config["model"]),
            "schedule": [key for key, default in schedule.items() if self.config["schedule"][key] != default],
            "evaluator": [k for k, v in self._postprocessing.items() if v != self.postprocessing_defaults[k]]
            + off_default(target_of("evaluator", self.evaluator_spec), self.evaluator_spec),
            "sampler": off_default(Sampler, self.config["sampler"]),
            "runtime": off_default(Runtime, self.config["runtime"]),
        }
        return [f"{group}.{key}" for group, keys in changed.items() for key in keys]

    def batch_size(self, device: str) -> int:
        return self.runtime.batch_size or self.model.batch_sizes.get(device, 1)

    def placement(self) -> Placement:
        batches = math.ceil(len(self.items.ids) * self.samples_per_item / self.batch_size("cpu"))
        return self.runtime.placement(
            min(self.model.cpu_workers, batches, len(self.items.ids)), self.model.falls_back_to_cpu
        )

    def precisions(self, placement: Placement) -> list[str]:
        """Return the dtypes to try, in order."""
        if (half := self.model.half_precision()) not in ANY_AUTOMATIC_PRECISION:
            raise UserError(
                f"the model's half_precision() gave {half!r}; return {' or '.join(ANY_AUTOMATIC_PRECISION)}"
            )
        return self.runtime.precisions(placement, half)

    def scores_after_sampling(self, placement: Placement, precision: str) -> bool:
        """Return whether the model and the evaluator's network take turns on a GPU, because both do not fit."""
        if self.runtime.offload is False or not (self.evaluator.release and self.evaluator.weight_count()):
            return False
        if self.runtime.offload is True or placement.kind != "cuda":
            return self.runtime.offload is True
        model_bytes = self.model.weight_count() * (4 if precision == "float32" else 2)
        needed = model_bytes + 2 * self.evaluator.weight_count() + 2 * WORKING_BYTES
        return needed * placement.devices.count(placement.devices[0]) > placement.gpus.memory

    def each_item(self) -> Iterator[Item]:
        """Yield the items. Each is hashed when its turn comes, so that a large data set starts at once."""
        item_hash, dataset, reads_truth = self.components.item_hash, self.dataset, self.reads_truth
        for row, id_ in enumerate(self.items.ids):
            truth_hash = item_hash(dataset, "truth", id_) if reads_truth else None
            saved_hash = self.backend.file_hash(id_) if isinstance(self.backend, SavedBackend) else None
            yield Item(row, id_, item_hash(dataset, "input", id_), truth_hash, saved_hash)

    def check(self, fetch: bool) -> None:
        """Check all that can be known without loading a network. With `fetch`, missing Hub files are downloaded."""
        self._check_settings()
        self._check_data()
        once, ids = self.components.once, self.items.ids
        if check_files := self.dataset.check:
            once(lambda: check_files(ids), "check", self.config["dataset"] | {"haze": 0})
        once(lambda: self.model.check(fetch), "check", self.config["model"])
        self.model.accepts(self.takes, self.schedule, self.sampler)
        once(lambda: self.evaluator.check(fetch), "check", str(id(self.evaluator)))
        self.classes()  # Records which of the caller's modules the workers will need.

    def _check_settings(self) -> None:
        """Raise UserError unless the schedule, sampler, thresholds and evaluator suit the model and its task."""
        evaluator, task = self.evaluator, self.task
        try:
            self.backend.check(self.schedule, self.sampler)
            task.check_settings(self.thresholds | self.merge_settings)
        except (ValueError, ImportError, AttributeError) as error:
            raise UserError(one_line(error)) from error
        if evaluator.takes and task.name not in evaluator.takes:
            other_files = f"set model.gives={evaluator.takes[0]}, or " if self.is_saved else ""
            raise UserError(
                f"the evaluator scores {' or '.join(evaluator.takes)}, but the model gives {task.name}; "
                f"{other_files}choose evaluator={task.evaluators}"
            )
        if self.is_saved and evaluator.needs_clean:
            raise UserError("saved predictions cannot respond to haze, which the evaluator measures; choose another")
        if self.is_saved:  # The thresholds are meant for the sweep's other models.
            return
        for key, value in self._postprocessing.items():
            if key not in self.thresholds | self.merge_settings and value != self.postprocessing_defaults[key]:
                raise UserError(f"evaluator.{key} is set, but the model has no such threshold; set it to null")
        if self.sampler.ensemble > 1 and not task.implements("merge"):
            raise UserError(f"sampler.ensemble cannot merge what this model gives ({task.name}); set it to 1")

    def _check_data(self) -> None:
        """Raise UserError unless the data set suits the evaluator, the haze and the kind of noise."""
        takes = self.takes
        if missing := self.evaluator.needs - self.dataset.provides:
            what = _INPUTS.get(min(missing), f"{min(missing)} ground truth")
            where = self.dataset.missing_truth or "choose a dataset that does"
            raise UserError(
                f"the evaluator needs {what}, which the dataset does not provide: {where}, or choose "
                f"evaluator={'none or consistency' if takes == 'image' else 'distribution or none'}"
            )
        _ = self.class_names
        if self.selection.haze and takes != "image":
            raise UserError(f"dataset.haze applies to images, not to {_INPUTS[takes]}; remove it")
        scores_seeds = takes == NOTHING and len(self.items.ids) > 1 and self.evaluator.metrics
        if self.sampler.noise == "shared" and (self.dataset_spec.get("images_per_prompt", 1) > 1 or scores_seeds):
            raise UserError("sampler.noise=shared makes all images of an input the same; set sampler.noise=per_item")

    def classes(self) -> dict[str, dict[str, ClassCode]]:
        """Return the code of the classes behind the model, the data set, the evaluator and the task."""
        targets: dict[str, Mapping[str, Callable[..., Any]]] = {
            "model": classes_in(self.config["model"]),
            "dataset": classes_in(self.dataset_spec),
            "evaluator": classes_in(self.evaluator_spec) | {"for_task": type(self.evaluator.instance)},
            "task": {"task": type(self.task)},
        }
        return {role: self.components.code(classes) for role, classes in targets.items()}
