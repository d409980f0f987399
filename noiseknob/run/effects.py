"""Finds a swept setting that a pipeline ignores, so that its flat curve is not reported as a result."""

from collections.abc import Sequence

import numpy as np

from noiseknob.analysis.rows import grouped
from noiseknob.errors import UserError
from noiseknob.run.point import Components
from noiseknob.sweeps.results import Result, results_of
from noiseknob.sweeps.sweep import Sweep


def _have_equal_predictions(results: Sequence[Result]) -> bool:
    """Return whether all these points predict the same for every item. Points that blank everything do not count."""
    rows, any_shown = range(results[0].point.items), False
    for first, *others in zip(*(result.predictions(rows) for result in results), strict=True):
        if not all(other is first or np.array_equal(np.asarray(first), np.asarray(other)) for other in others):
            return False
        any_shown |= first is not None
    return any_shown


def _has_no_effect(key: str, sweep: Sweep, results: Sequence[Result]) -> bool:
    """Return whether the values of a key give equal predictions wherever all other swept keys are equal."""
    others = [other for other in sweep.swept if other != key]
    groups = grouped(results, lambda result: [result.point.setting(other) for other in others])
    swept = [group for group in groups if len({repr(result.point.setting(key)) for result in group}) > 1]
    return (
        bool(swept)
        and all(result.finished for group in swept for result in group)
        and all(map(_have_equal_predictions, swept))
    )


def check_swept_keys_act(sweep: Sweep, components: Components) -> None:
    """Raise UserError if a swept key among a model's `must_change_outputs` has changed nothing.

    The sweep gets the same text as a note, for later reports.
    """
    for key in sweep.swept:
        group, _, name = key.partition(".")
        results = [
            result
            for result in results_of(sweep)
            if group == "model"
            and name.partition(".")[0] in components.point(result.point.config).model.must_change_outputs
        ]
        for same_model in grouped(
            results, lambda result: (result.point.choices["model"], result.point.setting("model.base"))
        ):
            if _has_no_effect(key, sweep, same_model):
                finding = f"{key} has no effect on this pipeline: all its values give identical outputs"
                sweep.notes.append(f"{finding}.")
                sweep.save()
                raise UserError(
                    f"{finding}; sweep a key that it uses, such as model.options.true_cfg_scale with a negative prompt"
                )
