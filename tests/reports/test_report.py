import csv
import shutil

import pytest
from samples import write_folder


def test_a_moved_folder_alone_gives_the_same_report(run, cli, tmp_path):
    write_folder(tmp_path / "data")
    result = run("-m", "dataset=folder", "dataset.root=data", "schedule.lam=1,1.3", "dataset.haze=0,0.1")
    before, pq = (result.folder / "results.csv").read_text(), f"{result.column('pq')[1]:.1f}"
    for name in ("home", "data"):
        shutil.rmtree(tmp_path / name)
    for name in ("results.csv", "report.html"):
        (result.folder / name).unlink()
    moved = result.folder.rename(tmp_path / "moved")
    assert cli("report", moved).status == 0
    assert (moved / "results.csv").read_text() == before
    assert 'id="slider"' in (moved / "report.html").read_text()
    figures = {path.stem for path in (moved / "figures").iterdir() if path.read_bytes().startswith(b"%PDF")}
    assert figures >= {
        "curve_pq",
        "precision_recall",
        "errors_by_size",
        "alpha_bar",
        "snr",
        "noised_labels",
        "masks_by_haze",
    }
    assert pq in (moved / "table.md").read_text()
    assert pq in (moved / "table.tex").read_text()
    assert "\\toprule" in (moved / "table.tex").read_text()


def test_sweeps_merge_and_take_another_baseline(run, cli, tmp_path, no_page):
    first, second, third = run(), run("-m", "schedule.lam=1.2,1.4"), run("sampler.steps=2")

    def merged(*options):
        assert cli("report", first.folder, second.folder, third.folder, *options).status == 0
        with (first.folder / "merged/results.csv").open() as file:
            return [
                (r["schedule.lam"], r["sampler.steps"], r["delta_pq"] and float(r["delta_pq"]))
                for r in csv.DictReader(file)
            ]

    base, (low, high), fast = first.column("pq")[0], second.column("pq"), third.column("pq")[0]
    assert merged() == [
        ("1.0", "4", 0),
        ("1.2", "4", pytest.approx(low - base)),
        ("1.4", "4", pytest.approx(high - base)),
        ("1.0", "2", ""),
    ]
    assert [row[2] for row in merged("--baseline", "schedule.lam=1.2")] == [
        pytest.approx(base - low),
        0,
        pytest.approx(high - low),
        "",
    ]
    assert merged("--baseline", "sampler.steps=4")[3][2] == pytest.approx(fast - base)
    assert "no point has lam=7" in cli("report", first.folder, "--baseline", "schedule.lam=7").err


def test_a_damaged_gallery_is_named_after_the_table(run, cli):
    result = run()
    (result.folder / "gallery.zip").write_bytes(b"PK")
    report = cli("report", result.folder)
    assert report.status == 2
    assert "gallery.zip is missing or damaged" in report.err
    assert "Measured" in report.out


def test_missing_and_damaged_points_are_named(run, cli, tmp_path, no_page):
    result = run("-m", "schedule.lam=1,1.3")
    shutil.rmtree(result.point(1))
    report = cli("report", result.folder)
    assert report.status == 1
    assert "lam=1.3 is missing" in report.err
    assert result.column("items") == [6, None]
    scores = result.point() / "scores.jsonl"
    scores.write_text("".join(scores.read_text().splitlines(True)[:-1]))
    assert "scores.jsonl is missing or damaged" in cli("report", result.folder).err
    assert "holds no sweep.json" in cli("report", tmp_path).err
    assert "give settings to noiseknob run" in cli("report", "dataset=coco100").err
