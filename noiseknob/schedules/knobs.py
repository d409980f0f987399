"""The knobs, and the schedule that applies them to a table of noise levels."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from noiseknob.schedules.tables import TABLES, TRAIN_STEPS, Table, checked_table

MODEL = "model"  # As a schedule's name: the noise levels that the model was trained on.
LEVEL_OPTIONS = ("apply", "t_min", "t_max")  # These have no effect unless a knob changes the levels.


@dataclass(frozen=True)
class Knob:
    """A positive number that changes sampling, and changes nothing at 1.

    Attributes:
        levels: Maps `alpha_bar` and the knob's value to the new `alpha_bar`.
        noise_scale: Maps `alpha_bar` and the knob's value to a factor on the predicted noise.
    """

    levels: Callable[[Table, float], Table] | None = None
    noise_scale: Callable[[Table, float], Table | float] | None = None


# An entry here is a config key under `schedule`, and acts both in noiseknob's loop and in diffusers pipelines.
KNOBS = {
    "lam": Knob(levels=lambda a, lam: a**lam),
    # Epsilon scaling (Ning et al., arXiv:2308.15321).
    "eps_scale": Knob(noise_scale=lambda a, scale: 1 / scale),
    # Temporal score rescaling with s = 1 (arXiv:2510.01184).
    "tsr_k": Knob(noise_scale=lambda a, k: 1 / (a / k + 1 - a)),
}


def check_knob(name: str, value: float) -> None:
    """Raise ValueError unless `value` is finite and positive."""
    if not (math.isfinite(value) and value > 0):
        raise ValueError(f"{name} must be a finite number above 0, not {value}; 1.0 changes nothing")


class Schedule:
    """A table of noise levels and the value of each knob.

    The methods take any levels `a`, given as `alpha_bar`, at timesteps `t` on a scale of 0 to 999.

    Args:
        name: `"model"`, a key of `TABLES`, or the dotted name of a function that returns a table.
        lam: The power to which `alpha_bar` is raised.
        apply: `"table"` changes the levels everywhere; `"x0"` changes them only where `x0` is estimated.
        t_min: The first timestep whose level is changed.
        t_max: The last timestep whose level is changed.
        **knobs: The values of the other `KNOBS`.
    """

    def __init__(
        self,
        name: str = "scaled_linear",
        lam: float = 1.0,
        apply: Literal["table", "x0"] = "table",
        t_min: int = 0,
        t_max: int = TRAIN_STEPS - 1,
        **knobs: float,
    ) -> None:
        self.name, self.lam, self.apply, self.t_min, self.t_max = name, lam, apply, t_min, t_max
        self.knobs = dict.fromkeys(KNOBS, 1.0) | {"lam": lam} | knobs
        for knob, value in self.knobs.items():
            if knob not in KNOBS:
                raise ValueError(f"schedule.{knob} is not a knob; choose among {', '.join(KNOBS)}")
            check_knob(f"schedule.{knob}", value)
        if not 0 <= t_min <= t_max <= TRAIN_STEPS:
            raise ValueError(f"schedule.t_min and schedule.t_max must lie in order between 0 and {TRAIN_STEPS - 1}")
        if name not in (MODEL, *TABLES) and "." not in name:
            raise ValueError(f"schedule.name must be {MODEL}, {', '.join(TABLES)}, or a function's dotted name")
        self._table: Table | None = None

    def settings(self) -> dict[str, Any]:
        """Return the schedule as its config keys."""
        return {"name": self.name, "lam": self.lam} | {key: getattr(self, key) for key in LEVEL_OPTIONS} | self.knobs

    @property
    def active_knobs(self) -> dict[str, float]:
        """The knobs that are not at 1, with their values."""
        return {knob: value for knob, value in self.knobs.items() if value != 1}

    @property
    def changes_levels(self) -> bool:
        return any(KNOBS[knob].levels for knob in self.active_knobs)

    @property
    def scales_noise(self) -> bool:
        return any(KNOBS[knob].noise_scale for knob in self.active_knobs)

    @property
    def changes_x0_only(self) -> bool:
        """Whether the levels are changed where `x0` is estimated, and nowhere else."""
        return self.changes_levels and self.apply == "x0"

    @property
    def has_range(self) -> bool:
        """Whether `t_min` and `t_max` leave out any timestep."""
        return self.t_min > 0 or self.t_max < TRAIN_STEPS - 1

    def table(self, model_levels: Table | None = None) -> Table:
        """Return `alpha_bar` at each training timestep, before any knob. The name `"model"` gives `model_levels`."""
        if self.name == MODEL:
            return checked_table(model_levels, "model.schedule")
        if self._table is None:  # A user's function is called once, so that workers get the table that was hashed.
            function = TABLES.get(self.name) or pkgutil.resolve_name(self.name)
            self._table = checked_table(function(), f"schedule.name={self.name}")
        return self._table

    def in_range(self, t: NDArray[Any]) -> NDArray[np.bool_]:
        """Return whether each timestep lies between `t_min` and `t_max`."""
        whole = np.clip(np.floor(t), 0, TRAIN_STEPS - 1)
        return (self.t_min <= whole) & (whole <= self.t_max)

    def x0_levels(self, a: Table, t: NDArray[Any]) -> Table:
        """Return the levels at which `x0` is estimated: changed by the knobs within the range, and `a` outside it."""
        changed = a
        for knob, value in self.active_knobs.items():
            if levels := KNOBS[knob].levels:
                changed = levels(changed, value)
        return np.where(self.in_range(t), changed, a)

    def step_levels(self, a: Table, t: NDArray[Any]) -> Table:
        """Return the levels at which noise is added back for the next step."""
        return self.x0_levels(a, t) if self.apply == "table" else a

    def noise_scale(self, a: Table, t: NDArray[Any]) -> Table:
        """Return the factor on the predicted noise."""
        a = self.step_levels(a, t)
        scale = np.ones_like(a)
        for knob, value in self.active_knobs.items():
            if noise_scale := KNOBS[knob].noise_scale:
                scale = scale * noise_scale(a, value)
        return scale
