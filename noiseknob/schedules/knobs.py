"""A schedule: one `alpha_bar` table, and the knobs that change it or scale the network's output."""

import math
import pkgutil
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from noiseknob.schedules.tables import TABLES, TRAIN_STEPS, Table

KNOBS = ("lam", "eps_scale", "tsr_k")  # Each is at rest at 1.
LAM_OPTIONS = ("apply", "t_min", "t_max")  # These do nothing while `lam` is at rest.


def check_knob(name: str, value: float) -> None:
    if not (math.isfinite(value) and value > 0):
        raise ValueError(f"{name} must be a finite number above 0, not {value}; 1.0 changes nothing")


def power(alpha_bar: Table, lam: float) -> Table:
    """The knob itself."""
    check_knob("lam", lam)
    return alpha_bar**lam


@dataclass(frozen=True)
class Schedule:
    name: str = "scaled_linear"  # One of TABLES, or the dotted name of a function that returns a table.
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
        if self.name not in TABLES and "." not in self.name:
            raise ValueError(f"schedule.name must be one of {', '.join(TABLES)}, or a function's dotted name")

    def at_rest(self) -> bool:
        return all(getattr(self, knob) == 1 for knob in KNOBS)

    def table(self) -> Table:
        """`alpha_bar` before any knob."""
        table = np.asarray((TABLES.get(self.name) or pkgutil.resolve_name(self.name))(), np.float64)
        if table.shape != (TRAIN_STEPS,) or not ((table > 0) & (table < 1)).all():
            raise ValueError(f"schedule.name={self.name} must return {TRAIN_STEPS} values between 0 and 1")
        return table

    def powered(self) -> Table:
        """`alpha_bar ** lam` from `t_min` to `t_max`, and `alpha_bar` elsewhere."""
        table, acts = self.table().copy(), slice(self.t_min, self.t_max + 1)
        table[acts] = power(table[acts], self.lam)
        return table

    def stepping(self) -> Table:
        """The table that puts the noise back for the next step: where the two readings differ."""
        return self.powered() if self.apply == "table" else self.table()

    def eps_gain(self) -> Table:
        """The factor on the predicted noise: epsilon scaling, and temporal score rescaling with s = 1."""
        a = self.stepping()
        return (a + (1 - a)) / (a / self.tsr_k + (1 - a)) / self.eps_scale

    def fingerprint(self) -> dict[str, Any]:
        """What determines a sample."""
        fields = {key: value for key, value in asdict(self).items() if self.lam != 1 or key not in LAM_OPTIONS}
        return fields if self.name in TABLES else fields | {"name": self.table()}
