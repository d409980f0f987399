"""What noiseknob wrote under a data root is never data."""

import shutil

from PIL import Image
from samples import scene

from noiseknob.datasets.folder import folder


def test_outputs_under_the_root_are_not_inputs(run, cli, tmp_path):
    names = ["0.png", "day/1.png", "trip/figures/2.png"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene(number)[0]).save(name)
    settings = ["-m", "dataset=folder", "dataset.root=.", "evaluator=consistency", "dataset.haze=0.1"]
    run(*settings, "schedule.lam=1,1.3", "paths.out=my runs/a", "paths.cache=store")
    assert cli("export", "my runs/a").status == cli("report", "my runs/a", "--out", "paper").status == 0
    assert list(tmp_path.glob("my runs/a/export/*/*/*.png"))
    assert list(tmp_path.glob("paper/figures/*"))

    # The same files with paths.out=., among the user's images, under names of the layout, and without a marker.
    for place in (".", "day", "images", "labels", "first release"):
        shutil.copytree("my runs/a", place, dirs_exist_ok=True)
    (tmp_path / "first release/.noiseknob").unlink()
    assert sorted(folder(tmp_path).ids()) == names
    assert len(folder(next(tmp_path.glob("export/*/predictions"))).ids()) == 3  # Unless they are asked for.


def test_predictions_beside_the_images_are_not_inputs(cli, tmp_path):
    Image.fromarray(scene(0)[0]).save("0.png")
    for place in (".", "masks"):
        assert cli("predict", "0.png", "model=mini", "sampler.steps=1", f"paths.out={place}").status == 0
    assert len(list(tmp_path.rglob("*.png"))) > 2
    assert folder(tmp_path).ids() == ["0.png"]
