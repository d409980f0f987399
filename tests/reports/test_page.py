"""A reader's jobs, done on report.html in Chromium."""

import io
import json
import re
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import ROOT
from PIL import Image
from samples import write_folder

from noiseknob.datasets.images import read_ids

pytestmark = pytest.mark.slow
HOSTILE = "<script>document.title='owned'</script><img src=x>"
STANDINS = ["--config-dir", Path(__file__).with_name("standins")]
BLOTS = [*STANDINS, "model=blots", "evaluator=redness", "dataset=prompts", "dataset.root=p.jsonl"]
PHONE, LAPTOP = {"width": 390, "height": 800}, {"width": 1280, "height": 800}
RED, YELLOW, BLACK, WHITE = (210, 0, 0), (255, 225, 0), (20, 20, 20), (255, 255, 255)
OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def browse(browser):
    """Opens a folder's page. It may log nothing, fetch nothing, and be no wider than the screen."""
    page, trouble = browser.new_page(viewport=PHONE), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on(
        "request", lambda r: r.url.startswith(("data:", "blob:")) or r.is_navigation_request() or trouble.append(r.url)
    )

    def open_report(folder, screen=PHONE):
        page.set_viewport_size(screen)
        page.goto((Path(folder).absolute() / "report.html").as_uri())
        page.wait_for_selector("body[data-plotted]")
        if page.locator("#photos").count():
            page.wait_for_selector("body[data-shown]")
        return page

    yield open_report
    assert not trouble
    assert "owned" not in page.title()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0 || !image.complete)")
    page.close()


def shown_after(page, action, *arguments, **options):
    page.evaluate("delete document.body.dataset.shown")
    action(*arguments, **options)
    page.wait_for_selector("body[data-shown]")


def choose(page, control, label):
    shown_after(page, page.select_option, control, label=label)


def canvas(page, name):
    script = "(c) => [c.height, c.width, [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data].join()]"
    rows, cols, pixels = page.eval_on_selector(f"#{name}", script)
    return np.array(pixels.split(","), int).reshape(rows, cols, 4)[..., :3]


def share_of(pixels, colour):
    return (np.abs(pixels - colour).max(-1) <= 28).mean()


def downloaded(page, locator):
    with page.expect_download() as download:
        locator.click()
    return Path(download.value.path()).read_bytes()


def headings(page):
    return page.locator("#strips h3").all_text_contents()


def write_prompts(prompts):
    Path("p.jsonl").write_text("\n".join(json.dumps({"prompt": text, "category": kind}) for text, kind in prompts))


def pq_of(result, number):
    return {r["id"]: 100 * r["iou_sum"] / (r["tp"] + r["fp"] / 2 + r["fn"] / 2) for r in result.scores(number)}


def test_input_images_come_by_gain_and_by_loss_and_the_page_says_how_many(run, browse, monkeypatch):
    monkeypatch.setattr("noiseknob.run.gallery.MAX_THUMBNAILS", 24)
    result = run("-m", "schedule.lam=1.0,1.5", "dataset.limit=40")
    before, after = pq_of(result, 0), pq_of(result, 1)
    change = {id_: after[id_] - before[id_] for id_ in before}
    page = browse(result.folder)
    assert "24 of 40 photos" in page.inner_text("#count")
    for order, sign in (("hurt", 1), ("helped", -1)):
        choose(page, "#order", f"Most {order} by lam=1.5")
        top = sorted((id_ for id_ in change if sign * change[id_] < 0), key=lambda id_: sign * change[id_])[:6]
        expected = [f"{rank}. {id_} (pq {change[id_]:+.2f})" for rank, id_ in enumerate(top, start=1)]
        assert page.locator("#photo option").all_inner_texts()[:6] == expected
        assert all(
            f"(pq {'-' if sign > 0 else '+'}" in text for text in page.locator("#photo option").all_inner_texts()
        )
        assert page.inner_text("#value") == "lam = 1.5"
        assert page.inner_text("#outcome").startswith(f"{top[0]}: ")
        assert page.inner_text("#outcome").endswith(f"{order.title()} by lam=1.5: pq {change[top[0]]:+.2f}")
    shown_after(page, page.fill, "#search", "no such photo")
    assert "No photo" in page.inner_text("#outcome")


def test_the_slider_changes_the_prediction_and_file_names_stay_text(run, browse, tmp_path):
    root = write_folder(tmp_path / "data", 1)
    for folder in ("images", "labels"):
        name = root / folder / f"{HOSTILE}.png"
        name.parent.mkdir()
        (root / folder / "0.png").rename(name)
    page = browse(run("-m", "dataset=folder", "dataset.root=data", "schedule.apply=x0", "schedule.lam=0.7,1.0").folder)
    assert page.inner_text("#value") == "lam = 0.7"
    before = page.evaluate("document.getElementById('prediction').toDataURL()")
    shown_after(page, page.get_by_role("slider", name="lam").press, "ArrowRight")
    assert page.evaluate("document.getElementById('prediction').toDataURL()") != before
    assert page.inner_text("#value") == "lam = 1.0"
    assert "missed" in page.inner_text("#outcome")
    assert HOSTILE in page.inner_text("#photo")


def test_back_restores_the_controls_and_the_prediction(run, browse, tmp_path):
    page = browse(run("-m", "schedule.lam=1.0,1.2,1.5").folder)
    choose(page, "#order", "All, by id")
    page.press("#slider", "End")
    shown_after(page, page.select_option, "#photo", index=3)
    shown_after(page, page.press, "#slider", "ArrowLeft")

    def seen():
        values = [page.input_value(control) for control in ("#order", "#photo", "#slider")]
        return values, page.inner_text("#outcome"), page.evaluate("document.getElementById('prediction').toDataURL()")

    before = seen()
    page.get_by_role("link", name="Tables").click()
    (tmp_path / "other.html").write_text("<link rel=icon href=data:,>")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.wait_for_selector("body[data-shown]")
    assert seen() == before
    assert page.inner_text("#value") == "lam = 1.2"
    assert page.inner_text("#outcome").partition(":")[0] in page.inner_text("#photo option:checked")


def test_rivals_say_whether_lam_wins_and_stay_readable(run, browse):
    page = browse(run("experiment=rivals").folder)
    sentence = page.locator("#findings li").first.inner_text()
    assert re.fullmatch(r"At its best, lam changes pq by \S+ \(lam=.*\), which is within chance of .*\)\.", sentence)
    assert all(rival in sentence for rival in ("eps_scale=", "tsr_k=", "the threshold "))
    ranked = [row.split("\t") for row in page.locator("table").first.locator("tbody tr").all_inner_texts()]
    knobs, gains = [row[0].strip().partition("=")[0] for row in ranked], [float(row[1].split()[0]) for row in ranked]
    assert {"lam", "eps_scale", "tsr_k", "count_th"} <= set(knobs)
    assert gains == sorted(gains, reverse=True)
    assert page.locator("#ranking .bars .point").count() == len(ranked)

    measured = page.locator(".scroll").nth(1)
    measured.evaluate("(box) => box.scrollLeft = box.scrollWidth")
    names = measured.locator("td.name")
    assert len(set(names.all_inner_texts())) == 21
    assert "eps_scale=0.8" in names.all_inner_texts()
    assert 0 <= names.last.bounding_box()["x"] < 30

    choose(page, "#series", "lam")
    choose(page, "#order", "Most helped by lam=1.1")
    choose(page, "#series", "lam, apply=x0")
    assert page.inner_text("#value") == "lam = 1.1"
    assert page.input_value("#slider") == "3"  # It was the third stop.


def test_figures_answer_the_pointer_and_download_with_the_tables(run, cli, browse):
    result = run("-m", "schedule.lam=1.0,1.3")
    page, pq = browse(result.folder, LAPTOP), f"{result.column('pq')[1]:.2f}"
    page.locator("#curve_pq .point").last.hover(force=True)
    assert f"pq {pq}" in page.locator("#curve_pq .hovertext").text_content()
    assert b"<svg" in downloaded(page, page.locator("#curve_pq").get_by_role("button", name="SVG"))
    assert downloaded(page, page.locator("#snr").get_by_role("button", name="PNG")).startswith(b"\x89PNG")
    assert pq in downloaded(page, page.locator("#tables").get_by_role("link", name="Markdown").first).decode()

    assert cli("report", result.folder, "--columns", "pq,delta_recall").status == 0
    page = browse(result.folder, LAPTOP)
    for name, form, file in (("curve_pq", "PDF", "figures/curve_pq.pdf"), ("downloads", "LaTeX", "table.tex")):
        link = page.locator(f"#{name}").get_by_role("link", name=form)
        assert downloaded(page, link) == (result.folder / file).read_bytes()
    assert r"$\lambda$ & PQ & $\Delta$ Recall \\" in (result.folder / "table.tex").read_text()


def test_the_tables_for_a_paper_compile(run, cli, browse, tmp_path):
    names = ["a_b%c$d&e#f^g~h", "x\\input{y} <|> -1"]
    for name in names:
        write_folder(tmp_path / name, 2)
    roots = ",".join(f"'{name}'" for name in names)
    result = run("-m", "dataset=folder", f"dataset.root={roots}", "schedule.lam=1.0,1.3")
    assert cli("report", result.folder).status == 0
    page = browse(result.folder)
    tables = [downloaded(page, link).decode() for link in page.get_by_role("link", name="LaTeX").all()]
    assert len(tables) == 3
    assert "/" not in tables[0].partition("midrule")[2]
    assert tables[0] == (result.folder / "table.tex").read_text()
    body = "\n\n".join(tables)
    Path("paper.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout

    result = run("-m", "schedule.lam=1.0,1.3", "dataset.haze=0,0.1")
    cli("report", result.folder)
    table = (result.folder / "table.tex").read_text()
    assert r"$\lambda$ & Haze $\beta$ & PQ & 95\% CI & $\Delta$ PQ & Precision & Recall \\" in table
    Path("paper.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\\noindent\n{table}\\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, check=True)
    assert "Overfull" not in done.stdout


def test_the_header_names_the_command_the_settings_and_the_baseline(run, cli, browse):
    fixed = ["dataset.haze=0.1", "schedule.apply=x0", "evaluator.count_th=40"]
    result = run("-m", "schedule.lam=1.0,1.1,1.2", *fixed)
    page = browse(result.folder)
    assert set(fixed) <= set(page.inner_text("#settings").split())
    assert page.inner_text("#baseline") == "lam=1.0"
    assert re.match("noiseknob run .*schedule.lam=1.0,1.1,1.2 dataset.haze=0.1", page.inner_text(".command"))
    cli("report", result.folder, "--baseline", "schedule.lam=1.1")
    page = browse(result.folder)
    assert page.inner_text("#baseline") == "lam=1.1"
    assert "Against lam=1.1, " in page.inner_text("#count")


@pytest.mark.parametrize("key", ["evaluator.count_th", "sampler.steps"])
def test_any_key_swept_alone_is_on_the_axis_and_the_slider(run, browse, key):
    result = run("-m", f"{key}=9,2,5")
    page, pq = browse(result.folder), result.column("pq")
    assert page.text_content("#curve_pq .xtitle") == key
    drawn = page.eval_on_selector("#curve_pq .chart", "(chart) => [chart.data.at(-1).x, chart.data.at(-1).y]")
    assert drawn == [[2, 5, 9], [pq[1], pq[2], pq[0]]]
    page.get_by_role("slider", name=key).press("Home")
    assert page.inner_text("#value") == f"{key} = 2"


def test_errors_are_compared_within_one_level_of_haze(run, browse):
    page = browse(run("experiment=table3", "model=mini", "dataset=scenes", "dataset.limit=2", "sampler.steps=2").folder)
    for name, haze in (("errors_by_size", 0.0), ("errors_by_size_last", 0.15)):
        assert f"at dataset.haze={haze}:" in page.inner_text(f"#{name} figcaption")
        assert page.locator(f"#{name} .legendtext").all_text_contents() == ["lam=1.0", "lam=1.5"]
    choose(page, "#series", "dataset.haze, lam=1.0")
    clear = page.get_attribute("#picture", "src")
    shown_after(page, page.press, "#slider", "Home")
    assert page.get_attribute("#picture", "src") != clear


def test_the_shown_seed_is_named_and_an_ensemble_shows_its_votes(run, browse):
    page = browse(run("-m", "sampler.seed=7,3", "schedule.lam=1.0,1.3", "sampler.ensemble=3", "dataset.limit=2").folder)
    assert "Seed 3 is shown, the first of 2" in page.inner_text("#count")
    page.evaluate("""() => {
        window.written = [];
        const { fillText } = CanvasRenderingContext2D.prototype;
        CanvasRenderingContext2D.prototype.fillText = function (...all) {
            written.push(all[0]);
            fillText.apply(this, all);
        };
    }""")
    shown_after(page, page.click, "#next")
    assert "100%" in (written := set(page.evaluate("written")))
    assert written <= {"100%", "67%", ""}
    assert "share of the votes" in page.inner_text("#panels")


def test_coco_images_show_false_and_missed_segments_and_spare_crowds(run, browse, reference):
    root = reference / "coco_val_subset"
    result = run("-m", *STANDINS, "model=cheat", "dataset=coco", f"dataset.root={root}", "schedule.lam=1.0,1.3")
    page, annotations = browse(result.folder), json.loads((root / "annotations/panoptic_val2017.json").read_text())
    shown_after(page, page.fill, "#search", "142238")
    number, scores = next((n, row) for n, row in enumerate(result.scores(1)) if "142238" in row["id"])
    assert f"{scores['tp']} matched, {scores['fp']} false, {scores['fn']} missed" in page.inner_text("#outcome")

    def resized(ids, like):
        return np.asarray(Image.fromarray(ids.astype(np.int32)).resize(like.shape[1::-1], Image.Resampling.NEAREST))

    details = json.loads((result.point(1) / "details.jsonl").read_text().splitlines()[number])
    segments = next(entry["segments_info"] for entry in annotations["annotations"] if entry["image_id"] == 142238)
    crowds, truth = [segment["id"] for segment in segments if segment["iscrowd"]], canvas(page, "truth")
    true_ids = resized(read_ids(root / "annotations/panoptic_val2017/000000142238.png"), truth)
    assert crowds
    assert details["missed"]
    assert share_of(truth[np.isin(true_ids, crowds)], YELLOW) < 0.02
    # Both tones of a mark are there, whatever the segment's own colour.
    assert min(share_of(truth[np.isin(true_ids, details["missed"])], tone) for tone in (YELLOW, BLACK)) > 0.2
    prediction = canvas(page, "prediction")
    with zipfile.ZipFile(result.point(1) / "predictions.zip") as archive:
        ids = resized(np.asarray(Image.open(archive.open(scores["file"]))), prediction)
    assert min(share_of(prediction[np.isin(ids, details["false"])], tone) for tone in (RED, WHITE)) > 0.2


def test_every_prompt_is_found_by_search_and_category(run, browse):
    prompts = [(f"prompt {n:03d} {'unscored' * (n == 0)}".strip(), f"kind {n % 11}") for n in range(200)]
    write_prompts(prompts)
    result = run("-m", *BLOTS, "schedule.lam=1.0,1.2", "dataset.limit=null", "runtime.batch_size=100")
    page = browse(result.folder)
    assert "all 200 prompts" in page.inner_text("#pictures-count")
    for order, sign in (("helped", 1), ("hurt", -1)):  # Lower is better.
        page.select_option("#pictures-order", label=f"Most {order} by lam=1.2")
        changes = [sign * float(re.search(r"redness (\S+)\)", text)[1]) for text in headings(page)]
        assert changes == sorted(changes)
        assert changes[0] < changes[-1] <= 0
    page.fill("#pictures-search", "unscored")
    assert headings(page) == ["prompt 000 unscored (no score to compare)"]
    page.fill("#pictures-search", "")
    page.select_option("#pictures-order", label="All, by id")
    assert page.locator("#strips img").count() == 400
    page.fill("#pictures-search", "PROMPT 137")
    assert "prompt 137" in page.inner_text("#strips")
    assert page.locator("#strips h3").count() == 1
    page.fill("#pictures-search", "")
    page.select_option("#pictures-category", "kind 10")
    assert page.locator("#strips h3").count() == sum(kind == "kind 10" for _, kind in prompts)


def test_prompts_and_reasoning_stay_text_and_keep_their_lines(run, browse, sd, judge):
    write_prompts([(f"{HOSTILE} $\\x$", HOSTILE)])
    judge.usual = f"{HOSTILE}\nA second line.\nScore: 3"
    page = browse(run("-m", *sd, *judge, "dataset=prompts", "dataset.root=p.jsonl", "schedule.lam=1,1.2").folder)
    page.locator("summary").first.click()
    assert HOSTILE in page.inner_text("h3")
    assert f"{HOSTILE}\nA second line.\n" in page.inner_text("details")
    assert page.locator(".pictures img").count() == 2
    assert page.locator(".reasoning p").first.bounding_box()["width"] > 0.85 * PHONE["width"]
    score = page.locator("table").first.get_by_role("button", name="overall").first.bounding_box()
    assert score["x"] + score["width"] < 0.6 * PHONE["width"]
    assert "with the judge mock-judge" in page.locator("h2").first.inner_text()


def test_blanked_images_are_named_and_have_no_change(run, browse, prompts, judge, tmp_path):
    from tiny_sd import save_pipeline

    model = save_pipeline(tmp_path / "sd", flag_above=-2)
    page = browse(run("-m", *model, *prompts, *judge, "model.safety_checker=false,true").folder)
    assert page.locator(".blanked").all_inner_texts() == ["Blanked by the safety checker"] * 2
    assert page.locator("#strips img").count() == 2
    page.select_option("#pictures-order", index=0)
    assert "helped 0 prompts and hurt 0" in page.inner_text("#pictures-count")


def test_a_label_stays_text_in_a_chart_and_no_other_script_runs(run, browse, tmp_path):
    name = "<b>bold<br><a href=x>&amp;"
    for root in (name, "plain"):
        write_folder(tmp_path / root, 2)
    folder = run("-m", "dataset=folder", f"dataset.root='{name}',plain", "schedule.lam=1.0,1.3").folder
    page = browse(folder)
    assert any(name in text for text in page.locator("#curve_pq .legendtext").all_text_contents())

    other = page.context.browser.new_page()
    html = (folder / "report.html").read_text()
    (folder / "edited.html").write_text(html.replace("<body>", "<body><script>document.title='owned'</script>", 1))
    other.goto((folder / "edited.html").as_uri())
    assert "owned" not in other.title()
    other.close()


@pytest.mark.parametrize(("name", "shows"), [("photos", "#truth"), ("pictures", "#strips img"), ("plugin", "#plots")])
def test_folders_of_the_first_release_open(cli, browse, tmp_path, name, shows):
    with tarfile.open(ROOT / "tests/fixtures/release-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert cli("report", f"sweeps/{name}").status == 0
    assert browse(f"sweeps/{name}").locator(shows).first.is_visible()


CROSSED_LABELS = """(figure) => {
    const boxes = [...figure.querySelectorAll(".annotation-text")].map((text) => text.getBoundingClientRect());
    const inside = (box, x, y) => box.left < x && x < box.right && box.top < y && y < box.bottom;
    const crossed = boxes.filter((box) => boxes.some((other) => other !== box && other.left < box.right
        && box.left < other.right && other.top < box.bottom && box.top < other.bottom));
    for (const line of figure.querySelectorAll(".scatterlayer .js-line, .annotation-arrow-g path")) {
        for (let along = 0; along < line.getTotalLength(); along++) {
            const { x, y } = line.getPointAtLength(along).matrixTransform(line.getScreenCTM());
            crossed.push(...boxes.filter((box) => inside(box, x, y)));
        }
    }
    return new Set(crossed).size;
}"""


@pytest.mark.parametrize("experiment", ["table3", "rivals"])
def test_precision_against_recall_labels_the_best_points_and_no_line_crosses_a_label(run, browse, experiment):
    result = run(f"experiment={experiment}", "model=mini", "dataset=scenes", "dataset.limit=12")
    by_haze = {}
    for row in sorted(result.rows, key=lambda row: float(row["pq"])):
        by_haze[row.get("dataset.haze")] = row
    for screen in (LAPTOP, {"width": 800, "height": 800}, PHONE):
        page = browse(result.folder, screen)
        labels = page.eval_on_selector("#precision_recall .chart", "(chart) => chart.layout.annotations")
        best = [(label["x"], label["y"]) for label in labels if re.search("best|top pq", label["text"])]
        assert sorted(best) == sorted((float(row["recall"]), float(row["precision"])) for row in by_haze.values())
        assert len(labels) >= (12 if screen is LAPTOP else 6)
        assert page.eval_on_selector("#precision_recall", CROSSED_LABELS) == 0
    if experiment == "table3":
        traces = page.eval_on_selector("#precision_recall .chart", "(chart) => chart.data")
        colours = {trace["name"]: trace["line"]["color"] for trace in traces}
        for haze in by_haze:
            assert colours[f"dataset.haze={haze}, stricter mask_th"] == colours[f"lam, dataset.haze={haze}"]
        assert len(set(colours.values())) == 4


def write_scores(result, point, change):
    rows = [row | change(number, row) for number, row in enumerate(result.scores(point))]
    (result.point(point) / "scores.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_categories_have_sortable_gains_and_prompts_an_order_by_any_metric(run, cli, browse, judge):
    write_prompts([(f"prompt {n:02d}", f"kind {n // 12}") for n in range(72)])
    result = run("-m", *BLOTS, *judge, "schedule.lam=1.0,1.2", "dataset.limit=null", "runtime.batch_size=100")
    noise = np.random.default_rng(0).normal(size=(6, 12))
    noise = (noise - noise.mean(1, keepdims=True)) / noise.std(1, keepdims=True)
    gains = (noise + np.array([0.1, 0.75, 3, 0.2, -0.1, 0.3])[:, None]).ravel()
    write_scores(result, 0, lambda n, row: {"overall": 9, "alignment": 3})
    write_scores(result, 1, lambda n, row: {"overall": 9 + gains[n], "alignment": 3 + (n == 17) - (n == 30) / 2})
    assert cli("report", result.folder).status == 0
    page = browse(result.folder, LAPTOP)
    table = page.get_by_role("region", name="By category: the difference")
    table.get_by_role("button", name="delta overall").click()
    rows = [text.strip().split("\t") for text in table.locator("tbody tr").all_inner_texts()]
    assert [row[0] for row in rows] == [f"kind {n}" for n in (2, 1, 5, 3, 0, 4)]
    assert re.fullmatch(r"\+0.75 \[\+\S+ \S+\]", rows[1][3])  # Its own interval excludes 0.
    assert [row[2] for row in rows] == ["overall better", *["none"] * 5]
    table.get_by_role("button", name="delta overall").press("Enter")
    assert "kind 4" in table.locator("tbody tr").first.inner_text()

    page.select_option("#pictures-metric", "alignment")
    assert headings(page) == ["1. prompt 17 (alignment +1.00)"]
    page.select_option("#pictures-order", label="Most hurt by lam=1.2")
    assert headings(page) == ["1. prompt 30 (alignment -0.50)"]


def test_depth_has_colour_bars_with_units_and_the_change_in_error(run, browse, documented_plugins):
    plugin = ["--config-dir", "mine", "model=depth", "dataset=ramps", "evaluator=depth"]
    page = browse(run("-m", *plugin, "schedule.lam=1.0,1.5").folder, LAPTOP)
    figures = {
        name: page.locator("#panels figure", has=page.locator(f"#{name}")) for name in ("prediction", "error", "change")
    }
    ends = [figure.locator(".bar span").last.inner_text() for figure in figures.values()]
    assert re.fullmatch(r"[\d.]+ m", ends[0])
    assert ends[1:] == ["25 %", "10 % points"]
    assert "At lam=1.5, as a share of the true depth" in figures["error"].inner_text()
    assert "The error minus that at lam=1.0" in figures["change"].inner_text()
    assert "Hurt by lam=1.5" in page.inner_text("#outcome")
    red, _, blue = np.asarray(Image.open(io.BytesIO(page.locator("#change").screenshot())).convert("RGB")).mean((0, 1))
    assert red > blue


def figure_of(page, section):
    """The texts and the number of images of the figure that the page builds."""
    svg = ElementTree.fromstring(downloaded(page, page.locator(section).get_by_role("button", name="SVG")))
    return " ".join(text.text.strip() for text in svg.iterfind("{*}text")), len(svg.findall("{*}image"))


def test_the_figure_for_a_paper_has_the_chosen_photos_and_points(run, cli, browse):
    result = run("-m", "schedule.lam=1.5,0.8,1.0", "dataset.limit=12")
    cli("report", result.folder)
    page, chosen = browse(result.folder, LAPTOP), []
    for order in ("helped", "hurt"):
        choose(page, "#order", f"Most {order} by lam=1.5")
        page.check("#include")
        chosen.append(page.input_value("#photo"))
    page.locator("#points").get_by_label("lam=0.8").uncheck()
    text, images = figure_of(page, "#figure")
    rows = rf"{chosen[0]} Helped by lam=1.5: pq \+\S+ {chosen[1]} Hurt by lam=1.5: pq -\S+"
    assert re.fullmatch(f"Input lam=1.0 lam=1.5 Ground truth {rows}", text)
    assert images == 2 * 4
    png = Image.open(io.BytesIO(downloaded(page, page.locator("#figure").get_by_role("button", name="PNG"))))
    assert png.width > 2000
    assert np.asarray(png.convert("RGB"))[-200:, -200:].std() > 20
    link = page.locator("#figure").get_by_role("link", name="masks_by_haze.pdf").get_attribute("href")
    assert (result.folder / link).exists()


def test_prompts_are_ranked_as_prompts_and_shown_with_their_images(run, browse):
    write_prompts([(f"prompt {n}", "") for n in range(8)])
    result = run("-m", *BLOTS, "schedule.lam=1.3,1.0", "dataset.limit=null", "dataset.images_per_prompt=5")
    means = [np.reshape([row["redness"] for row in result.scores(n)], (8, 5)).mean(1) for n in (0, 1)]
    changes, page = means[0] - means[1], browse(result.folder)
    assert "all 8 prompts" in page.inner_text("#pictures-count")
    for order, sign in (("hurt", -1), ("helped", 1)):
        page.select_option("#pictures-order", label=f"Most {order} by lam=1.3")
        ranked = [n for n in np.argsort(sign * changes) if sign * changes[n] < 0]
        assert headings(page) == [f"{rank}. prompt {n} (redness {changes[n]:+.3f})" for rank, n in enumerate(ranked, 1)]
    assert page.locator("article").first.locator("img").count() == 10
    page.locator("article").first.get_by_label("Add to figure").check()
    best = changes.argmin()
    expected = f"lam=1.0 lam=1.3 prompt {best} Helped by lam=1.3: redness {changes[best]:+.3f}"
    assert figure_of(page, "#pictures-figure") == (expected, 10)
    assert page.get_by_role("link", name="grid.png").is_visible()


def test_tune_and_budget_open_on_the_winner_beside_the_baseline(run, cli, browse):
    def opening(folder):
        page = browse(folder)
        titles = page.locator("#panels figcaption b").all_inner_texts()
        return page.inner_text("#order option:checked"), titles[0], titles[1]

    def settings(name):
        return set(name.removeprefix("At ").rstrip(".:").split())

    search = ["schedule.lam=1.3", "sampler.steps=4", "sampler.ensemble=1,7", "dataset.limit=24"]
    order, before, after = opening(run(*search, command="tune").folder)
    assert order == f"Most helped by {after.removeprefix('At ')[:-1]}"
    assert "sampler.ensemble=1" in settings(before)
    assert "sampler.ensemble=7" in settings(after)

    sweeps = '++experiment.sweeps=[["sampler.steps=2,5,25"],["sampler.steps=5","sampler.ensemble=5"]]'
    cli("run", "experiment=budget", sweeps, "dataset.limit=12", "logger=none", "paths.out=budget")
    order, before, after = opening("budget")
    assert settings(before) == {"sampler.steps=25", "sampler.ensemble=1"}
    assert settings(after) == {"sampler.steps=5", "sampler.ensemble=5"}
    assert order == "Most helped by sampler.steps=5 sampler.ensemble=5"


def in_sight(page, selector):
    return -1 <= page.locator(selector).bounding_box()["y"] < page.viewport_size["height"] - 100


def follow(page, address):
    page.goto("about:blank")
    page.goto(address)
    page.wait_for_selector("body[data-plotted]")


def test_a_link_opens_at_its_photo_also_after_the_sweep_has_grown(run, browse, tmp_path):
    root, settings = write_folder(tmp_path / "data", 6), ["-m", "dataset=folder", "dataset.root=data", "paths.out=out"]
    for folder in ("images", "labels"):
        (root / folder / "0.png").rename(f"{folder}.png")
    run(*settings, "schedule.lam=1.0,1.3")
    page = browse("out", LAPTOP)
    choose(page, "#order", "All, by id")
    choose(page, "#photo", "3.png")
    address, outcome = page.url, page.inner_text("#outcome")
    assert page.evaluate("document.getElementById('link').href") == address
    for folder in ("images", "labels"):
        Path(f"{folder}.png").rename(root / folder / "0.png")
    run(*settings, "schedule.lam=0.9,1.0,1.3")
    follow(page, address)
    assert (page.input_value("#photo"), page.inner_text("#outcome")) == ("3.png", outcome)
    assert in_sight(page, "#photo")
    follow(page, address.replace("3.png", "9.png"))
    assert "The link is to 9.png, which this page does not hold" in page.inner_text("#count")


def test_search_takes_whole_words_and_no_accents_and_a_link_opens_at_its_prompt(run, browse):
    cars = [f"A {colour} coloured car." for colour in ("red", "blue", "black")]
    write_prompts([(text, "") for text in [*cars, "A red coloured carrot.", "A café", "一只红色的猫", *"defghijk"]])
    page = browse(run("-m", *BLOTS, "schedule.lam=1.0,1.3", "dataset.limit=null").folder)
    found = {"a red coloured car": cars[:1], "car blue": cars[1:2], "cafe": ["A café"], "红色": ["一只红色的猫"]}
    for query, titles in found.items():
        page.fill("#pictures-search", query)
        assert [re.sub(r"^\d+\. | \(.*", "", text) for text in headings(page)] == titles
    page.fill("#pictures-search", "")
    page.select_option("#pictures-order", label="All, by id")
    follow(page, page.locator("article").nth(8).get_by_role("link").evaluate("(link) => link.href"))
    assert page.inner_text("#linked h3") == headings(page)[8]
    assert in_sight(page, "#linked")


def test_the_navigation_moves_the_focus_and_an_empty_size_class_is_named(run, browse):
    page = browse(run("-m", "schedule.lam=1.0,1.3", "evaluator.count_th=200", "dataset.limit=1").folder)
    page.get_by_role("link", name="Input images").press("Enter")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('section').id") == "photos"
    bars = page.eval_on_selector("#errors_by_size .chart", "(chart) => chart.data[0]")
    assert dict(zip(bars["x"], bars["y"], strict=True))["small<br>false<br>(none)"] is None
    assert "There is no interval for pq" in page.inner_text("#findings")
