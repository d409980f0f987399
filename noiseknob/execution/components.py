"""The models, data sets and evaluators that one command has built. Its points share them."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from noiseknob.datasets.selection import Dataset, Items, Selection
from noiseknob.files import digest
from noiseknob.models.base import Model
from noiseknob.plugins.build import TARGET, Spec, build, target_of
from noiseknob.plugins.identity import Identity, code_identity, identify
from noiseknob.plugins.source import forget_if_edited
from noiseknob.tasks.evaluator import Evaluator
from noiseknob.tasks.thresholds import KEYS, Thresholds
from noiseknob.watch import Watch


class Components:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self._models: dict[str, Model] = {}
        self._evaluators: dict[str, Evaluator] = {}
        self._datasets: dict[str, DatasetKeys] = {}
        self._items: dict[str, Items] = {}
        self._identities: dict[str, Identity] = {}
        self._fresh: set[str] = set()
        self._checked: set[str] = set()

    def refresh(self, spec: Spec) -> None:
        """Before a class is first looked at, its module must be what its file now holds."""
        module = str(spec.get(TARGET, "")).replace(":", ".").rpartition(".")[0]
        if module not in self._fresh:
            self._fresh.add(module)
            forget_if_edited(module)

    def _build(self, group: str, spec: Spec) -> Any:
        self.refresh(spec)
        return build(group, spec)

    def model(self, spec: Spec) -> Model:
        if (name := digest(spec)) not in self._models:
            self._models[name] = Model(self._build("model", spec))
        return self._models[name]

    def evaluator(self, spec: Spec, gives: str) -> Evaluator:
        if (name := digest([spec, gives])) not in self._evaluators:
            self._evaluators[name] = Evaluator(self._build("evaluator", spec), gives)
        return self._evaluators[name]

    def dataset(self, spec: Spec) -> "DatasetKeys":
        if (name := digest(spec)) not in self._datasets:
            self._datasets[name] = DatasetKeys(spec, Dataset(self._build("dataset", spec)))
        return self._datasets[name]

    def items(self, spec: Spec, selection: Selection) -> Items:
        if (name := digest([spec, replace(selection, haze=0)])) not in self._items:
            self._items[name] = Items(self.dataset(spec).dataset, selection)
        return self._items[name]

    def identity(self, spec: Spec, fingerprint: Callable[[], Any] | None, gives: str = "") -> Identity:
        """This reads the weights. An evaluator's may hang on what the model `gives`."""
        if (name := digest([spec, gives])) not in self._identities:
            self._identities[name] = identify(spec, fingerprint)
        return self._identities[name]

    def first_time(self, *what: Any) -> bool:
        """For checks and preparations that points share."""
        first = (name := digest(what)) not in self._checked
        self._checked.add(name)
        return first


class DatasetKeys:
    """A data set, with the hashes of its code and of its items. Each file is hashed when its turn comes, and once."""

    def __init__(self, spec: Spec, dataset: Dataset) -> None:
        self.spec, self.dataset = spec, dataset
        self._keys: dict[tuple[str, str], str] = {}

    @cached_property
    def identity(self) -> Identity:
        """A user's code counts only where it hashes by a shortcut, which its own way of reading does not show in."""
        with Watch() as watch:
            code = code_identity(self.spec)[1:] if any(self.dataset.shortcuts.values()) else []
        return Identity(code, None, watch)

    def key(self, what: Any, id_: str) -> str:
        if (what, id_) not in self._keys:
            self._keys[what, id_] = self.dataset.key(what, id_)
        return self._keys[what, id_]


def without_thresholds(evaluator: Spec) -> Spec:
    """Thresholds count at the stage that applies them, and with the model's defaults filled in."""
    target = target_of("evaluator", evaluator)
    applies = isinstance(target, type) and issubclass(target, Thresholds)
    return {key: value for key, value in evaluator.items() if not (applies and key in KEYS)}
