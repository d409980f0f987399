import subprocess
import sys
import sysconfig
import zipfile

import pytest
from conftest import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_in_an_empty_folder(tmp_path, source):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", ROOT], check=True, capture_output=True)
        (package,) = tmp_path.glob("dist/*.whl")
        for model in ("mini", "dinoseg"):
            assert zipfile.ZipFile(package).getinfo(f"noiseknob/models/{model}/weights.safetensors").file_size <= 8e6
        assert "noiseknob/datasets/coco100.sha256" in zipfile.ZipFile(package).namelist()
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/pip", "install", "-q", "--no-deps", package], check=True)
    # The dependencies are borrowed from this environment. Its own .pth files, which name the checkout, are not read.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "empty").mkdir()
    where = subprocess.check_output(
        [tmp_path / "env/bin/python", "-c", "import noiseknob; print(noiseknob)"], text=True
    )
    assert str(site) in where
    command = [tmp_path / "env/bin/noiseknob", "run", "-m", "schedule.lam=1.0,1.3", "dataset.limit=4"]
    subprocess.run(command, cwd="empty", check=True)
    (folder,) = tmp_path.glob("empty/outputs/*/*")
    assert len((folder / "results.csv").read_text().splitlines()) == 3
    assert (folder / "report.html").exists()
