"""Each limit on data is checked before what it limits is built."""

import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

# Runs `noiseknob run`'s choice and reading of items with 300 MB more than the imports take.
CAPPED = """
import json, resource, sys
from noiseknob.datasets import depth, folder, prompts
from noiseknob.datasets.selection import Dataset, Items, Selection
from noiseknob.errors import UserError
from noiseknob.plugins.build import build
import pycocotools.mask

with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for target, settings, limit in json.loads(sys.argv[1]):
    try:
        dataset = Dataset(build("dataset", {"_target_": f"noiseknob.datasets.{target}", **settings}))
        items = Items(dataset, Selection(limit))
        dataset.input(items.ids[0]), dataset.truth(items.ids[0])
        print(len(items.ids), "items")
    except UserError as error:
        print(error)
"""


def photo(path, side=8):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8)).save(path)
    header, content = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), path.read_bytes()
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not cap memory")
@pytest.mark.slow
def test_input_beyond_a_limit_is_refused_in_little_memory(tmp_path):
    (tmp_path / "many.txt").write_text("\n".join(f"{'a long prompt ' * 30}{number}" for number in range(100_000)))
    (tmp_path / "long.txt").write_text("ab " * 8_000_000)
    (tmp_path / "long.csv").write_text("Prompt\n" + "ab " * 1_000_000)
    for name in ("large.txt", "large/annotations.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("wb") as file:
            file.truncate(2**30 + 1)
    photo(tmp_path / "photo/0.png", 12_000)
    for root in ("label", "json", "depth"):
        photo(tmp_path / root / "images/0.png")
    photo(tmp_path / "label/labels/0.png", 60_000)
    image = {"id": 0, "file_name": "0.png", "height": 60_000, "width": 60_000}
    shape = {"image_id": 0, "category_id": 0, "segmentation": [[0, 0, 5, 0, 5, 5]]}
    (tmp_path / "json/annotations.json").write_text(json.dumps({"images": [image], "annotations": [shape]}))
    (tmp_path / "depth/depth").mkdir()
    np.lib.format.open_memmap(tmp_path / "depth/depth/0.npy", "w+", np.float32, (12_000, 12_000))

    many = {"root": "many.txt", "images_per_prompt": 1000}
    cases = [
        (["prompts.Prompts", many, None], "limit of 1,000,000 items; set dataset.limit"),
        (["prompts.Prompts", many, 10], "10 items"),
        (["prompts.Prompts", many | {"images_per_prompt": 10**9}, 10], "between 1 and 1000"),
        *((["prompts.Prompts", {"root": name}, 1], "10,000 characters") for name in ("long.txt", "long.csv")),
        (["prompts.Prompts", {"root": "large.txt"}, 1], "1 GiB"),
        (["folder.folder", {"root": "large"}, 1], "1 GiB"),
        *((["folder.folder", {"root": name}, 1], "80,000,000 pixels") for name in ("photo", "label", "json")),
        (["depth.depth_folder", {"root": "depth"}, 1], "80,000,000 pixels"),
    ]
    command = [sys.executable, "-c", CAPPED, json.dumps([case for case, _ in cases])]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for line, (_, words) in zip(result.stdout.splitlines(), cases, strict=True):
        assert words in line
