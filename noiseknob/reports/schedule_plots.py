"""The noise levels that a sweep sampled under. A folder names its schedules, and no name in it is ever imported."""

from collections.abc import Iterator, Sequence

import numpy as np

from noiseknob.reports.charts import GREY, Chart, Trace, colour
from noiseknob.reports.rows import Row
from noiseknob.schedules.knobs import Schedule, power
from noiseknob.schedules.tables import TABLES, TRAIN_STEPS, Table

_KEYS = ("name", "lam", "t_min", "t_max")  # The others leave the levels as they are.
_TIMESTEPS = np.arange(0, TRAIN_STEPS, 3)
_LOG_SNRS = np.linspace(-3, 3, 121)


def _log_snr(alpha_bar: Table) -> Table:
    with np.errstate(divide="ignore"):  # A high power leaves no signal at all.
        return np.log10(alpha_bar / (1 - alpha_bar))


def _extremes(schedules: Sequence[Schedule]) -> list[Schedule]:
    """The lowest power and the highest, each over its widest range."""
    powered = sorted((s for s in schedules if s.lam != 1), key=lambda schedule: schedule.t_min - schedule.t_max)
    return list(dict.fromkeys(pick(powered, key=lambda schedule: schedule.lam) for pick in (min, max) if powered))


def _power_name(schedule: Schedule) -> str:
    everywhere = schedule.t_min == 0 and schedule.t_max >= TRAIN_STEPS - 1
    return f"lam={schedule.lam}" + ("" if everywhere else f" on {schedule.t_min} to {schedule.t_max}")


def _tables(used: Sequence[Schedule]) -> Iterator[Chart]:
    names = list(dict.fromkeys(schedule.name for schedule in used))
    levels: list[Trace] = []
    ratios: list[Trace] = []
    for number, schedule in enumerate([*map(Schedule, dict.fromkeys([*names, *TABLES])), *_extremes(used)]):
        a, plain = schedule.powered(schedule.table()[_TIMESTEPS], _TIMESTEPS), schedule.lam == 1
        name = schedule.name if plain else f"{schedule.name}, {_power_name(schedule)}"
        for traces, y in ((levels, a), (ratios, _log_snr(a))):
            trace = Trace(name, _TIMESTEPS.tolist(), y.round(4).tolist(), colour(number), marker="none")
            trace.line = "dashed" if not plain else "solid" if schedule.name in names else "dotted"
            traces.append(trace)
    caption = "The schedules as alpha_bar. Dotted ones were not used here. The power hardly moves the end points."
    yield Chart("alpha_bar", caption, "timestep", "alpha_bar", levels)
    caption = "The same schedules as signal-to-noise ratio, where the noisy end does move."
    yield Chart("snr", caption, "timestep", "log10 SNR", ratios, y_range=(-5, 4.2))


def _any_levels(used: Sequence[Schedule]) -> Chart:
    """What the power does to a level holds whatever the levels are."""
    a, x = 1 / (1 + 10**-_LOG_SNRS), _LOG_SNRS.round(2).tolist()
    traces = [Trace("lam=1.0", x, x, GREY, marker="none")]
    for number, schedule in enumerate(_extremes(used)):
        y = _log_snr(power(a, schedule.lam)).round(4).tolist()
        traces.append(Trace(_power_name(schedule), x, y, colour(number), "dashed", "none"))
    caption = "The levels are the model's own, or a user's. Each moves like this, and the noisy ones most."
    return Chart("snr_shift", caption, "log10 SNR without the knob", "log10 SNR with it", traces)


def schedule_charts(rows: Sequence[Row]) -> Iterator[Chart]:
    used = [Schedule(**{key: row.point.setting(f"schedule.{key}") for key in _KEYS}) for row in rows]
    if known := [schedule for schedule in used if schedule.name in TABLES]:
        yield from _tables(known)
    if own := [schedule for schedule in used if schedule.name not in TABLES and schedule.lam != 1]:
        yield _any_levels(own)
