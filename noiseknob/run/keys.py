"""Builds a point's cache keys, and from the same keys its record of what it was made from."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from noiseknob.files import Watch, digest
from noiseknob.plugins.build import (
    TARGET,
    Spec,
)
from noiseknob.plugins.identity import Identity, identify
from noiseknob.plugins.source import builtin_code
from noiseknob.run.point import Point
from noiseknob.store.cache import Cache, PointStore
from noiseknob.store.earlier import EarlierKeys
from noiseknob.store.keys import StageKey, cache_keys, provenance

_REPLY_PARSER = "noiseknob.tasks.generation.judges.replies"  # It reads stored judgements, and makes none.


def keys_of(point: Point) -> "PointKeys":
    return point.components.once(lambda: PointKeys(point), "keys", point.config)


class PointKeys:
    """A point's cache keys. Building them reads the weights."""

    def __init__(self, point: Point) -> None:
        self.point, components, classes = point, point.components, point.classes()

        def identity(role: str, spec: Spec, fingerprint: Callable[[], Any] | None) -> Identity:
            options = {"runs_in_jobs": components.runs_in_jobs, "hash_paths": role != "dataset"}
            key = role, spec, [id(code) for code in classes[role].values()]
            return components.once(lambda: identify(spec, classes[role], fingerprint, **options), "identity", key)

        self.model = identity("model", point.config["model"], point.model.fingerprint)
        self._dataset = identity("dataset", point.dataset_spec, point.dataset.fingerprint)
        self._evaluator = identity("evaluator", point.evaluator_spec, point.evaluator.fingerprint)
        self._task = identity("task", {TARGET: "task"}, None)
        # A data set's code counts where it hashes items itself. Otherwise their content shows all that it does.
        reader = self._dataset if point.dataset.input_key else None
        self.earlier = EarlierKeys(point.config["model"], point.model, self.model, self._evaluator, reader)
        self._builtin = {
            "reader": builtin_code(*([point.dataset.read_input.__module__] if reader else [])),
            "haze": builtin_code("noiseknob.datasets.haze", with_imports=False),
            "input": builtin_code("noiseknob.datasets.selection", with_imports=False),
            "scoring": builtin_code("noiseknob.run.worker", "noiseknob.store.codec", with_imports=False),
        }

    def stages(self, precision: str, thresholds: Mapping[str, float]) -> list[StageKey]:
        """Return what each stage depends on, from reading the input to scoring the prediction."""
        point, builtin = self.point, {name: code.key() for name, code in self._builtin.items()}
        haze = {"haze": builtin["haze"]} if point.selection.haze else {}
        inputs = StageKey(
            "inputs",
            precision,
            {"reader": self._dataset_key() if point.dataset.input_key else None},
            {"reader": builtin["reader"] + builtin["input"], **haze},
        )
        task_code, task_changes = {"task": self._task.key()}, {"task": self._task.builtin.key()}
        merging = StageKey(
            "ensembles", [point.sampler.ensemble, _floats(point.merge_settings)], task_code, task_changes
        )
        hashes_truth = point.reads_truth and point.dataset.truth_key
        labels = [self._dataset_key() if hashes_truth else None, point.dataset_info]
        label_changes = self._dataset.builtin.key() if hashes_truth else []
        scoring = StageKey(
            "scores",
            None,
            {**task_code, **self._judgements().content, "labels": labels},
            task_changes
            | {"evaluator": self._evaluator.builtin.key(), "scoring": builtin["scoring"], "labels": label_changes},
        )
        backend = point.backend.stage_keys(self.model, point.schedule, point.sampler, _floats(thresholds))
        if point.compacts:
            last = backend.pop()
            backend.append(
                StageKey(
                    last.stage,
                    [last.settings, "compact"],
                    {**last.content, **task_code},
                    {**last.builtin, **task_changes},
                )
            )
        return [inputs, *backend, *([merging] if point.sampler.ensemble > 1 else []), scoring]

    def _dataset_key(self) -> Any:
        """Return the user's part of the data set's identity, or None, so that built-in data sets share results."""
        dataset = self._dataset
        if not any(code.code_hashes for code in dataset.classes.values()) and not dataset.unique:
            return None
        return [dataset.key(), dataset.fingerprint]

    def _judgements(self) -> StageKey:
        evaluator = self._evaluator
        content = {"evaluator": [evaluator.key(), evaluator.fingerprint]}
        return StageKey("judgements", None, content, {"evaluator": evaluator.builtin.key(without=_REPLY_PARSER)})

    def store(self, folder: Path, precision: str) -> PointStore:
        """Open the point's caches."""
        point, judgements = self.point, self._judgements()
        stages = self.stages(precision, point.thresholds)
        keys = cache_keys(stages) | cache_keys([judgements])
        keys["timings"] = keys.get("samples", "none")
        del keys["inputs"]
        earlier = self.earlier.caches(stages, point.schedule, point.sampler, precision, point.thresholds)
        if point.compacts:  # Earlier releases stored the full outputs.
            earlier.pop(point.backend.stages[-1].name, None)
        earlier |= self.earlier.judgements(judgements)
        caches = {stage: Cache(folder, stage, key, earlier.get(stage)) for stage, key in keys.items()}
        watches = [identity.watch for identity in (self.model, self._dataset, self._evaluator, self._task)]
        watches += [code.watch for code in (*self._builtin.values(), point.backend.code)]
        return PointStore(folder, caches, precision, Watch(watches))

    def scores_under(self, thresholds: Mapping[str, float], store: PointStore) -> Cache:
        """Open the cache of the scores that the same samples get under other thresholds."""
        return Cache(store.folder, "scores", cache_keys(self.stages(store.precision, thresholds))["scores"])

    def made_from(self) -> dict[str, str | None]:
        """Return hashes of all that the results depend on and the config does not show. This reads every item."""
        point, items = self.point, list(self.point.each_item())
        stages = self.stages("", point.thresholds)
        return {
            "inputs": digest([(item.id, item.input_hash) for item in items]),
            "truth": digest([item.truth_hash for item in items]) if point.reads_truth else None,
            **({"saved": digest([item.saved_hash for item in items])} if point.is_saved else {}),
            "reference": digest(point.evaluator.reference_key()),
            **provenance(stages),
            **self.earlier.provenance(stages, point.sampler),
        }


def _floats(settings: Mapping[str, float]) -> dict[str, float]:
    return {key: float(value) for key, value in settings.items()}
