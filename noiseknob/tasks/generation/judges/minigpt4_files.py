"""Finds and downloads the parts of MiniGPT-4. It does not import torch."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from noiseknob.datasets.downloads import Download, fetch
from noiseknob.errors import UserError
from noiseknob.files import digest_path, home, read_json
from noiseknob.hub import HubFiles, component_digest, local_folder, weight_count, weight_files

DEFAULT = "minigpt4-13b"
ENCODER_PREFIXES = ("vision_model.", "qformer.", "query_tokens")  # The rest of BLIP-2 is its language model.
_INDEX = "model.safetensors.index.json"
_BLIP2 = HubFiles("evaluator.judge", "minigpt4", "Salesforce/blip2-flan-t5-xxl", ("config.json", _INDEX), ())
_VICUNA = HubFiles("evaluator.judge", "minigpt4", "Vision-CAIR/vicuna", ("*.json", "*.bin", "tokenizer.model"), ())
# For each size: the Hub id of Vicuna v0, and the Google Drive id of the projection.
_SIZES = {
    "minigpt4-13b": ("Vision-CAIR/vicuna", "1a4zLvaiDBr-36pasffmgpvH5P7CKmpze"),
    "minigpt4-7b": ("Vision-CAIR/vicuna-7b", "1RY9jV0dyqLX-o38LrumkKRh6Jtaop58R"),
}


def _shards(index: Path, prefixes: tuple[str, ...] = ("",)) -> list[str]:
    """Return the files that an index names for the tensors with these prefixes."""
    return sorted({file for name, file in read_json(index)["weight_map"].items() if name.startswith(prefixes)})


@dataclass(frozen=True)
class MiniGPT4Files:
    """The folders of BLIP-2 and Vicuna, and the file of the projection between them."""

    blip2: Path
    vicuna: Path
    projection: Path

    @cached_property
    def encoder_shards(self) -> list[Path]:
        """The files that hold BLIP-2's ViT and Q-Former."""
        index = self.blip2 / _INDEX
        return [
            self.blip2 / name
            for name in (_shards(index, ENCODER_PREFIXES) if index.exists() else ["model.safetensors"])
        ]

    def missing_file(self) -> Path | None:
        """Return the first file that is needed and is not there."""
        indices = sorted(self.vicuna.glob("*.index.json"))
        vicuna = [self.vicuna / name for name in _shards(indices[0])] if indices else weight_files(self.vicuna)
        needed = [self.blip2 / "config.json", *self.encoder_shards, self.projection]
        needed += [
            self.vicuna / "config.json",
            self.vicuna / "tokenizer.model",
            *(vicuna or [self.vicuna / "pytorch_model.bin"]),
        ]
        return next((path for path in needed if not path.is_file()), None)

    def fingerprint(self) -> Any:
        files = [self.blip2 / "config.json", *self.encoder_shards, self.projection, self.vicuna / "tokenizer.model"]
        return [component_digest(self.vicuna), *map(digest_path, files)]

    def weight_count(self) -> int:
        """Return about how many weights it loads. Vicuna's files hold two bytes for each."""
        return weight_count(weight_files(self.vicuna), 2) + weight_count(self.encoder_shards, prefixes=ENCODER_PREFIXES)


def _projection_file(size: str) -> Path:
    return home() / "weights" / f"{size}.pth"


def locate(judge: str) -> MiniGPT4Files:
    """Return the files of `evaluator.judge`, which names a size or a folder. Raise UserError if any is missing."""
    if judge in _SIZES:
        hint = "run `noiseknob download minigpt4" + ("`" if judge == DEFAULT else f" --id {judge}`")
        blip2, vicuna = local_folder(_BLIP2.default), local_folder(_SIZES[judge][0])
        if not (blip2 and vicuna):
            raise UserError(f"evaluator.judge={judge} is not on disk; {hint}")
        files = MiniGPT4Files(blip2, vicuna, _projection_file(judge))
    else:
        hint, folder = "name a folder with blip2/, vicuna/ and projection.pth", Path(judge).expanduser()
        if not folder.is_dir():
            raise UserError(f"evaluator.judge={judge} is not known; choose {' or '.join(_SIZES)}, or {hint}")
        files = MiniGPT4Files(folder / "blip2", folder / "vicuna", folder / "projection.pth")
    if missing := files.missing_file():
        raise UserError(f"evaluator.judge={judge} lacks {missing}; {hint}")
    return files


def download(size: str) -> MiniGPT4Files:
    """Download one size of MiniGPT-4. Of BLIP-2's 49 GB, only the shards with its image encoder are fetched."""
    if size not in _SIZES:
        raise UserError(f"--id {size} is not known; choose {' or '.join(_SIZES)}")
    (vicuna, drive_id), projection = _SIZES[size], _projection_file(size)
    fetch(Download(f"https://drive.google.com/uc?id={drive_id}", projection.name), projection.parent)
    shards = _shards(_BLIP2.fetch(_BLIP2.default) / _INDEX, ENCODER_PREFIXES)
    replace(_BLIP2, patterns=tuple(shards)).fetch(_BLIP2.default)
    replace(_VICUNA, default=vicuna).fetch(vicuna)
    return locate(size)
