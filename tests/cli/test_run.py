"""The command line: what it writes, and what it refuses."""

import html
import json
import re
import subprocess
import sys

import pytest
from conftest import COMMAND, PLUGINS, QUICK, ROOT, stored_keys

pytestmark = pytest.mark.usefixtures("no_page")


def test_results_keep_the_order_typed_and_subtract_the_matching_baseline(run):
    result = run("-m", "dataset.haze=0.1,0", "schedule.lam=1.3,1")
    assert list(result.rows[0])[:11] == "schedule.lam dataset.haze items pq sq rq precision recall tp fp fn".split()  # noqa: SIM905
    assert result.column("schedule.lam") == [1.3, 1, 1.3, 1]
    assert result.column("dataset.haze") == [0.1, 0.1, 0, 0]
    pq = result.column("pq")
    assert result.column("delta_pq") == pytest.approx([pq[0] - pq[1], 0, pq[2] - pq[3], 0])
    assert result.column("delta_pq_low")[1] == result.column("delta_pq_high")[1] == 0
    tp, fp, fn = (result.column(count)[0] for count in ("tp", "fp", "fn"))
    assert result.column("precision")[0] == pytest.approx(100 * tp / (tp + fp))
    assert result.column("recall")[0] == pytest.approx(100 * tp / (tp + fn))
    assert sum(row["tp"] for row in result.scores()) == tp
    assert json.loads((result.point() / "config.json").read_text())["schedule"]["lam"] == 1.3
    assert "torch" in json.loads((result.point() / "point.json").read_text())["versions"]
    assert "synthetic" in result.out
    assert result.out.strip().endswith("experiment=table1.")


def test_without_a_baseline_the_differences_are_empty(run):
    result = run("-m", "schedule=cosine,geodiff_sigmoid")
    assert [row["schedule"] for row in result.rows] == ["cosine", "geodiff_sigmoid"]
    assert result.column("delta_pq") == [None, None]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        *((f"schedule.lam={lam}", ["schedule.lam"]) for lam in ("0", "-1", "nan", "inf", "abc", "null", "1e9")),
        ("-m schedule.lam=1,0", ["schedule.lam"]),
        ("-m schedule.lam=0.8,…,1.5", ["schedule.lam", "number"]),
        ("schedule.lam=1,1.1", ["-m"]),
        ("schedule.lma=1.1", ["schedule.lma", "did you mean schedule.lam"]),
        ("+schedule.lma=1.1", ["schedule.lma", "did you mean schedule.lam"]),
        ("shedule.lam=1.1", ["shedule", "did you mean schedule"]),
        ("+shedule.lam=1.1", ["shedule", "did you mean schedule"]),
        ("modle=ldmseg", ["did you mean model"]),
        *(
            (f"+{group}.nonsense=1", [f"{group}.nonsense"])
            for group in ("model", "dataset", "evaluator", "sampler", "runtime", "paths", "logger")
        ),
        ("+dataset.limt=3", ["dataset.limit"]),
        ("hydra/launcher=submitit_local +hydra.launcher.timout_min=3", ["timeout_min"]),
        ("model=sd16", ["sd16", "ldmseg"]),
        ("schedule.apply=both", ["schedule.apply", "x0"]),
        ("schedule.t_min=600 schedule.t_max=500", ["t_min"]),
        ("sampler.steps=0", ["sampler.steps"]),
        ("dataset.limit=0", ["dataset.limit"]),
        ("dataset.haze=-1", ["dataset.haze"]),
        ("evaluator.mask_th=2", ["evaluator.mask_th"]),
        ("runtime.precision=fp8", ["runtime.precision"]),
        ("runtime.device=cuda:99", ["runtime.device"]),
        ("runtime.workers=0", ["runtime.workers"]),
        ("dataset=folder", ["dataset.root"]),
        ("dataset=coco", ["noiseknob download coco"]),
        ("dataset=ade20k", ["noiseknob download ade20k"]),
        ("model=sd15", ["evaluator=xiqe"]),
        ("model=sd15 evaluator=none", ["dataset=drawbench"]),
        ("model=sd15 evaluator=none dataset=drawbench", ["noiseknob download drawbench"]),
        ("evaluator=xiqe", ["evaluator=panoptic"]),
        ("-m sampler.seed=range(1,100000000)", ["limit"]),
        ("-m paths.cache=a,b", ["paths.cache"]),
        (f"paths.cache={__file__}/store", ["paths.cache"]),
        ("lam", ["KEY=VALUE"]),
    ],
)
def test_bad_input_gets_one_line_before_any_work(run, overrides, words):
    result = run(*overrides.split(), ok=False)
    result.refused(*words)
    assert not result.folder.exists()


def test_a_comma_in_a_path_is_no_sweep(run, tmp_path, no_page):
    (tmp_path / "a,b").mkdir()
    assert run("-m", "paths.cache=a,b").work("sampled") == len(stored_keys(tmp_path / "a,b", "samples")) == 6


def test_non_finite_latents_stop_the_point_and_are_not_stored(run, tmp_path):
    result = run("-m", "-cd", PLUGINS, "model=troubled", "model.fault=nan,none", ok=False)
    assert result.status == 1
    assert "model.fault=nan failed: the latents are not finite" in result.err
    assert result.column("pq")[0] is None
    assert result.column("pq")[1] > 0
    assert len(list(tmp_path.glob("home/store/v1/samples/*"))) == 1


def test_half_precision_gets_more_range_where_float16_overflows(run):
    result = run(
        "-m", "-cd", PLUGINS, "model=troubled", "model.fault=none,float16", "runtime.precision=half", "dataset.limit=2"
    )
    assert [json.loads((result.point(n) / "point.json").read_text())["precision"] for n in (0, 1)] == [
        "float16",
        "bfloat16",
    ]


def test_a_reused_folder_keeps_the_earlier_table(run, tmp_path):
    run("paths.out=same")
    earlier = (tmp_path / "same/results.csv").read_text()
    run("paths.out=same", "schedule.lam=1.2")
    assert [path.read_text() for path in tmp_path.glob("same/replaced/*/results.csv")] == [earlier]


@pytest.mark.parametrize(
    ("name", "points"),
    [("table1", 8), ("table3", 24), ("table5", 4), ("table6", 2), ("table7", 2), ("verify", 6), ("rivals", 21)],
)
def test_experiments_run_on_mini_without_published_figures(run, name, points):
    result = run(f"+experiment={name}", "model=mini", "dataset=scenes", "dataset.limit=2", "sampler.steps=2")
    assert result.column("items") == [2] * points
    assert "published" not in result.out
    assert not any("published" in key for key in result.rows[0])


@pytest.mark.parametrize(
    ("name", "column", "published", "words"),
    [
        ("table1", "pq", [49.3, 51.1, 51.9, 52.4, 52.6, 52.7, 52.5, 52.5], ["for 5,000 items"]),
        ("table3 schedule.lam=1.1", "pq", [52.4, 51.4, 48.5, 42.0], []),
        ("table5", "precision", [76.1, 16.2, 75.5, 78.9], []),
        ("table6", "pq", [38.24, 38.61], ["which ADE20K release", "2021 release"]),
        ("table7", "pooled_iou", [0.926, 0.948], ["which overlap"]),
        (
            "verify",
            "pq",
            [51.7, 51.7, 52.7, 52.7, 51.7, None],
            ["minus float32", "apply=x0 changes", "sampling error", "-hours", "ensemble=10"],
        ),
    ],
)
@pytest.mark.slow
def test_experiments_run_on_ldmseg_beside_published_figures(run, tiny, reference, name, column, published, words):
    root = reference / ("ade20k/ADE20K_2021_17_01" if name == "table6" else "coco_val_subset")
    result = run(*f"experiment={name}".split(), *tiny, f"dataset.root={root}", "dataset.limit=1", "sampler.steps=1")
    assert result.column(f"published_{column}") == published
    subprocess.run([*COMMAND, "report", result.folder], check=True, capture_output=True)  # `no_page` skips it here.
    page = html.unescape((result.folder / "report.html").read_text())
    assert all(word in page for word in [f"published {column}", *words])
    assert re.search(r"  published \w+", result.out)
    assert max(map(len, result.out.partition("\nMeasured")[2].partition("\n\n")[0].splitlines()[1:])) <= 100


@pytest.mark.slow
def test_light_commands_import_no_torch(run, cli, tmp_path):
    folder = run().folder
    cli("export", folder)
    (truth,) = folder.glob("export/truth-*.json")
    script = "import sys; from noiseknob.cli.main import main\n"
    script += "try: main(sys.argv[1:])\nfinally: assert 'torch' not in sys.modules"
    for arguments in (["--help"], ["pq", truth, truth], ["report", folder]):
        subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)


@pytest.mark.slow
def test_a_closed_pipe_costs_no_report(run, tmp_path):
    command = [*COMMAND, "report", run().folder, "--out", tmp_path / "piped"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert (tmp_path / "piped/table.tex").exists()


def test_run_py_is_the_same_command(tmp_path):
    for command in ([sys.executable, ROOT / "run.py"], [*COMMAND, "run"]):
        output = subprocess.run([*command, *QUICK, "schedule.lam=1.3", "--cfg", "job"], capture_output=True, text=True)
        assert "lam: 1.3" in output.stdout
