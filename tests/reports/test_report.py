import csv
import json
import shutil

import pytest
from samples import write_folder

HOSTILE = "<script>document.title='owned'</script><img src=x>"


def test_a_moved_folder_alone_gives_the_same_report(run, cli, tmp_path):
    write_folder(tmp_path / "data")
    result = run("-m", "dataset=folder", "dataset.root=data", "schedule.lam=1,1.3", "dataset.haze=0,0.1")
    before, pq = (result.folder / "results.csv").read_text(), f"{result.column('pq')[1]:.2f}"
    for name in ("home", "data"):
        shutil.rmtree(tmp_path / name)
    for name in ("results.csv", "report.html"):
        (result.folder / name).unlink()
    moved = result.folder.rename(tmp_path / "moved")
    assert cli("report", moved).status == 0
    assert (moved / "results.csv").read_text() == before and 'id="slider"' in (moved / "report.html").read_text()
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
    assert pq in (moved / "table.md").read_text() and pq in (moved / "table.tex").read_text()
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
        ("1.0", "2", 0),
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
    assert report.status == 2 and "gallery.zip is missing or damaged" in report.err and "Measured" in report.out


def test_missing_and_damaged_points_are_named(run, cli, tmp_path, no_page):
    result = run("-m", "schedule.lam=1,1.3")
    shutil.rmtree(result.point(1))
    report = cli("report", result.folder)
    assert report.status == 1 and "lam=1.3 is missing" in report.err and result.column("items") == [6, None]
    scores = result.point() / "scores.jsonl"
    scores.write_text("".join(scores.read_text().splitlines(True)[:-1]))
    assert "scores.jsonl is missing or damaged" in cli("report", result.folder).err
    assert "holds no sweep.json" in cli("report", tmp_path).err


@pytest.fixture
def browse():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, trouble = browser.new_page(viewport={"width": 390, "height": 800}), []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on(
            "request",
            lambda r: r.url.startswith(("data:", "blob:")) or r.is_navigation_request() or trouble.append(r.url),
        )

        def open_report(folder):
            page.goto((folder / "report.html").as_uri())
            return page

        yield open_report
        assert not trouble and "owned" not in page.title()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")


@pytest.mark.slow
def test_the_slider_changes_the_picture_and_file_names_stay_text(run, browse, tmp_path):
    root = write_folder(tmp_path / "data", 1)
    for folder in ("images", "labels"):
        name = root / folder / f"{HOSTILE}.png"
        name.parent.mkdir()
        (root / folder / "0.png").rename(name)
    page = browse(run("-m", "dataset=folder", "dataset.root=data", "schedule.apply=x0", "schedule.lam=0.7,1.0").folder)
    page.wait_for_selector("body[data-shown='0 1']")
    before = page.evaluate("document.getElementById('prediction').toDataURL()")
    page.locator("#slider").press("ArrowLeft")
    page.wait_for_selector("body[data-shown='0 0']")
    assert page.evaluate("document.getElementById('prediction').toDataURL()") != before
    assert page.inner_text("#value") == "lam = 0.7" and "missed" in page.inner_text("#outcome")
    assert HOSTILE in page.inner_text("#photo")


@pytest.mark.slow
def test_prompts_and_reasoning_stay_text(run, browse, sd, judge, tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": f"{HOSTILE} $\\x$", "category": HOSTILE}))
    judge.usual = f"{HOSTILE} Score: 3"
    page = browse(run("-m", *sd, *judge, "dataset=prompts", "dataset.root=p.jsonl", "schedule.lam=1,1.2").folder)
    page.locator("summary").first.click()
    assert HOSTILE in page.inner_text("h3") and HOSTILE in page.inner_text("details")
    assert page.locator(".pictures img").count() == 2
