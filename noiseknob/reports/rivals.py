"""Does `lam` win? Each knob's best setting, and each threshold's, ranked by its gain."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from noiseknob.reports.rows import Row, describe, grouped
from noiseknob.reports.verdicts import short_name, sign_of
from noiseknob.schedules.knobs import KNOBS, LAM_OPTIONS, Schedule
from noiseknob.stats.bootstrap import Interval
from noiseknob.stats.metrics import Metric


class Rival(NamedTuple):
    knob: str
    setting: str
    gain: Interval
    row: Row | None = None  # None for a threshold.


def _knob_of(row: Row) -> str:
    """Such as `lam`, `lam, apply=x0` or `eps_scale`. Empty if all knobs are at rest."""
    schedule, resting = row.point.config["schedule"], vars(Schedule())
    moved = [knob for knob in KNOBS if schedule[knob] != 1]
    options = {key: schedule[key] for key in LAM_OPTIONS if "lam" in moved and schedule[key] != resting[key]}
    return ", ".join(filter(None, [" and ".join(moved), describe(options)]))


def best_thresholds(baseline: Row, metric: Metric) -> list[Rival]:
    rivals = []
    for curve in grouped(baseline.controls, lambda control: control.key):
        best = max(curve, key=lambda control: sign_of(metric) * control.metrics[metric.name])
        rivals.append(Rival(best.key, f"{best.key}={best.value}", baseline.control_gain(best, metric)))
    return _ranked(rivals, metric)


def _ranked(rivals: Sequence[Rival], metric: Metric) -> list[Rival]:
    return sorted(rivals, key=lambda rival: -sign_of(metric) * rival.gain.value)


def ranking(family: Sequence[Row]) -> list[Rival]:
    """Best first. Empty unless the family tries a rival and another knob against the baseline at rest."""
    baseline = family[0].baseline
    if not (baseline and baseline.point.is_baseline and baseline.point.metrics):
        return []
    metric = baseline.point.metrics[0]
    tried = [
        Rival(_knob_of(row), short_name(row, family), row.deltas[metric.name], row)
        for row in family
        if _knob_of(row) and metric.name in row.deltas and not math.isnan(row.deltas[metric.name].value)
    ]
    best = [_ranked(same, metric)[0] for same in grouped(tried, lambda rival: rival.knob)]
    has_rival = len(best) > 1 and any(not rival.knob.startswith("lam") for rival in best)
    return _ranked([*best, *best_thresholds(baseline, metric)], metric) if has_rival else []


def does_lam_win(rivals: Sequence[Rival]) -> str | None:
    lam = next((rival for rival in rivals if rival.knob == "lam"), None)
    if lam is None or lam.row is None:
        return None
    metric, place = lam.row.point.metrics[0], rivals.index(lam) + 1
    other = rivals[1] if place == 1 else rivals[0]
    figures = (
        f"its best, {lam.setting}, changes {metric.name} by {lam.gain.text(metric.digits)}, "
        f"and {other.setting} by {other.gain.text(metric.digits)}"
    )
    if place > 1:
        return f"lam does not win: it ranks {place} of {len(rivals)} knobs; {figures}."
    return f"lam ranks first of {len(rivals)} knobs on these items, which may be chance: {figures}."
