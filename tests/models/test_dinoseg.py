"""`model=dinoseg`: its defaults, its checks, its decoder, its training script, and its PQ on real images."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_dinoseg
import torch
import torch.nn.functional as F
import yaml
from conftest import QUICK
from PIL import Image
from safetensors.torch import load_file, save_file
from samples import write_folder
from skimage import data

import noiseknob
from noiseknob.datasets.base import present
from noiseknob.models.dinoseg.decoder import FINE_GRID, GUIDE_SIZE, SegmentMasks, segment_probabilities
from noiseknob.models.dinoseg.denoiser import BITS, LATENT_SCALE
from noiseknob.models.dinoseg.encoder import CELLS, GRID, cluster_cells
from noiseknob.models.dinoseg.model import WEIGHTS
from noiseknob.models.dinoseg.network import DinoSegNetwork
from noiseknob.models.mini import model as mini
from noiseknob.models.pixels import square_pixels
from noiseknob.models.weights import load_weights
from noiseknob.sampling.loop import make_noise_source, solve
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("no_page")


@pytest.fixture(scope="module")
def embedded():
    net = DinoSegNetwork(4 * 384)
    load_weights(net, WEIGHTS, "", CPU)
    return net


@pytest.mark.parametrize(
    ("overrides", "model"),
    [
        ("", "Mini"),
        ("dataset=scenes dataset.haze=0.1", "Mini"),
        ("experiment=rivals", "Mini"),
        ("model=dinoseg", "DinoSeg"),
        ("dataset=coco100", "DinoSeg"),
        ("dataset=folder dataset.root=. model.features=other", "DinoSeg"),
        ("experiment=budget dataset=hazy_coco", "DinoSeg"),
        ("dataset=coco model=mini", "Mini"),
        ("experiment=table1 dataset=scenes", "LDMSeg"),
    ],
)
def test_the_default_model_follows_the_data_set(cli, overrides, model):
    config = yaml.safe_load(cli("run", "--cfg", "job", *overrides.split()).out)
    assert config["model"]["_target_"].endswith(f".{model}")


@pytest.mark.slow
def test_a_table_names_the_model_if_swept_data_sets_choose_different_ones(cli, tmp_path):
    write_folder(tmp_path / "data")
    result = cli("run", "-m", *QUICK, "dataset=scenes,folder", "dataset.root=data", "paths.out=out")
    result.folder = Path("out")
    assert [(row["dataset"], row["model"]) for row in result.rows] == [("scenes", "mini"), ("folder", "dinoseg")]


def test_predict_takes_dinoseg_unless_an_experiment_names_another(cli, dinoseg, tmp_path):
    Image.fromarray(data.coffee()).save("a.png")
    assert cli("predict", "a.png", *dinoseg, "sampler.steps=2", "paths.out=first").status == 0
    (tmp_path / "mine/experiment").mkdir(parents=True)
    Path("mine/experiment/small.yaml").write_text("# @package _global_\ndefaults:\n  - override /model: mini\n")
    ids = noiseknob.predict("a.png", {"experiment": "small", "sampler.steps": 2}, config_dir="mine")
    assert np.array_equal(ids, noiseknob.predict("a.png", {"model": "mini", "sampler.steps": 2}))


@pytest.mark.parametrize("shape", [(1, 1, 3), (5, 300, 3), (40, 30), (3000, 4000, 3)])
def test_grey_tiny_and_large_images_get_a_map_of_their_size(dinoseg, shape):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    assert noiseknob.predict(image, [*dinoseg, "sampler.steps=1"]).shape == shape[:2]


def test_thresholds_and_ensembles_reuse_the_stored_work(run, dinoseg):
    first = run("model=dinoseg", *dinoseg, "dataset.limit=2")
    assert (first.work("encoded"), first.work("sampled")) == (2, 2)
    again = run("model=dinoseg", *dinoseg, "dataset.limit=2", "evaluator.count_th=0", "sampler.ensemble=3")
    assert (again.work("encoded"), again.work("sampled"), again.work("decoded")) == (0, 4, 6)


def test_an_unreachable_dinov2_is_named_with_its_download_command(run, monkeypatch, tmp_path):
    def offline(*arguments, **options):
        raise ConnectionError("no route to host")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    run("model=dinoseg", ok=False).refused("model.features", "`noiseknob download dinoseg`")


def test_another_dinov2_is_refused(run, dinoseg, tmp_path):
    wider = tiny_dinoseg.save_dinov2(tmp_path / "wider", width=16)
    run("model=dinoseg", *dinoseg, f"model.features={wider}", ok=False).refused("model.features", "hidden_size 16")
    run("model=dinoseg", dinoseg[1], ok=False).refused("model.features", "hidden_size 384")
    (wider / "config.json").write_text(json.dumps({"model_type": "vit"}))
    run("model=dinoseg", *dinoseg, f"model.features={wider}", ok=False).refused("model.features", "vit")


def test_checkpoints_of_other_architectures_are_refused(run, dinoseg, tmp_path):
    torch.save({"weight": torch.zeros(1)}, "pickled.pt")
    Path("cut.safetensors").write_bytes(WEIGHTS.read_bytes()[:-100])
    for path in (mini.WEIGHTS, "pickled.pt", "cut.safetensors", "missing.safetensors", tmp_path):
        run("model=dinoseg", dinoseg[1], f"model.checkpoint={path}", ok=False).refused(Path(path).name)
    run("model=mini", f"model.checkpoint={WEIGHTS}", ok=False).refused(WEIGHTS, "train_mini")

    metadata = {"format": "dinoseg 1", "model_type": "dinov2", "hidden_size": "8", "num_hidden_layers": "2"}
    save_file(load_file(mini.WEIGHTS), "edited.safetensors", metadata | {"patch_size": "2"})
    run("model=dinoseg", dinoseg[1], "model.checkpoint=edited.safetensors", ok=False).refused("edited", "train_dinoseg")


@pytest.mark.slow
def test_training_gives_the_same_weights_from_its_cache_and_overwrites_nothing(dinoseg, tmp_path):
    folder = Path(dinoseg[1].partition("=")[2]).parent
    options = ["--views=2", f"--cache={tmp_path / 'views'}"]
    first, second = (load_file(tiny_dinoseg.train(folder, tmp_path / name, *options)) for name in "ab")
    assert len(list(tmp_path.glob("views/*/*"))) == 3 * 2
    assert all(torch.equal(first[key], second[key]) for key in first)
    with pytest.raises(SystemExit):
        tiny_dinoseg.train(folder, tmp_path / "a")


def codes_of(labels):
    """Clean latents for a grid of labels, with codes that are far apart."""
    basis = torch.tensor([[1.0]])
    while len(basis) < BITS:
        basis = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), basis)
    return LATENT_SCALE * basis[torch.as_tensor(labels).flatten()]


def test_a_cell_with_one_wrong_bit_stays_in_its_segment():
    labels = np.arange(CELLS) * 3 // CELLS
    latents = codes_of(labels)
    latents[::5, 3] *= -1
    probabilities = segment_probabilities(latents)
    assert probabilities.shape == (CELLS, 3)
    assert len(set(zip(labels.tolist(), probabilities.argmax(1).tolist(), strict=True))) == 3


def test_borders_follow_the_edges_of_the_image(embedded):
    rows, cols = np.mgrid[:480, :640]
    disc = np.hypot(rows - 230, cols - 300) < 117
    image = np.where(disc[..., None], [200, 60, 40], [70, 120, 190]).astype(np.uint8)
    displaced = np.roll(disc, 10, 1)  # By half a cell, as a sample's border may be.
    cells = F.adaptive_avg_pool2d(torch.tensor(displaced)[None].float(), GRID)[0].round().long()

    def wrong_pixels(guide):
        weights = embedded.upsampler(square_pixels(guide, GUIDE_SIZE, CPU))[0]
        fine = embedded.upsampler.upsample(segment_probabilities(codes_of(cells)), weights)
        ids = SegmentMasks(fine.numpy(), disc.shape)(mask_th=0, count_th=0)
        return np.count_nonzero((ids == ids[230, 300]) != disc)

    assert wrong_pixels(image) < 0.5 * wrong_pixels(np.full_like(image, 128))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mask_th", [0.0, 0.6])
def test_the_id_map_is_the_argmax_of_the_interpolated_probabilities(seed, mask_th):
    logits = torch.randn(1, 6, 8, 8, generator=torch.Generator().manual_seed(seed))
    fine = (8 * F.interpolate(logits, (FINE_GRID, FINE_GRID), mode="bicubic")).softmax(1)
    full = F.interpolate(fine, (512, 512), mode="bilinear")[0]
    expected = torch.cat([torch.full((1, 512, 512), mask_th), full]).argmax(0).numpy()
    ids = SegmentMasks(fine[0].permute(1, 2, 0).contiguous().numpy(), (512, 512))(mask_th, count_th=0)
    assert np.mean(ids != expected) < (0.01 if mask_th else 0.0005)


@pytest.mark.parametrize("size", [(48, 64), (480, 640), (3000, 4000)])
def test_count_th_drops_the_same_segments_at_any_size(size):
    labels = np.zeros((FINE_GRID, FINE_GRID), int)
    labels[:16, :16] = 1  # A 64th of the image, which is 4,800 pixels at 640×480.
    masks = SegmentMasks(np.eye(2, dtype=np.float32)[labels], size)
    assert present(masks(0.5, 4800)) == [1, 2]
    assert present(masks(0.5, 4801)) == [1]


def test_the_noise_decides_what_the_encoding_leaves_open(embedded):
    """The two halves of an image are certainly apart, or as likely one segment as two."""

    def segment_counts(distance):
        cells = torch.zeros(12, CELLS, embedded.head.out.out_features)
        cells[..., 0], cells[:, CELLS // 2 :, 3] = 2.0, distance
        plan, noise = Sampler(10).plan(Schedule()), make_noise_source(range(12), (CELLS, BITS))
        latents = solve(embedded.denoiser, plan, cluster_cells(cells), noise)
        return {len(segment_probabilities(x).argmax(1).unique()) for x in latents}

    assert segment_counts(6.0) == {2}
    assert segment_counts(2.0) >= {1, 2}


@pytest.mark.slow
def test_the_embedded_weights_segment_real_images(run, reference):
    dev = [
        "model=dinoseg",
        "dataset=coco",
        f"dataset.root={reference / 'coco_photos'}",
        "dataset.split=dev",
        "dataset.limit=30",
    ]
    single = run(*dev, "sampler.steps=50", "-m", "sampler.seed=1,2")
    assert min(single.column("pq")) > 28
    assert single.counts[0] != single.counts[1]
    assert run(*dev, "sampler.steps=5", "sampler.ensemble=10").column("pq")[0] > max(single.column("pq"))


@pytest.mark.slow
def test_a_grey_or_resized_image_gives_nearly_the_same_segments():
    image, settings = Image.fromarray(data.coffee()), {"sampler.steps": 5, "sampler.ensemble": 10}
    ids = noiseknob.predict(image, settings)
    cup = ids == ids[230, 290]
    assert 0.05 < cup.mean() < 0.5
    for other in (image.convert("L"), image.resize((4200, 2800)), image.resize((150, 100))):
        ids = np.asarray(
            Image.fromarray(noiseknob.predict(other, settings)).resize(image.size, Image.Resampling.NEAREST)
        )
        found = ids == ids[230, 290]
        assert (found & cup).sum() / (found | cup).sum() > 0.7
