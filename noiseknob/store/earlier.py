"""Finds what releases 0.1.0 and 0.2.0 stored. Their keys left out noiseknob's own code. Nothing here may change.

Release 0.2.0 wrote a hash of its source into each file instead, and 0.1.0 wrote none. A file is used only if an
unedited release made it, and only while today's code computes the same: that is, while no stage has builtin changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from noiseknob.files import digest
from noiseknob.models.base import Fingerprint, Model
from noiseknob.plugins.build import TARGET, Spec
from noiseknob.plugins.identity import Identity, names_a_path, replace_targets
from noiseknob.plugins.members import is_builtin
from noiseknob.plugins.secrets import reveal_secrets
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import MODEL, Schedule
from noiseknob.schedules.tables import TABLES
from noiseknob.store.cache import EarlierCache
from noiseknob.store.keys import StageKey

_SOURCE = "af0875994f738dc881a02e0a1de1a429"  # The hash of all of 0.2.0's source.
_NO_CODE = ""  # The `code` metadata of 0.1.0's files.
_READERS = (  # The hashes of 0.2.0's modules for ade20k, coco, depth, folder and predict.
    "abeb0564974d504b57210595819081a5",
    "4a9e86adc004e057210478967a569295",
    "c9129aa35bc65227520a88282e8e4e15",
    "ae21917115577b3ac1b87a52222367cf",
    "3d9b6e66c81f062cf1be34b874f05faa",
)
_EVALUATORS = {  # The hash of each one's module, where that was in its key, and the hash of its scoring code.
    "Consistency": (["fd83fcf0cc27a76fcb4c4fc1fc2670fc"], "cf3261240d80cb951c7a2a8b2135268a"),
    "DepthAccuracy": (["83d408a41ec0fb623445dc0a1fc0fb76"], "33ba7f848c389dd57494f3b129fb4c86"),
    "Distribution": ([], "dacbb8da677ec1618cbdea57613fba14"),
    "Diversity": ([], "417832eceee1ee24915f5675c74375b4"),
    "NoEvaluator": (["94b36f29ae6e455aafb541288568fbb5"], "01652b0a590ec61b17ecef0b21fb575e"),
    "PanopticQuality": (["dc4260a34e7e9542e3b411ee7102463f"], "946123602c18f04f7fdc15d4a250448a"),
    "VQAScore": ([], "4cc9b47c4f6261f8d7105a7167a3fba2"),
    "XIQE": ([], "49e942966cfd6f9f99696e032e677944"),
}
_KNOBS = ("lam", "eps_scale", "tsr_k")


@dataclass(frozen=True)
class EarlierKeys:
    """One point's keys in the earlier releases. `reader` is None for a data set that is hashed by its content."""

    model_spec: Spec
    model: Model
    weights: Identity
    evaluator: Identity
    reader: Identity | None

    def trusted_code(self) -> list[str]:
        """Return the `code` metadata that an unedited release wrote for this model and data set."""
        arguments = {key: value for key, value in self.model_spec.items() if not (value is None or names_a_path(value))}
        arguments = arguments if is_builtin(self.model_spec[TARGET]) else {}
        if self.reader is None or is_builtin(self.reader.arguments[TARGET]):
            readers = [[], *([reader] for reader in _READERS)]
            return [*(digest([_SOURCE, reader, arguments]) for reader in readers), _NO_CODE]
        # The arguments of a user's data set were in no key, and 0.1.0 did not record its code.
        has_arguments = any(value is not None for key, value in self.reader.arguments.items() if key != TARGET)
        if has_arguments or self.reader.replaces_arguments or self.reader.unique:
            return []
        return [digest([_SOURCE, self.reader.classes[self.reader.arguments[TARGET]].file_hashes, arguments])]

    def caches(
        self, stages: Sequence[StageKey], schedule: Schedule, sampler: Sampler, precision: str, thresholds: Spec
    ) -> dict[str, EarlierCache]:
        """Return the earlier cache of each expensive stage. Other stages are computed again."""
        fingerprint = Fingerprint.of(self.weights.fingerprint)
        encodings = digest([1, reveal_secrets(_code(self.weights)), fingerprint.encode, precision])
        decoder = [fingerprint.decode] if self.model.is_pipeline else []
        samples = digest([encodings, fingerprint.sample, self._schedule(schedule), self._sampler(sampler), *decoder])
        keys = {"encodings": encodings, "samples": samples}
        if self.model.gives == "picture":
            keys["outputs"] = digest([samples, fingerprint.decode, {k: float(v) for k, v in thresholds.items()}])

        if self._has_other_timesteps(sampler):
            keys = {"encodings": encodings}

        caches, trusted = {}, self.trusted_code()
        for stage in stages:
            if any(stage.builtin.values()):
                break
            if stage.stage in keys:
                caches[stage.stage] = EarlierCache(keys[stage.stage], trusted)
        return caches | ({"timings": EarlierCache(samples)} if "samples" in caches else {})

    def judgements(self, stage: StageKey) -> dict[str, EarlierCache]:
        """Return the evaluator's earlier cache. Its keys hold the whole question, so any file in it is used."""
        key = digest([reveal_secrets(_code(self.evaluator)), self.evaluator.fingerprint])
        return {} if any(stage.builtin.values()) else {stage.stage: EarlierCache(key)}

    def provenance(self, stages: Sequence[StageKey], sampler: Sampler) -> dict[str, str]:
        """Return the hashes that 0.2.0 recorded for a point, so that its sweeps can be compared with new ones."""
        target = self.evaluator.arguments[TARGET]
        _, scoring = _EVALUATORS.get(self.evaluator.classes[target].name, ([], ""))
        changes = sorted({change for stage in stages for changes in stage.builtin.values() for change in changes})
        timesteps = ["trailing"] if self._has_other_timesteps(sampler) else []
        return {
            "weights": digest([_code(self.weights), self.weights.fingerprint, *timesteps]),
            "scorer": digest(
                [_code(self.evaluator), self.evaluator.fingerprint, scoring if is_builtin(target) else digest([])]
            ),
            "code": digest(changes) if changes else _SOURCE,
        }

    def _has_other_timesteps(self, sampler: Sampler) -> bool:
        """Return whether the earlier releases, whose stride was always a whole number, visited other timesteps."""
        if self.model.is_pipeline:
            return False
        return not sampler.has_even_stride(len(Schedule(self.model.schedule).table(self.model.levels)))

    def _schedule(self, schedule: Schedule) -> dict[str, Any]:
        key: dict[str, Any] = {name: schedule.knobs[name] for name in _KNOBS} | schedule.active_knobs
        if schedule.lam != 1:
            key |= {"apply": schedule.apply, "t_min": schedule.t_min, "t_max": schedule.t_max}
        is_named = schedule.name in TABLES or (schedule.name == MODEL and self.model.is_pipeline)
        return key | {"name": schedule.name if is_named else schedule.table(self.model.levels)}

    def _sampler(self, sampler: Sampler) -> dict[str, Any]:
        key = {name: value for name, value in asdict(sampler).items() if name != "ensemble"}
        if sampler.solver == "auto" or (sampler.solver == "ddim" and not self.model.is_pipeline):
            del key["solver"]
        return key


def _code(identity: Identity) -> Any:
    def code_of(target: str) -> list[str]:
        code = identity.classes[target]
        module_hash = _EVALUATORS.get(code.name, ([], ""))[0] if is_builtin(target) else []
        return [code.name, *code.file_hashes, *module_hash, *filter(None, [identity.unique])]

    arguments: Mapping[str, Any] = replace_targets(identity.arguments, code_of)
    return arguments[TARGET] if identity.replaces_arguments else arguments
