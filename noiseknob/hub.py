"""Finds and loads a model's files, given a folder or a Hugging Face Hub id."""

import importlib
import math
import pickle
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from noiseknob.errors import UserError, one_line
from noiseknob.files import digest, digest_path, read_json

UNSAFE_PICKLE_MESSAGE = (
    "is damaged, or is a pickle that holds more than weights and could run code; use a .safetensors copy"
)


@dataclass(frozen=True)
class HubFiles:
    """The files of a Hub repository that one model or evaluator needs.

    Attributes:
        key: The config key that names the repository.
        download: The argument of `noiseknob download` that fetches it.
        default: The default Hub id.
        patterns: Globs of the files to download.
        required: Globs that each match a file in a complete copy.
        file_hint: Text to append to the error message when the user names a file instead of a folder.
    """

    key: str
    download: str
    default: str
    patterns: tuple[str, ...]
    required: tuple[str, ...]
    file_hint: str = ""

    def missing_file(self, folder: Path) -> str | None:
        """Return the first required glob or weight shard that is not in `folder`, as after an interrupted download."""
        index = folder / "model.safetensors.index.json"
        shards = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else []
        return next((pattern for pattern in (*self.required, *shards) if not any(folder.glob(pattern))), None)

    def fetch(self, name: str) -> Path:
        """Download the files from the Hub repository `name`, and return their folder."""
        from huggingface_hub import snapshot_download

        with hub_errors(self.key, name, self._download_command(name)):
            return Path(snapshot_download(name, allow_patterns=list(self.patterns)))

    def locate(self, name: str, fetch: bool = False) -> Path:
        """Return the folder that holds the files of `name`, which is a folder or a Hub id.

        It downloads them only if `fetch` is set and they are not on disk. It raises UserError if any is still missing.
        """
        if Path(name).expanduser().is_file():
            raise UserError(f"{self.key}={name} is a file; name a folder or a Hub id{self.file_hint}")
        folder = local_folder(name)
        if fetch and not Path(name).expanduser().is_dir() and (folder is None or self.missing_file(folder)):
            folder = self.fetch(name)
        if folder is None:
            raise UserError(
                f"{self.key}={name} is not on disk: check the name, or run `{self._download_command(name)}`"
            )
        if missing := self.missing_file(folder):
            raise UserError(
                f"{self.key}={name} lacks {missing}: name a complete copy, or run `noiseknob download {self.download}`"
            )
        return folder

    def _download_command(self, name: str) -> str:
        return f"noiseknob download {self.download}" + ("" if name == self.default else f" --id {name}")


@contextmanager
def hub_errors(key: str, name: str, command: str) -> Iterator[None]:
    """Convert any error from a Hub download into a one-line UserError.

    `key` and `name` are the config key and its value. `command` is the command that downloads the files in advance.
    """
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
            f"{key}={name} is not a folder, and could not be fetched from the Hub ({one_line(error)[:160]}): "
            f"check the name, or run `{command.strip()}` where there is a network"
        ) from error


def local_folder(name: str) -> Path | None:
    """Return `name` as a path if it is a folder, or else the cached snapshot of that Hub id, or None."""
    path = Path(name).expanduser()
    return path if path.is_dir() else cached_snapshot(name)


def cached_snapshot(name: str) -> Path | None:
    """Return the folder of a Hub repository in the local cache, or None. It may hold only some of the files."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    if not (repository / "refs/main").is_file():
        return None
    snapshot = repository / "snapshots" / (repository / "refs/main").read_text().strip()
    return snapshot if snapshot.is_dir() else None


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files that `load_component` reads from a folder."""
    return preferred_weights(folder.glob("*"))


def preferred_weights(files: Iterable[Path]) -> list[Path]:
    """Return the weight files of the best format among these: safetensors before .bin, full precision before half."""
    files = sorted(files)
    for suffix in (".safetensors", ".bin"):
        for variant in ("", "fp16", "bf16"):
            if weights := [file for file in files if file.suffix == suffix and _variant(file) == variant]:
                return weights
    return []


def _variant(file: Path) -> str:
    """Return the variant in a weight file's name, such as `fp16` for `model.fp16-00001-of-00002.bin`, or ""."""
    return file.stem.partition(".")[2].partition("-")[0]


def weight_count(files: Iterable[Path], itemsize: int = 4, prefixes: tuple[str, ...] = ("",)) -> int:
    """Return the number of weights in these files, without loading them.

    In safetensors files, the tensors with one of the `prefixes` count. Any other file counts by its size, with
    `itemsize` bytes for each weight.
    """
    count = 0
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                names = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
        except SafetensorError:
            count += path.stat().st_size // (2 if _variant(path) else itemsize)
    return count


def component_digest(folder: Path) -> str:
    """Return a hash of the settings and weights in a network's or tokenizer's folder. Other files do not count."""
    settings = [file for pattern in ("*.json", "*.txt", "*.jinja") for file in folder.glob(pattern)]
    return digest({file.name: digest_path(file) for file in [*settings, *weight_files(folder)]})


@contextmanager
def silence_libraries(names: Iterable[str] = ("diffusers", "transformers")) -> Iterator[None]:
    """Hide Python's warnings, and the logs and progress bars of these Hugging Face libraries.

    They warn about leftover options on every batch, and draw their bars over noiseknob's. The problems that matter
    are checked for by the callers.
    """
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logging in (importlib.import_module(f"{name}.utils.logging") for name in names):
            undo.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity(logging.CRITICAL)
            if logging.is_progress_bar_enabled():
                undo.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        yield


def load_component(kind: Any, folder: Path, **options: Any) -> Any:
    """Load a network with `kind.from_pretrained`, in evaluation mode and without gradients.

    It raises UserError for a damaged file, and for missing tensors, which the libraries would fill with random weights.
    """
    variant = next((_variant(file) for file in weight_files(folder)), "") or None
    try:
        network, report = kind.from_pretrained(folder, variant=variant, output_loading_info=True, **options)
    except Exception as error:  # Each file format has errors of its own.
        if _is_unpickling_error(error):
            raise UserError(f"{weight_files(folder)[0]} {UNSAFE_PICKLE_MESSAGE}") from error
        raise UserError(f"{folder} cannot be loaded ({one_line(error)[:200]}); download it again") from error
    if report["missing_keys"]:
        raise UserError(f"{folder} lacks the tensor {min(report['missing_keys'])}; download it again")
    return network.eval().requires_grad_(False)


def _is_unpickling_error(error: BaseException | None) -> bool:
    """Return whether an error is or wraps an UnpicklingError. The libraries wrap torch's error in their own."""
    return error is not None and (isinstance(error, pickle.UnpicklingError) or _is_unpickling_error(error.__context__))
