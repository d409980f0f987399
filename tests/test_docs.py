import re
from pathlib import Path

import yaml
from conftest import ROOT


def test_the_depth_example_runs_and_the_lowest_error_is_best(cli, documented_plugins):
    result = cli(*documented_plugins[0], "paths.out=out")
    result.folder = Path("out")
    assert result.status == 0
    assert "W&B failed" not in result.err
    errors = dict(zip(result.column("schedule.lam"), result.column("abs_rel"), strict=True))
    (best,) = [line.split()[0] for line in result.out.splitlines() if "* best" in line]
    assert float(best) == min(errors, key=errors.get) != max(errors, key=errors.get)


def test_every_config_key_and_choice_is_in_the_reference():
    page = (ROOT / "docs/config.md").read_text()
    main = yaml.safe_load((ROOT / "configs/config.yaml").read_text())
    words = [key for group in ("sampler", "runtime", "paths") for key in main[group]]
    for path in ROOT.glob("configs/*/*.yaml"):
        words += [path.stem, *(yaml.safe_load(path.read_text()).keys() - {"defaults", "_target_"})]
    assert [word for word in words if not re.search(rf"`([\w.]+[.=])?{word}`", page)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            assert not anchor or anchor in anchors(target), (page, name, anchor)


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if page.name not in (ROOT / "README.md").read_text()] == []
