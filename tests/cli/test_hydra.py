"""Hydra's habits: a setting works or is refused by name, and what is typed stays as typed."""

import json
import os
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from conftest import COMMAND, QUICK

from noiseknob.cli.main import main
from noiseknob.config.compose import compose
from noiseknob.errors import UserError
from noiseknob.run.point import Components

pytestmark = pytest.mark.usefixtures("no_page")
GLOBAL = "# @package _global_\n"
NUMBER_LIKE = ["2027_01_02", "1.10", "1e3", "2024", "1.5", "True", "false", "inf", "+5", "007", "~nobody_"]


def mine(**files):
    """Writes `model__toy` as mine/model/toy.yaml, and gives the option that names the folder."""
    for name, text in files.items():
        path = Path("mine", *name.split("__"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".yaml").write_text(text)
    return ["-cd", "mine"]


def composed(*overrides):
    return compose(overrides, True, Path("mine") if Path("mine").exists() else None)


def values(key, *overrides):
    group, name = key.split(".")
    return [Components().normalise(point)[group][name] for point in composed(*overrides).points]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("hydra/sweeper=optuna", ["hydra/sweeper=optuna", "noiseknob tune"]),
        ("+hydra.callbacks.log._target_=a.B", ["hydra.callbacks"]),
        ("+hydra.job.env_set.A=1", ["hydra.job.env_set", "shell"]),
        ("hydra.job.env_copy=[NOT_SET]", ["hydra.job.env_copy"]),
        ("hydra.sweep.subdir=${hydra.job.num}", ["hydra.sweep.subdir"]),
        ("hydra.job.chdir=true", ["hydra.job.chdir"]),
        ("hydra.verbose=true", ["hydra.verbose"]),
        ("hydra.output_subdir=x", ["hydra.output_subdir"]),
        ("hydra.sweeper.max_batch_size=2", ["hydra.sweeper.max_batch_size"]),
        ("hydra/job_logging=stdout", ["hydra.job_logging"]),
        ("hydra.runtime.cwd=x", ["hydra.runtime.cwd"]),
        ("hydra.launcher.partition=gpu", ["hydra.launcher.partition", "hydra/launcher="]),
        ("+hydra.launcher.partition=gpu", ["hydra.launcher.partition", "hydra/launcher="]),
        ("hydra.run.dri=x", ["did you mean hydra.run.dir"]),
        ("hydra.run.dir=elsewhere", ["hydra.run.dir", "paths.out"]),
        ("hydra.mode=RUN experiment=rivals", ["hydra.mode"]),
        ("-m schedule.lam=1,2 paths.out=out/${schedule.lam}", ["paths.out", "differs"]),
        ("hydra.launcher=a100_gpu", ["hydra/launcher=a100_gpu"]),
        ("model._target_=os", ["model._target_", "not a class"]),
        ("=3", ["KEY=VALUE"]),
        ("sampler=dpm", ["sampler=dpm", "sampler.solver"]),
        ("runtime=gpu", ["runtime=gpu"]),
        ("~logger", ["logger"]),
        ("model=null", ["model"]),
        ("evaluator=[panoptic,consistency]", ["-m evaluator=A,B"]),
        ("model={a:1}", ["model takes the name"]),
        ("model=diffusers", ["model.base"]),
        ("-m schedule.lam=range(1,2,0)", ["schedule.lam", "step"]),
        ("-m schedule.lam=range(2,1,0.1)", ["schedule.lam", "no value"]),
        ("-m schedule.lam=shuffle(range(0,1e12,0.1))", ["limit"]),
        ("--info nonsense", ["searchpath"]),
    ],
)
def test_what_cannot_work_is_refused_by_name(run, overrides, words):
    run(*overrides.split(), ok=False).refused(*words)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("hydra: {callbacks: {log: {_target_: a.B}}}", "hydra.callbacks"),
        ("hydra: {job: {env_set: {A: '1'}}}", "hydra.job.env_set"),
        ("hydra: {sweep: {subdir: '${hydra.job.num}'}}", "hydra.sweep.subdir"),
        ("defaults: [{override /hydra/sweeper: optuna}]", "hydra/sweeper=optuna"),
        ("defaults: [{override /evaluator: [panoptic, consistency]}]", "one choice"),
        ("experiment: {sweeps: [[schedule.lam=1], [schedule.lam=2, hydra.verbose=true]]}", "hydra.verbose"),
        ("experiment: {sweeps: [[schedule.lam=1], [schedule.lam=2, paths.cache=b]]}", "paths.cache"),
        ("experiment: {sweeps: [schedule.lam=1]}", "experiment.sweeps"),
        ("experiment: {plot: {x: sampler.stpes}}", "experiment.plot"),
        ("a: [", "odd.yaml"),
    ],
)
def test_so_is_what_a_yaml_file_sets(run, text, word):
    options = mine(experiment__odd=GLOBAL + text, hydra__sweeper__optuna="_target_: a.OptunaSweeper\nparams: null")
    run(*options, "experiment=odd", ok=False).refused(word)


def test_a_yaml_file_names_the_folder_and_the_sweep(cli):
    options = mine(
        experiment__two=GLOBAL + "hydra: {sweep: {dir: 2027_01}, sweeper: {params: {schedule.lam: '1,1.2'}}}"
    )
    assert cli("run", *options, "experiment=two", *QUICK, "runtime.threads=1", "dataset.limit=2").status == 0
    assert len(Path("2027_01/results.csv").read_text().splitlines()) == 3
    assert composed("experiment=two", "paths.out=typed").paths.out.name == "typed"
    assert composed("experiment=two", "hydra.run.dir=typed").paths.out.name == "typed"


def test_hydras_names_and_interpolations_work():
    request = composed(
        *("hydra.sweep.dir=${hydra.job.name}/${hydra:job.override_dirname}", "hydra.run.dir=single"),
        *("hydra.job.name=mine", "schedule.lam=1,2", "hydra.job.chdir=False", "hydra/job_logging=none"),
        *("hydra.output_subdir=null", "+hydra.sweeper.params={sampler.seed:'1,2'}"),
    )
    assert request.paths.out == Path("mine/schedule.lam=1,2").absolute()
    assert len(request.points) == 4
    launcher = composed("hydra/launcher=submitit_local", "hydra.launcher.name=1_0", "hydra.sweep.dir=out").launcher
    assert launcher.parameters["name"] == "1_0"
    assert launcher.logs.startswith(str(Path("out").absolute()))


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("range(0.8,1.6,0.1)", [0.8, 0.9, 1.0, 1.1, 1.2, 1.3, 1.4, 1.5]),
        ("range(start=0.80,stop=1.1,step=0.10)", [0.8, 0.9, 1.0]),
        ("sort(range(1.3,0,-0.5))", [0.3, 0.8, 1.3]),
        ("sort(range(10,0,-4))", [2, 6, 10]),
        ("sort(range(1,2,0.3),reverse=true)", [1.9, 1.6, 1.3, 1.0]),
        ("tag(a,float(range(1,3)))", [1, 2]),
        ("sort(1.10,1.9,1.2e0)", [1.1, 1.2, 1.9]),
    ],
)
def test_ranges_are_exact(typed, expected):
    assert values("schedule.lam", f"schedule.lam={typed}") == expected


@pytest.mark.parametrize("name", NUMBER_LIKE)
def test_a_path_stays_as_typed(name):
    here = Path.cwd()
    request = composed(f"paths.out={name}", f"paths.cache={name}", f"logger.project={name}")
    assert request.paths.out == request.paths.cache == here / name
    assert request.logger.project == name
    assert composed(f"hydra.run.dir={name}").paths.out == here / name


def test_also_in_sweeps_interpolations_and_yaml_files():
    paths = [str(Path(name).absolute()) for name in NUMBER_LIKE]
    typed = ["dataset=folder", "dataset.labels=${dataset.root}/labels"]
    assert values("dataset.root", *typed, f"dataset.root={','.join(NUMBER_LIKE)}") == paths
    assert values("dataset.labels", *typed, "dataset.root=choice(2027_01_02,1.10)") == [
        f"{p}/labels" for p in paths[:2]
    ]
    for name in ("2024_06_01", "1.10", "010", "on", "12:30"):
        mine(dataset__day=f"defaults: [folder, _self_]\nroot: {name}\nhaze: 0.10")
        assert values("dataset.root", "dataset=day") == [str(Path(name).absolute())]
    assert composed("dataset=day").points[0]["dataset"]["haze"] == 0.1


def test_a_plug_in_gets_text_where_it_asks_for_it_and_numbers_elsewhere():
    mine(dataset__1_0="_target_: spelled_set.Set\nrate: 0.10")
    Path("2024_06_01").mkdir()
    Path("mine/spelled_set.py").write_text(
        "from pathlib import Path\n"
        "class Set:\n"
        "    def __init__(self, rate, bare=None, name: str = '', many: list[Path] = (), size: int = 0): ...\n"
    )
    typed = "dataset=1_0", "dataset.bare=2024_06_01", "dataset.name=1.10", "dataset.many=[1_0,2]", "dataset.size=1_000"
    spec = Components().normalise(composed(*typed).points[0])["dataset"]
    many = [str(Path(name).absolute()) for name in ("1_0", "2")]
    assert [spec[key] for key in ("rate", "bare", "name", "many", "size")] == [0.1, "2024_06_01", "1.10", many, 1000]


def test_the_baseline_is_found_by_a_ranges_value_and_by_a_typed_path(run, cli):
    result = run("-m", "schedule.lam=range(0.8,1.2,0.1)", "dataset.limit=1", "sampler.steps=1")
    assert cli("report", result.folder, "--baseline", "schedule.lam=1.10").status == 0
    assert result.column("delta_pq")[3] == 0

    from noiseknob.models.mini.model import WEIGHTS

    for name in ("2024_06_01", "20240601"):
        Path(name).symlink_to(WEIGHTS)
    result = run("-m", "model.checkpoint=20240601,2024_06_01", "dataset.limit=1", "sampler.steps=1")
    report = cli("report", result.folder, "--baseline", "model.checkpoint=2024_06_01")
    (compared,) = [line for line in report.out.partition("Measured")[2].splitlines() if "+0.00" in line]
    assert "20240601" in compared
    assert "2024_06_01" not in compared


def test_the_users_file_wins_in_every_group_but_their_main_config_is_left_alone():
    mine(
        config="their_own_app: true",
        model__dinoseg="_target_: a.Model",
        schedule__model="lam: 1.7",
        dataset__scenes="_target_: a.Set",
        evaluator__panoptic="_target_: a.Evaluator",
        logger__wandb="project: theirs",
        experiment__table1=GLOBAL + "experiment: {title: theirs}",
        hydra__launcher__a100_gpu="defaults: [submitit_local, _self_]\nname: theirs",
    )
    request = composed("experiment=table1", "hydra/launcher=a100_gpu")
    (point,) = request.points
    assert [point[group]["_target_"] for group in ("model", "dataset", "evaluator")] == [
        "a.Model",
        "a.Set",
        "a.Evaluator",
    ]
    assert point["schedule"]["lam"] == 1.7
    assert request.logger.project == request.experiment["title"] == request.launcher.parameters["name"] == "theirs"


def test_a_file_that_extends_its_namesake_is_refused(run):
    run(*mine(model__mini="defaults: [mini, _self_]"), ok=False).refused("its own name")


def test_a_key_that_a_class_takes_needs_no_plus():
    assert values("dataset.part", "dataset.part=search,report") == ["search", "report"]
    for typed in (["model.options.a=1", "model.options.b=x"], ["model.options={a:1,b:x}"]):
        assert composed("model=diffusers", "model.base=x", *typed).points[0]["model"]["options"] == {"a": 1, "b": "x"}


def test_a_key_goes_to_the_swept_choices_that_have_it():
    mine(experiment__two=GLOBAL + "experiment: {sweeps: [['evaluator=vqascore,diversity']]}")
    for sweep in ("experiment=two", "evaluator=vqascore,diversity"):
        judged, spread = (p["evaluator"] for p in composed(sweep, "evaluator.judge=a", "evaluator.samples=3").points)
        assert (judged["judge"], spread["samples"]) == ("a", 3)
        assert "judge" not in spread
        assert "samples" not in judged
        with pytest.raises(UserError, match=r"did you mean evaluator\.judge"):
            composed(sweep, "evaluator.jugde=a")


def test_such_a_key_is_no_column(run):
    result = run("-m", "evaluator=panoptic,none", "evaluator.backend=builtin", "dataset.limit=1", "sampler.steps=1")
    assert "evaluator" in result.rows[0]
    assert "evaluator.backend" not in result.rows[0]


def test_the_config_is_printed_as_written_or_resolved(cli):
    written, resolved = (cli("run", "dataset=coco", "--cfg", "job", *more).out for more in ([], ["--resolve"]))
    assert "${noiseknob:home}" in written
    assert "${" not in resolved
    assert yaml.safe_load(resolved)["dataset"]["root"] == f"{os.environ['NOISEKNOB_HOME']}/data/coco"
    own = yaml.safe_load(cli("run", "hydra/launcher=a100_gpu", "paths.out=out", "-c", "hydra", "--resolve").out)
    assert list(own) == ["hydra"]
    assert own["hydra"]["launcher"]["submitit_folder"].startswith("out/")
    assert "root: ???" in cli("run", "dataset=folder", "--cfg", "all").out


@pytest.mark.slow
def test_info_shows_where_the_files_come_from():
    command = [*COMMAND, "run", *mine(model__toy="_target_: a.B"), "--info", "model=toy", "dataset.part=search"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(word in text for word in (str(Path("mine").absolute()), "model/toy", "_target_: a.B"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--version", [version("noiseknob")]),
        ("run --version", [version("noiseknob")]),
        ("--help", ["predict", "ldmseg"]),
        ("run -cd mine --help", ["ldmseg", "toy", "hazy_coco", "table1", "a100_node", "submitit_local"]),
    ],
)
def test_help_and_version(capsys, arguments, words):
    mine(model__toy="_target_: a.B")
    with pytest.raises(SystemExit, match="0"):
        main(arguments.split())
    text = capsys.readouterr().out
    assert all(word in text for word in words)


def test_help_imports_no_library():
    script = "import sys, json; from noiseknob.cli.main import main\ntry: main(['run', '-h'])\n"
    script += "finally: print(json.dumps(list(sys.modules)), file=sys.stderr)"
    imported = json.loads(subprocess.run([COMMAND[0], "-c", script], capture_output=True).stderr)
    assert not {"numpy", "hydra", "yaml", "pydantic"} & set(imported)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pre", ["predict"]),
        ("run -cd mine model=to", ["toy"]),
        ("run -m evaluator=panoptic,cons", ["panoptic,consistency"]),
        ("run model=ldmseg model.image", ["model.image_size="]),
        ("tune schedule.apply=", ["table", "x0"]),
    ],
)
def test_bash_completes(line, expected):
    mine(model__toy="_target_: a.B")
    script = f"""
        noiseknob() {{ {" ".join(COMMAND)} "$@"; }}
        eval "$(noiseknob -sc install=bash)"
        export COMP_LINE="noiseknob $1" COMP_TYPE=9; export COMP_POINT=${{#COMP_LINE}}
        $(complete -p noiseknob | sed 's/.*-F //; s/ .*//') noiseknob
        printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["bash", "-c", script, "-", line], capture_output=True, text=True).stdout.split() == expected
