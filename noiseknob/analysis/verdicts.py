"""Decides which row is significantly better than the others."""

import math
import shlex
from collections.abc import Sequence

from noiseknob.analysis.rows import Row, describe, grouped, simultaneous_band
from noiseknob.stats.bootstrap import Interval, detectable_gain, units_needed
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.sweep import Choice

BEST, CHOSEN = "* best", "* chosen"
MIN_UNITS = 10  # On fewer items a bootstrap interval is too often wrong to name a winner by.


def sign_of(metric: Metric) -> int:
    """Return 1 if a higher value of the metric is better, and otherwise -1."""
    return 1 if metric.higher_is_better else -1


def mark_winners(families: Sequence[Sequence[Row]], names: Sequence[str]) -> list[str]:
    """Set the `mark` of each family's winner, and return sentences that name it or say why there is none.

    All families together have a 5% chance of a false winner. `names` has a name for each family, which may be empty.
    """
    contests = [(rows, name) for rows, name in zip(families, names, strict=True) if _is_contest(rows)]
    verdicts = [(name, _verdict(rows, name, len(contests))) for rows, name in contests]
    return [f"{name}: {verdict}" if name else verdict for name, verdict in verdicts if verdict]


def mark_choice(rows: Sequence[Row], choice: Choice) -> str:
    """Set the `mark` of the row that `tune` chose, and return a sentence with its overrides and its gain."""
    row = next(row for row in rows if row.point.has_settings(choice.settings))
    row.mark, metric, text = CHOSEN, row.point.metrics[0], f"Chosen: {shlex.join(choice.overrides)}"
    if row.baseline is row:
        return f"{text}, which is the baseline."
    gain = row.deltas.get(metric.name)
    if gain is None or math.isnan(gain.value):
        return f"{text}."
    doubt = "" if is_beyond_chance(gain) else ", which may be chance"
    return f"{text}. On the reporting half it changes {metric.name} by {gain.text(metric.digits)}{doubt}."


def real_differences(rows: Sequence[Row], metric: Metric) -> dict[Row, Interval]:
    """Return those rows' differences from their baselines that are significant. The rows are of several categories.

    All rows together have a 5% chance of a false one.
    """
    compared = [row for row in rows if metric.name in row.deltas and not metric.over_set]
    by_category = grouped(compared, lambda row: (row.category, row.items(), len(row.results)))
    real: dict[Row, Interval] = {}
    for together in by_category:
        if any(row.deltas[metric.name].excludes_zero() for row in together):  # A band is wider still.
            band = simultaneous_band([(row, row.baseline or row) for row in together], metric, len(by_category))
            real |= {row: gap for row, gap in zip(together, band, strict=True) if is_beyond_chance(gap)}
    return real


def is_beyond_chance(gap: Interval) -> bool:
    return gap.excludes_zero() and gap.units >= MIN_UNITS


def _is_contest(rows: Sequence[Row]) -> bool:
    """Return whether the rows have a metric, and at least two of them compete."""
    return bool(rows[0].point.metrics) and len(_entrants(rows)) > 1


def _entrants(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that compete, with only the first of the baselines that have every knob at its default.

    Those baselines are the same samples, whatever their other schedule keys. Saved predictions likewise enter once.
    """
    at_default = [row for row in rows if row.baseline is row and row.point.is_baseline]
    saved = grouped((row for row in rows if row.point.is_saved), lambda row: row.point.config["model"])
    repeats = [row for same in saved for row in sorted(same, key=lambda row: row.baseline is not row)[1:]]
    return [row for row in rows if row not in repeats and (row.point.is_saved or row not in at_default[1:])]


def short_name(row: Row, among: Sequence[Row]) -> str:
    """Return the row's name by the keys that vary in `among`. It leaves out `lam=1.0` if another key names it."""
    fixed = [key for key in row.labels if len({repr(other.labels[key]) for other in among}) == 1]
    if row.point.setting("schedule.lam") == 1 and (name := row.name(*fixed, "schedule.lam")):
        return name
    return row.name(*fixed) or describe(row.labels)


def _verdict(family: Sequence[Row], family_name: str, contests: int) -> str | None:
    """Mark the family's winner if it has one, and return the verdict. Return None if its rows cannot be paired.

    The top row wins if it beats its baseline significantly. If it is a baseline, or has none, it must beat all other
    rows. The 5% chance of a false winner is shared among `contests` families.
    """
    rows, metric = _entrants(family), family[0].point.metrics[0]
    if any(math.isnan(row.value(metric)) for row in rows):
        return f"No winner: not every point has a {metric.name}."
    gains = [_gain(row, rows[0], metric) for row in rows]
    if any(math.isnan(gain) for gain in gains):
        return f"No winner: not every point has a {metric.name} on the same items and seeds as the others."
    top, _ = max(zip(rows, gains, strict=True), key=lambda entry: (entry[1], entry[0].baseline is entry[0]))

    if top.baseline and top.baseline is not top:
        pairs = [(row, row.baseline) for row in rows if row.baseline and row.baseline is not row]
        gap = simultaneous_band(pairs, metric, contests)[pairs.index((top, top.baseline))]
        single, against = top.deltas[metric.name], short_name(top.baseline, [*family, top.baseline])
    else:
        pairs = [(top, row) for row in rows if row is not top]
        if not all(top.pairs_with(row) for _, row in pairs):
            return None
        gaps = simultaneous_band(pairs, metric, contests)
        closest = _closest(gaps, metric)
        gap, single, against = gaps[closest], top.difference(pairs[closest][1], metric), "the closest other point"

    extreme = "highest" if metric.higher_is_better else "lowest"
    name = short_name(top, family)
    text = f"the {extreme} {metric.name} is at {name}. It differs from {against} by {gap.text(metric.digits)}"
    if math.isnan(gap.low) and top.items() >= MIN_UNITS:
        return f"No winner: {text}, but {metric.name} has no interval to tell that from chance."
    if gap.units < MIN_UNITS:
        return f"No winner: {text}, but under {MIN_UNITS} items are too few to tell."
    if len(pairs) * contests > 1:
        text += " (corrected for multiple comparisons)"
    if _least_gain(gap, metric) > 0:
        top.mark = f"{BEST} for {family_name}" if family_name else BEST
        return f"Best: {text}."
    return f"No winner: {text}, which may be chance.{_power_sentence(gap, single, top.items(), metric)}"


def _gain(row: Row, fallback: Row, metric: Metric) -> float:
    """Return the row's paired gain over its baseline, or else over `fallback`. Positive is better, and NaN unknown.

    The rows' own means cannot be ranked, since they may be over different items.
    """
    if row.baseline is row:
        return 0.0
    delta = (row.deltas if row.baseline else row.differences(fallback, [metric])).get(metric.name)
    return sign_of(metric) * delta.value if delta else math.nan


def _closest(gaps: Sequence[Interval], metric: Metric) -> int:
    """Return the index of the lead that is least certain. Leads without a usable interval come first, by their size."""
    if undecided := [n for n, gap in enumerate(gaps) if math.isnan(gap.low) or gap.units < MIN_UNITS]:
        return min(undecided, key=lambda n: sign_of(metric) * gaps[n].value)
    return min(range(len(gaps)), key=lambda n: _least_gain(gaps[n], metric))


def _least_gain(gap: Interval, metric: Metric) -> float:
    """Return the smallest gain within the interval. Positive is better."""
    return gap.low if metric.higher_is_better else -gap.high


def _power_sentence(gap: Interval, single: Interval, items: int, metric: Metric) -> str:
    """Return a sentence on the smallest gain that these items could show, and the items that the observed one needs.

    `gap` is the simultaneous interval, and `single` that of the same pair alone. The sentence starts with a space,
    and is empty if the intervals have no width.
    """
    if not (smallest := detectable_gain(single, gap)) > 0:
        return ""
    text = f" With {items:,} items, the smallest detectable gain is {smallest:.{metric.digits}f}."
    if not gap.value:
        return text
    return f"{text} Detecting the observed gain would take about {units_needed(items, smallest, gap.value):,} items."
