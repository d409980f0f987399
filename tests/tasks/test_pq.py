import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from noiseknob.datasets.images import ids_to_image, read_ids
from noiseknob.tasks.segmentation.matching import overlaps

SETS = ["identical", "empty", "merged", "mixed", "on_void_and_crowd", "shifted", "split", "spurious"]
EDGES = "crowd_only iou_exactly_half json_area_differs large_ids no_segments nothing_to_score two_crowds void_overlap"
CASES = [
    *(f"{data}/{name}" for data in ("coco", "coco_ldmseg16") for name in SETS),
    *(f"edge/{e}" for e in EDGES.split()),
]
CATEGORIES = [{"id": n, "isthing": n % 2} for n in range(3)]


def assert_scores(ours, expected):
    for key in expected.keys() - {"n"}:
        scale = 100 if key in ("pq", "sq", "rq") else 1
        assert ours[key] == (None if expected[key] is None else pytest.approx(scale * expected[key], abs=scale * 1e-9))


@pytest.mark.parametrize("case", CASES)
def test_reference_cases(cli, reference, case):
    expected = json.loads((reference / "pq" / case / "expected.json").read_text())
    files = reference / expected["gt_json"], reference / "pq" / case / "predictions.json"
    assert_scores(json.loads(cli("pq", *files, "--json", "--class-agnostic").out), expected["class_agnostic"]["total"])
    if case.startswith("coco_ldmseg16"):  # It has no categories.
        return
    aware, expected = json.loads(cli("pq", *files, "--json").out), expected["class_aware"]
    assert_scores(aware, expected["total"])
    for kind in ("things", "stuff"):
        assert_scores(aware[kind], expected[kind])
    assert aware["categories"].keys() == expected["per_category"].keys()
    for category, counts in expected["per_category"].items():
        assert_scores(aware["categories"][category], counts)


def write_set(path, maps, rng, crowds):
    path.with_suffix("").mkdir()
    annotations = []
    for number, ids in enumerate(maps):
        ids_to_image(ids).save(path.with_suffix("") / f"{number}.png")
        segments = [
            {
                "id": int(id_),
                "category_id": int(id_ + (rng.random() < 0.1)) % 3,
                "iscrowd": int(crowds and rng.random() < 0.25),
                "area": int((ids == id_).sum()),
            }
            for id_ in rng.permutation(np.unique(ids[ids != 0]))
        ]
        annotations.append({"image_id": number, "file_name": f"{number}.png", "segments_info": segments})
    path.write_text(json.dumps({"annotations": annotations, "categories": CATEGORIES}))
    return annotations


def random_sets(tmp_path, seed):
    rng = np.random.default_rng(seed)
    labels = np.array([0, 0, *rng.choice(2**24 - 1, 8, replace=False) + 1], np.uint32)
    truths = [labels[rng.integers(10, size=(4, 5)).repeat(3, 0).repeat(2, 1)] for _ in range(30)]
    noisy = [
        np.where(rng.random(t.shape) < rng.random() / 2, rng.choice(labels), np.roll(t, rng.integers(2), 0))
        for t in truths
    ]
    return write_set(tmp_path / "gt.json", truths, rng, True), write_set(tmp_path / "a.json", noisy, rng, False)


@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_random_maps_agree_with_panopticapi(cli, tmp_path, seed, agnostic):
    official = pytest.importorskip("panopticapi.evaluation")
    truths, predictions = random_sets(tmp_path, seed)
    ours = json.loads(cli("pq", "gt.json", "a.json", "--json", *["--class-agnostic"] * agnostic).out)
    for annotation in truths + predictions if agnostic else ():
        for segment in annotation["segments_info"]:
            segment["category_id"] = 1
    categories = {category["id"]: category for category in CATEGORIES}
    theirs = official.pq_compute_single_core(0, list(zip(truths, predictions, strict=True)), "gt", "a", categories)
    assert_scores(ours, theirs.pq_average(categories, None)[0])
    for count in ("tp", "fp", "fn"):
        assert ours[count] == sum(getattr(theirs[category], count) for category in categories) > 0


@pytest.mark.parametrize("flags", [[], ["--class-agnostic"]])
def test_two_prediction_sets_get_a_paired_difference(cli, tmp_path, flags):
    random_sets(tmp_path, 0)
    same = json.loads(cli("pq", "gt.json", "a.json", "a.json", "--json", *flags).out)
    assert same["delta_pq"] == same["delta_pq_low"] == same["delta_pq_high"] == 0
    better = json.loads(cli("pq", "gt.json", "a.json", "gt.json", "--json", *flags).out)
    assert better["delta_pq"] == pytest.approx(better["pq"] - same["pq"])
    assert 0 < better["delta_pq_low"] < better["delta_pq"] < better["delta_pq_high"]
    assert f"{better['delta_pq']:+.2f} [" in cli("pq", "gt.json", "a.json", "gt.json", *flags).out


def test_a_set_large_enough_for_several_processes_gives_the_same_scores_and_errors(cli, tmp_path):
    random_sets(tmp_path, 0)
    small = json.loads(cli("pq", "gt.json", "a.json", "--json").out)
    for name in ("gt.json", "a.json"):
        edit(tmp_path / name, lambda a: a.extend([one | {"image_id": 30 + n} for n, one in enumerate(a * 19)]))
    large = json.loads(cli("pq", "gt.json", "a.json", "--json").out)
    assert (large["items"], large["tp"], large["pq"]) == (600, 20 * small["tp"], pytest.approx(small["pq"]))
    (png := tmp_path / "a/7.png").write_bytes(png.read_bytes()[:-30])
    cli("pq", "gt.json", "a.json").refused("7.png", "cut off")


def test_runs_longer_than_16_bits_are_counted_whole():
    first, second = np.full((400, 500), 2**24 - 1, np.uint32), np.zeros((400, 500), np.uint8)
    second[-1, -1] = 255
    assert overlaps(first, second).pairs == {(2**24 - 1, 0): 199_999, (2**24 - 1, 255): 1}


def edit(path, change):
    document = json.loads(path.read_text())
    change(document["annotations"])
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda p: edit(p, lambda a: a.pop()), ["a.json", "no prediction for image 29"]),
        (lambda p: edit(p, lambda a: a.append(a[0])), ["a.json", "duplicate"]),
        (lambda p: edit(p, lambda a: a[0]["segments_info"].pop()), ["0.png", "lacks"]),
        (
            lambda p: edit(p, lambda a: a[0]["segments_info"].append({"id": 5, "category_id": 1})),
            ["segment 5", "0.png"],
        ),
        (lambda p: edit(p, lambda a: a[0]["segments_info"][0].update(category_id=9)), ["category 9"]),
        (lambda p: edit(p, lambda a: a[0].pop("segments_info")), ["a.json", "segments_info"]),
        (lambda p: p.write_text("[1, 2]"), ["a.json", "COCO's format"]),
        (lambda p: p.write_text(p.read_text()[:99]), ["a.json", "cut off"]),
        (lambda p: shutil.rmtree(p.with_suffix("")), ["a is missing"]),
        (lambda p: Image.new("RGB", (3, 3)).save(p.with_suffix("") / "4.png"), ["4.png", "size"]),
    ],
)
def test_bad_predictions_get_one_line(cli, tmp_path, damage, words):
    random_sets(tmp_path, 0)
    damage(tmp_path / "a.json")
    cli("pq", "gt.json", "a.json").refused(*words)


def test_exports_open_in_panopticapi_and_pycocotools(run, cli, no_page):
    from pycocotools.coco import COCO

    official = pytest.importorskip("panopticapi.evaluation")
    result = run()
    assert cli("export", result.folder).status == 0
    (truth,), (folder,) = (
        result.folder.glob("export/truth-*.json"),
        result.folder.glob(f"export/{result.rows[0]['point']}"),
    )
    pairs = zip(
        *(json.loads(path.read_text())["annotations"] for path in (truth, folder / "predictions.json")), strict=True
    )
    theirs = official.pq_compute_single_core(0, list(pairs), truth.with_suffix(""), folder / "predictions", {1: {}})[1]
    assert [[str(theirs.tp), str(theirs.fp), str(theirs.fn)]] == result.counts
    ours = json.loads(cli("pq", truth, folder / "predictions.json", "--json").out)
    assert ours["pq"] == pytest.approx(result.column("pq")[0])
    instances = COCO(folder / "predictions.json").loadRes(str(folder / "instances.json"))
    assert len(instances.anns) == theirs.tp + theirs.fp
    assert instances.annToMask(instances.anns[1]).sum() == instances.anns[1]["area"] > 0


def test_the_panopticapi_backend_agrees(run, tiny, reference, no_page):
    pytest.importorskip("panopticapi")
    data = [
        "dataset=coco",
        f"dataset.root={reference}/ldmseg/tiny/matched_coco",
        "sampler.noise=shared",
        "sampler.steps=20",
    ]
    result = run("-m", *tiny, *data, "evaluator.backend=builtin,panopticapi")
    assert result.counts[0] == result.counts[1]
    assert result.column("tp")[0] > 0
    assert result.column("pq")[0] == pytest.approx(result.column("pq")[1])
    assert (result.work("sampled"), result.work("scored")) == (2, 4)


def test_a_segment_listed_twice_counts_as_in_panopticapi(cli, tmp_path):
    official = pytest.importorskip("panopticapi.evaluation")
    sets = random_sets(tmp_path, 1)
    for name, annotations in zip(("gt.json", "a.json"), sets, strict=True):
        for number, listed in enumerate(annotation["segments_info"] for annotation in annotations):
            listed.append(listed[0] | ({"category_id": 2} if number % 2 else {}))
        (tmp_path / name).write_text(json.dumps({"annotations": annotations, "categories": CATEGORIES}))
    categories = {category["id"]: category for category in CATEGORIES}
    theirs = official.pq_compute_single_core(0, list(zip(*sets, strict=True)), "gt", "a", categories)
    assert_scores(json.loads(cli("pq", "gt.json", "a.json", "--json").out), theirs.pq_average(categories, None)[0])
    assert "a.json lists a segment more than once in 30" in cli("pq", "gt.json", "a.json").out


def test_pngs_may_lie_beside_their_json_or_in_a_named_folder(cli, tmp_path):
    def pq(*arguments):
        return json.loads(cli("pq", *arguments, "--json").out)["pq"]

    random_sets(tmp_path, 0)
    expected = pq("gt.json", "a.json")
    shutil.copy("a.json", "a/predictions.json")
    shutil.copy("gt.json", "gt/truth.json")
    assert pq("gt/truth.json", "a/predictions.json") == expected
    shutil.copy("a.json", "gt/lost.json")  # The PNGs beside it are the truth's.
    cli("pq", "gt/truth.json", "gt/lost.json").refused("lost is missing", "--pngs")

    shutil.move("gt", "true ids")
    named = ["--truth-pngs", "true ids", "--pngs", "true ids", "--pngs", "a"]
    assert pq("gt.json", "gt.json", "true ids/lost.json", *named) == expected
    cli("pq", "gt.json", "a.json", *named).refused("--pngs", "one for each")
    Image.open("a/3.png").copy().save("a/3.png", "JPEG")
    cli("pq", "gt.json", "a.json", *named[:2]).refused("3.png", "JPEG")


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (3, 1), (9, 7), (300, 500)])
def test_overlaps_of_colour_pngs_count_every_pair_of_ids(shape):
    rng = np.random.default_rng(0)
    first, second = np.zeros((2, *shape), np.uint32)
    for ids in (first, second):  # Ids that differ in one channel alone, or by a shift of one.
        places = rng.integers(ids.size, size=40) % 200 - 100
        ids.flat[places % ids.size] = rng.choice([1, 0x100, 0x10000, 0x10101, 0xFFFFFF], 40)
    ids_to_image(first).save("first.png")
    ids_to_image(second).save("second.png")
    counted = Counter(zip(first.ravel().tolist(), second.ravel().tolist(), strict=True))
    assert overlaps(read_ids(Path("first.png")), read_ids(Path("second.png"))).pairs == counted
