"""Checks that all that differs between two points shows in their settings, before they are compared."""

from noiseknob.errors import UserError
from noiseknob.sweeps.results import Result

_WEIGHTS = "were made by different weights or model code", "model"
_SCORER = "were scored by different evaluator code or judges (the scorer)", "evaluator"
# For a hash in `made_from`: how to say that it differs, and the key or group whose settings may explain that.
# A hash that is not listed here must be equal too.
_CAUSES = {
    "inputs": ("were made from different inputs", "dataset"),
    "reader": ("were made from inputs that different code read", "dataset"),
    "truth": ("were scored against different ground truth (labels)", None),
    "labels": ("were scored against ground truth that different code read", None),
    "reference": ("were scored against different reference images", None),
    "levels": ("were sampled under different noise levels, since the schedule's function changed", "schedule.name"),
    "task": ("were merged or scored by different code of their task", None),
    **dict.fromkeys(("encoder", "denoiser", "decoder", "pipeline", "model", "weights"), _WEIGHTS),
    **dict.fromkeys(("evaluator", "scorer"), _SCORER),
}
# Release 0.2.0 recorded these, and none of the hashes of today's keys. They also count comments.
_EARLIER_HASHES = ("weights", "scorer")
_ONLY_NOTED = ("code",)


def check_comparable(one: Result, other: Result) -> None:
    """Raise UserError if two points differ in something that their settings do not show."""
    if one is not other and (cause := _hidden_difference(one, other)):
        first, second = (f"{result.sweep.label(result.point)} in {result.sweep.folder}" for result in (one, other))
        raise UserError(
            f"{first} and {second} {cause}, so they cannot be compared; run both again on the same files "
            "(stored samples are reused), or report each alone"
        )


def can_be_checked(one: Result, other: Result) -> bool:
    """Return whether both points come from one sweep, or recorded what they were made from."""
    return one.sweep.id == other.sweep.id or bool(one.made_from and other.made_from)


def has_exact_record(result: Result) -> bool:
    """Return whether the point recorded the hashes of today's cache keys."""
    return "evaluator" in (result.made_from or {})


def _hidden_difference(one: Result, other: Result) -> str | None:
    if one.scores.ids != other.scores.ids:
        return "have different items"
    ours, theirs = one.made_from or {}, other.made_from or {}
    skipped = (*_ONLY_NOTED, *(_EARLIER_HASHES if has_exact_record(one) and has_exact_record(other) else ()))
    for name in ours:
        if name in skipped or not (ours[name] and theirs.get(name)) or ours[name] == theirs[name]:
            continue
        unlisted = f"were made by different versions of noiseknob's code ({name.removeprefix('builtin ')})", None
        cause, explaining_key = _CAUSES.get(name.removeprefix("builtin "), unlisted)
        if not (explaining_key and _settings_differ(one, other, explaining_key)):
            return cause
    judges = one.served_by, other.served_by
    if all(judges) and judges[0] != judges[1] and not _settings_differ(one, other, "evaluator"):
        return f"were judged by different models, {judges[0]} and {judges[1]}"
    return None


def _settings_differ(one: Result, other: Result, key: str) -> bool:
    """Return whether a key differs between the points, or for a group, any of its keys that a hash may depend on."""
    if "." in key:
        return bool(one.point.setting(key) != other.point.setting(key))
    ours, theirs = one.point.config[key], other.point.config[key]
    unhashed = {"dataset": ["haze"], "evaluator": list(one.point.postprocessing)}.get(key, [])
    return any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys() if name not in unhashed)
