import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from noiseknob.datasets.images import read_ids, read_photo
from noiseknob.execution.engine import Engine
from noiseknob.models.base import Model
from noiseknob.models.ldmseg.model import LDMSeg
from noiseknob.models.ldmseg.network import build_decoder, build_unet
from noiseknob.models.segmenter import Masks, square_pixels
from noiseknob.models.unet import tune_layout
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule

pytestmark = pytest.mark.usefixtures("no_page")
RUNS = {
    "lam_1.0": Schedule(),
    "squaredcos_cap_v2": Schedule("cosine"),
    "sigmoid": Schedule("geodiff_sigmoid"),
    "lam_0.8": Schedule(lam=0.8),
    "lam_1.3": Schedule(lam=1.3),
}


@pytest.fixture
def folder(reference):
    return reference / "ldmseg/tiny"


def engine_of(folder, precision="float32"):
    return Engine(Model(LDMSeg(folder / "ldmseg.pt", str(folder), 128)), "cpu", precision, 1)


def sampled(engine, conditions, schedule, steps=50):
    return next(
        engine.sample([42, 42], [{"condition": np.asarray(c)} for c in conditions], schedule, Sampler(steps), 2)
    )[0]


def test_latents_are_the_official_ones(reference, folder):
    expected, engine = load_file(folder / "tensors.safetensors"), engine_of(folder)
    photos = [read_photo(path) for path in sorted((reference / "coco/val2017").iterdir())]
    pixels = torch.cat([square_pixels(photo, 128, engine.device) for photo in photos])
    torch.testing.assert_close((pixels + 1) / 2, expected["image"], atol=1e-6, rtol=0)
    conditions = np.stack([engine.encode(photo)["condition"] for photo in photos])
    np.testing.assert_allclose(conditions, expected["image_latents"], atol=1e-4, rtol=0)
    for name, schedule in RUNS.items():
        official = expected[f"final_latents/{name}"].numpy()
        assert np.abs(sampled(engine, conditions, schedule) - official).max() <= 1e-4 * np.abs(official).max(), name


def test_the_gpu_layout_computes_the_same(folder):
    expected, engine = load_file(folder / "tensors.safetensors"), engine_of(folder)
    tune_layout(engine.loaded.unet)
    official = expected["final_latents/lam_1.3"].numpy()
    assert (
        np.abs(sampled(engine, expected["image_latents"], RUNS["lam_1.3"]) - official).max()
        <= 1e-4 * np.abs(official).max()
    )


def test_id_maps_and_pq_are_the_official_ones(run, cli, tiny, folder, reference):
    case = json.loads((folder / "case.json").read_text())["runs"]
    settings = [
        *tiny,
        "dataset=coco",
        "sampler.noise=shared",
        "sampler.steps=50",
        "runtime.batch_size=2",
        "experiment=table5",
    ]
    for root, key in ((folder / "matched_coco", "pq_on_matched_coco"), (reference / "coco", "pq_on_coco")):
        sweeps = '++experiment.sweeps=[["schedule=scaled_linear,cosine,geodiff_sigmoid"],["schedule.lam=0.8,1.3"]]'
        result = run(*settings, f"dataset.root={root}", sweeps)
        for row, name in zip(result.rows, RUNS, strict=True):
            expected = case[name][key].get("total", case[name][key])
            assert [int(row[count]) for count in ("tp", "fp", "fn")] == [
                expected[count] for count in ("tp", "fp", "fn")
            ]
            assert [float(row[m]) / 100 for m in ("pq", "sq", "rq")] == pytest.approx(
                [expected[m] for m in ("pq", "sq", "rq")], abs=1e-3
            )
        # The two roots hold the same photos: the second run only scores, and the first encodes each photo once.
        assert (result.work("encoded"), result.work("sampled")) == ((2, 10) if "matched" in key else (0, 0))

    assert cli("export", result.folder).status == 0
    for row, name in zip(result.rows, RUNS, strict=True):
        for png in (folder / "id_maps" / name).iterdir():
            ours = read_ids(result.folder / "export" / row["point"] / "predictions" / png.name)
            assert (ours != read_ids(png)).sum() <= 20


def test_full_size_networks_have_the_official_keys(reference):
    official = json.loads((reference / "ldmseg/full_size_keys.json").read_text())
    with torch.device("meta"):
        ours = {
            "unet": build_unet(official["unet_config"]).state_dict(),
            "vae_semseg": build_decoder().state_dict(prefix="decoder."),
        }
    for part, state in ours.items():
        expected = {
            k: v["shape"]
            for k, v in official["state_dicts"][part].items()
            if not k.startswith(("new_conv.", "encoder."))
        }
        assert {key: list(value.shape) for key, value in state.items()} == expected


@pytest.mark.parametrize("seed", range(4))
def test_masks_in_pieces_equal_masks_at_once(seed, monkeypatch):
    logits = (
        6
        * torch.nn.functional.interpolate(
            torch.randn(1, 20, 4, 4, generator=torch.Generator().manual_seed(seed)), size=16
        )[0]
        - 7
    )
    whole = Masks(logits, (45, 61))(0.5, 30, 0.5)
    monkeypatch.setattr("noiseknob.models.segmenter._VALUES_AT_ONCE", {"cpu": 3 * 45 * 61})
    assert len(np.unique(whole)) > 2 and np.array_equal(Masks(logits, (45, 61))(0.5, 30, 0.5), whole)


class Bomb:
    def __reduce__(self):
        return open, ("exploded", "w")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path, good: None, "missing"),
        (lambda path, good: path.write_bytes(good.read_bytes()[:100_000]), "cut off"),
        (lambda path, good: path.write_bytes(b""), "cut off"),
        (lambda path, good: path.write_text("<!DOCTYPE html><title>Virus scan warning</title>"), "HTML"),
        (lambda path, good: path.write_text("hello"), "not a PyTorch"),
        (lambda path, good: zipfile.ZipFile(path, "w").close(), "not a PyTorch"),
        (lambda path, good: torch.save({"state_dict": {}}, path), "not an LDMSeg"),
        (lambda path, good: torch.save(torch.load(good) | {"unet": {"conv_in.weight": torch.ones(3)}}, path), "fits"),
        (lambda path, good: torch.save({"unet": Bomb(), "vae_semseg": {}}, path), "not an LDMSeg"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(run, tiny, folder, tmp_path, damage, cause):
    damage(tmp_path / "ldmseg.pt", folder / "ldmseg.pt")
    run(*tiny, "model.checkpoint=ldmseg.pt", ok=False).refused(
        tmp_path / "ldmseg.pt", cause, "noiseknob download ldmseg"
    )
    assert not (tmp_path / "exploded").exists()


def test_changed_weights_or_size_are_never_served_from_the_store(run, tiny, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    settings = [*tiny, "dataset.limit=1", "sampler.steps=1", "evaluator=none"]
    moved = [*settings, "model.checkpoint=copy/ldmseg.pt", "model.base=copy"]
    assert run(*settings).work("sampled") == 1
    assert run(*moved).work("sampled") == 0
    assert run(*moved, "model.image_size=64").work("encoded") == 1
    state = torch.load(folder / "ldmseg.pt")
    state["unet"]["conv_out.bias"] += 1
    torch.save(state, tmp_path / "copy/ldmseg.pt")
    changed = run(*moved)
    assert (changed.work("encoded"), changed.work("sampled")) == (0, 1)
    vae = tmp_path / "copy/vae/diffusion_pytorch_model.safetensors"
    vae.write_bytes(vae.read_bytes()[:-4] + bytes(4))
    assert run(*moved).work("encoded") == 1


def test_a_large_photo_is_segmented_at_its_own_size(run, tiny, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.effect_mandelbrot((1500, 1100), (-2, -1, 1, 1), 50).save(tmp_path / "photos/a.jpg")
    result = run(*tiny, "dataset=folder", "dataset.root=photos", "evaluator=none", "sampler.steps=1")
    with zipfile.ZipFile(result.point() / "predictions.zip") as archive:
        assert Image.open(archive.open("000000.png")).size == (1500, 1100)
