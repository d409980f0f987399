"""Chance crowns few winners, however many points a sweep has."""

from types import SimpleNamespace

import numpy as np
import pytest

from noiseknob.analysis.rows import Row
from noiseknob.analysis.verdicts import mark_winners
from noiseknob.sweeps.results import Scores
from noiseknob.tasks.segmentation.panoptic import METRICS

PQ = METRICS[0]


def family(rng, points, images, gain=0.0):
    """Segmenters that are equally good, but for the last, with the columns that a finished point's folder gives."""
    segments, ease = 1 + rng.poisson(rng.gamma(2, 4, images)), rng.beta(4, 3, images)
    described, rows = {"id": list(map(str, range(images))), "group": [None] * images}, []
    for number in range(points):
        tp = rng.binomial(segments, ease + (1 - ease) * gain * (number == points - 1))
        columns = {"tp": tp, "fp": rng.poisson(2 * (1 - ease)), "fn": segments - tp, "iou_sum": 0.8 * tp}
        point = SimpleNamespace(
            metrics=[PQ], classes=[], is_saved=False, is_baseline=number == 0, setting=lambda key, lam=1 + number: lam
        )
        point.uses = lambda key: True
        result = SimpleNamespace(
            finished=True, point=point, scores=Scores(described, columns), made_from=None, served_by=None
        )
        rows.append(Row([result], {"schedule.lam": 1 + number}))
        rows[-1].baseline = rows[0]
        rows[-1].deltas = rows[-1].differences(rows[0], [PQ])
    return rows


def share_crowned(sweeps, families, points, images, gain=0.0):
    rng, crowned = np.random.default_rng(0), 0
    for _ in range(sweeps):
        rows = [family(rng, points, images, gain) for _ in range(families)]
        mark_winners(rows, [""] * families)
        crowned += any(row.best for some in rows for row in some)
    return crowned / sweeps


def test_chance_seldom_crowns_one_of_eight_and_a_real_gain_is_crowned():
    assert share_crowned(150, 1, 8, 40) <= 0.06
    assert share_crowned(10, 1, 8, 40, gain=0.5) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweeps", "families", "points", "images"),
    [(600, 1, 8, 128), (300, 1, 50, 128), (300, 1, 50, 12), (300, 10, 5, 40), (600, 4, 2, 40)],
)
def test_chance_crowns_a_winner_in_at_most_6_percent_of_sweeps(sweeps, families, points, images):
    print(share := share_crowned(sweeps, families, points, images))
    assert share <= 0.06
