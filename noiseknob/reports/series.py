"""Sorts rows into curves: one knob moves, and everything else stays."""

from collections.abc import Sequence
from dataclasses import dataclass

from noiseknob.reports.compare import Row, grouped
from noiseknob.schedules.knobs import KNOBS, LAM_OPTIONS


@dataclass
class Series:
    knob: str
    fixed: str  # What tells it from other curves.
    rows: list[Row]

    @property
    def name(self) -> str:
        return f"{self.knob}, {self.fixed}" if self.fixed else self.knob

    def x(self, row: Row) -> float:
        return float(row.point.setting(f"schedule.{self.knob}"))


def series_of(rows: Sequence[Row]) -> list[Series]:
    finished, found = [row for row in rows if row.finished], []
    options = [f"schedule.{option}" for option in LAM_OPTIONS]

    def curve(knob: str, members: list[Row]) -> Series:
        resting_lam = ["schedule.lam"] * (members[0].point.setting("schedule.lam") == 1)
        series = Series(knob, members[0].name(f"schedule.{knob}", *resting_lam), members)
        series.rows.sort(key=series.x)
        return series

    for knob in KNOBS:
        key = f"schedule.{knob}"
        resting = [row for row in finished if row.point.setting(key) == 1]
        for moved in grouped((row for row in finished if row not in resting), lambda row: row.without(key)):  # noqa: B023
            ignored = [key, *options] if knob == "lam" else [key]
            start = [row for row in resting if row.without(*ignored) == moved[0].without(*ignored)]
            found.append(curve(knob, moved + start[:1]))
    placed = {row for series in found for row in series.rows}
    return found + [curve("lam", [row]) for row in finished if row not in placed]
