"""Finds a model's files, given a folder or a Hugging Face Hub id."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseknob.errors import UserError, one_line
from noiseknob.files import digest, digest_path, read_json


@dataclass(frozen=True)
class HubFiles:
    """The part of a repository that one job needs."""

    key: str  # The config key that names the repository.
    download: str  # The argument of `noiseknob download` that fetches it.
    default: str
    patterns: tuple[str, ...]  # What to fetch.
    required: tuple[str, ...]  # Globs that a whole copy matches.

    def lacking(self, folder: Path) -> str | None:
        """A file that a download which was cut off has not brought."""
        index = folder / "model.safetensors.index.json"
        shards = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else []
        return next((pattern for pattern in (*self.required, *shards) if not any(folder.glob(pattern))), None)

    def fetch(self, name: str) -> Path:
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(name, allow_patterns=list(self.patterns)))
        except Exception as error:  # The Hub client's errors share no base class.
            raise UserError(
                f"{self.key}={name} is no folder, and could not be fetched from the Hub ({one_line(error)[:160]}): "
                f"check the name, or run `{self._command(name)}` where there is a network"
            ) from error

    def locate(self, name: str, fetch: bool = False) -> Path:
        """The folder that holds the files. The network is used only if `fetch` is set and they are not on disk."""
        folder: Path | None = Path(name).expanduser()
        if not Path(name).expanduser().is_dir():
            folder = _cached(name)
            if fetch and (folder is None or self.lacking(folder)):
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


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for marker in ("unet/config.json", "config.json"):
        try:
            found = try_to_load_from_cache(name, marker)
        except ValueError:  # Not a Hub id.
            return None
        if isinstance(found, str):
            return Path(found).parents[marker.count("/")]
    return None


def weight_files(folder: Path) -> list[Path]:
    """The weights that loading a component reads: safetensors before .bin, full precision before fp16."""
    for suffix in (".safetensors", ".bin"):
        for variant in ("", "fp16"):
            files = sorted(file for file in folder.glob(f"*{suffix}") if _variant(file) == variant)
            if files:
                return files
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
        raise UserError(f"{folder} cannot be loaded ({one_line(error)[:200]}); download it again") from error
    if report["missing_keys"]:
        raise UserError(f"{folder} lacks the tensor {min(report['missing_keys'])}; download it again")
    return network.eval().requires_grad_(False)
