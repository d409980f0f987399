import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import QUICK
from samples import write_folder

pytestmark = pytest.mark.usefixtures("no_page")


def files():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def test_it_counts_what_is_stored_and_writes_nothing(run):
    assert "2 of 2 points have work to do" in run("--dry-run", "-m", "schedule.lam=1,1.3").out
    assert not files()
    run("dataset.limit=4")
    before = files()
    result = run("--dry-run", "-m", "schedule.lam=1,1.3", "evaluator.mask_th=0.5,0.61", "sampler.ensemble=1,2")
    rows = [line.split() for line in result.out.splitlines()[2:10]]
    assert [row[3:] for row in rows[:4]] == [["6", "4", "4"], ["6", "0", "0"], ["6", "4", "0"], ["6", "0", "0"]]
    assert all(row[4:] == ["0", "0"] for row in rows[4:])
    assert files() == before


def test_it_finds_bad_settings_files_and_folders(run):
    run("--dry-run", "schedule.lam=-1", ok=False).refused("schedule.lam")
    write_folder(Path("data"))
    Path("data/results.csv").write_text("mine")
    run("--dry-run", "paths.out=data", ok=False).refused("results.csv")
    Path("data/labels/2.png").write_bytes(b"cut")
    run("--dry-run", "dataset=folder", "dataset.root=data", ok=False).refused("labels/2.png")


def test_it_prints_the_sbatch_script_without_slurm_and_without_torch():
    launcher = ["hydra/launcher=a100_gpu", "hydra.launcher.mem_per_cpu=4G", "hydra.launcher.setup=['module load cuda']"]
    program = "import sys; from noiseknob.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "run", "--dry-run", "-m", *QUICK, "schedule.lam=1,1.1,1.2", *launcher]
    done = subprocess.run(command, env=os.environ | {"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert {"#SBATCH --array=0-2%3", "#SBATCH --mem-per-cpu=4G", "#SBATCH --time=240", "module load cuda"} <= set(lines)
    assert " --cpus-per-task=4 " in next(line for line in lines if line.startswith("srun "))
    assert "SRUN_CPUS_PER_TASK" not in done.stdout
    assert not files()
