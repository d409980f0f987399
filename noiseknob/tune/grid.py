"""The settings that `tune` chooses among, and the baseline that it reports the winner against."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from noiseknob.errors import UserError
from noiseknob.run.point import split_keys, with_setting
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import LEVEL_OPTIONS, MODEL, Schedule
from noiseknob.sweeps.sweep import PointSpec, Sweep

Config = dict[str, Any]  # As in `SweepConfig.points`.
LAM = "schedule.lam"
LAMS = (0.8, 1.0, 1.2, 1.4, 1.6)
_LEVEL_OPTIONS = [f"schedule.{key}" for key in LEVEL_OPTIONS]
_DEFAULTS = {
    **{f"schedule.{key}": value for key, value in Schedule(MODEL).settings().items()},
    **{f"sampler.{key}": value for key, value in asdict(Sampler()).items()},
}


def config_of(point: PointSpec) -> Config:
    """Return the point's config with its choices, in the form that `check_sweep` takes."""
    return point.config | {"choices": point.choices}


def _measurement_settings(point: PointSpec) -> dict[str, Any]:
    """Return the settings that decide what is measured and how, by key. `tune` cannot search these."""
    config = point.config
    choices = {group: point.choices.get(group) for group in ("dataset", "evaluator")} | {"model": point.gives}
    groups = {
        "dataset": config["dataset"],
        "evaluator": split_keys(config["evaluator"], point.postprocessing)[0],
        "sampler": {key: config["sampler"][key] for key in ("seed", "noise")},
        "runtime": config["runtime"],
    }
    return choices | {f"{group}.{key}": value for group, spec in groups.items() for key, value in spec.items()}


def _check_same_measurement(points: Sequence[PointSpec]) -> None:
    """Raise UserError if the points differ in their test data or their scoring."""
    first, *others = map(_measurement_settings, points)
    differing = [key for other in others for key in first if other.get(key) != first[key]]
    if differing:
        raise UserError(
            f"tune cannot search {differing[0]}, because it changes the test data or the scoring. Pass one value, "
            "or sweep it with `noiseknob run -m`"
        )


class Grid:
    """The settings to search: the points of the requested sweep that take at most `passes` for one item.

    Attributes:
        keys: The keys that are searched.
    """

    def __init__(self, requested: Sweep, passes: int | None) -> None:
        _check_same_measurement(requested.points)
        self.keys = requested.swept
        postprocessing = {f"evaluator.{k}": v for point in requested.points for k, v in point.postprocessing.items()}
        self._defaults = _DEFAULTS | postprocessing
        self._points = [point for point in requested.points if passes is None or point.passes <= passes]
        if not self._points:
            fewest = min(point.passes for point in requested.points)
            raise UserError(
                f"no setting fits --passes {passes}, since the cheapest takes {fewest}; "
                "give sampler.steps and sampler.ensemble lists of lower values"
            )
        self._passes = passes or max(point.passes for point in requested.points)

    def settings(self) -> list[Config]:
        """Return the config of each point, and of the same point with `lam` at 1. There may be duplicates.

        If only one `lam` was given, and nothing but its options is searched, the values in `LAMS` are tried too.
        """
        lams: list[float] = [1.0]
        if len({point.setting(LAM) for point in self._points}) == 1 and set(self.keys) <= {LAM, *_LEVEL_OPTIONS}:
            lams += LAMS
        return [self.with_lam(point, lam) for point in self._points for lam in (point.setting(LAM), *lams)]

    def with_lam(self, point: PointSpec, lam: float) -> Config:
        """Return the point's config with another `lam`.

        Searched keys that then have no effect are reset to their defaults, so that equivalent settings are one point.
        """
        inactive = list(_LEVEL_OPTIONS) if lam == 1 else []
        if point.setting("sampler.ensemble") == 1:
            inactive += [f"evaluator.{key}" for key, default in point.postprocessing.items() if default is not None]
        return self._reset(with_setting(config_of(point), LAM, lam), inactive)

    def baseline(self) -> Config:
        """Return the config that one would run without tuning.

        The searched keys are at their defaults, the model's keys at their first values, and the steps within the
        budget of passes.
        """
        config = self._reset(config_of(self._points[0]), self._defaults)
        if "schedule" in self.keys:
            config = with_setting(with_setting(config, "schedule.name", MODEL), "choices.schedule", MODEL)
        if "sampler.steps" in self.keys:
            steps = min(config["sampler"]["steps"], self._passes // config["sampler"]["ensemble"])
            config = with_setting(config, "sampler.steps", steps)
        return config

    def _reset(self, config: Config, keys: Iterable[str]) -> Config:
        """Return the config with those of `keys` that are searched at their defaults."""
        for key in keys:
            if key in self.keys:
                config = with_setting(config, key, self._defaults[key])
        return config
