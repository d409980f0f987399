"""Finds a pipeline's files and its LoRA, on disk or on the Hub. It does not import torch."""

import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseknob.errors import PointError, UserError
from noiseknob.files import digest_path, read_json
from noiseknob.hub import cached_snapshot, component_digest, preferred_weights, reaching_hub, weight_files
from noiseknob.processes import Child

INDEX = "model_index.json"
CHECKPOINTS = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
_SETTINGS = (".json", ".txt", ".model", ".jinja")
_VOCABULARIES = ("tokenizer.json", "merges.txt", "vocab.txt", "*.model")


@dataclass(frozen=True)
class PipelineSource:
    name: str  # As the user wrote it, with its key, for messages.
    folder: Path  # It holds the index and each component's settings.
    checkpoint: Path | None = None  # The weights, if they are in one file rather than in that folder.

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        index = read_json(self.folder / INDEX)
        if not isinstance(index, dict) or "_class_name" not in index:
            raise UserError(f"{self.folder / INDEX} names no pipeline class; save or download the pipeline again")
        if not isinstance(index["_class_name"], str):
            raise UserError(f"{self.name} brings code of its own, which noiseknob does not run; use noiseknob.rescale")
        return index

    @property
    def components(self) -> dict[str, tuple[str, str]]:
        return _components(self.index)

    def path(self, component: str) -> Path:
        """Early pipelines keep all files side by side."""
        return self.folder / component if (self.folder / component).is_dir() else self.folder

    def scheduler(self) -> tuple[str, dict[str, Any]]:
        """Its class's name and its config."""
        if "scheduler" not in self.components:
            raise UserError(f"{self.name} has no scheduler, so there is no knob to turn; name a diffusion pipeline")
        return self.components["scheduler"][1], read_json(self.path("scheduler") / "scheduler_config.json")

    def lacking(self) -> str | None:
        """A file that a download which was cut off has not brought."""
        for component, (_, kind) in self.components.items():
            path = self.path(component)
            if path == self.folder and not (path / "config.json").exists():
                return f"{component}/"
            if "Tokenizer" in kind and "ByT5" not in kind and not any(any(path.glob(name)) for name in _VOCABULARIES):
                return f"the vocabulary in {component}/"
            if not any(path.glob("*config.json")):
                return f"the config in {component}/"
            if (path / "config.json").exists() and "Tokenizer" not in kind and not self.checkpoint:
                files = weight_files(path)
                shards = int(files[0].stem.rpartition("-of-")[2].partition(".")[0]) if _is_shard(files) else 1
                if len(files) < shards:
                    return f"the weights in {component}/"
        return None

    def fingerprint(self) -> dict[str, Any]:
        """The content, wherever it lies."""
        folders = {component: self.path(component) for component in self.components}
        return {
            "index": {key: value for key, value in self.index.items() if key == "_class_name" or key[0] != "_"},
            "components": {component: component_digest(path) for component, path in folders.items()},
            "vocabularies": [digest_path(file) for path in folders.values() for file in sorted(path.glob("*.model"))],
            "checkpoint": self.checkpoint and digest_path(self.checkpoint),
        }


def _is_shard(files: list[Path]) -> bool:
    return bool(files) and "-of-" in files[0].stem


def _components(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each component that the pipeline has."""
    pairs = {name: value for name, value in index.items() if isinstance(value, list) and len(value) == 2}
    return {
        name: (library, kind) for name, (library, kind) in pairs.items() if name[0] != "_" and isinstance(kind, str)
    }


def locate(base: str, config: str | None = None, fetch: bool = False) -> PipelineSource:
    """The network is used only if `fetch` is set and the files are not on disk."""
    path = Path(base).expanduser()
    if not path.is_file():
        if path.suffix in CHECKPOINTS and not path.is_dir():
            raise UserError(f"model.base={base}: no such file; check the path")
        if config:
            raise UserError(f"model.config is for a model.base that is one file, and {base} is none; leave it out")
        return _whole("model.base", base, fetch)
    if path.suffix not in CHECKPOINTS:
        raise UserError(f"model.base={base} is no checkpoint; name a .safetensors file, or the folder that has {INDEX}")
    settings = _whole("model.config", config or _family(path, path.stat().st_mtime_ns), fetch, path)
    return PipelineSource(f"model.base={base}", settings.folder, path)


def _whole(key: str, name: str, fetch: bool, checkpoint: Path | None = None) -> PipelineSource:
    given, folder = f"{key}={name}", Path(name).expanduser()
    if folder.is_dir():
        if not (folder / INDEX).is_file():
            raise UserError(f"{given} has no {INDEX}; name a folder that a pipeline's save_pretrained wrote")
        hint = "name a whole copy"
    else:
        cached = cached_snapshot(name)
        cached = cached if cached and (cached / INDEX).is_file() else None
        if fetch and (cached is None or PipelineSource(given, cached, checkpoint).lacking()):
            cached = fetch_pipeline(key, name, with_weights=checkpoint is None)
        hint = f"run `{_command(name, with_weights=checkpoint is None)}`"
        if cached is None:
            raise UserError(f"{given} is not on disk: check the name, or {hint}")
        folder = cached
    source = PipelineSource(given, folder, checkpoint)
    if lacking := source.lacking():
        raise UserError(f"{given} lacks {lacking}: {hint}")
    return source


def _command(name: str, with_weights: bool) -> str:
    settings = " ".join(f"--include '*{suffix}'" for suffix in _SETTINGS)
    return f"noiseknob download diffusers --id {name}" if with_weights else f"hf download {name} {settings}"


@dataclass(frozen=True)
class PipelineFiles:
    """For `noiseknob download`."""

    default: str

    def fetch(self, name: str) -> Path:
        return fetch_pipeline("--id", name)


def fetch_pipeline(key: str, name: str, with_weights: bool = True) -> Path:
    """One copy of each component. Repositories hold several, and often whole checkpoints beside them."""
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    with reaching_hub(key, name, _command(name, with_weights)):
        files = [Path(file) for file in list_repo_files(name)]
        if Path(INDEX) not in files:
            raise UserError(f"{key}={name} has no {INDEX}: name a diffusers pipeline, or download its checkpoint file")
        wanted = {INDEX}
        for component in _components(read_json(Path(hf_hub_download(name, INDEX)))):
            own = _files_in(files, component) or _files_in(files, ".")
            wanted |= {file.as_posix() for file in own if file.suffix in _SETTINGS}
            wanted |= {file.as_posix() for file in preferred_weights(own) if with_weights}
        return Path(snapshot_download(name, allow_patterns=sorted(wanted)))


def _files_in(files: Iterable[Path], folder: str) -> list[Path]:
    return [file for file in files if file.parent == Path(folder)]


@functools.cache
def _family(checkpoint: Path, version: int) -> str:
    """The repository whose settings fit a checkpoint. Only diffusers can tell, and a login node keeps free of torch."""
    if "torch" in sys.modules:
        return _read_family(checkpoint)
    with Child(f"the process that read {checkpoint}", _read_family) as child:
        child.send(checkpoint)
        try:
            return str(child.receive())
        except PointError as error:
            raise UserError(f"model.base={checkpoint} cannot be read ({error}); download it again") from error


def _read_family(checkpoint: Path) -> str:
    from noiseknob.models.pipelines.checkpoint import family

    return family(checkpoint)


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
