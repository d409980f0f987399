"""A schedule: noise levels, and the knobs that change them or scale the network's output."""

import math
import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from noiseknob.schedules.tables import TABLES, TRAIN_STEPS, Table, checked_table

KNOBS = ("lam", "eps_scale", "tsr_k")  # Each is at rest at 1.
LAM_OPTIONS = ("apply", "t_min", "t_max")  # These do nothing while `lam` is at rest.
MODEL = "model"  # As a schedule's name: the levels that the model was trained on.


def check_knob(name: str, value: float) -> None:
    if not (math.isfinite(value) and value > 0):
        raise ValueError(f"{name} must be a finite number above 0, not {value}; 1.0 changes nothing")


def power(alpha_bar: Table, lam: float) -> Table:
    """The knob itself."""
    check_knob("lam", lam)
    return alpha_bar**lam


@dataclass(frozen=True)
class Schedule:
    """The knobs act on any levels `a`, given as `alpha_bar`, at timesteps `t` on a scale of 0 to 999."""

    name: str = "scaled_linear"  # MODEL, one of TABLES, or the dotted name of a function that returns a table.
    lam: float = 1.0
    apply: Literal["table", "x0"] = "table"
    t_min: int = 0
    t_max: int = TRAIN_STEPS - 1
    eps_scale: float = 1.0
    tsr_k: float = 1.0

    def __post_init__(self) -> None:
        for knob in KNOBS:
            check_knob(f"schedule.{knob}", getattr(self, knob))
        if not 0 <= self.t_min <= self.t_max <= TRAIN_STEPS:
            raise ValueError(f"schedule.t_min and schedule.t_max must lie in order between 0 and {TRAIN_STEPS - 1}")
        if self.name not in (MODEL, *TABLES) and "." not in self.name:
            raise ValueError(f"schedule.name must be {MODEL}, {', '.join(TABLES)}, or a function's dotted name")

    def at_rest(self) -> bool:
        return all(getattr(self, knob) == 1 for knob in KNOBS)

    def table(self, own: Table | None = None) -> Table:
        """`alpha_bar` at each training timestep, before any knob. `own` is the model's, if it has no name."""
        if self.name == MODEL:
            return checked_table(own, "model.schedule")
        return checked_table((TABLES.get(self.name) or pkgutil.resolve_name(self.name))(), f"schedule.name={self.name}")

    def acts(self, t: NDArray[Any]) -> NDArray[np.bool_]:
        """Whether each timestep lies in the range of `lam`."""
        whole = np.clip(np.floor(t), 0, TRAIN_STEPS - 1)
        return (self.t_min <= whole) & (whole <= self.t_max)

    def powered(self, a: Table, t: NDArray[Any]) -> Table:
        """`a ** lam` from `t_min` to `t_max`, and `a` elsewhere."""
        return np.where(self.acts(t), power(a, self.lam), a)

    def stepping(self, a: Table, t: NDArray[Any]) -> Table:
        """The levels that put the noise back for the next step: where the two readings differ."""
        return self.powered(a, t) if self.apply == "table" else a

    def eps_gain(self, a: Table, t: NDArray[Any]) -> Table:
        """The factor on the predicted noise: epsilon scaling, and temporal score rescaling with s = 1."""
        a = self.stepping(a, t)
        return (a + (1 - a)) / (a / self.tsr_k + (1 - a)) / self.eps_scale
