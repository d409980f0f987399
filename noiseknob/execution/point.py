"""One point of a sweep: its config, checked and built. Nothing here loads a network."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import cached_property
from typing import Any

from noiseknob.datasets.selection import Items, Selection
from noiseknob.errors import UserError, one_line
from noiseknob.execution.placement import Crew, Runtime
from noiseknob.files import digest
from noiseknob.models.base import Fingerprint, Model
from noiseknob.plugins.build import (
    TARGET,
    Parts,
    Spec,
    argument_identity,
    arguments,
    build,
    code_identity,
    construct,
    is_builtin,
    target_of,
)
from noiseknob.sampling.plan import SAMPLING_VERSION, Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.tasks.evaluator import Evaluator

GROUPS = ("model", "schedule", "dataset", "evaluator", "sampler", "runtime")
_SELECTION_KEYS = tuple(field.name for field in fields(Selection))
_SETTINGS: dict[str, Callable[..., Any]] = {"schedule": Schedule, "sampler": Sampler, "runtime": Runtime}
_BATCH_SIZES = {"cpu": 4, "cuda": 16}  # For models that name none.
_INPUTS = {"image", "prompt"}
_EVALUATORS = {"segments": "panoptic (with labels), consistency or none", "picture": "xiqe, vqascore or none"}
_DATASETS = {"image": "coco, folder or scenes", "prompt": "drawbench or prompts"}


def split_dataset(dataset: Spec) -> tuple[Spec, Spec]:
    """The data set's own keys, and those that every data set has."""
    own = {key: value for key, value in dataset.items() if key not in _SELECTION_KEYS}
    return own, {key: value for key, value in dataset.items() if key in _SELECTION_KEYS}


def normalise(config: Spec) -> dict[str, Any]:
    """Checks every key and type. Equal settings come out as equal plain data, however they were typed."""
    result = {}
    for group in GROUPS:
        spec = config.get(group)
        if not isinstance(spec, dict):
            raise UserError(f"{group} is not set; choose one with {group}=NAME")
        if group in _SETTINGS:
            result[group] = asdict(construct(group, _SETTINGS[group], spec))
            continue
        own, shared = split_dataset(spec) if group == "dataset" else (spec, {})
        values = arguments(group, target_of(group, spec), own, also=shared)
        result[group] = {TARGET: spec[TARGET], **values}
        if group == "dataset":
            result[group] |= asdict(construct(group, Selection, shared))
    return json.loads(json.dumps(result, default=str))


class Point:
    def __init__(self, config: Spec, parts: Parts) -> None:
        """`config` comes from `normalise`."""
        self.config, self.parts = config, parts
        self.schedule, self.sampler = Schedule(**config["schedule"]), Sampler(**config["sampler"])
        self.runtime = Runtime(**config["runtime"])
        self.dataset_spec, selection = split_dataset(config["dataset"])
        self.selection = Selection(**selection)
        self.model: Model = self._part("model", config["model"])
        self.evaluator: Evaluator = self._part("evaluator", config["evaluator"])

    def _part(self, group: str, spec: Spec) -> Any:
        return self.parts.once([group, spec], lambda: build(group, spec))

    @cached_property
    def items(self) -> Items:
        choice = self.selection.limit, self.selection.part
        dataset = self._part("dataset", self.dataset_spec)
        return self.parts.once(["items", self.dataset_spec, choice], lambda: Items(dataset, *choice))

    @property
    def hazes(self) -> list[float]:
        """The copies of an item that are sampled. The last is the one that the point is about."""
        clean = [0.0] if getattr(self.evaluator, "needs_clean", False) and self.selection.haze else []
        return [*clean, self.selection.haze]

    @property
    def reads_truth(self) -> bool:
        needs = self.evaluator.needs if is_builtin(self.config["evaluator"]) else self.items.dataset.provides
        return bool(set(needs) - _INPUTS)

    @property
    def is_baseline(self) -> bool:
        return self.schedule.at_rest() and self.schedule.name == getattr(self.model, "schedule", "scaled_linear")

    @property
    def thresholds(self) -> dict[str, float]:
        defaults, chosen = getattr(self.model, "thresholds", {}), getattr(self.evaluator, "thresholds", {})
        if unknown := chosen.keys() - defaults.keys():
            raise UserError(f"evaluator.{min(unknown)} is set, but the model has no such threshold; set it to null")
        return defaults | chosen

    @property
    def controls(self) -> list[tuple[str, float]]:
        """The other thresholds under which a baseline is scored too."""
        controls = getattr(self.evaluator, "controls", None)
        return controls(self.thresholds) if controls and self.is_baseline and self.thresholds else []

    def batch_size(self, device: str) -> int:
        return self.runtime.batch_size or getattr(self.model, "batch_sizes", _BATCH_SIZES).get(device, 1)

    def crew(self) -> Crew:
        batches = math.ceil(len(self.items.ids) / self.batch_size("cpu"))
        return self.runtime.crew(min(getattr(self.model, "cpu_workers", 1), batches))

    def check(self, fetch: bool) -> None:
        """All that can be known without loading a network. With `fetch`, Hub files are downloaded if need be."""
        model, evaluator = self.model, self.evaluator
        try:
            self.sampler.plan(self.schedule)
        except (ValueError, ImportError, AttributeError) as error:
            raise UserError(one_line(error)) from error
        if evaluator.takes not in (None, model.gives):
            raise UserError(
                f"the evaluator scores {evaluator.takes}, but the model gives {model.gives}; "
                f"choose evaluator={_EVALUATORS.get(model.gives, 'none, or one for that model')}"
            )
        provides = self.items.dataset.provides
        if model.takes not in provides:
            choices = _DATASETS.get(model.takes, "one that does")
            raise UserError(
                f"the model takes {model.takes}s, which the dataset does not provide; choose dataset={choices}"
            )
        if lacking := set(evaluator.needs) - set(provides):
            raise UserError(
                f"the evaluator needs {min(lacking)} ground truth, which the dataset does not provide; "
                "add labels, or choose evaluator=none or consistency"
            )
        if self.selection.haze and model.takes != "image":
            raise UserError("dataset.haze applies to images, not to prompts; remove it")
        if self.sampler.noise == "shared" and self.dataset_spec.get("images_per_prompt", 1) > 1:
            raise UserError("sampler.noise=shared makes all images of a prompt the same; set sampler.noise=per_item")
        _ = self.thresholds
        self.parts.once(["files", id(self.items)], self.items.check)
        for group, part in (("model", model), ("evaluator", evaluator)):
            if check := getattr(part, "check", None):
                self.parts.once(["check", self.config[group]], lambda check=check: check(fetch))  # type: ignore[misc]

    def _identity(self, group: str, part: Any) -> tuple[Any, Any]:
        """Its code, and its fingerprint. A user's class counts with all arguments unless it wrote its own."""
        spec, fingerprint = self.config[group], getattr(part, "fingerprint", None)

        def identify() -> tuple[Any, Any]:
            trusted = fingerprint and (is_builtin(spec) or not fingerprint.__module__.startswith("noiseknob."))
            return code_identity(spec) if trusted else argument_identity(spec), fingerprint and fingerprint()

        return self.parts.once(["identity", spec], identify)

    def shelves(self, precision: str) -> dict[str, str]:
        """For each stage, a hash of all settings that determine its results. This reads the weights."""
        code, model = self._identity("model", self.model)
        model = model if isinstance(model, Fingerprint) else Fingerprint(model)
        evaluator = self._identity("evaluator", self.evaluator)
        encodings = digest([SAMPLING_VERSION, code, model.encode, precision])
        samples = digest([encodings, model.sample, self.schedule.fingerprint(), self.sampler])
        outputs = digest([samples, model.decode, {key: float(value) for key, value in self.thresholds.items()}])
        scores = digest([outputs, evaluator])
        return {
            "encodings": encodings,
            "samples": samples,
            "outputs": outputs,
            "scores": scores,
            "controls": digest([scores, self.controls]),
            "judgements": digest(evaluator),
            "timings": samples,
        }
