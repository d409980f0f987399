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
    return point.config | {"choices": point.choices}


def _question(point: PointSpec) -> dict[str, Any]:
    """The keys that decide what is measured, rather than how well it is done."""
    config = point.config
    sampler = {key: config["sampler"][key] for key in ("seed", "noise")}
    groups = {
        "dataset": config["dataset"],
        "evaluator": split_keys(config["evaluator"], point.postprocessing)[0],
        "sampler": sampler,
    }
    choices = {group: point.choices.get(group) for group in ("dataset", "evaluator")} | {"model": point.gives}
    return choices | {
        f"{group}.{key}": value
        for group, spec in (groups | {"runtime": config["runtime"]}).items()
        for key, value in spec.items()
    }


def _refuse_other_questions(points: Sequence[PointSpec]) -> None:
    first, *others = map(_question, points)
    for key in (key for other in others for key in first if other.get(key) != first[key]):
        raise UserError(
            f"tune cannot search {key}, because it changes the test data or the scoring. Pass one value, "
            "or sweep it with `noiseknob run -m`"
        )


class Grid:
    def __init__(self, asked: Sweep, passes: int | None) -> None:
        _refuse_other_questions(asked.points)
        self.keys = asked.swept
        postprocessing = {f"evaluator.{k}": v for point in asked.points for k, v in point.postprocessing.items()}
        self._defaults = _DEFAULTS | postprocessing
        self._points = [point for point in asked.points if passes is None or point.passes <= passes]
        if not self._points:
            raise UserError(
                f"no setting fits --passes {passes}, since the cheapest takes {min(p.passes for p in asked.points)}; "
                "give sampler.steps and sampler.ensemble lists of lower values"
            )
        self._passes = passes or max(point.passes for point in asked.points)

    def settings(self) -> list[Config]:
        """Those asked for, each also with `lam` at 1."""
        lams: list[float] = [1.0]
        if len({point.setting(LAM) for point in self._points}) == 1 and set(self.keys) <= {LAM, *_LEVEL_OPTIONS}:
            lams += LAMS
        return [self.with_lam(point, lam) for point in self._points for lam in (point.setting(LAM), *lams)]

    def with_lam(self, point: PointSpec, lam: float) -> Config:
        """Searched keys that can do nothing are reset, so that equal settings are one."""
        idle = list(_LEVEL_OPTIONS) if lam == 1 else []
        if point.setting("sampler.ensemble") == 1:
            idle += [f"evaluator.{key}" for key, default in point.postprocessing.items() if default is not None]
        return self._reset(with_setting(config_of(point), LAM, lam), idle)

    def baseline(self) -> Config:
        """What one runs without tuning: the searched keys at their defaults, and the model's at their first values."""
        config = self._reset(config_of(self._points[0]), self._defaults)
        if "schedule" in self.keys:
            config = with_setting(with_setting(config, "schedule.name", MODEL), "choices.schedule", MODEL)
        if "sampler.steps" in self.keys:
            steps = min(config["sampler"]["steps"], self._passes // config["sampler"]["ensemble"])
            config = with_setting(config, "sampler.steps", steps)
        return config

    def _reset(self, config: Config, keys: Iterable[str]) -> Config:
        for key in keys:
            if key in self.keys:
                config = with_setting(config, key, self._defaults[key])
        return config
