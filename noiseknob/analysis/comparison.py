"""Compares the points of one or more sweeps: their metrics, their paired differences, and which one wins."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from noiseknob.analysis.budget import PASSES, best_use
from noiseknob.analysis.rows import PathLabel, Row, can_be_checked, check_comparable, describe, grouped
from noiseknob.analysis.verdicts import BEST, mark_choice, mark_winners
from noiseknob.errors import UserError
from noiseknob.stats.metrics import Metric
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep

SEED = "sampler.seed"
_SCHEDULE_NAMES = ("schedule", "schedule.name")
COUNTS_OF_UNSCORED = ("missing", "blanked", "cut_short")  # Shown when above 0, even if no evaluator declares them.


def _config_keys(point: PointSpec) -> Iterator[str]:
    """Yield the point's config keys as `group.key`. Of the `runtime` keys, only `precision` is included."""
    for group, spec in point.config.items():
        yield from (f"{group}.{key}" for key in spec if group != "runtime" or key == "precision")


def _varies(key: str, points: Sequence[PointSpec]) -> bool:
    """Return whether a key differs among points that made the same choice in its group.

    Points that do not use the key are ignored. An earlier release may not have had it.
    """
    group, _, name = key.partition(".")
    with_key = [point for point in points if point.uses(key)]
    by_choice = grouped(with_key, lambda point: point.choices.get(group) if name else None)
    return any(len({repr(point.setting(key)) for point in same_choice}) > 1 for same_choice in by_choice)


def label_keys(sweeps: Sequence[Sweep]) -> list[str]:
    """Return the keys that label the rows: the swept keys, and any others that differ between merged sweeps."""
    points = [point for sweep in sweeps for point in sweep.points]
    all_keys = dict.fromkeys(key for point in points for key in [*point.choices, *_config_keys(point)])
    swept = [key for sweep in sweeps for key in sweep.swept]
    return list(dict.fromkeys([*swept, *(key for key in all_keys if _varies(key, points))]))


def _labels_of(key: str, points: Sequence[PointSpec]) -> list[Any]:
    """Return each point's value of a key. An absolute path becomes a `PathLabel`."""
    values = [point.setting(key) for point in points]
    paths = {value: PathLabel(value) for value in values if isinstance(value, str) and Path(value).is_absolute()}
    shared = Path(os.path.commonpath([Path(path).parent for path in paths]) if paths else "")
    for path in paths.values():
        path.short = str(Path(path).relative_to(shared) if shared.name else path)
    return [paths.get(value, value) if isinstance(value, str) else value for value in values]


def _without_duplicates(same_settings: list[Row]) -> list[Row]:
    """Return the first finished row of several with the same settings, or else the first row.

    Another row is kept too if its metrics differ and its folder cannot be checked against the first's.
    """
    first, *others = [row for row in same_settings if row.finished] or same_settings[:1]
    kept = [first]
    for row in others:
        check_comparable(first.results[0], row.results[0])
        agrees = all(repr(row.value(metric)) == repr(first.value(metric)) for metric in row.point.metrics)
        if not (agrees or can_be_checked(first.results[0], row.results[0])):
            kept.append(row)
    return kept


def _models_differ_in_schedules(points: Sequence[PointSpec]) -> bool:
    """Return whether the models were sampled under different schedules, as each one's own may be."""
    by_model = grouped(points, lambda point: point.config["model"])
    return len({frozenset(point.setting("schedule.name") for point in same) for same in by_model}) > 1


def _changes_measurement(key: str, points: Sequence[PointSpec]) -> bool:
    """Return whether a key changes the data, the task, the scoring or the noise, so its values do not compete."""
    group, _, name = key.partition(".")
    if group == "model":
        return len({point.gives for point in points}) > 1
    if group == "evaluator":
        return not any(name in point.postprocessing for point in points)
    return group == "dataset" or key == SEED


def _baseline_value(value: Any, settings: Sequence[Any]) -> Any:
    """Return the setting that a baseline's value means, given the `settings` that the points have for its key.

    Text that matches one of their names or paths gives that string. The points hold paths as absolute ones. Any other
    text is parsed as a number, boolean or null if it can be.
    """
    if not isinstance(value, str | os.PathLike):
        return value.item() if hasattr(value, "item") else getattr(value, "__name__", value)  # A class names a choice.
    text, names = os.fspath(value), list(dict.fromkeys(setting for setting in settings if isinstance(setting, str)))
    typed = Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises on an unknown user)
    for name in (text, str(typed.absolute())):
        if name in names:
            return name
    # The sweep may have run from a different working directory, so compare the ends of the paths.
    matches = [name for name in names if Path(name).parts[-len(typed.parts) :] == typed.parts]
    if len(matches) == 1:
        return matches[0]
    if any(isinstance(setting, int | float) for setting in settings):
        with contextlib.suppress(ValueError):
            return float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def baseline_settings(typed: Mapping[str, Any], points: Sequence[PointSpec]) -> dict[str, Any]:
    """Return a baseline's settings as the points hold them, given them as a user types them."""
    if not isinstance(typed, Mapping):
        raise UserError('baseline must be a dict of settings, such as {"model": "saved"}')
    return {key: _baseline_value(value, [point.setting(key) for point in points]) for key, value in typed.items()}


class Comparison:
    """The rows of one or more sweeps, each with its difference from its baseline, and the winners marked.

    Args:
        sweeps: The sweeps to merge.
        baseline: The settings that identify a baseline row. It defaults to the first sweep's own. Without that, a
            baseline has the model's own schedule and every knob at its default. If no knob is swept, it is the first
            row on the same data under the same evaluator.

    Attributes:
        keys: The keys that label the rows.
        rows: One row for each distinct point, finished or not.
        sweeps_knob: Whether the rows differ in their knobs, or in a schedule that is not their model's own.
        choice: What `noiseknob tune` chose, if this is its sweep alone.
        budget: The best use of a budget of passes, if the sweep plots against those. All its rows then compete.
        pooled: The same rows, with those that differ only by seed joined into one.
        families: The pooled rows, in groups that compete for one winner.
        metrics: The metrics of all rows.
        counts: The per-item columns that tables show as totals.
        verdicts: For each family with a contest, a sentence that names the winner or says why there is none.
    """

    def __init__(self, sweeps: Sequence[Sweep], baseline: Mapping[str, Any] | None = None) -> None:
        self.sweeps, self.keys, self.chosen_baseline = sweeps, label_keys(sweeps), dict(baseline or sweeps[0].baseline)
        results = [result for sweep in sweeps for result in results_of(sweep)]
        labels = {key: _labels_of(key, [result.point for result in results]) for key in self.keys}
        rows = [Row([result], {key: labels[key][n] for key in self.keys}) for n, result in enumerate(results)]
        self.rows = [row for same in grouped(rows, lambda row: row.labels) for row in _without_duplicates(same)]
        self.metrics = list({metric.name: metric for row in self.rows for metric in row.point.metrics}.values())
        finished = [row for row in self.rows if row.finished]
        declared = [count for row in self.rows for count in row.point.counts]
        found = [count for count in COUNTS_OF_UNSCORED if any(row.total(count) for row in finished)]
        self.counts = list(dict.fromkeys(declared + found))

        # Readers compare rows that differ only by knobs, sampler or haze, even without a baseline, so check those.
        for alike in grouped(finished, lambda row: row.labels_without("schedule", "sampler", "dataset.haze")):
            for row in alike[1:]:
                check_comparable(alike[0].results[0], row.results[0])
        points = [row.point for row in self.rows]
        self._own_schedules_differ = _models_differ_in_schedules(points)
        self.sweeps_knob = len(grouped(self.rows, self._schedule_labels)) > 1
        if self.chosen_baseline and all(row.point.is_saved for row in self._possible_baselines()):
            # Saved predictions are the same under every schedule and sampler, so they serve for all of those.
            self._compared_keys = [*self.chosen_baseline, "model", "schedule", "sampler"]
        elif self.chosen_baseline or self.sweeps_knob:
            self._compared_keys = list(self.chosen_baseline or ["schedule"])
        else:
            self._compared_keys = [key for key in self.keys if not _changes_measurement(key, points)]
        self._choose_baselines()
        self._compute_deltas(self.rows)
        if baseline and len(self.rows) > 1 and all(row.baseline in (None, row) for row in self.rows):
            raise UserError(
                f"--baseline {describe(baseline)} leaves nothing to compare, since no other point differs from it in "
                "that alone; give a --baseline for each key in which they differ"
            )
        self.pooled = self._pool_seeds() if SEED in self.keys and SEED not in self.chosen_baseline else self.rows
        self.families = grouped(self.pooled, self.family_labels)
        self.choice = sweeps[0].choice if len(sweeps) == 1 else None
        self.budget = best_use(self.pooled) if sweeps[0].plot.get("x") == PASSES else None
        self.verdicts: list[str] = []
        if self.choice:
            self.verdicts = [mark_choice(self.pooled, self.choice)]
        elif self.budget:
            self.budget.best.mark = BEST if self.budget.beyond_chance else ""
        else:
            family_names = [describe(self.distinguishing_labels(family)) for family in self.families]
            self.verdicts = mark_winners(self.families, family_names)

    @property
    def unfinished(self) -> list[Row]:
        return [row for row in self.rows if not row.finished]

    @cached_property
    def shown_metrics(self) -> list[Metric]:
        """The metrics for tables that people read: the first, and each other one that has a value or a reason."""
        first, others = self.metrics[:1], self.metrics[1:]
        return first + [m for m in others if m.over_set or any(not math.isnan(row.value(m)) for row in self.rows)]

    @property
    def passes_vary(self) -> bool:
        return len({row.point.passes for row in self.rows}) > 1

    def family_labels(self, row: Row) -> dict[str, Any]:
        """Return the labels that a row shares with the rows that it competes with."""
        labels = row.labels_without(*self._compared_keys)
        if "schedule.name" in self._compared_keys or self._schedule_follows_model(row):
            return {key: value for key, value in labels.items() if key not in _SCHEDULE_NAMES}
        return labels

    def _schedule_follows_model(self, row: Row) -> bool:
        """Return whether the row's schedule differs from that of other rows only because its model does."""
        return self._own_schedules_differ and row.point.has_own_schedule

    def _schedule_labels(self, row: Row) -> dict[str, Any]:
        """Return the row's labels under `schedule`, without a name that only follows its model."""
        hidden = _SCHEDULE_NAMES if self._schedule_follows_model(row) else ()
        return {k: v for k, v in row.labels.items() if k.partition(".")[0] == "schedule" and k not in hidden}

    def distinguishing_labels(self, family: Sequence[Row]) -> dict[str, Any]:
        """Return the labels that tell this family from the others."""
        labels = self.family_labels(family[0])
        return {key: value for key, value in labels.items() if any(r.labels[key] != value for r in self.pooled)}

    def baselines_text(self) -> str:
        """Return a description of the baseline rows, or an empty string if there are none."""
        baselines = list(dict.fromkeys(row.baseline for row in self.pooled if row.baseline))
        varying = [key for key in self.keys if len({repr(row.labels.get(key)) for row in baselines}) > 1]
        if varying and (shared := baselines[0].name(*varying)):
            return f"{shared}, at each row's own {' and '.join(varying)}"
        return "; ".join(dict.fromkeys(row.name() for row in baselines))

    def _possible_baselines(self) -> set[Row]:
        """Return the rows that others may be compared with."""
        if self.chosen_baseline:
            return {row for row in self.rows if row.point.has_settings(self.chosen_baseline)}
        if self.sweeps_knob:
            return {row for row in self.rows if row.point.is_baseline}
        families = grouped(self.rows, lambda row: self.family_labels(row) | {SEED: None})
        return {row for rows in families for row in rows if row.labels_without(SEED) == rows[0].labels_without(SEED)}

    def _choose_baselines(self) -> None:
        """Give each row the baseline in its family that shares the most labels with it. Ties go to its own sweep."""

        def similarity(row: Row, candidate: Row) -> tuple[int, bool]:
            shared = sum(candidate.labels[key] == value for key, value in row.labels.items())
            return shared, candidate.results[0].sweep is row.results[0].sweep

        possible = self._possible_baselines()
        for family in grouped(self.rows, self.family_labels):
            candidates = [row for row in family if row in possible]
            if not candidates:
                continue
            for row in family:
                ranks = [similarity(row, candidate) for candidate in candidates]
                row.baseline = candidates[ranks.index(max(ranks))]
        if self.chosen_baseline and not possible:
            raise UserError(
                f"no point has {describe(self.chosen_baseline)}; give --baseline a key and value of the table"
            )

    def _compute_deltas(self, rows: Sequence[Row]) -> None:
        """Set each row's `deltas`. A baseline gets its zeros only if another row is compared with it."""
        in_use = {row.baseline for row in rows if row.baseline is not row}
        for row in rows:
            row.deltas = row.differences(row.baseline, self.metrics) if row.baseline and row.baseline in in_use else {}

    def _pool_seeds(self) -> list[Row]:
        """Return one row for each set of rows that differ only by seed, with a baseline that is pooled likewise."""
        pooled = []
        for seeds in grouped(self.rows, lambda row: row.labels_without(SEED)):
            seeds.sort(key=lambda row: row.labels[SEED])
            row = Row([seed.results[0] for seed in seeds], seeds[0].labels_without(SEED) | {"seeds": len(seeds)})
            if baselines := [seed.baseline for seed in seeds if seed.baseline]:
                row.baseline = Row([base.results[0] for base in baselines], baselines[0].labels_without(SEED))
            pooled.append(row)
        for row in pooled:  # Where a baseline is itself one of the pooled rows, refer to that row.
            if baseline := row.baseline:
                row.baseline = next((other for other in pooled if other.results == baseline.results), baseline)
        self._compute_deltas(pooled)
        return pooled

    def by_category(self) -> list[Row]:
        """Return a row for each category of items and each finished row that has such items."""
        finished = [row for row in self.pooled if row.finished]
        names = {name for row in finished for name in row.results[0].scores.described["category"] if name}
        rows = []
        for name in sorted(names):
            for row in finished:
                if name in row.results[0].scores.described["category"]:
                    baseline = Row(row.baseline.results, {}, name) if row.baseline and row.deltas else None
                    rows.append(Row(row.results, {"category": name} | row.labels, name, baseline))
        self._compute_deltas(rows)
        return rows
