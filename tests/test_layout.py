"""docs/code.md is true."""

import ast
import graphlib
import re

from conftest import ROOT

PACKAGE = ROOT / "noiseknob"
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            yield from (name for name in names if name in FILES)


def test_no_import_runs_in_a_circle():
    graphlib.TopologicalSorter({name: set(imports(path)) for name, path in FILES.items()}).prepare()


def test_imports_run_down_the_map():
    folders = re.findall(r"^\| `(\w+)/`", (ROOT / "docs/code.md").read_text(), re.MULTILINE)
    assert set(folders) == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    rank = {folder: number for number, folder in enumerate(folders)}
    upward = [
        (name, imported)
        for name, path in FILES.items()
        for imported in imports(path)
        if rank.get(imported.split(".")[1], len(rank)) < rank.get(name.split(".")[1], -1)
    ]
    assert upward == []
