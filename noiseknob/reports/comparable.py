"""Two points are set side by side only if all that differs between them shows in their settings."""

from typing import Any

from noiseknob.errors import UserError
from noiseknob.sweeps.results import Result
from noiseknob.tasks.thresholds import KEYS

# For each hash in `made_from`: how to say that it differs, and the group whose settings may differ on purpose.
_HASHES = {
    "inputs": ("were made from different inputs", "dataset"),
    "truth": ("were scored against different ground truth (labels)", None),
    "weights": ("were made by different weights or model code", "model"),
    "scorer": ("were scored by different evaluator code or judges (the scorer)", "evaluator"),
    "reference": ("were scored against different reference pictures", None),
}
_NO_BEARING = ("haze", *KEYS)  # These change none of the hashes, so they excuse no difference in one.


def _settings_differ(one: Result, other: Result, group: str) -> bool:
    ours, theirs = one.point.config[group], other.point.config[group]
    return any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys() if key not in _NO_BEARING)


def _cause(one: Result, other: Result) -> str | None:
    if one.scores.ids != other.scores.ids:
        return "have different items"
    ours: dict[str, Any] = one.made_from or {}
    theirs: dict[str, Any] = other.made_from or {}
    for name, (cause, group) in _HASHES.items():
        differs = ours.get(name) and theirs.get(name) and ours[name] != theirs[name]
        if differs and not (group and _settings_differ(one, other, group)):
            return cause
    judges = one.served_by, other.served_by
    if all(judges) and judges[0] != judges[1] and not _settings_differ(one, other, "evaluator"):
        return f"were judged by different models, {judges[0]} and {judges[1]}"
    return None


def check_comparable(one: Result, other: Result) -> None:
    if one is not other and (cause := _cause(one, other)):
        first, second = (f"{result.sweep.label(result.point)} in {result.sweep.folder}" for result in (one, other))
        raise UserError(
            f"{first} and {second} {cause}, so they cannot be compared; run both again on the same files "
            "(stored samples are reused), or report each alone"
        )


def can_be_checked(one: Result, other: Result) -> bool:
    return one.sweep.id == other.sweep.id or bool(one.made_from and other.made_from)
