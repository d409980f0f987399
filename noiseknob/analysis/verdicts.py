"""Decides which row wins beyond chance, and ranks `lam` against the other knobs and the thresholds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from noiseknob.analysis.rows import Row, band, describe, grouped
from noiseknob.schedules.knobs import KNOBS, LEVEL_OPTIONS, Schedule
from noiseknob.stats.bootstrap import Interval, detectable, units_needed
from noiseknob.stats.metrics import Metric

MIN_UNITS = 10  # On fewer items a bootstrap interval is too often wrong to name a winner by.


def sign_of(metric: Metric) -> int:
    return 1 if metric.higher_is_better else -1


def mark_winners(families: Sequence[Sequence[Row]], names: Sequence[str]) -> list[str]:
    """Marks each family's winner, and says why or why not. All families share one 5% chance of a false winner."""
    contests = [(rows, name) for rows, name in zip(families, names, strict=True) if _is_contest(rows)]
    verdicts = [(name, _verdict(rows, name, len(contests))) for rows, name in contests]
    return [f"{name}: {verdict}" if name else verdict for name, verdict in verdicts if verdict]


def _is_contest(rows: Sequence[Row]) -> bool:
    return bool(rows[0].point.metrics) and len(_entrants(rows)) > 1


def _entrants(rows: Sequence[Row]) -> list[Row]:
    """Points with every knob at rest are the same samples, whatever their other schedule keys."""
    resting = [row for row in rows if row.baseline is row and row.point.is_baseline]
    return [row for row in rows if row not in resting[1:]]


def short_name(row: Row, among: Sequence[Row]) -> str:
    """By the keys that vary. A rival knob's row is not named after a `lam` that is at rest."""
    fixed = [key for key in row.labels if len({repr(other.labels[key]) for other in among}) == 1]
    resting_lam = ["schedule.lam"] * (row.point.setting("schedule.lam") == 1)
    return row.name(*fixed, *resting_lam) or row.name(*fixed) or describe(row.labels)


def _verdict(family: Sequence[Row], family_name: str, contests: int) -> str | None:
    """The top row wins if it beats its baseline. A baseline, or a row without one, must beat all the others."""
    rows, metric = _entrants(family), family[0].point.metrics[0]
    if any(math.isnan(row.value(metric)) for row in rows):
        return f"No winner: not every point has a {metric.name}."
    gains = [_gain(row, rows[0], metric) for row in rows]
    if any(math.isnan(gain) for gain in gains):
        return f"No winner: not every point has a {metric.name} on the same items and seeds as the others."
    top, _ = max(zip(rows, gains, strict=True), key=lambda entry: (entry[1], entry[0].baseline is entry[0]))

    if top.baseline and top.baseline is not top:
        pairs = [(row, row.baseline) for row in rows if row.baseline and row.baseline is not row]
        gap = band(pairs, metric, contests)[pairs.index((top, top.baseline))]
        single, against = top.deltas[metric.name], "the baseline"
    else:
        pairs = [(top, row) for row in rows if row is not top]
        if not all(top.pairs_with(row) for _, row in pairs):
            return None
        gaps = band(pairs, metric, contests)
        closest = min(range(len(gaps)), key=lambda n: _worst_end(gaps[n], metric))
        gap, single, against = gaps[closest], top.difference(pairs[closest][1], metric), "the closest other point"

    extreme = "highest" if metric.higher_is_better else "lowest"
    text = f"the {extreme} {metric.name} is at {short_name(top, family)}, {gap.text(metric.digits)} against {against}"
    if math.isnan(gap.low) and top.items() >= MIN_UNITS:
        return f"No winner: {text}, but {metric.name} has no interval to tell that from chance."
    if gap.units < MIN_UNITS:
        return f"No winner: {text}, but under {MIN_UNITS} items are too few to tell."
    text += " (a 95% band that holds for all points at once)" * (len(pairs) * contests > 1)
    if _worst_end(gap, metric) > 0:
        top.mark = f"* best for {family_name}" if family_name else "* best"
        return f"Best: {text}."
    return f"No winner: {text}, which may be chance.{_power(gap, single, top.items(), metric)}"


def _gain(row: Row, fallback: Row, metric: Metric) -> float:
    """The paired difference, since the rows' own means may be over different items."""
    delta = (row.deltas if row.baseline else row.differences(fallback, [metric])).get(metric.name)
    return sign_of(metric) * delta.value if delta else math.nan


def _worst_end(gap: Interval, metric: Metric) -> float:
    return gap.low if metric.higher_is_better else -gap.high


def _power(gap: Interval, single: Interval, items: int, metric: Metric) -> str:
    if not (smallest := detectable(single, gap)) > 0:
        return ""
    text = f" These {items:,} items could have shown a gain of {smallest:.{metric.digits}f}"
    if not gap.value:
        return f"{text}."
    return f"{text}; the observed one would need about {units_needed(items, smallest, gap.value):,} items."


class Rival(NamedTuple):
    knob: str
    setting: str
    gain: Interval
    row: Row | None = None  # None for a threshold.


def _knob_of(row: Row) -> str:
    """Such as `lam`, `lam, apply=x0` or `eps_scale`. Empty if all knobs are at rest."""
    schedule, resting = row.point.config["schedule"], Schedule().settings()
    moved = [knob for knob in KNOBS if schedule.get(knob, 1) != 1]
    options = {key: schedule[key] for key in LEVEL_OPTIONS if "lam" in moved and schedule[key] != resting[key]}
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
