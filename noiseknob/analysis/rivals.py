"""Ranks `lam` against the other knobs and the thresholds, each at its best setting."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from noiseknob.analysis.rows import Row, describe, grouped, simultaneous_band
from noiseknob.analysis.verdicts import is_beyond_chance, short_name, sign_of
from noiseknob.schedules.knobs import KNOBS, LEVEL_OPTIONS, Schedule
from noiseknob.stats.bootstrap import Interval, simultaneous_differences
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.results import ControlScores


class Rival(NamedTuple):
    """One setting of a knob or threshold, with its difference from the baseline.

    Attributes:
        knob: Its name, such as `lam`, `lam, apply=x0` or `count_th`.
        setting: Its name with its value.
        gain: Its difference from the baseline.
        row: Its row. For a threshold, that is the baseline.
        control: For a threshold, the baseline's scores under it.
    """

    knob: str
    setting: str
    gain: Interval
    row: Row
    control: ControlScores | None = None

    @property
    def is_lam(self) -> bool:
        """Whether it is `lam` alone, under either reading and on any timesteps."""
        return self.knob.partition(",")[0] == "lam"


def _knob_name(row: Row) -> str:
    """Return the knobs that the row changes, such as `lam`, `lam, apply=x0` or `eps_scale`, or an empty string."""
    schedule, defaults = row.point.config["schedule"], Schedule().settings()
    changed = [knob for knob in KNOBS if schedule.get(knob, 1) != 1]
    options = {key: schedule[key] for key in LEVEL_OPTIONS if "lam" in changed and schedule[key] != defaults[key]}
    return ", ".join(filter(None, [" and ".join(changed), describe(options)]))


def _sorted_by_gain(rivals: Sequence[Rival], metric: Metric) -> list[Rival]:
    return sorted(rivals, key=lambda rival: -sign_of(metric) * rival.gain.value)


def best_thresholds(baseline: Row, metric: Metric) -> list[Rival]:
    """Return the best stricter value of each of the baseline's thresholds, the largest gain first."""
    rivals = []
    for curve in grouped(baseline.controls, lambda control: control.key):
        best = max(curve, key=lambda control: sign_of(metric) * control.metrics[metric.name])
        rivals.append(Rival(best.key, f"{best.key}={best.value}", baseline.control_gain(best, metric), baseline, best))
    return _sorted_by_gain(rivals, metric)


def rank_knobs(family: Sequence[Row]) -> list[Rival]:
    """Return the best setting of each knob and threshold, the largest gain first.

    The list is empty unless the family tries two knobs, one of them other than `lam`, against a baseline with every
    knob at its default.
    """
    baseline = family[0].baseline
    if not (baseline and baseline.point.is_baseline and baseline.point.metrics):
        return []
    metric = baseline.point.metrics[0]
    tried = [
        Rival(_knob_name(row), short_name(row, family), row.deltas[metric.name], row)
        for row in family
        if _knob_name(row) and metric.name in row.deltas and not math.isnan(row.deltas[metric.name].value)
    ]
    best = [_sorted_by_gain(same, metric)[0] for same in grouped(tried, lambda rival: rival.knob)]
    has_rival = len(best) > 1 and any(not rival.knob.startswith("lam") for rival in best)
    return _sorted_by_gain([*best, *best_thresholds(baseline, metric)], metric) if has_rival else []


def gaps_to_lam(rivals: Sequence[Rival]) -> dict[str, Interval]:
    """Return each other knob's paired difference from the best form of `lam`, by its name.

    The intervals hold for all knobs at once. The dict is empty if `lam` is not in this ranking from `rank_knobs`.
    """
    if not (lam := next((rival for rival in rivals if rival.is_lam), None)):
        return {}
    metric, others = lam.row.point.metrics[0], [rival for rival in rivals if not rival.is_lam]
    gaps = {rival.knob: Interval(rival.gain.value - lam.gain.value, math.nan, math.nan, 0) for rival in others}
    if metric.over_set:
        paired = [rival for rival in others if not rival.control]
        band = simultaneous_band([(rival.row, lam.row) for rival in paired], metric, 1)
    else:
        paired = [rival for rival in others if not rival.control or rival.control.columns]
        terms = [
            metric.terms(rival.control.columns) if rival.control and rival.control.columns else rival.row.terms(metric)
            for rival in paired
        ]
        band = simultaneous_differences(metric, [(own, lam.row.terms(metric)) for own in terms], lam.row.groups)
    return gaps | {rival.knob: gap for rival, gap in zip(paired, band, strict=True)}


def standing(gap: Interval, metric: Metric) -> str:
    """Return `better` or `worse` for a significant difference, and otherwise `within chance`."""
    if not is_beyond_chance(gap):
        return "within chance"
    return "better" if sign_of(metric) * gap.value > 0 else "worse"


def lam_verdict(rivals: Sequence[Rival]) -> str | None:
    """Return a sentence that sets `lam` against each other knob and the best threshold, or None if it is not ranked."""
    if not (gaps := gaps_to_lam(rivals)):
        return None
    forms = [rival for rival in rivals if rival.is_lam]
    metric = forms[0].row.point.metrics[0]

    def gain(rival: Rival) -> str:
        return f"{rival.gain.value:+.{metric.digits}f}"

    thresholds = [rival for rival in rivals if rival.control]
    named: dict[str, list[str]] = {"better": [], "within chance": [], "worse": []}
    for rival in rivals:
        if rival.knob in gaps and all(rival is not other for other in thresholds[1:]):
            name = f"the threshold {rival.setting}" if rival.control else rival.setting
            named[standing(gaps[rival.knob], metric)].append(f"{name} ({gain(rival)})")
    phrases = {"better": "clearly behind", "within chance": "within chance of", "worse": "clearly ahead of"}
    clauses = [f"{phrases[kind]} {_listed(names)}" for kind, names in named.items() if names]
    plain = "".join(f"; {gain(form)} at {form.setting} alone" for form in forms[1:] if form.knob == "lam")
    return (
        f"At its best, lam changes {metric.name} by {gain(forms[0])} ({forms[0].setting}{plain}), which is "
        f"{', and '.join(clauses)}."
    )


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
