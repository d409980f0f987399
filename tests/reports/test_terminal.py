"""What a command prints: the finding first, and one table that fits 100 columns."""

import re
import shutil

import pytest

from noiseknob.models.mini.model import WEIGHTS

pytestmark = pytest.mark.usefixtures("no_page")
LONG = ["a_checkpoint_with_a_very_long_name_" * 2 + str(number) for number in (1, 2)]


def table_of(out):
    (table,) = [block for block in out.split("\n\n") if "\n---" in block]
    return table.splitlines()[1:]


@pytest.mark.parametrize(
    ("overrides", "opening"),
    [
        ("schedule.lam=1,1.3", "No winner: the highest pq"),
        (
            "schedule.lam=1,1.3 dataset.haze=0,0.1,0.2",
            "Points are compared separately for each dataset.haze. Of those 3 groups, none has",
        ),
        (
            "schedule.lam=1,1.3 sampler.eta=0,1 evaluator.count_th=8,9 evaluator.mask_th=0.4,0.5",
            "Points are compared separately for each sampler.eta and evaluator.count_th and evaluator.mask_th. "
            "Of those 8 groups",
        ),
        (f"model.checkpoint={','.join(LONG)} sampler.ensemble=1,2", "No winner"),
    ],
)
def test_the_finding_leads_and_one_table_fits(run, overrides, opening):
    for name in LONG:
        shutil.copyfile(WEIGHTS, name)
    out = run("-m", "dataset.limit=2", "sampler.steps=1", *overrides.split()).out
    assert out.strip().startswith(opening)
    assert len(out.partition("Measured")[0].strip().splitlines()) <= 2
    assert max(map(len, table_of(out))) <= 100
    assert re.search(r" pq .* delta pq", table_of(out)[0])
    assert "/" not in "".join(table_of(out))


def test_a_default_threshold_is_shown_by_its_value(run):
    result = run("-m", "evaluator.count_th=null,64", "dataset.limit=2")
    assert table_of(result.out)[2].split()[:2] == ["16", "(default)"]
    assert "change from lam=1.0 evaluator.count_th=16," in result.out
    assert "None" not in result.out
    assert [row["evaluator.count_th"] for row in result.rows] == ["", "64"]
