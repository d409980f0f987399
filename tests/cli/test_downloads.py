import hashlib
import io
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from conftest import respond
from PIL import Image
from samples import write_coco

from noiseknob.datasets import downloads
from noiseknob.datasets.coco import coco100
from noiseknob.datasets.depth import nyu


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(name, link=None):
    file, member = io.BytesIO(), tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(member, io.BytesIO())
    return file.getvalue()


@pytest.fixture
def hosted(serve):
    """Moves a source to localhost, where it has this content."""

    def host(source, content, checksum=True, **headers):
        url = serve(lambda handler: respond(handler, content, headers=headers))
        return replace(
            source, url=f"{url}/{source.file}", sha256=hashlib.sha256(content).hexdigest() if checksum else None
        )

    return host


def test_coco_is_unpacked_where_the_data_set_looks(cli, run, hosted, tmp_path, monkeypatch, no_page):
    root = write_coco(tmp_path / "source")
    photos = zipped({f"val2017/{path.name}": path.read_bytes() for path in root.glob("val2017/*")})
    pngs = zipped({f"panoptic_val2017/{path.name}": path.read_bytes() for path in root.glob("annotations/*/*")})
    annotations = zipped(
        {
            "annotations/panoptic_val2017.json": (root / "annotations/panoptic_val2017.json").read_bytes(),
            "annotations/panoptic_val2017.zip": pngs,
            "annotations/panoptic_train2017.zip": b"not needed",
        }
    )
    monkeypatch.setattr(downloads, "COCO", list(map(hosted, downloads.COCO, (photos, annotations))))
    result = cli("download", "coco")
    assert result.status == 0
    assert "CC BY 4.0" in result.out
    assert sorted(path.name for path in (tmp_path / "home/data/coco").iterdir()) == ["annotations", "val2017"]
    assert run("dataset=coco").column("items") == [3]
    monkeypatch.setattr(downloads, "COCO", [hosted(source, b"") for source in downloads.COCO])
    assert cli("download", "coco").status == 0  # Nothing is fetched again.


def test_coco100_is_checked_file_by_file_and_resumes(cli, run, serve, reference, tmp_path, monkeypatch, no_page):
    requests, spoiled = [], {"/images/val2017/000000000632.jpg"}

    def answer(handler):
        requests.append(handler.path)
        top, name = handler.path[1:].split("/", 1)
        assert top == ("images" if name.endswith(".jpg") else "panoptic_segmentation")
        respond(handler, (reference / "coco_photos" / name).read_bytes() + b"!" * (handler.path in spoiled))

    monkeypatch.setattr(downloads, "COCO100_URL", serve(answer))
    failed = cli("download", "coco100")
    assert failed.status == 2
    assert "000000000632.jpg could not be downloaded: its checksum is wrong" in failed.err.splitlines()[-1]
    run("dataset=coco100", "model=mini", ok=False).refused("noiseknob download coco100")

    spoiled.clear()
    done = cli("download", "coco100")
    assert done.status == 0
    assert "CC BY 4.0" in done.out
    assert len(requests) == 201 + 1
    settings = ["model=mini", "sampler.steps=1", "dataset.limit=3"]
    ours = run("dataset=coco100", *settings)
    assert ours.counts == run("dataset=coco", f"dataset.root={reference / 'coco_photos'}", *settings).counts
    assert len(coco100(tmp_path / "home/data/coco100").ids()) == 100


def test_a_good_checkpoint_replaces_a_saved_web_page(cli, hosted, reference, tmp_path, monkeypatch):
    content, path = (reference / "ldmseg/tiny/ldmseg.pt").read_bytes(), tmp_path / "home/weights/ldmseg.pt"
    path.parent.mkdir(parents=True)
    path.write_text("<html>Quota exceeded</html>")
    monkeypatch.setattr(downloads, "LDMSEG", hosted(downloads.LDMSEG, content, checksum=False))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, allow_patterns: f"hub/{name}")
    result = cli("download", "ldmseg")
    assert "non-commercial" in result.out
    assert "stable-diffusion-v1-4" in result.out
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("content", "headers", "cause"),
    [
        (b"PK\x03\x04 half", {"Content-Length": 9999}, "could not be downloaded"),
        (b"PK\x03\x04 half", {}, "cut off"),
        (b"\n<!DOCTYPE html>Virus scan warning", {}, "HTML page"),
    ],
)
def test_a_bad_download_leaves_no_file(cli, hosted, tmp_path, monkeypatch, content, headers, cause):
    monkeypatch.setattr(downloads, "LDMSEG", hosted(downloads.LDMSEG, content, checksum=False, **headers))
    result = cli("download", "ldmseg")
    assert result.status == 2
    assert cause in result.err.splitlines()[-1]
    assert not list(tmp_path.glob("home/weights/*"))


def test_a_wrong_checksum_leaves_no_file(cli, hosted, tmp_path, monkeypatch):
    monkeypatch.setattr(
        downloads, "COCO", [replace(hosted(downloads.COCO[0], zipped({"val2017/a": b""})), sha256="0" * 64)]
    )
    assert "checksum" in cli("download", "coco").err
    assert not list(tmp_path.glob("home/data/coco/*"))


@pytest.mark.parametrize(
    ("extra", "tar"),
    [
        ({"../escaped": b""}, tarred("annotations_instance/validation/a.png")),
        ({}, tarred("annotations_instance/validation/../../../../escaped")),
        ({}, tarred("annotations_instance/validation/escaped", link="../../../..")),
    ],
    ids=["zip", "tar", "link"],
)
def test_members_that_point_outside_are_refused(cli, hosted, tmp_path, monkeypatch, extra, tar):
    members = {f"{member}/a": b"" for member in downloads.ADE20K_IMAGES.members} | extra
    monkeypatch.setattr(downloads, "ADE20K_IMAGES", hosted(downloads.ADE20K_IMAGES, zipped(members)))
    monkeypatch.setattr(downloads, "ADE20K_INSTANCES", hosted(downloads.ADE20K_INSTANCES, tar))
    result = cli("download", "ade20k")
    assert result.status == 2
    assert "outside" in result.err.splitlines()[-1]
    assert not list(tmp_path.rglob("escaped"))
    assert not list(tmp_path.rglob("annotations_instance"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    ["judge --id HuggingFaceTB/SmolVLM-256M-Instruct", "features --id facebook/dinov2-small", "diffusers", "dinoseg"],
)
def test_hub_files_are_fetched_by_id(cli, words):
    result = cli("download", *words.split())
    assert result.status == 0
    assert "snapshots" in result.out


def tar_of(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def test_cifar10_becomes_pngs_by_class_or_nothing(cli, hosted, tmp_path, monkeypatch):
    planes = np.random.default_rng(0).integers(256, size=(3, 3, 32, 32), dtype=np.uint8)
    batch = b"".join(bytes([label]) + picture.tobytes() for label, picture in zip((3, 9, 3), planes, strict=True))
    folder, source = tmp_path / "home/data/cifar10", downloads.CIFAR10

    def download(content):
        monkeypatch.setattr(downloads, "CIFAR10", hosted(source, tar_of({source.members[0]: content}, "w:gz")))
        return cli("download", "cifar10")

    assert "cut off" in download(batch[:-1]).err
    assert not (folder / "test").exists()
    (folder / source.members[0]).unlink()
    assert download(batch).status == 0
    assert [path.name for path in folder.iterdir()] == ["test"]
    for name, picture in zip(("cat/00000", "truck/00001", "cat/00002"), planes, strict=True):
        assert np.array_equal(Image.open(folder / f"test/{name}.png"), picture.transpose(1, 2, 0))
    assert download(b"").status == 0  # Nothing is fetched again.


def test_nyu_keeps_the_test_split_where_the_data_set_looks(cli, hosted, tmp_path, monkeypatch):
    members = {f"./{split}/cafe_0001/rgb_0001.png": b"" for split in ("test", "train")}
    monkeypatch.setattr(downloads, "NYU", hosted(downloads.NYU, tar_of(members), checksum=False))
    assert cli("download", "nyu").status == 0
    assert [path.name for path in (tmp_path / "home/data/nyu").iterdir()] == ["test"]
    assert nyu(tmp_path / "home/data/nyu").ids() == ["cafe_0001/rgb_0001.png"]
