import json
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from PIL import Image
from safetensors.torch import load_file
from tiny_ldmseg import SIDE, plain_unet, save_ldmseg

from noiseknob.datasets.images import read_ids, read_image
from noiseknob.models.base import Model
from noiseknob.models.ldmseg.model import LDMSeg
from noiseknob.models.ldmseg.network import build_decoder, build_unet
from noiseknob.models.masks import Masks
from noiseknob.models.pixels import square_pixels
from noiseknob.models.unet import optimize_for_cuda
from noiseknob.run.engine import LoopEngine
from noiseknob.run.requests import SamplingOptions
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


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A checkpoint that needs no reference data."""
    folder = tmp_path_factory.mktemp("ldmseg")
    return SimpleNamespace(folder=folder, overrides=save_ldmseg(folder))


def an_input_image():
    return np.asarray(Image.effect_mandelbrot((120, 90), (-2, -1, 1, 1), 50).convert("RGB")) * np.uint8([1, 3, 7])


def engine_of(folder, side=128):
    return LoopEngine(Model(LDMSeg(folder / "ldmseg.pt", str(folder), side)), "cpu", "float32", 1)


def sampled(engine, conditions, schedule, steps=50):
    return next(
        engine.sample(
            [42, 42], [{"condition": np.asarray(c)} for c in conditions], SamplingOptions(schedule, Sampler(steps), 2)
        )
    )[0]


def test_latents_are_the_official_ones(reference, folder):
    expected, engine = load_file(folder / "tensors.safetensors"), engine_of(folder)
    photos = [read_image(path) for path in sorted((reference / "coco/val2017").iterdir())]
    pixels = torch.cat([square_pixels(photo, 128, engine.device) for photo in photos])
    torch.testing.assert_close((pixels + 1) / 2, expected["image"], atol=1e-6, rtol=0)
    conditions = np.stack([engine.encode(photo)["condition"] for photo in photos])
    np.testing.assert_allclose(conditions, expected["image_latents"], atol=1e-4, rtol=0)
    for name, schedule in RUNS.items():
        official = expected[f"final_latents/{name}"].numpy()
        assert np.abs(sampled(engine, conditions, schedule) - official).max() <= 1e-4 * np.abs(official).max(), name


def plain_latents(folder, photo, lam, steps):
    """LDMSeg's published recipe, written out."""
    unet, state = plain_unet(), torch.load(folder / "ldmseg.pt")["unet"]
    unet.load_state_dict({key: value for key, value in state.items() if "new_conv" not in key})
    pixels = torch.tensor(np.array(Image.fromarray(photo).resize((SIDE, SIDE), Image.Resampling.BICUBIC)))
    vae = AutoencoderKL.from_pretrained(folder / "vae")
    image = vae.encode(pixels.permute(2, 0, 1)[None] / 127.5 - 1).latent_dist.mean * 0.18215
    levels = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0) ** lam
    x, x0 = torch.randn(image.shape, generator=torch.Generator().manual_seed(42)), torch.zeros_like(image)
    stride = 1000 // steps
    for t in range(999, 0, -stride):
        noise = unet(torch.cat([x, image, x0], 1), t, None).sample
        x0 = (x - (1 - levels[t]).sqrt() * noise) / levels[t].sqrt()
        x = levels[t - stride].sqrt() * x0 + (1 - levels[t - stride]).sqrt() * noise
    return x0


def plain_ids(folder, latents, size, count_th):
    state = torch.load(folder / "ldmseg.pt")["vae_semseg"]

    def of(layer):
        return state[f"decoder.{layer}.weight"], state[f"decoder.{layer}.bias"]

    x = F.conv2d(latents / 0.18215, *of(0), padding=1)
    for layer in (2, 5):
        x = F.conv_transpose2d(x, *of(layer), stride=2).permute(0, 2, 3, 1)
        x = F.silu(F.layer_norm(x, x.shape[-1:], *of(layer + 1), eps=1e-6)).permute(0, 3, 1, 2)
    logits = F.conv2d(F.silu(F.group_norm(x, 32, *of(8))), *of(10), padding=1)
    logits = F.interpolate(F.interpolate(logits, scale_factor=2, mode="bilinear"), size, mode="bilinear")[0]
    confidence, labels = logits.softmax(0).max(0)
    ids = np.zeros(size, int)
    for label in range(1, len(logits)):
        mask, claimed = (labels == label) & (confidence >= 0.5), (logits[label].sigmoid() >= 0.5).sum()
        if mask.sum() >= count_th and (claimed == 0 or mask.sum() / claimed >= 0.5):
            ids[mask] = label + 1
    return ids


@pytest.mark.parametrize(("lam", "gpu_layout"), [(1.0, False), (1.3, False), (1.3, True)])
@torch.no_grad()
def test_sampling_follows_the_published_recipe(made, lam, gpu_layout):
    engine, photo = engine_of(made.folder, side=SIDE), an_input_image()
    if gpu_layout:
        optimize_for_cuda(engine.loaded.unet)
    latents = sampled(engine, [engine.encode(photo)["condition"]] * 2, Schedule(lam=lam), 10)
    expected = plain_latents(made.folder, photo, lam, 10).numpy()
    assert np.abs(latents - expected).max() <= 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("count_th", [16, 512])
@torch.no_grad()
def test_id_maps_follow_the_published_recipe(run, made, tmp_path, count_th):
    (tmp_path / "photos").mkdir()
    Image.fromarray(an_input_image()).save(tmp_path / "photos/a.png")
    settings = ["dataset=folder", "dataset.root=photos", "evaluator=none", f"evaluator.count_th={count_th}"]
    result = run(*made.overrides, *settings, "sampler.noise=shared", "schedule.lam=1.3")
    with zipfile.ZipFile(result.point() / "predictions.zip") as archive:
        ids = np.asarray(Image.open(archive.open("000000.png")))
    expected = plain_ids(made.folder, plain_latents(made.folder, an_input_image(), 1.3, 4), (90, 120), count_th)
    assert len(np.unique(expected)) > 2
    assert (ids != expected).sum() <= 5


@pytest.mark.parametrize("module", [b"numpy.core.multiarray", b"numpy._core.multiarray"])
def test_the_trainers_best_model_opens(run, made, tmp_path, module):
    """It also holds its PQ, which NumPy 1 and 2 pickle under different names."""
    torch.save(torch.load(made.folder / "ldmseg.pt") | {"PQ": np.float64(51.7)}, tmp_path / "saved.pt")
    with zipfile.ZipFile(tmp_path / "saved.pt") as saved, zipfile.ZipFile(tmp_path / "best_model.pt", "w") as best:
        assert b"numpy._core.multiarray" in saved.read("saved/data.pkl")
        for name in saved.namelist():
            best.writestr(name, saved.read(name).replace(b"numpy._core.multiarray", module))
    allowed = set(torch.serialization.get_safe_globals())
    settings = [*made.overrides, "dataset.limit=2", "evaluator.count_th=16"]
    assert run(*settings, "model.checkpoint=best_model.pt").scores() == run(*settings).scores()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_the_gpu_layout_computes_the_same(folder):
    expected, engine = load_file(folder / "tensors.safetensors"), engine_of(folder)
    optimize_for_cuda(engine.loaded.unet)
    official = expected["final_latents/lam_1.3"].numpy()
    assert (
        np.abs(sampled(engine, expected["image_latents"], RUNS["lam_1.3"]) - official).max()
        <= 1e-4 * np.abs(official).max()
    )


@pytest.mark.slow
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
        # The two roots hold the same images: the second run only scores, and the first encodes each image once.
        assert (result.work("encoded"), result.work("sampled")) == ((2, 10) if "matched" in key else (0, 0))

    assert cli("export", result.folder).status == 0
    for row, name in zip(result.rows, RUNS, strict=True):
        for png in (folder / "id_maps" / name).iterdir():
            ours = read_ids(result.folder / "export" / row["point"] / "predictions" / png.name)
            assert (ours != read_ids(png)).sum() <= 20


@pytest.mark.parametrize("labels", [255, 256, 300])
def test_every_label_of_a_wider_decoder_keeps_its_own_id(labels):
    logits = 40 * torch.eye(labels).repeat_interleave(4, 1)[:, None] - 20
    ids = Masks(logits, (1, 4 * labels))(mask_th=0.5, count_th=1, overlap_th=0.5)
    assert ids[0, 1::4].tolist() == [0, *range(2, labels + 1)]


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
    monkeypatch.setattr("noiseknob.models.masks._VALUES_AT_ONCE", {"cpu": 3 * 45 * 61})
    assert len(np.unique(whole)) > 2
    assert np.array_equal(Masks(logits, (45, 61))(0.5, 30, 0.5), whole)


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
def test_a_bad_checkpoint_gets_one_line(run, made, tmp_path, damage, cause):
    damage(tmp_path / "ldmseg.pt", made.folder / "ldmseg.pt")
    run(*made.overrides, "model.checkpoint=ldmseg.pt", ok=False).refused(
        tmp_path / "ldmseg.pt", cause, "noiseknob download ldmseg"
    )
    assert not (tmp_path / "exploded").exists()


def test_changed_weights_or_size_are_never_served_from_the_store(run, made, tmp_path):
    shutil.copytree(made.folder, tmp_path / "copy")
    settings = [*made.overrides, "dataset.limit=1", "sampler.steps=1", "evaluator=none"]
    moved = [*settings, "model.checkpoint=copy/ldmseg.pt", "model.base=copy"]
    assert run(*settings).work("sampled") == 1
    assert run(*moved).work("sampled") == 0
    assert run(*moved, "model.image_size=32").work("encoded") == 1
    state = torch.load(made.folder / "ldmseg.pt")
    state["unet"]["conv_out.bias"] += 1
    torch.save(state, tmp_path / "copy/ldmseg.pt")
    changed = run(*moved)
    assert (changed.work("encoded"), changed.work("sampled")) == (0, 1)
    vae = tmp_path / "copy/vae/diffusion_pytorch_model.safetensors"
    vae.write_bytes(vae.read_bytes()[:-4] + bytes(4))
    assert run(*moved).work("encoded") == 1


def test_a_large_image_is_segmented_at_its_own_size(run, made, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.effect_mandelbrot((1500, 1100), (-2, -1, 1, 1), 50).save(tmp_path / "photos/a.jpg")
    result = run(*made.overrides, "dataset=folder", "dataset.root=photos", "evaluator=none", "sampler.steps=1")
    with zipfile.ZipFile(result.point() / "predictions.zip") as archive:
        assert Image.open(archive.open("000000.png")).size == (1500, 1100)
