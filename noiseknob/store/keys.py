"""Every key of the store. Released keys must not change: tests/fixtures holds results that were stored under them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from noiseknob.files import digest
from noiseknob.models.base import Fingerprint, Model
from noiseknob.plugins.identity import Identity
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import LAM_OPTIONS, MODEL, Schedule
from noiseknob.schedules.tables import TABLES

# These are in every sample's key. A later setting joins it only when it is off its default.
_FIRST_SCHEDULE = ("name", "lam", "apply", "t_min", "t_max", "eps_scale", "tsr_k")
_FIRST_SAMPLER = ("steps", "eta", "seed", "noise")


class Item(NamedTuple):
    row: int
    id: str
    source: str  # The hash of the input's content.
    truth: str | None  # The hash of the ground truth's content, if the evaluator reads it.


class Sample(NamedTuple):
    item: Item
    haze: float
    number: int = 0  # An item's samples are numbered, for ensembles and for evaluators that ask for several.


def encoding_key(sample: Sample) -> str:
    return digest([sample.item.source, sample.haze])


def sample_key(sample: Sample) -> str:
    """Also the key of its output, and of the ensemble that it opens. The id is in it because it seeds the noise."""
    return digest([sample.item.id, sample.item.source, sample.haze, *([sample.number] if sample.number else [])])


def score_key(item: Item, haze: float) -> str:
    return digest([item.id, item.source, haze, item.truth])


def set_score_key(features: Any, reference: Any) -> str:
    return digest(["set", features, reference])


def _settings(settings: Any, first: tuple[str, ...]) -> dict[str, Any]:
    values = {field: getattr(settings, field.name) for field in fields(settings)}
    return {field.name: value for field, value in values.items() if field.name in first or value != field.default}


def schedule_key(schedule: Schedule, model: Model | None = None) -> dict[str, Any]:
    key = _settings(schedule, _FIRST_SCHEDULE)
    if schedule.lam == 1:
        key = {name: value for name, value in key.items() if name not in LAM_OPTIONS}
    if schedule.name in TABLES or (schedule.name == MODEL and model and model.is_pipeline):
        return key
    return key | {"name": schedule.table(model.levels if model else None)}


def sampler_key(sampler: Sampler, model: Model) -> dict[str, Any]:
    key = _settings(sampler, _FIRST_SAMPLER)
    key.pop("ensemble", None)  # Its members are ordinary samples.
    if sampler.solver == "ddim" and not model.is_pipeline:
        del key["solver"]  # It is what `auto` means there.
    return key


class Makers(NamedTuple):
    """All that makes a point's results, but for its items and settings."""

    model: Identity
    evaluator: Identity
    sampling_code: str  # Dear stages are rechecked when it changes, and cheap ones are made again.
    scoring_code: str


def shelf_keys(
    makers: Makers,
    model: Model,
    schedule: Schedule,
    sampler: Sampler,
    precision: str,
    thresholds: Mapping[str, float],
    vote_th: float,
    dear_outputs: bool,
) -> dict[str, str]:
    """For each stage, a hash of all settings that determine its results."""
    weights = makers.model.fingerprint
    weights = weights if isinstance(weights, Fingerprint) else Fingerprint(weights)
    encodings = digest([1, makers.model.code, weights.encode, precision])
    whole = [weights.decode] if model.is_pipeline else []  # A pipeline's samples are its outputs.
    samples = digest([encodings, weights.sample, schedule_key(schedule, model), sampler_key(sampler, model), *whole])
    decoding = [samples, weights.decode, {key: float(value) for key, value in thresholds.items()}]
    outputs = digest(decoding if dear_outputs else [*decoding, makers.sampling_code])
    merging = [sampler.ensemble, vote_th] if sampler.ensemble > 1 else []
    ensembles = digest([outputs, merging, makers.sampling_code])
    evaluator = [makers.evaluator.code, makers.evaluator.fingerprint]
    scores = digest([ensembles, evaluator, makers.scoring_code])
    return {
        "encodings": encodings,
        "samples": samples,
        "outputs": outputs,
        "ensembles": ensembles,
        "scores": scores,
        "judgements": digest(evaluator),
        "timings": samples,
    }
