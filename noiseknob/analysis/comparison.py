"""Sets finished points side by side: their metrics, their paired differences, and which one wins."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from noiseknob.analysis.rows import Row, can_be_checked, check_comparable, describe, grouped
from noiseknob.analysis.verdicts import mark_winners
from noiseknob.errors import UserError
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import PointSpec, Sweep

SEED = "sampler.seed"
_SHOWN_IF_ANY = ("missing", "cut_short")  # Counts that no evaluator need declare.


def _flat(point: PointSpec) -> Iterator[str]:
    for group, spec in point.config.items():
        yield from (f"{group}.{key}" for key in spec if group != "runtime" or key == "precision")


def _varies(key: str, points: Sequence[PointSpec]) -> bool:
    """Among points of one choice. A key that an earlier release did not have tells nothing apart."""
    group, _, name = key.partition(".")
    holders = [point for point in points if not name or name in point.config[group]]
    alike = grouped(holders, lambda point: point.choices.get(group) if name else None)
    return any(len({repr(point.setting(key)) for point in some}) > 1 for some in alike)


def _keys(sweeps: Sequence[Sweep]) -> list[str]:
    """The swept keys, and whatever else tells merged sweeps apart."""
    points = [point for sweep in sweeps for point in sweep.points]
    every = dict.fromkeys(key for point in points for key in [*point.choices, *_flat(point)])
    swept = [key for sweep in sweeps for key in sweep.swept]
    return list(dict.fromkeys([*swept, *(key for key in every if _varies(key, points))]))


def _distinct(same_settings: list[Row]) -> list[Row]:
    """One row, unless folders that cannot be checked against each other disagree."""
    first, *others = [row for row in same_settings if row.finished] or same_settings[:1]
    kept = [first]
    for row in others:
        check_comparable(first.results[0], row.results[0])
        agrees = all(repr(row.value(metric)) == repr(first.value(metric)) for metric in row.point.metrics)
        if not (agrees or can_be_checked(first.results[0], row.results[0])):
            kept.append(row)
    return kept


class Comparison:
    def __init__(self, sweeps: Sequence[Sweep], baseline: Mapping[str, Any] | None = None) -> None:
        self.sweeps, self.keys, self.chosen_baseline = sweeps, _keys(sweeps), dict(baseline or sweeps[0].baseline)
        results = [result for sweep in sweeps for result in results_of(sweep)]
        rows = [Row([result], {key: result.point.setting(key) for key in self.keys}) for result in results]
        self.rows = [row for same in grouped(rows, lambda row: row.labels) for row in _distinct(same)]
        self.metrics = list({metric.name: metric for row in self.rows for metric in row.point.metrics}.values())
        finished = [row for row in self.rows if row.finished]
        declared = [count for row in self.rows for count in row.point.counts]
        found = [count for count in _SHOWN_IF_ANY if any(row.total(count) for row in finished)]
        self.counts = list(dict.fromkeys(declared + found))

        # Rows that differ by knobs, sampler or haze alone are read against each other, with or without a baseline.
        for alike in grouped(finished, lambda row: row.without("schedule", "sampler", "dataset.haze")):
            for row in alike[1:]:
                check_comparable(alike[0].results[0], row.results[0])
        self._choose_baselines()
        self._subtract(self.rows)
        self.pooled = self._pool() if SEED in self.keys and SEED not in self.chosen_baseline else self.rows
        self.families = grouped(self.pooled, self.family_of)
        self.verdicts = mark_winners(self.families, [describe(self.shared_by(family)) for family in self.families])

    @property
    def unfinished(self) -> list[Row]:
        return [row for row in self.rows if not row.finished]

    @property
    def passes_vary(self) -> bool:
        return len({row.point.passes for row in self.rows}) > 1

    def family_of(self, row: Row) -> dict[str, Any]:
        """The rows of a family share these labels, and compete."""
        return row.without(*self.chosen_baseline or ["schedule"])

    def shared_by(self, family: Sequence[Row]) -> dict[str, Any]:
        """What tells this family from the others."""
        labels = self.family_of(family[0])
        return {key: value for key, value in labels.items() if any(r.labels[key] != value for r in self.pooled)}

    def baselines_text(self) -> str:
        """The baseline rows by name, or nothing."""
        baselines = list(dict.fromkeys(row.baseline for row in self.pooled if row.baseline))
        own = [key for key in self.keys if len({repr(row.labels.get(key)) for row in baselines}) > 1]
        if own and (shared := baselines[0].name(*own)):
            return f"{shared}, at each row's own {' and '.join(own)}"
        return "; ".join(dict.fromkeys(row.name() for row in baselines))

    def _is_baseline(self, row: Row) -> bool:
        if not self.chosen_baseline:
            return row.point.is_baseline
        settings = {key: row.point.setting(key) for key in self.chosen_baseline}
        return all(value in (settings[key], str(settings[key])) for key, value in self.chosen_baseline.items())

    def _choose_baselines(self) -> None:
        def likeness(row: Row, candidate: Row) -> tuple[int, bool]:
            shared = sum(candidate.labels[key] == value for key, value in row.labels.items())
            return shared, candidate.results[0].sweep is row.results[0].sweep

        for family in grouped(self.rows, self.family_of):
            candidates = [row for row in family if self._is_baseline(row)]
            for row in family if candidates else ():
                ranks = [likeness(row, candidate) for candidate in candidates]
                row.baseline = candidates[ranks.index(max(ranks))]
        if self.chosen_baseline and not any(row.baseline for row in self.rows):
            raise UserError(
                f"no point has {describe(self.chosen_baseline)}; give --baseline a key and value of the table"
            )

    def _subtract(self, rows: Iterable[Row]) -> None:
        for row in rows:
            row.deltas = row.differences(row.baseline, self.metrics) if row.baseline else {}

    def _pool(self) -> list[Row]:
        pooled = []
        for seeds in grouped(self.rows, lambda row: row.without(SEED)):
            seeds.sort(key=lambda row: row.labels[SEED])
            row = Row([seed.results[0] for seed in seeds], seeds[0].without(SEED) | {"seeds": len(seeds)})
            if baselines := [seed.baseline for seed in seeds if seed.baseline]:
                row.baseline = Row([base.results[0] for base in baselines], baselines[0].without(SEED))
            pooled.append(row)
        for row in pooled:
            row.baseline = next((p for p in pooled if row.baseline and p.results == row.baseline.results), row.baseline)
        self._subtract(pooled)
        return pooled

    def by_category(self) -> list[Row]:
        finished = [row for row in self.pooled if row.finished]
        names = {name for row in finished for name in row.results[0].scores.described["category"] if name}
        rows = [
            Row(
                row.results, {"category": name} | row.labels, name, row.baseline and Row(row.baseline.results, {}, name)
            )
            for name in sorted(names)
            for row in finished
            if name in row.results[0].scores.described["category"]
        ]
        self._subtract(rows)
        return rows
