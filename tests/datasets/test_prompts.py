"""Prompt files as people and benchmarks write them."""

import json

import numpy as np
import pytest

from noiseknob.datasets.prompts import Prompts

EXPECTED = {'A "café", at night': "Places", "Two cats": "Counting"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Prompts,Category\n"A ""café"", at night",Places\nTwo cats,Counting \n'.encode()),
        (
            "a.CSV",
            'No.,Prompts,Category\r\n1,"A ""café"", at night",Places\r\n,,\r\n2,Two cats,Counting'.encode("utf-8-sig"),
        ),
        (
            "a.csv",
            'sep=;\nMy list\n\ncategory;PROMPT ;\nPlaces;"A ""café"",\nat night";\nCounting;Two cats;\n'.encode(),
        ),
        ("a.csv", 'Prompts,,\n,Prompts,Category\n0,"A ""café"", at night",Places\n1,Two cats,Counting\n'.encode()),
        ("a.tsv", 'prompt\tcategory\rA "café", at night\tPlaces\rTwo cats\tCounting\r'.encode("utf-16")),
        ("a.jsonl", "\r\n\r\n".join(json.dumps({"Prompt": p, "category": c}) for p, c in EXPECTED.items()).encode()),
        ("a.txt", ' A "cafe\u0301", at night\r\n\r\nTwo cats\r\n'.encode("utf-8-sig")),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert Prompts(tmp_path / name).categories == (dict.fromkeys(EXPECTED, "") if name == "a.txt" else EXPECTED)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"a cat,Animals\na sign,Text\na dog,Animals\n", ["headed Prompts"]),
        ("a.csv", b"Prompts,Category\na cat, sitting,Animals\n", ["line 2", "quotes"]),
        ("a.csv", b'Prompts\n"a cat\na dog\n', ["quotes"]),
        ("a.txt", b"a cat\ncaf\xe9\n", ["line 2", "UTF-8"]),
        ("a.txt", b"\n", ["empty"]),
        ("a.txt", b"a" * 20_000, ["limit"]),
        ("a.jsonl", b'{"title": "a cat"}', ["line 1", "prompt"]),
        ("a.jsonl", b'{"prompt": "a cat"}\n{"prompt": " "}', ["line 2", "prompt"]),
        ("a.xlsx", b"PK", [".csv"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unclear_prompt_files_are_refused(run, sd, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    run(*sd, "dataset=prompts", f"dataset.root={name}", "evaluator=none", ok=False).refused(name, *words)


def test_drawbench_has_200_prompts_in_11_categories(reference):
    categories = Prompts(reference / "drawbench/DrawBench_Prompts.csv").categories
    assert (len(categories), len(set(categories.values()))) == (200, 11)


def read(tmp_path, name, content):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('"SALE" on a van\tA\na fox\tB', {'"SALE" on a van': "A", "a fox": "B"}),
        ('"Go on\tA\na fox\tB\na nail of 2"\tC', {'"Go on': "A", "a fox": "B", 'a nail of 2"': "C"}),
        ('"never closed\tA\na fox\tB', {'"never closed': "A", "a fox": "B"}),
        ('"SALE"\tA\na van saying "go"\tB', {'"SALE"': "A", 'a van saying "go"': "B"}),
        ('"""SALE"" on a van"\tA\n"a fox, red"\tB', {'"SALE" on a van': "A", "a fox, red": "B"}),
        ('"a fox\nat night"\tA\na van\tB', {"a fox at night": "A", "a van": "B"}),
        ('"a fox\tat night"\tA\na van\tB', {"a fox at night": "A", "a van": "B"}),
        ('"a fox, red"\tA\na van\tB', {"a fox, red": "A", "a van": "B"}),
    ],
)
def test_quotes_in_a_tsv_are_text_unless_a_spreadsheet_added_them(tmp_path, rows, expected):
    assert read(tmp_path, "a.tsv", f"Prompt\tCategory\n{rows}\n").categories == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "a fox\na van\n```\n"),
        ("a.txt", "Here they are:\n```text\na fox\na van\n```\nEnjoy!"),
        ("a.csv", "```csv\nPrompt\na fox\na van\n```"),
        ("a.tsv", "Prompt\tNote\r\na fox\t\r\na van\t\r\n```\r\n"),
        ("a.jsonl", '```\n"a fox"\n"a van"\n```'),
        ("a.json", '```json\n["a fox", "a van"]\n```'),
    ],
)
def test_markdown_fences_are_no_prompts(tmp_path, name, content):
    prompts = read(tmp_path, name, content)
    assert list(prompts.categories) == ["a fox", "a van"]
    assert "Markdown" in prompts.notes[0]


def test_a_fence_inside_a_cell_is_text(tmp_path):
    prompts = read(tmp_path, "a.csv", 'Prompt\n"a screen with\n```\nls\n```\non it"\na van')
    assert list(prompts.categories) == ["a screen with ``` ls ``` on it", "a van"]


@pytest.mark.parametrize(
    ("content", "categories"),
    [
        (["a fox", "a van"], ["", ""]),
        ([{"id": "x", "caption": "a fox", "coco_val_id": 3}, {"id": "y", "caption": "a van"}], ["", ""]),
        ({"images": [{"id": 1}], "annotations": [{"caption": "a fox\n"}, {"caption": " a van"}]}, ["", ""]),
        ({"prompts": [{"prompt": "a fox", "tag": "A"}, {"text": "a van", "category": "B", "tag": "x"}]}, ["A", "B"]),
        ({"f0": {"prompt": "a fox", "category": "A"}, "f1": {"prompt": "a van", "category": 2}}, ["A", "2"]),
    ],
)
def test_json_lists_and_captions(tmp_path, content, categories):
    assert read(tmp_path, "a.json", content).categories == dict(zip(["a fox", "a van"], categories, strict=True))


def test_repeats_count_once_and_tags_are_categories(run, sd, tmp_path, no_page):
    lines = [{"tag": "position", "include": [], "prompt": text} for text in ("a fox", "a van", "a  fox")]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = run(*sd, "dataset=prompts", "dataset.root=a.jsonl", "evaluator=none")
    assert [(row["id"], row["category"]) for row in result.scores()] == [
        ("a fox #000", "position"),
        ("a van #000", "position"),
    ]
    assert "repeats of an earlier prompt: 1 of 3" in result.out


def test_a_folder_has_a_prompt_in_each_file(tmp_path):
    (tmp_path / "p/vehicles").mkdir(parents=True)
    for name, text in {"1": "a fox\n", "2": "a long\r\nroad", "vehicles/3": "a van", "README": "Prompts"}.items():
        (tmp_path / f"p/{name}.txt").write_text(text)
    (tmp_path / "p/._1.txt").write_bytes(b"\xff\x00")
    assert Prompts(tmp_path / "p").categories == {"a fox": "", "a long road": "", "a van": "vehicles"}


@pytest.mark.parametrize(
    ("files", "root", "words"),
    [
        ({"p/a.txt": "a\nb", "p/b.txt": "c\nd"}, "p", ["several lines", "a.txt"]),
        ({"p/a.png": ""}, "p", ["empty"]),
        ({"a.tsv": 'Prompt\n"a\nb\nc"\n'}, "a.tsv", ["lines 2 to 4", "quotes"]),
        ({"a.tsv": 'Prompt\tTag\n"a ""b"" c\tA\n'}, "a.tsv", ["quotes"]),
        ({"a.json": '{"prompt": "a"}\n{"prompt": "b"}'}, "a.json", [".jsonl"]),
        ({"a.json": '[{"prompt": "a"}, {"name": "b"}]'}, "a.json", ["entry 2"]),
        ({"a.json": '{"size": 3}'}, "a.json", ["list"]),
    ],
)
def test_prompts_that_could_mean_two_things_are_refused(run, sd, tmp_path, files, root, words):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    run(*sd, "dataset=prompts", f"dataset.root={root}", "evaluator=none", ok=False).refused(root, *words)


def test_the_first_ids_are_those_of_the_sorted_list(tmp_path):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(["a", " #", "0", "001", " !"], rng.integers(1, 5))) for _ in range(80)]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    for images in (1, 3, 12):
        prompts = Prompts(tmp_path / "a.txt", images)
        assert all(prompts.first_ids(limit) == sorted(prompts.ids())[:limit] for limit in (1, 7, 100, 10_000))
