"""Finds a model's files, given a folder or a Hugging Face Hub id."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseknob.errors import UserError, one_line
from noiseknob.files import digest, digest_path, read_json

PICKLED = "is damaged, or is a pickle that holds more than weights and could run code; use a .safetensors copy"


@dataclass(frozen=True)
class HubFiles:
    """The part of a repository that one job needs."""

    key: str  # The config key that names the repository.
    download: str  # The argument of `noiseknob download` that fetches it.
    default: str
    patterns: tuple[str, ...]  # What to fetch.
    required: tuple[str, ...]  # Globs that a whole copy matches.
    for_files: str = ""  # What to add when the user names a file.

    def lacking(self, folder: Path) -> str | None:
        """A file that a download which was cut off has not brought."""
        index = folder / "model.safetensors.index.json"
        shards = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else []
        return next((pattern for pattern in (*self.required, *shards) if not any(folder.glob(pattern))), None)

    def fetch(self, name: str) -> Path:
        from huggingface_hub import snapshot_download

        with reaching_hub(self.key, name, self._command(name)):
            return Path(snapshot_download(name, allow_patterns=list(self.patterns)))

    def locate(self, name: str, fetch: bool = False) -> Path:
        """The folder that holds the files. The network is used only if `fetch` is set and they are not on disk."""
        if Path(name).expanduser().is_file():
            raise UserError(f"{self.key}={name} is a file; name a folder or a Hub id{self.for_files}")
        folder = folder_of(name)
        if fetch and not Path(name).expanduser().is_dir() and (folder is None or self.lacking(folder)):
            folder = self.fetch(name)
        if folder is None:
            raise UserError(f"{self.key}={name} is not on disk: check the name, or run `{self._command(name)}`")
        if lacking := self.lacking(folder):
            raise UserError(
                f"{self.key}={name} lacks {lacking}: name a whole copy, or run `noiseknob download {self.download}`"
            )
        return folder

    def _command(self, name: str) -> str:
        return f"noiseknob download {self.download}" + ("" if name == self.default else f" --id {name}")


@contextmanager
def reaching_hub(key: str, name: str, command: str) -> Iterator[None]:
    """Turns what goes wrong with a download into one line. `command` is the one that downloads ahead of time."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The Hub client's errors share no base class.
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise UserError(
                f"{key}={name} is gated: accept its licence on its page on the Hub, and run `hf auth login`"
            ) from error
        raise UserError(
            f"{key}={name} is no folder, and could not be fetched from the Hub ({one_line(error)[:160]}): "
            f"check the name, or run `{command.strip()}` where there is a network"
        ) from error


def folder_of(name: str) -> Path | None:
    path = Path(name).expanduser()
    return path if path.is_dir() else cached_snapshot(name)


def cached_snapshot(name: str) -> Path | None:
    """What has been downloaded of a repository, which may be any part of it."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    if not (repository / "refs/main").is_file():
        return None
    snapshot = repository / "snapshots" / (repository / "refs/main").read_text().strip()
    return snapshot if snapshot.is_dir() else None


def weight_files(folder: Path) -> list[Path]:
    """The weights that loading a component reads."""
    return preferred_weights(folder.glob("*"))


def preferred_weights(files: Iterable[Path]) -> list[Path]:
    """safetensors before .bin, full precision before half."""
    files = sorted(files)
    for suffix in (".safetensors", ".bin"):
        for variant in ("", "fp16", "bf16"):
            if weights := [file for file in files if file.suffix == suffix and _variant(file) == variant]:
                return weights
    return []


def _variant(file: Path) -> str:
    return file.stem.partition(".")[2].partition("-")[0]


def component_digest(folder: Path) -> str:
    """The content of a network's or tokenizer's folder, whatever else was downloaded beside it."""
    settings = [file for pattern in ("*.json", "*.txt", "*.jinja") for file in folder.glob(pattern)]
    return digest({file.name: digest_path(file) for file in [*settings, *weight_files(folder)]})


def load_component(kind: Any, folder: Path, **options: Any) -> Any:
    """`from_pretrained`, which refuses a damaged or foreign file where the libraries would make up weights."""
    variant = next((_variant(file) for file in weight_files(folder)), "") or None
    try:
        network, report = kind.from_pretrained(folder, variant=variant, output_loading_info=True, **options)
    except Exception as error:  # Each file format has errors of its own.
        if _refused_pickle(error):
            raise UserError(f"{weight_files(folder)[0]} {PICKLED}") from error
        raise UserError(f"{folder} cannot be loaded ({one_line(error)[:200]}); download it again") from error
    if report["missing_keys"]:
        raise UserError(f"{folder} lacks the tensor {min(report['missing_keys'])}; download it again")
    return network.eval().requires_grad_(False)


def _refused_pickle(error: BaseException | None) -> bool:
    """The libraries wrap torch's error in their own."""
    return error is not None and (isinstance(error, pickle.UnpicklingError) or _refused_pickle(error.__context__))
