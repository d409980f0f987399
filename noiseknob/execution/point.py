"""One point of a sweep: its config, checked and built. Nothing here loads a network."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from noiseknob.datasets.selection import Items, Selection
from noiseknob.errors import UserError, one_line
from noiseknob.execution.components import Components, without_thresholds
from noiseknob.execution.placement import Placement, Runtime
from noiseknob.files import digest
from noiseknob.models.base import INPUTS, NOTHING
from noiseknob.plugins.build import TARGET, Spec, arguments, construct, off_default, target_of
from noiseknob.plugins.identity import names_a_path
from noiseknob.plugins.source import own_source, scoring_source
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import MODEL, Schedule
from noiseknob.store.keys import Item, Makers, shelf_keys
from noiseknob.store.point_store import PointStore
from noiseknob.tasks.registry import task_of
from noiseknob.watch import Watch

GROUPS = ("model", "schedule", "dataset", "evaluator", "sampler", "runtime")
_SELECTION_KEYS = tuple(field.name for field in fields(Selection))
_SETTINGS: dict[str, Callable[..., Any]] = {"schedule": Schedule, "sampler": Sampler, "runtime": Runtime}
_INPUTS = {"image": "images", "prompt": "prompts", NOTHING: "items without an input"}
_DATASETS = {"image": "coco, folder or scenes", "prompt": "drawbench or prompts", NOTHING: "seeds"}


def split_dataset(dataset: Spec) -> tuple[Spec, Spec]:
    """The data set's own keys, and those that every data set has."""
    own = {key: value for key, value in dataset.items() if key not in _SELECTION_KEYS}
    return own, {key: value for key, value in dataset.items() if key in _SELECTION_KEYS}


def normalise(config: Spec, components: Components) -> dict[str, Any]:
    """Checks every key and type. Equal settings come out as equal plain data, however they were typed."""
    result = {}
    for group in GROUPS:
        spec = config.get(group)
        if not isinstance(spec, dict):
            raise UserError(f"{group} is not set; choose one with {group}=NAME")
        if group in _SETTINGS:
            result[group] = asdict(construct(group, _SETTINGS[group], spec))
            continue
        components.refresh(spec)
        own, shared = split_dataset(spec) if group == "dataset" else (spec, {})
        values = arguments(group, target_of(group, spec), own, also=shared)
        result[group] = {TARGET: spec[TARGET], **values}
        if group == "dataset":
            result[group] |= asdict(construct(group, Selection, shared))
    result = json.loads(json.dumps(result, default=str))
    if result["schedule"]["name"] == MODEL:
        result["schedule"]["name"] = components.model(result["model"]).schedule
    return result


def with_setting(config: Spec, key: str, value: Any) -> dict[str, Any]:
    group, _, name = key.partition(".")
    return {**config, group: {**config[group], name: value}}


class Point:
    def __init__(self, config: Spec, components: Components) -> None:
        """`config` comes from `normalise`."""
        self.config, self.components = config, components
        self.schedule, self.sampler = Schedule(**config["schedule"]), Sampler(**config["sampler"])
        self.runtime = Runtime(**config["runtime"])
        self.dataset_spec, selection = split_dataset(config["dataset"])
        self.selection = Selection(**selection)
        self.model = components.model(config["model"])
        self.evaluator = components.evaluator(config["evaluator"], self.model.gives)
        self.task = task_of(self.model.gives)

    @cached_property
    def items(self) -> Items:
        return self.components.items(self.dataset_spec, self.selection)

    @cached_property
    def takes(self) -> str:
        """Of the inputs that the model can take, the one that the data set has."""
        for takes in self.model.takes:
            if takes in self.items.dataset.provides:
                return takes
        inputs, choices = (" or ".join(names[takes] for takes in self.model.takes) for names in (_INPUTS, _DATASETS))
        raise UserError(f"the model takes {inputs}, which the dataset does not provide; choose dataset={choices}")

    @property
    def reads_truth(self) -> bool:
        needs = self.evaluator.needs if self.evaluator.is_own else self.items.dataset.provides
        return bool(needs - set(INPUTS))

    @property
    def is_baseline(self) -> bool:
        return self.schedule.at_rest() and self.schedule.name == self.model.schedule

    @property
    def thresholds(self) -> dict[str, float]:
        return {**self.model.thresholds, **self.evaluator.thresholds}

    @property
    def samples_per_item(self) -> int:
        return self.sampler.ensemble * self.evaluator.needs_samples

    def control(self, key: str, value: float) -> "Point":
        """The same samples under another threshold."""
        return Point(with_setting(self.config, f"evaluator.{key}", value), self.components)

    def off_default(self) -> list[str]:
        """The keys whose values a reader would not assume."""
        keys = [f"dataset.{key}" for key in off_default(Selection, asdict(self.selection))]
        for group in GROUPS:
            spec = self.dataset_spec if group == "dataset" else self.config[group]
            keys += [f"{group}.{key}" for key in off_default(_SETTINGS.get(group) or target_of(group, spec), spec)]
        return [key for key in keys if key != "schedule.name"]

    def batch_size(self, device: str) -> int:
        return self.runtime.batch_size or self.model.batch_sizes.get(device, 1)

    def placement(self) -> Placement:
        batches = math.ceil(len(self.items.ids) * self.samples_per_item / self.batch_size("cpu"))
        return self.runtime.placement(min(self.model.cpu_workers, batches, len(self.items.ids)))

    def check(self, fetch: bool) -> None:
        """All that can be known without loading a network. With `fetch`, Hub files are downloaded if need be."""
        self._check_settings()
        self._check_data()
        first_time = self.components.first_time
        if self.items.dataset.check and first_time("check", self.config["dataset"] | {"haze": 0}):
            self.items.dataset.check(self.items.ids)
        if first_time("check", self.config["model"]):
            self.model.check(fetch)
        self.model.accepts(self.takes, self.schedule, self.sampler)
        if first_time("check", without_thresholds(self.config["evaluator"]), self.model.gives):
            self.evaluator.check(fetch)

    def _check_settings(self) -> None:
        model, evaluator = self.model, self.evaluator
        try:
            if not model.is_pipeline:
                self._check_levels()
            elif self.schedule.name != MODEL:
                self.schedule.table()
        except (ValueError, ImportError, AttributeError) as error:
            raise UserError(one_line(error)) from error
        if evaluator.takes and model.gives not in evaluator.takes:
            raise UserError(
                f"the evaluator scores {' or '.join(evaluator.takes)}, but the model gives {model.gives}; "
                f"choose evaluator={self.task.evaluators}"
            )
        if unknown := evaluator.thresholds.keys() - model.thresholds.keys():
            raise UserError(f"evaluator.{min(unknown)} is set, but the model has no such threshold; set it to null")
        if self.sampler.ensemble > 1 and not self.task.merge:
            raise UserError(f"sampler.ensemble cannot merge what this model gives ({model.gives}); set it to 1")

    def _check_levels(self) -> None:
        """A table's places are the network's timesteps, so another length would mislabel every one."""
        own = self.model.levels
        count, trained = (len(schedule.table(own)) for schedule in (self.schedule, Schedule(self.model.schedule)))
        if count != trained:
            raise UserError(
                f"schedule.name={self.schedule.name} has {count} levels, but the model was trained on {trained}; "
                "choose schedule=model, or a table of that length"
            )
        self.sampler.plan(self.schedule, own=own)

    def _check_data(self) -> None:
        takes, provides = self.takes, self.items.dataset.provides
        if lacking := self.evaluator.needs - provides:
            what = _INPUTS.get(min(lacking), f"{min(lacking)} ground truth")
            raise UserError(
                f"the evaluator needs {what}, which the dataset does not provide; add them, or choose "
                f"evaluator={'none or consistency' if takes == 'image' else 'distribution or none'}"
            )
        if self.selection.haze and takes != "image":
            raise UserError(f"dataset.haze applies to images, not to {_INPUTS[takes]}; remove it")
        alike = self.dataset_spec.get("images_per_prompt", 1) > 1 or (takes == NOTHING and len(self.items.ids) > 1)
        if self.sampler.noise == "shared" and alike and (takes != NOTHING or self.evaluator.metrics):
            raise UserError("sampler.noise=shared makes all images of an input the same; set sampler.noise=per_item")

    def each_item(self) -> Iterator[Item]:
        """Files are hashed as their turn comes, so that a large folder starts at once."""
        dataset, with_truth = self.components.dataset(self.dataset_spec), self.reads_truth
        for row, id_ in enumerate(self.items.ids):
            yield Item(row, id_, dataset.key("input", id_), dataset.key("truth", id_) if with_truth else None)

    @cached_property
    def makers(self) -> Makers:
        """Arguments count here too, so that one which a built-in class's fingerprint forgets is still noticed."""
        scoring, reading = without_thresholds(self.config["evaluator"]), self.components.dataset(self.dataset_spec)
        sampling_code = digest([own_source()[0], reading.identity.code, _plain_arguments(self.config["model"])])
        return Makers(
            self.components.identity(self.config["model"], self.model.fingerprint),
            self.components.identity(scoring, self.evaluator.fingerprint, self.model.gives),
            sampling_code,
            digest(_plain_arguments(scoring)),
        )

    def store(self, folder: Path, precision: str) -> PointStore:
        makers, model = self.makers, self.model
        post = self.thresholds, self.evaluator.vote_th, self.task.dear_outputs
        keys = shelf_keys(makers, model, self.schedule, self.sampler, precision, *post)
        dear = ("encodings", "samples", *(["outputs"] if self.task.dear_outputs else []))
        predictions = "ensembles" if self.sampler.ensemble > 1 else "samples" if model.is_pipeline else "outputs"
        reading = self.components.dataset(self.dataset_spec).identity
        watch = Watch([makers.model.watch, makers.evaluator.watch, reading.watch, own_source()[1]])
        weights = digest(makers.model.code), digest(makers.model.fingerprint)
        haze = self.selection.haze
        return PointStore(folder, keys, makers.sampling_code, dear, predictions, precision, haze, weights, watch)

    def made_from(self) -> dict[str, str | None]:
        """Hashes of what two points must share for their difference to mean anything. This reads every item."""
        items, model, evaluator = list(self.each_item()), self.makers.model, self.makers.evaluator
        scorer = scoring_source(target_of("evaluator", self.config["evaluator"]).__module__)
        return {
            "inputs": digest([(item.id, item.source) for item in items]),
            "truth": truth_digest(item.truth for item in items) if self.reads_truth else None,
            "weights": digest([model.code, model.fingerprint]),
            "scorer": digest([evaluator.code, evaluator.fingerprint, scorer]),
            "reference": digest(self.evaluator.reference_key()),
            "code": own_source()[0],
        }


def truth_digest(keys: Iterable[str | None]) -> str:
    return digest(list(keys))


def _plain_arguments(spec: Spec) -> dict[str, Any]:
    """Those of a built-in class that name no file."""
    if not str(spec[TARGET]).startswith("noiseknob."):
        return {}
    return {key: value for key, value in spec.items() if value is not None and not names_a_path(value)}
