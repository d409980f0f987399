"""Finds the file of a LoRA. No torch."""

from collections.abc import Iterable
from pathlib import Path

from noiseknob.errors import UserError
from noiseknob.hub import cached_snapshot, preferred_weights, reaching_hub
from noiseknob.models.pipelines.source import CHECKPOINTS


def locate_lora(name: str, fetch: bool = False) -> Path:
    """A file; or the only weights in a folder or a Hub repository; or `owner/repository/file`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        return _only_lora(name, path.iterdir())
    repository, file = "/".join(name.split("/")[:2]), "/".join(name.split("/")[2:])
    if name.startswith(("/", ".", "~")) or repository.endswith(CHECKPOINTS) or Path(path.parts[0]).is_dir():
        raise UserError(f"model.lora={name}: no such file; check the path")
    return _hub_lora(name, repository, file, fetch)


def _hub_lora(name: str, repository: str, file: str, fetch: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    folder = cached_snapshot(repository)
    if folder and file and (folder / file).is_file():
        return folder / file
    if folder and not file and _lora_files(folder.iterdir()):
        return _only_lora(name, folder.iterdir())
    if not fetch:
        raise UserError(f"model.lora={name} is not on disk: check the name, or run `hf download {repository} {file}`")
    with reaching_hub("model.lora", name, f"hf download {repository} {file}"):
        file = file or _only_lora(name, map(Path, list_repo_files(repository))).as_posix()
        return Path(hf_hub_download(repository, file))


def _lora_files(files: Iterable[Path]) -> list[Path]:
    files = list(files)
    return [file for file in files if file.suffix == ".safetensors"] or preferred_weights(files)


def _only_lora(name: str, files: Iterable[Path]) -> Path:
    weights = _lora_files(files)
    if len(weights) != 1:
        raise UserError(f"model.lora={name} has {len(weights)} files of weights; name one, as in {name}/FILE")
    return weights[0]
